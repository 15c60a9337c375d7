"""Parallel devices: one call runs an op on every member of a group.

A parallel tensor is only a bundle of ordinary ones. Tapes and graphs see the components and their
requested devices, so gradients, tracing and the passes need no rules for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NoReturn

from .. import _ops
from .._core import (
    PARALLEL,
    DTypeError,
    Literal,
    Op,
    Packed,
    Tensor,
    TensorSpec,
    as_tensor,
    building,
    context,
    dispatch,
    graph_for,
    relax,
    resolve_device,
)
from .._graphs import EXTERNAL, PLACEHOLDER, Function, Symbol, TraceGraph, Variable, ancestors

_numbers = itertools.count()


class ParallelDevice:
    """A group of devices, which may repeat or be parallel themselves.

    With `asynchronous`, an eager op returns at once and each member runs it on its own thread.
    """

    def __init__(
        self, members: Iterable[str | ParallelDevice], *, asynchronous: bool = False
    ) -> None:
        if isinstance(members, str) or not (given := list(members)):
            raise ValueError(f"members is {members!r}; give a list of one or more devices")
        self.members = tuple(
            each if isinstance(each, ParallelDevice) else resolve_device(each) for each in given
        )
        self.name = f"{PARALLEL}:{next(_numbers)}"
        self._asynchronous = asynchronous

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<ParallelDevice {self.name} of {', '.join(map(str, self.members))}>"

    def pack(self, components: Iterable[Any]) -> Tensor:
        """One tensor for each member, as a tensor on this device. Each moves to its member."""
        values = [x.read() if isinstance(x, Variable) else as_tensor(x) for x in components]
        self._check_count(len(values), "pack got")
        for value, member in zip(values, self.members, strict=True):
            if (isinstance(value, Packed) or isinstance(member, ParallelDevice)) and (
                value.device != str(member)
            ):
                raise ValueError(
                    f"the component for {member} of {self} cannot be a tensor on {value.device}; "
                    "give one plain tensor for a device, and one of its own for a parallel device"
                )
        with self._running(values):
            pairs = zip(values, self.members, strict=True)
            return self._assemble([x if isinstance(x, Packed) else _put(x, at) for x, at in pairs])

    def unpack(self, packed: Any, *, count: int | None = None) -> list[Tensor]:
        """The components in order, each on its member. `count` is how many the caller expects."""
        if not isinstance(packed, ParallelTensor) or packed.group is not self:
            where = getattr(packed, "device", "the host")
            raise ValueError(f"{self} cannot unpack a value on {where}; only one that it holds")
        if count is not None:
            self._check_count(count, "unpack expects")
        return list(packed.parts)

    def broadcast(self, value: Any) -> Tensor:
        """A plain tensor on every member. Its gradient is the sum over the members."""
        value = as_tensor(value)
        return self.pack(
            member.broadcast(value) if isinstance(member, ParallelDevice) else value
            for member in self.members
        )

    def shard(self, value: Any, axis: int = 0) -> Tensor:
        """A plain tensor cut into equal parts along `axis`, one for each member."""
        pairs = zip(_ops.split(value, len(self.members), axis), self.members, strict=True)
        return self.pack(x if isinstance(at, str) else at.shard(x, axis) for x, at in pairs)

    def _check_count(self, count: int, what: str) -> None:
        if count != len(self.members):
            raise ValueError(f"{self} has {len(self.members)} members, but {what} {count} tensors")

    @contextmanager
    def _running(self, values: Sequence[Tensor]) -> Iterator[None]:
        """Sends all members' ops to one graph, if a value is in one, or else to their queues."""
        before = context.runner
        if self._asynchronous:
            from ._queues import enqueue

            context.runner = enqueue
        try:
            with building(graph_for(values), context.tapes):
                yield
        finally:
            context.runner = before

    def _assemble(self, parts: Sequence[Any]) -> Any:
        if all(part is None for part in parts):  # the gradient of what has none
            return None
        pairs = zip(parts, self.members, strict=True)
        return ParallelTensor(self, [x if x.device == str(at) else _put(x, at) for x, at in pairs])

    def _run(self, op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> list[Tensor]:
        for value in inputs:
            self._check_input(value, op.name)
        if op.name == "call" and _has_collective(attrs["function"]):
            outputs = attrs["function"].inline(inputs)  # op by op, so that the members meet
            return [x if x.device == self.name else self.broadcast(x) for x in outputs]
        if op.name == "all_reduce":
            from ._collectives import all_reduce

            return [all_reduce(inputs[0], **attrs)]
        results = []
        with self._running(inputs):
            for index, member in enumerate(self.members):
                own = [x.parts[index] if isinstance(x, Packed) else x for x in inputs]
                device = member if isinstance(member, str) else ""
                results.append(dispatch(op, own, attrs, device=device))
        return [ParallelTensor(self, parts) for parts in zip(*results, strict=True)]

    def _check_input(self, value: Tensor, what: str) -> None:
        if value.device != self.name and not _is_host_constant(value):
            raise ValueError(
                f"{what} on {self} got a {value.spec} tensor on {value.device}; "
                "put it on the parallel device with pack or broadcast"
            )


def _put(value: Tensor, member: Any) -> Tensor:
    return dispatch(_ops.IDENTITY, [value], {}, device=member)[0]


def _is_host_constant(value: Tensor) -> bool:
    """Whether it is a literal or, in a graph, made from literals alone."""
    if not isinstance(value, Symbol):
        return isinstance(value, Literal)
    captures = value.graph.captures if isinstance(value.graph, TraceGraph) else {}
    for node in ancestors([value.node]):
        if node.op is EXTERNAL or node.stateful:
            return False
        if node.op is PLACEHOLDER:
            outside = [source for source, inside in captures.items() if inside.node is node]
            if not outside or not _is_host_constant(outside[0]):
                return False
    return True


def _has_collective(function: Function) -> bool:
    return any(
        node.type == "all_reduce" or any(map(_has_collective, node.functions()))
        for node in function.body
    )


class ParallelTensor(Tensor, Packed):
    """One tensor on each member. Its shape is what the components' shapes have in common."""

    __slots__ = ("group", "parts")

    def __init__(self, group: ParallelDevice, parts: Sequence[Tensor]) -> None:
        if len(dtypes := {part.dtype.name for part in parts}) > 1:
            raise DTypeError(f"the components are {' and '.join(sorted(dtypes))}; cast them to one")
        self.group, self.parts, self.device = group, tuple(parts), group.name
        self.spec = TensorSpec(parts[0].dtype, reduce(relax, [part.spec.shape for part in parts]))

    @property
    def assemble(self) -> Any:
        return self.group._assemble

    def run_on_members(
        self, op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> list[Tensor]:
        return self.group._run(op, inputs, attrs)

    def numpy(self) -> NoReturn:
        raise NotImplementedError(f"a tensor on {self.device} has a value per member; unpack it")

    def to(self, device: Any) -> Tensor:
        if str(device) != self.device:
            raise NotImplementedError(f"nothing is copied from {self.device}; unpack the tensor")
        return self

    def __dlpack_device__(self) -> NoReturn:
        self.numpy()

    def _beside(self, value: Tensor) -> Tensor:
        if value.device == self.device:
            return value
        self.group._check_input(value, "an op")
        with self.group._running([self]):
            return self.group.broadcast(value)

    def __repr__(self) -> str:
        pairs = zip(self.group.members, self.parts, strict=True)
        return f"<{self.device} {', '.join(f'{member}: {part!r}' for member, part in pairs)}>"
