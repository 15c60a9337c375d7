"""The ways to ask for a gradient, to override one, and to check one."""

from typing import TYPE_CHECKING

from .._core import import_on_first_use
from ._autodiff import grad, value_and_grad, vjp
from ._custom_gradient import CUSTOM_GRADIENT, custom_gradient
from ._recompute import recompute

if TYPE_CHECKING:
    from ._gradient_check import check_gradients, numerical_gradient
    from ._graph_gradients import gradients
else:
    __getattr__ = import_on_first_use(
        globals(),
        {
            "_gradient_check": ["check_gradients", "numerical_gradient"],
            "_graph_gradients": ["gradients"],
        },
    )

__all__ = [
    "CUSTOM_GRADIENT",
    "check_gradients",
    "custom_gradient",
    "grad",
    "gradients",
    "numerical_gradient",
    "recompute",
    "value_and_grad",
    "vjp",
]
