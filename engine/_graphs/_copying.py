"""Copying ops between graphs: importing one graph into another, and cutting out functions."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from .._core import is_compatible
from ._graph import Graph, Imported
from ._node import PLACEHOLDER, Node, Symbol
from ._subgraphs import Function


class Copier:
    """Copies nodes into `target`, remembering what stands for each tensor and node there."""

    def __init__(self, target: Graph) -> None:
        self.target = target
        self.tensors: dict[Symbol, Symbol] = {}
        self.controls: dict[Node, Node] = {}

    def copy(self, node: Node, name: str, after: Sequence[Node] = ()) -> Node:
        """Stand-ins that are already set are kept."""
        controls = [*(self.controls[each] for each in node.control_inputs), *after]
        inputs = [self.tensors[source] for source in node.inputs]
        copy = self.target.add_op(
            node.op, inputs, node.attrs, name=name, device=node.device, control_inputs=controls
        )
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if new.spec != old.spec:
                new.set_shape(old.spec.shape)
        self.stand_in(node, copy)
        return copy

    def stand_in(self, node: Node, other: Node) -> None:
        self.controls.setdefault(node, other)
        for old, new in zip(node.outputs, other.outputs, strict=True):
            self.tensors.setdefault(old, new)


def import_graph(
    target: Graph,
    source: Graph,
    prefix: str,
    input_map: Mapping[str, Symbol | Node],
    control_inputs: Iterable[Node],
) -> Imported:
    copier, after = Copier(target), list(control_inputs)
    unused = [key for key, value in input_map.items() if not _map_input(copier, source, key, value)]
    mapped, remapped = set(copier.tensors), set(copier.controls)
    found: dict[str, Symbol | Node] = {}
    with target.transaction(), target.scope(prefix):
        for node in source.ordered():
            # An op that follows another imported op already waits for `after` through it.
            inherits = any(each not in mapped for each in node.inputs) or any(
                each not in remapped for each in node.control_inputs
            )
            found[node.name] = copier.copy(node, node.name, () if inherits else after)
            found.update((output.name, copier.tensors[output]) for output in node.outputs)
        target.library.update(source.library)
    return Imported(found, unused)


def _map_input(copier: Copier, source: Graph, key: str, value: Symbol | Node) -> bool:
    """Set one stand-in; false if the saved graph has nothing of that name."""
    is_control = key.startswith("^")
    if not isinstance(value, Node if is_control else Symbol) or is_control == (":" in key):
        raise ValueError(f"cannot map {key!r} to {value!r}: map 'op:0' to a tensor, '^op' to an op")
    if value.graph is not copier.target:
        raise ValueError(f"{value.name}, mapped for {key!r}, belongs to another graph")
    if key.removeprefix("^") not in source:
        return False
    old = source[key.removeprefix("^")]
    if isinstance(value, Node):
        copier.controls[old] = value
    elif old.dtype == value.dtype and is_compatible(old.spec.shape, value.spec.shape):
        copier.tensors[old] = value
    else:
        raise ValueError(f"cannot map {key} ({old.spec}) to {value.name} ({value.spec})")
    return True


def extend_graph(target: Graph, source: Graph) -> None:
    """Add the ops of `source` that `target` lacks. Those that it has must be the same there."""
    copier = Copier(target)
    with target.transaction(), target.scope("/"):
        for node in source.ordered():
            if node.name not in target:
                copier.copy(node, node.name)
            elif _outline(node) == _outline(target[node.name]):
                copier.stand_in(node, target[node.name])
            else:
                raise ValueError(f"the graph already has a different op named {node.name!r}")
        target.library.update(source.library)


def _outline(node: Node) -> bytes:
    from ._saving import node_to_bytes

    return node_to_bytes(node)


def cut_function(
    graph: Graph,
    name: str,
    inputs: Sequence[Symbol | str],
    outputs: Sequence[Symbol | str],
    body: Iterable[Node] | None,
    output_names: Sequence[str] | None,
) -> Function:
    if not name:
        raise ValueError("a function needs a name")
    sources, results = ([graph.tensor(each) for each in group] for group in (inputs, outputs))
    names = [f"output{n}" for n in range(len(results))] if output_names is None else output_names
    if len(names) != len(results):
        raise ValueError(f"{name} has {len(results)} outputs but {len(names)} output names")
    for kind, listed in (("input", [each.name for each in sources]), ("output name", names)):
        if repeated := [each for each, count in Counter(listed).items() if count > 1]:
            raise ValueError(f"{kind} {repeated[0]} of {name} is repeated")
    if body is None:
        if shared := [each for each in sources if len(each.node.outputs) > 1]:
            raise ValueError(
                f"input {shared[0].name} of {name} is one of several outputs of its op, "
                "so the body must be listed"
            )
        body = graph.nodes
    members = set(body) - {each.node for each in sources if len(each.node.outputs) == 1}
    _check_closed(graph, name, members, sources, results)
    return copy_function(graph, name, sources, results, members, output_names=names)


def _check_closed(
    graph: Graph, name: str, body: set[Node], inputs: Sequence[Symbol], outputs: Sequence[Symbol]
) -> None:
    if foreign := [node for node in body if node.graph is not graph]:
        raise ValueError(f"{foreign[0].name}, in the body of {name}, belongs to another graph")
    given = {*inputs, *(output for node in body for output in node.outputs)}
    given_nodes = body | {each.node for each in inputs}
    for node in graph.ordered(body):
        if node.op is PLACEHOLDER:
            raise ValueError(f"placeholder {node.name} is in the body of {name}; make it an input")
        missing = [each for each in node.inputs if each not in given]
        missing += [each for each in node.control_inputs if each not in given_nodes]
        if missing:
            raise ValueError(
                f"{node.name} needs {missing[0].name}, which is neither an input of {name} "
                "nor in its body"
            )
    if strays := [each for each in outputs if each not in given]:
        raise ValueError(f"output {strays[0].name} is neither an input of {name} nor in its body")


def copy_function(
    graph: Graph,
    name: str,
    inputs: Sequence[Symbol],
    outputs: Sequence[Symbol],
    body: Collection[Node],
    *,
    output_names: Sequence[str] | None = None,
) -> Function:
    """A function of `body`, which must need nothing but `inputs`. Ops keep their names if free."""
    copier = Copier(Graph())
    used = set(output_names or ())
    reserved = {node.name for node in body} | {each.node.name for each in inputs}

    def claim(wanted: str) -> str:
        numbered = (f"{wanted}_{count}" for count in itertools.count())
        if wanted in used:
            wanted = next(each for each in numbered if each not in used and each not in reserved)
        used.add(wanted)
        return wanted

    for source in inputs:
        whole = len(source.node.outputs) == 1
        stem = source.node.name if whole else f"{source.node.name}_{source.index}"
        copier.tensors[source] = copier.target.add_input(
            source.spec, name=claim(stem), device=source.node.device
        )
        if source.node not in body:
            copier.controls[source.node] = copier.tensors[source].node
    for node in graph.ordered(body):
        copy = copier.copy(node, claim(node.name))
        if node.type == "call" and (linked := graph.linked_gradient(node.attrs["function"])):
            copy.attrs = {**node.attrs, "gradient": linked}
    parameters, results = ([copier.tensors[each] for each in group] for group in (inputs, outputs))
    return Function(name, copier.target, parameters, results, output_names=output_names)
