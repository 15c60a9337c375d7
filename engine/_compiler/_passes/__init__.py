"""The passes that rewrite a graph before it is planned, and the ways to add more."""

from ._pipeline import optimize_graph, plan_optimized
from ._plugins import PassRequest, Plugin, create_optimizers, register_pass, register_plugin

__all__ = [
    "PassRequest",
    "Plugin",
    "create_optimizers",
    "optimize_graph",
    "plan_optimized",
    "register_pass",
    "register_plugin",
]
