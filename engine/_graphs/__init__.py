"""Graphs and functions: building, tracing, control flow, copying, printing and saving."""

from typing import TYPE_CHECKING

from .._core import import_on_first_use
from . import _methods as _methods
from ._calls import CALL, zeros_for
from ._control_flow import cond, while_loop
from ._graph import Graph, ancestors
from ._node import CONSTANT, EXTERNAL, PLACEHOLDER, TRANSFER, Node, Subgraph, Symbol, base_of
from ._subgraphs import Function
from ._tracing import Trace, TraceGraph, name_of, trace
from ._variables import VARIABLE, Variable, new_handle

if TYPE_CHECKING:
    from ._copying import copy_function, extend_graph
    from ._tensorflow import import_graph_def
else:
    __getattr__ = import_on_first_use(
        globals(),
        {"_copying": ["copy_function", "extend_graph"], "_tensorflow": ["import_graph_def"]},
    )

__all__ = [
    "CALL",
    "CONSTANT",
    "EXTERNAL",
    "PLACEHOLDER",
    "TRANSFER",
    "VARIABLE",
    "Function",
    "Graph",
    "Node",
    "Subgraph",
    "Symbol",
    "Trace",
    "TraceGraph",
    "Variable",
    "ancestors",
    "base_of",
    "cond",
    "copy_function",
    "extend_graph",
    "import_graph_def",
    "name_of",
    "new_handle",
    "trace",
    "while_loop",
    "zeros_for",
]
