"""The parts of a graph: a node is one use of an op, and a symbol is one of its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._core import (
    CPU,
    GraphTensor,
    Op,
    Tensor,
    TensorSpec,
    as_shape,
    choose_device,
    no_gradient,
    register_op,
    resolve_device,
    sharpen,
)
from .._ops import move

if TYPE_CHECKING:
    from ._graph import Graph
    from ._subgraphs import Function


def _unfed(**_: Any) -> NoReturn:
    raise ValueError("a placeholder has no value until it is fed")


PLACEHOLDER = register_op(
    Op(
        "placeholder",
        _unfed,
        shape=lambda *, dtype, shape: shape,
        dtype=lambda *, dtype, shape: dtype,
        gradient=no_gradient,
        inputs=(),
    )
)


def _source(name: str) -> Op:
    return Op(
        name,
        lambda *, value: np.asarray(value),
        shape=lambda *, value: value.shape,
        dtype=lambda *, value: value.dtype,
        gradient=no_gradient,
        inputs=(),
    )


CONSTANT = register_op(_source("constant"))  # holds an array that never changes
EXTERNAL = register_op(_source("external"))  # refers to a tensor, which is never copied or folded

# A copy from its input's device to its own. Partitioning adds it; gradients find their way back.
TRANSFER = register_op(
    Op(
        "transfer",
        lambda x, **_: x,
        gradient=lambda call, upstream: [upstream],
        inputs=("x",),
        any_rank=True,
        any_device=True,
    )
)


class Symbol(GraphTensor):
    """A tensor in a graph: output `index` of `node`. It has values only while the graph runs."""

    __slots__ = ("_readers", "index", "node")

    def __init__(self, node: Node, index: int, spec: TensorSpec) -> None:
        self.node = node
        self.index = index
        self.spec = spec
        self.device = CPU  # as far as is known now: see `Node.place`
        self._readers: dict[tuple[Node, int], None] = {}

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    @property
    def graph(self) -> Graph:
        return self.node.graph

    @property
    def consumers(self) -> list[tuple[Node, int]]:
        """Each node that reads this tensor, with the position at which it does."""
        return list(self._readers)

    def set_shape(self, shape: Sequence[int | None] | None) -> None:
        """Add to what is known of the shape; None stands for an unknown size."""
        given = None if shape is None else as_shape(shape, open_sizes=True)
        try:
            self.spec = TensorSpec(self.dtype, sharpen(self.spec.shape, given))
        except ValueError as error:
            raise ValueError(f"cannot set the shape of {self.name}: {error}") from None

    def numpy(self) -> NoReturn:
        raise TypeError(
            f"{self.name} is part of a graph and has no values yet; fetch it from a Session, "
            "and branch or loop on it with cond or while_loop"
        )

    def to(self, device: str) -> Tensor:
        # Always an op, because the graph may yet be run with its inputs elsewhere.
        return move(self, resolve_device(device))

    def __repr__(self) -> str:
        return f"<Symbol {self.name} {self.spec}>"


class Node:
    """One use of an op in a graph.

    It reads `inputs`, which are other nodes' outputs, and also waits for `control_inputs`.
    """

    __slots__ = (
        "_device",
        "attrs",
        "control_inputs",
        "control_outputs",
        "graph",
        "inputs",
        "name",
        "op",
        "outputs",
        "revision",
    )

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: Op,
        attrs: Mapping[str, Any],
        specs: Sequence[TensorSpec],
        device: str,
    ) -> None:
        self.graph = graph
        self.name = name
        self.op = op
        self.attrs = attrs
        self._device = device
        self.inputs: tuple[Symbol, ...] = ()
        self.outputs = tuple(Symbol(self, index, spec) for index, spec in enumerate(specs))
        self.control_inputs: list[Node] = []
        self.control_outputs: list[Node] = []
        self.revision = 0  # the graph's revision when this node was last edited

    @property
    def type(self) -> str:
        return self.op.name

    @property
    def device(self) -> str:
        """The requested device; "" leaves the choice to the engine."""
        return self._device

    @device.setter
    def device(self, device: str) -> None:
        self._device = device and resolve_device(device)
        self.place()
        self.graph.note_edit(self)

    def place(self) -> str:
        """Work out from its inputs where this op will run, and where its outputs will lie."""
        op = self.op
        if op is EXTERNAL:
            device = self.attrs["value"].device
        else:
            device = choose_device(op, self.inputs, self._device)
        follows = op.view and not self._device
        for output in self.outputs:
            output.device = self.inputs[output.index].device if follows else device
        return device

    @property
    def stateful(self) -> bool:
        op = self.op
        return op.stateful or bool(op.writes) or any(f.stateful for f in self.functions())

    def functions(self) -> Iterator[Function]:
        """The subgraphs among the attributes."""
        return (value for value in self.attrs.values() if isinstance(value, Subgraph))  # pyright: ignore[reportReturnType]

    def written_inputs(self) -> Sequence[Symbol]:
        """The inputs that running this node may change in place."""
        if any(function.writes for function in self.functions()):
            return self.inputs
        return [self.inputs[index] for index in self.op.writes]

    def attr(self, name: str) -> Any:
        if name not in self.attrs:
            raise ValueError(f"{self.name} has no attribute {name!r}; it has {sorted(self.attrs)}")
        return self.attrs[name]

    def output(self, index: int) -> Symbol:
        if not 0 <= index < len(self.outputs):
            raise IndexError(f"{self.name} has {len(self.outputs)} outputs, so no output {index}")
        return self.outputs[index]

    def input_list(self, name: str) -> list[Symbol]:
        """The inputs that the op's definition calls `name`."""
        return self._named("input", self.op.inputs, self.inputs, name)

    def output_list(self, name: str) -> list[Symbol]:
        """The outputs that the op's definition calls `name`."""
        return self._named("output", self.op.outputs, self.outputs, name)

    def _named(
        self, kind: str, declared: Sequence[str], symbols: Sequence[Symbol], name: str
    ) -> list[Symbol]:
        start = 0
        for entry in declared:
            count = len(symbols) - len(declared) + 1 if entry.startswith("*") else 1
            if entry.removeprefix("*") == name:
                return list(symbols[start : start + count])
            start += count
        raise ValueError(f"{self.name} has no {kind} named {name!r}; it has {list(declared)}")

    def connect(self, inputs: Sequence[Symbol]) -> None:
        """Replace the inputs, unchecked, keeping the consumer lists in step."""
        for position, source in enumerate(self.inputs):
            del source._readers[self, position]
        self.inputs = tuple(inputs)
        for position, source in enumerate(self.inputs):
            source._readers[self, position] = None

    def __repr__(self) -> str:
        return f"<Node {self.name} {self.type}>"


class Subgraph:
    """What marks an attribute as a function, for the modules that `Function` is built on."""

    __slots__ = ()


def base_of(symbol: Symbol) -> Symbol:
    """The tensor whose memory `symbol` may be a view of."""
    while symbol.node.op.view:
        symbol = symbol.node.inputs[symbol.index]
    return symbol
