"""Running graphs: from a function, through the passes, to a plan that is replayed."""

from typing import TYPE_CHECKING

from .._core import import_on_first_use
from ._function import function

if TYPE_CHECKING:
    from ._passes import (
        PassRequest,
        Plugin,
        create_optimizers,
        optimize_graph,
        register_pass,
        register_plugin,
    )
    from ._session import Session
else:
    __getattr__ = import_on_first_use(
        globals(),
        {
            "_passes": [
                "PassRequest",
                "Plugin",
                "create_optimizers",
                "optimize_graph",
                "register_pass",
                "register_plugin",
            ],
            "_session": ["Session"],
        },
    )

__all__ = [
    "PassRequest",
    "Plugin",
    "Session",
    "create_optimizers",
    "function",
    "optimize_graph",
    "register_pass",
    "register_plugin",
]
