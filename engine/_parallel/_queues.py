"""Asynchronous ops: each device has a thread that runs its ops in the order they were called.

An op waits only for ops that were called before it, so the threads cannot wait in a circle.
"""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._core import (
    Array,
    EagerTensor,
    Literal,
    Op,
    Tensor,
    TensorSpec,
    choose_device,
    is_static,
    run_now,
)
from .._graphs import Subgraph

_queues: dict[str, ThreadPoolExecutor] = {}


class PendingTensor(EagerTensor):
    """A result that may not be ready. Reading it waits, and raises if its op failed."""

    __slots__ = ("_future", "_index")

    def __init__(
        self, future: Future[list[Tensor]], index: int, spec: TensorSpec, device: str
    ) -> None:
        self._future, self._index = future, index
        self.spec, self.device = spec, device

    @property
    def array(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._future.result()[self._index]._storage()


def enqueue(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], requested: str
) -> list[Tensor]:
    """The op's results, pending unless it has effects or shapes that only running can tell."""
    specs = op.infer([value.spec for value in inputs], attrs)
    if op.stateful or op.writes or any(isinstance(each, Subgraph) for each in attrs.values()):
        wait_for_queues()
    elif (
        all(is_static(spec.shape) for spec in specs)
        and not (op.view and op.multiple)
        and (requested or not all(type(value) is Literal for value in inputs))
    ):
        device = choose_device(op, inputs, requested)
        if device not in _queues:
            _queues.setdefault(device, ThreadPoolExecutor(1, f"millpond-{device}"))
        future = _queues[device].submit(run_now, op, inputs, attrs, device)
        return [PendingTensor(future, index, spec, device) for index, spec in enumerate(specs)]
    return run_now(op, inputs, attrs, requested)


def wait_for_queues() -> None:
    for marker in [queue.submit(bool) for queue in list(_queues.values())]:
        marker.result()


# A child has none of the threads, so nothing may be pending when it is made.
os.register_at_fork(before=wait_for_queues, after_in_child=_queues.clear)
