"""Binds the methods that `Graph` and `Function` declare to the tools that work on them.

Each tool is imported on first use, because running a model needs none of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._core import bind_methods
from ._calls import call_function
from ._graph import Graph, Imported
from ._node import Node, Symbol
from ._subgraphs import Function


def _graph_to_bytes(self: Graph) -> bytes:
    from ._saving import graph_to_bytes

    return graph_to_bytes(self)


def _import_bytes(
    self: Graph,
    data: bytes,
    *,
    prefix: str = "",
    input_map: Mapping[str, Symbol | Node] | None = None,
    control_inputs: Iterable[Node] = (),
) -> Imported:
    from ._copying import import_graph
    from ._saving import graph_from_bytes

    return import_graph(self, graph_from_bytes(data), prefix, input_map or {}, control_inputs)


def _graph_to_dot(self: Graph) -> str:
    from ._printing import format_dot

    return format_dot(self)


def _graph_to_text(self: Graph) -> str:
    from ._printing import format_graph

    return format_graph(self)


def _function_from_graph(
    graph: Graph,
    name: str,
    inputs: Sequence[Symbol | str],
    outputs: Sequence[Symbol | str],
    *,
    body: Iterable[Node] | None = None,
    output_names: Sequence[str] | None = None,
    description: str = "",
    attrs: dict[str, Any] | None = None,
    append_hash: bool = False,
) -> Function:
    from ._copying import cut_function

    function = cut_function(graph, name, inputs, outputs, body, output_names)
    function.description, function.attrs = description, dict(attrs or {})
    if append_hash:
        import xxhash

        function.name += f"_{xxhash.xxh3_64_hexdigest(function.to_bytes())}"
    return function


def _function_from_bytes(data: bytes) -> Function:
    from ._saving import function_from_bytes

    return function_from_bytes(data)


def _function_to_bytes(self: Function) -> bytes:
    from ._saving import function_to_bytes

    return function_to_bytes(self)


def _function_to_text(self: Function) -> str:
    from ._printing import format_function

    return format_function(self)


def _call(self: Function, *arguments: Any) -> Any:
    outputs = call_function(self, arguments)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


bind_methods(
    Graph,
    to_bytes=_graph_to_bytes,
    import_bytes=_import_bytes,
    to_dot=_graph_to_dot,
    __str__=_graph_to_text,
)
bind_methods(
    Function,
    from_graph=_function_from_graph,
    from_bytes=_function_from_bytes,
    to_bytes=_function_to_bytes,
    __str__=_function_to_text,
    __call__=_call,
)
