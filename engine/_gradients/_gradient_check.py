"""Gradients by finite differences, to check the rules against."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import (
    FLOAT64,
    Tensor,
    as_tensor,
    building,
    flatten,
    flatten_like,
    is_float,
    tensor,
    tree_map,
    unflatten,
)
from ._autodiff import Argnums, grad

_RELATIVE_STEP = 1e-4


def _as_double(leaf: Any, *, integers: bool) -> Any:
    """A float64 copy of a float argument. Anything else, such as a label, is left alone."""
    if isinstance(leaf, Tensor | np.ndarray | np.generic) or integers:
        value = as_tensor(leaf)
        if is_float(value.dtype) or (integers and type(leaf) is int):
            return tensor(value.numpy().astype(FLOAT64, order="C"))
    return leaf


def _in_double(args: tuple[Any, ...], chosen: list[int]) -> list[Any]:
    if any(not 0 <= position < len(args) for position in chosen):
        raise IndexError(f"there is no argument {chosen} among {len(args)}")
    return [
        tree_map(lambda leaf, n=position: _as_double(leaf, integers=n in chosen), argument)
        for position, argument in enumerate(args)
    ]


def _holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and is_float(leaf.dtype))


def numerical_gradient(function: Callable[..., Any], *args: Any, argnum: int = 0) -> Any:
    """The gradient of the sum of `function(*args)` by central differences, in float64.

    Each element t of argument `argnum` is moved by |t| * 1e-4 both ways, or by 1e-4 if it is 0.
    """
    arguments = _in_double(args, [argnum])

    def total() -> float:
        results = flatten(function(*arguments))[0]
        return sum(float(np.sum(as_tensor(each).numpy(), dtype=FLOAT64)) for each in results)

    def estimate(leaf: Tensor) -> Tensor:
        elements = leaf.numpy().reshape(-1)  # a view of our own copy
        slopes = np.empty_like(elements)
        for index, centre in enumerate(elements.tolist()):
            step = abs(centre) * _RELATIVE_STEP or _RELATIVE_STEP
            elements[index] = centre + step
            above = total()
            elements[index] = centre - step
            slopes[index] = (above - total()) / (2 * step)
            elements[index] = centre
        return tensor(slopes.reshape(leaf.shape))

    leaves, structure = flatten(arguments[argnum])
    with building(None):
        return unflatten(structure, [estimate(x) if _holds_floats(x) else None for x in leaves])


def check_gradients(
    function: Callable[..., Any],
    *args: Any,
    argnums: Argnums | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> None:
    """Raise AssertionError unless `grad` agrees with `numerical_gradient` at `args`.

    By default it checks every argument that holds floats. Keep away from kinks, like relu's at 0.
    """
    if argnums is None:
        argnums = [
            position
            for position, argument in enumerate(args)
            if any(map(_holds_floats, flatten(argument)[0]))
        ]
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not chosen:
        raise ValueError("no argument holds floats, so there is no gradient to check")
    arguments = _in_double(args, chosen)
    for position, gradients in zip(chosen, grad(function, chosen)(*arguments), strict=True):
        estimates, structure = flatten(numerical_gradient(function, *arguments, argnum=position))
        found = flatten_like(structure, gradients, f"argument {position}")
        for (path, gradient), estimate in zip(found, estimates, strict=True):
            np.testing.assert_allclose(
                np.zeros(estimate.shape) if gradient is None else gradient.numpy(),
                estimate.numpy(),
                rtol,
                atol,
                equal_nan=False,
                err_msg=f"the gradient of {path} differs from its finite differences",
            )
