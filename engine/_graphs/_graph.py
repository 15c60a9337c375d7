"""A graph: named nodes, and the ways to add to it and edit it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._core import (
    Literal,
    NotFoundError,
    Op,
    Tensor,
    TensorSpec,
    Weight,
    as_array,
    as_dtype,
    as_shape,
    as_tensor,
    context,
    get_op,
    is_compatible,
    resolve_device,
)
from ._node import CONSTANT, EXTERNAL, PLACEHOLDER, Node, Symbol
from ._scopes import Scopes
from ._subgraphs import Function, Library
from ._variables import VARIABLE, Variable

_VALID_NAME = re.compile(r"[^\s:^]+")


class Graph:
    """Ops recorded to run later. Any op called on one of its tensors is added to it.

    Inside `with graph:`, so are ops that have no such input.
    """

    def __init__(self) -> None:
        self.library = Library()
        self.revision = 0  # counts edits to existing nodes
        self._nodes: dict[str, Node] = {}
        self._name_counts: dict[str, int] = {}
        self._scopes = Scopes()
        self.prefix = ""  # of the names given in the current scope
        self._device = ""
        self._controls: tuple[Node, ...] = ()
        self._entered: list[Graph | None] = []

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    @property
    def node_count(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: str) -> bool:
        try:
            self[name]
        except LookupError:
            return False
        return True

    def __getitem__(self, name: str) -> Any:
        """The tensor "op:index", or the node "op"."""
        node_name, colon, index = name.partition(":")
        if node_name not in self._nodes or (colon and not index.isdecimal()):
            raise NotFoundError(f"the graph has no {'tensor' if colon else 'op'} named {name!r}")
        node = self._nodes[node_name]
        return node.output(int(index)) if colon else node

    def tensor(self, given: Symbol | str) -> Symbol:
        """One of this graph's tensors, or the one with that name."""
        found = self[given] if isinstance(given, str) else given
        if not isinstance(found, Symbol):
            hint = f"; its first output is '{found.name}:0'" if isinstance(found, Node) else ""
            raise ValueError(f"{found!r} is not a tensor of a graph{hint}")
        self._own(found.node)
        return found

    def __enter__(self) -> Graph:
        self._entered.append(context.graph)
        context.graph = self
        return self

    def __exit__(self, *_: object) -> None:
        context.graph = self._entered.pop()

    def __repr__(self) -> str:
        return f"<Graph of {self.node_count} ops>"

    def placeholder(
        self, dtype: Any, shape: Sequence[int | None] | None = None, *, name: str | None = None
    ) -> Symbol:
        """An input to be fed. None is an unknown size or, as the whole shape, an unknown rank."""
        sizes = None if shape is None else as_shape(shape, open_sizes=True)
        return self.add_input(TensorSpec(as_dtype(dtype), sizes), name=name)

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None) -> Symbol:
        """A copy of `value`. A `Weight` is not copied: it is loaded when the graph runs."""
        if isinstance(value, Weight) and dtype is None:
            return self.add_op(EXTERNAL, attrs={"value": value}, name=name).outputs[0]
        array = as_array(value, dtype).copy()
        array.flags.writeable = False
        return self.add_op(CONSTANT, attrs={"value": array}, name=name).outputs[0]

    def variable(
        self, dtype: Any, shape: Sequence[int | None] | None = None, *, name: str | None = None
    ) -> Variable:
        """A handle to a value that each session keeps between runs."""
        sizes = None if shape is None else as_shape(shape, open_sizes=True)
        node = self.add_op(VARIABLE, attrs={"dtype": as_dtype(dtype), "shape": sizes}, name=name)
        return Variable(node.outputs[0])

    def add_input(self, spec: TensorSpec, *, name: str | None = None, device: str = "") -> Symbol:
        return self.add_op(PLACEHOLDER, attrs=spec._asdict(), name=name, device=device).outputs[0]

    def add_op(
        self,
        op: Op | str,
        inputs: Sequence[Any] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        device: str = "",
        control_inputs: Iterable[Node] = (),
    ) -> Node:
        """Add one node, with no type promotion. A refused op leaves the graph as it was."""
        op, attrs = get_op(op), attrs or {}
        tensors = [as_tensor(value) for value in inputs]
        for value in tensors:
            self._check_input(value)
        controls = [self._own(node) for node in (*self._controls, *control_inputs)]
        specs = op.infer([value.spec for value in tensors], attrs)
        device = resolve_device(device) if device else self._device
        if name is not None:
            if not _VALID_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name an op: use no spaces, ':' or '^'")
            if self.prefix + name in self._nodes:
                raise ValueError(f"the graph already has an op named {self.prefix + name!r}")
        sources = [self.capture(value) for value in tensors]
        full_name = self.unique_name(op.name) if name is None else self.prefix + name
        node = self._nodes[full_name] = Node(self, full_name, op, attrs, specs, device)
        node.connect(sources)
        node.place()
        for control in dict.fromkeys(controls):
            node.control_inputs.append(control)
            control.control_outputs.append(node)
        if "/" in full_name:
            self._scopes.add_those_of(full_name)
        return node

    def capture(self, value: Tensor) -> Symbol:
        """This graph's tensor for `value`."""
        self._check_input(value)
        return value if isinstance(value, Symbol) else self.constant(value)

    def _check_input(self, value: Tensor) -> None:
        if isinstance(value, Symbol):
            self._own(value.node)
        elif not isinstance(value, Literal | Weight):
            raise ValueError(
                f"an eager tensor ({value.spec}) cannot be an input in a graph; "
                "wrap it in graph.constant, or feed it to a placeholder"
            )

    def _own(self, node: Node) -> Node:
        if node.graph is not self:
            raise ValueError(f"{node.name} belongs to another graph")
        if self._nodes.get(node.name) is not node:
            raise ValueError(f"{node.name} has been removed from the graph")
        return node

    def linked_gradient(self, function: Function) -> Function | None:
        """The gradient that the library gives `function` in this graph, if any."""
        return self.library.gradient_of(function)

    def is_taken(self, name: str) -> bool:
        """Whether any op has this full name or lives under it."""
        return name in self._nodes or name in self._scopes

    def unique_name(self, stem: str) -> str:
        """A full name, in the current scope, that no op has or lives under."""
        name = stem = self.prefix + stem
        count = self._name_counts.get(stem, 0)
        if count:
            name = f"{stem}_{count}"
        while name in self._nodes or name in self._scopes:
            count += 1
            name = f"{stem}_{count}"
        self._name_counts[stem] = count
        return name

    @contextmanager
    def scope(
        self,
        name: str = "",
        *,
        device: str | None = None,
        after: Iterable[Node | Symbol] = (),
    ) -> Iterator[Graph]:
        """Give the ops made inside a name prefix, a requested device or control dependencies.

        A name that starts with "/" ignores the enclosing scopes.
        """
        if name and not _VALID_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot name a scope: use no spaces, ':' or '^'")
        before = self.prefix, self._device, self._controls
        controls = [self._own(each.node if isinstance(each, Symbol) else each) for each in after]
        if device is not None:
            self._device = device and resolve_device(device)
        if name:
            path = name[1:] if name.startswith("/") else self.prefix + name
            self.prefix = path and path.rstrip("/") + "/"
        self._controls += tuple(controls)
        try:
            with self:
                yield self
        finally:
            self.prefix, self._device, self._controls = before

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """If the code inside raises, remove the ops that it added."""
        count, scopes = len(self._nodes), len(self._scopes)
        try:
            yield
        except BaseException:
            self.remove(self.nodes[count:])
            self._scopes.keep_first(scopes)
            raise

    def add_control_edge(self, first: Node, then: Node) -> None:
        """Make `then` wait for `first`, with no data passing between them."""
        self._refuse_cycle(self._own(first), self._own(then))
        if first not in then.control_inputs:
            then.control_inputs.append(first)
            first.control_outputs.append(then)
        self.note_edit(then)

    def update_edge(self, source: Symbol, node: Node, position: int) -> None:
        """Make input `position` of `node` read `source`."""
        if not 0 <= position < len(self._own(node).inputs):
            raise IndexError(f"{node.name} has {len(node.inputs)} inputs, so no input {position}")
        old = node.inputs[position]
        if old.dtype != source.dtype or not is_compatible(old.spec.shape, source.spec.shape):
            raise ValueError(
                f"input {position} of {node.name} is {old.spec}, but {source.name} is {source.spec}"
            )
        self._refuse_cycle(self._own(source.node), node)
        node.connect([*node.inputs[:position], source, *node.inputs[position + 1 :]])
        self.note_edit(node)

    def remove(self, nodes: Iterable[Node]) -> None:
        """Delete nodes whose outputs no remaining node reads."""
        doomed = dict.fromkeys(map(self._own, nodes))
        for node in doomed:
            for reader, _ in (each for output in node.outputs for each in output.consumers):
                if reader not in doomed:
                    raise ValueError(f"cannot remove {node.name}: {reader.name} reads it")
        for node in doomed:
            node.connect(())
            for first in node.control_inputs:
                first.control_outputs.remove(node)
            for then in node.control_outputs:
                then.control_inputs.remove(node)
                self.note_edit(then)
            del self._nodes[node.name]
            self.note_edit(node)

    def note_edit(self, node: Node) -> None:
        self.revision += 1
        node.revision = self.revision

    def _refuse_cycle(self, first: Node, then: Node) -> None:
        if then in ancestors([first]):
            raise ValueError(f"{first.name} depends on {then.name}, so that edge would be a cycle")

    def ordered(self, wanted: Iterable[Node] | None = None) -> list[Node]:
        """The nodes (or those `wanted`) in the order they were made, but each after its inputs."""
        members = set(self._nodes.values() if wanted is None else wanted)
        order: list[Node] = []
        for start in self._nodes.values():
            stack = [start]
            while stack:
                node = stack[-1]
                if node not in members:
                    stack.pop()
                elif waiting := [each for each in _predecessors(node) if each in members]:
                    stack += reversed(waiting)
                else:
                    members.remove(node)
                    order.append(stack.pop())
        return order

    @staticmethod
    def from_bytes(data: bytes) -> Graph:
        graph = Graph()
        graph.import_bytes(data)
        return graph

    # The rest need tools that are built on Graph. `_methods.py` binds them.

    def to_bytes(self) -> bytes:
        """The saved form, with the function library."""
        raise NotImplementedError

    def import_bytes(
        self,
        data: bytes,
        *,
        prefix: str = "",
        input_map: Mapping[str, Symbol | Node] | None = None,
        control_inputs: Iterable[Node] = (),
    ) -> Imported:
        """Add the ops of a saved graph to this one.

        `input_map` sends readers of a saved tensor ("op:0") or control source ("^op") to one that
        is already here. Every imported op waits for `control_inputs`.
        """
        raise NotImplementedError

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        raise NotImplementedError

    def __str__(self) -> str: ...


class Imported:
    """The result of an import. Index it with a name from the saved graph."""

    def __init__(self, found: Mapping[str, Symbol | Node], unused_mappings: list[str]) -> None:
        self._found = found
        self.unused_mappings = unused_mappings  # keys of `input_map` that the saved graph lacks

    def __getitem__(self, name: str) -> Any:
        """A tensor (the mapped one, if it was mapped) or the new copy of an op."""
        if name not in self._found:
            raise NotFoundError(f"the imported graph has nothing named {name!r}")
        return self._found[name]


def _predecessors(node: Node) -> list[Node]:
    return [source.node for source in node.inputs] + node.control_inputs


def ancestors(nodes: Iterable[Node], *, stop_at: Iterable[Symbol] = ()) -> set[Node]:
    """`nodes` and all that they depend on, not looking behind the tensors in `stop_at`."""
    given = set(stop_at)
    supplied = {symbol.node for symbol in given if len(symbol.node.outputs) == 1}
    found = set(nodes)
    stack = list(found)
    while stack:
        node = stack.pop()
        sources = [source.node for source in node.inputs if source not in given]
        for each in sources + [each for each in node.control_inputs if each not in supplied]:
            if each not in found:
                found.add(each)
                stack.append(each)
    return found
