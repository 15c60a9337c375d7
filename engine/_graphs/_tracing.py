"""Tracing: running Python code on symbols to record what it computes as a function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._core import Literal, Structure, Tensor, TensorSpec, as_tensor, building, context, flatten
from ._graph import Graph
from ._node import Symbol
from ._subgraphs import Function

# Larger NumPy arrays in an expression are referred to like tensors, not copied into the graph.
_MAX_CONSTANT_BYTES = 4096


class TraceGraph(Graph):
    """A graph that turns each tensor from outside into a further input."""

    def __init__(self, *, scope: str = "", replayed: bool = False) -> None:
        super().__init__()
        self.prefix = scope and scope + "/"
        self.parent = context.graph
        self.captures: dict[Tensor, Symbol] = {}
        # The body runs again for its gradient, so its random keys must be drawn outside it.
        self.replayed = replayed

    def _check_input(self, value: Tensor) -> None:
        pass  # whoever is given the captures checks them

    def capture(self, value: Tensor) -> Symbol:
        if isinstance(value, Symbol) and value.graph is self:
            return value
        if isinstance(value, Literal) and value.array.nbytes <= _MAX_CONSTANT_BYTES:
            return self.constant(value)
        if value not in self.captures:
            self.captures[value] = self.add_input(value.spec, name=self._capture_name())
            self.captures[value].device = value.device
        return self.captures[value]

    def linked_gradient(self, function: Function) -> Function | None:
        inherited = self.parent.linked_gradient(function) if self.parent else None
        return super().linked_gradient(function) or inherited

    def _capture_name(self) -> str:
        return self.unique_name("captured").removeprefix(self.prefix)


class Trace(NamedTuple):
    function: Function  # takes the declared inputs, then the captures
    captures: list[Tensor]
    structure: Structure  # of the results


def trace(
    body: Callable[..., Any],
    specs: Sequence[TensorSpec],
    *,
    name: str,
    scope: str = "",
    replayed: bool = False,
    devices: Sequence[str] = (),
) -> Trace:
    """Record `body`, called with one symbol per spec. The enclosing graph is not touched."""
    graph = TraceGraph(scope=scope, replayed=replayed)
    with building(graph):
        inputs = [graph.add_input(spec) for spec in specs]
        for symbol, device in zip(inputs, devices, strict=False):
            symbol.device = device  # known, but not requested
        results, structure = flatten(body(*inputs), unpack=True)
        outputs = [graph.capture(as_tensor(result)) for result in results]
    graph.parent = None
    function = Function(name, graph, [*inputs, *graph.captures.values()], outputs)
    return Trace(function, list(graph.captures), structure)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "function").strip("<>")
