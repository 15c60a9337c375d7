"""Passes that remove work: ops that nothing needs, and ops that repeat another."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..._graphs import EXTERNAL, PLACEHOLDER, VARIABLE, Graph, Node, Symbol, ancestors, base_of
from ..._ops import BARRIER

_MAX_COMPARED_BYTES = 4096


def prune(graph: Graph, kept: set[Node]) -> None:
    live = ancestors([*kept, *(node for node in graph.nodes if node.stateful)])
    graph.remove([node for node in graph.nodes if node not in live])


def written_nodes(graph: Graph) -> set[Node]:
    """The ops whose results are later changed in place. Each must make memory of its own."""
    return {base_of(source).node for node in graph.nodes for source in node.written_inputs()}


def redirect(node: Node, replacements: Mapping[Symbol, Symbol]) -> None:
    if any(source in replacements for source in node.inputs):
        node.connect([replacements.get(source, source) for source in node.inputs])


def is_ordered(node: Node) -> bool:
    """Whether control edges give the node a place that a stand-in would not have."""
    return bool(node.control_inputs or node.control_outputs)


def merge_duplicates(graph: Graph, kept: set[Node]) -> None:
    written = written_nodes(graph)
    seen: dict[Hashable, Node] = {}
    replacements: dict[Symbol, Symbol] = {}
    weights: set[Node] = set()  # and views of them
    for node in graph.ordered():
        redirect(node, replacements)
        if node.op is EXTERNAL or (node.op.view and all(x.node in weights for x in node.inputs)):
            weights.add(node)
        if node.written_inputs():
            seen.clear()  # the same op on the same tensor may now give something else
        if node.stateful or node in written or is_ordered(node) or not _is_shareable(node, weights):
            continue
        attrs = tuple((name, _attribute_key(value)) for name, value in sorted(node.attrs.items()))
        first = seen.setdefault((node.op, node.device, tuple(map(id, node.inputs)), attrs), node)
        if first is not node and node not in kept:
            replacements.update(zip(node.outputs, first.outputs, strict=True))


def _is_shareable(node: Node, weights: set[Node]) -> bool:
    # Sharing what is made from weights alone would keep a widened copy alive between its uses.
    from_weights = node.inputs and all(x.node in weights for x in node.inputs)
    return node.op not in (PLACEHOLDER, VARIABLE, BARRIER) and not from_weights


def _attribute_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray) and value.nbytes <= _MAX_COMPARED_BYTES:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_attribute_key, value))
    if value is None or isinstance(value, bool | int | float | str | np.dtype | np.generic):
        return repr(value)  # unlike ==, it tells 1 from True and 0.0 from -0.0
    return id(value)
