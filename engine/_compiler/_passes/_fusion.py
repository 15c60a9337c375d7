"""Elementwise fusion: a group of ops with one result becomes one pass over memory."""

import math

from ..._core import CPU, backend_of, is_static
from ..._graphs import Graph, Node, Symbol
from ..._ops import FUSED
from ._sharing import is_ordered

# Below this size, compiling would take longer than a great many runs save.
_MIN_ELEMENTS = 2**14
_MAX_OPS = 48
# All of a group's inputs must be alive at once, where its ops would have used them up in turn.
_MAX_LARGE_INPUTS = 6
# NumPy has no single loop for these, so they gain from a kernel even alone.
_COMPOSITE = {"erf", "relu", "rsqrt", "sigmoid", "where"}


def fuse_elementwise(graph: Graph, kept: set[Node]) -> None:
    groups: dict[Node, list[Node]] = {}  # by the last op, which the fused op replaces
    roots: dict[Node, Node] = {}
    for node in reversed(graph.ordered()):
        if node.written_inputs():
            roots.clear()  # fusing delays reads, which must not move past a write
        if not _is_fusible(node):
            continue
        (output,) = node.outputs
        readers = {roots.get(reader) for reader, _ in output.consumers}
        root = readers.pop() if len(readers) == 1 and node not in kept else None
        if root and root.outputs[0].shape == output.shape and _has_room(groups[root], node):
            groups[root].append(node)
        else:
            root, groups[node] = node, [node]
        roots[node] = root
    for root, members in groups.items():
        if len(members) > 1 or root.type in _COMPOSITE:
            _replace(graph, members[::-1])


def _has_room(members: list[Node], node: Node) -> bool:
    shape, inside = node.outputs[0].shape, {*members, node}
    large = {
        x for each in inside for x in each.inputs if x.node not in inside and x.spec.shape == shape
    }
    return len(members) < _MAX_OPS and len(large) <= _MAX_LARGE_INPUTS


def _is_fusible(node: Node) -> bool:
    if not node.op.elementwise or is_ordered(node):
        return False
    shape, dtype = node.outputs[0].spec.shape, node.outputs[0].dtype
    if not is_static(shape) or math.prod(shape or ()) < _MIN_ELEMENTS:
        return False
    return backend_of(node.device or CPU).can_fuse(
        node.type, node.inputs[-1].dtype.name, dtype.name
    )


def _replace(graph: Graph, members: list[Node]) -> None:
    inner = [node.outputs[0] for node in members]
    made = set(inner)
    inputs = dict.fromkeys(x for node in members for x in node.inputs if x not in made)
    numbers: dict[Symbol, int] = {x: number for number, x in enumerate([*inputs, *inner])}
    program = tuple(
        (node.type, tuple(numbers[source] for source in node.inputs), node.outputs[0].dtype.name)
        for node in members
    )
    root = members[-1]
    root.op, root.attrs = FUSED, {"program": program}
    root.connect(list(inputs))
    graph.remove(members[:-1])
