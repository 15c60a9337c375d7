"""Dividing a graph among devices, with a copy on each edge that crosses from one to another."""

from .._core import CPU
from .._graphs import CONSTANT, EXTERNAL, TRANSFER, Graph, Node, Symbol, base_of


def uses_devices(graph: Graph) -> bool:
    """Whether any op or tensor is placed elsewhere than on the CPU."""
    return any(
        node.device not in ("", CPU) or any(output.device != CPU for output in node.outputs)
        for node in graph.nodes
    )


def partition(graph: Graph) -> None:
    """Fix each op's device, and bring its inputs there."""
    if not uses_devices(graph):
        return
    copies: dict[tuple[Symbol, str], Symbol] = {}
    for node in graph.ordered():
        device = node.place()
        if not node.device and device != CPU and not (node.op.view and node.op.multiple):
            node.device = device
        inputs = list(node.inputs)
        for position in _distant_inputs(node, device):
            source = inputs[position]
            if (copy := copies.get((source, device))) is None:
                copy = _copy(graph, source, device)
            if base_of(source).node.op is not EXTERNAL:  # a weight's copy lasts for one use
                copies[source, device] = copy
            inputs[position] = copy
        node.connect(inputs)
        if node.written_inputs():
            copies.clear()  # they may no longer equal their sources


def _distant_inputs(node: Node, device: str) -> list[int]:
    """The positions of the inputs whose values the op needs, and which lie elsewhere."""
    if node.op is TRANSFER or (node.op.view and not node.device):
        return []
    read = node.inputs[: len(node.outputs)] if node.op.view else node.inputs
    found = [n for n, x in enumerate(read) if x.device != device and not x.dtype.hasobject]
    written = set(node.written_inputs())
    for source in (node.inputs[position] for position in found):
        if source in written and source.node.op is not CONSTANT:
            raise ValueError(
                f"{node.name} runs on {device}, but may change {source.name} in place, which is "
                f"on {source.device}; put both on one device"
            )
    return found


def _copy(graph: Graph, source: Symbol, device: str) -> Symbol:
    name = graph.unique_name(f"{source.node.name}/to_{device.replace(':', '_')}")
    if source.node.op is CONSTANT:  # sent once, when the plan is bound
        return graph.add_op(CONSTANT, [], source.node.attrs, name=name, device=device).outputs[0]
    return graph.add_op(TRANSFER, [source], name=name, device=device).outputs[0]
