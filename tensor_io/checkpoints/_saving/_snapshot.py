"""A quick copy of a state's tensors, so that training can go on while they are uploaded."""

import math
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ....cache._base import Workers
from .._loading import as_array, describe_tensor
from ._shard_writer import OutputShard, checked_slot, planned_shards

_TASK_BYTES = 2**24
_MAX_THREADS = 8
_ALIGNMENT = 64

_Copy = tuple[np.ndarray, np.ndarray]  # to, from


class Snapshots:
    """Each overwrites the one before, since fresh memory costs more to touch than to fill."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._workers = Workers(min(_MAX_THREADS, os.cpu_count() or 1))

    def take(self, tensors: Mapping[str, Any]) -> OutputShard:
        slots = [checked_slot(name, *describe_tensor(value)) for name, value in tensors.items()]
        sizes = [slot.nbytes + -slot.nbytes % _ALIGNMENT for slot in slots]
        # Ctrl-C may leave threads copying, so the memory is kept only after a whole copy.
        memory, self._memory = self._memory, np.empty(0, np.uint8)
        if len(memory) < sum(sizes):
            del memory
            memory = _allocate(sum(sizes))
        copies, at = {}, 0
        for slot, size in zip(slots, sizes, strict=True):
            copies[slot.name] = np.ndarray(slot.shape, slot.dtype, memory, at)
            at += size
        pairs = ((copies[name], as_array(value)) for name, value in tensors.items())
        for _ in self._workers.map(_copy, _tasks(pairs)):
            pass
        self._memory = memory
        fetch = lambda names: (copies[name] for name in names)  # noqa: E731
        return next(planned_shards(slots, fetch, max_bytes=math.inf))


def _allocate(size: int) -> np.ndarray:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _tasks(pairs: Iterator[_Copy]) -> Iterator[list[_Copy]]:
    """Large tensors are divided by rows, and small ones grouped."""
    task, filled = [], 0
    for target, source in pairs:
        parts = [(target, source)]
        if target.nbytes > _TASK_BYTES:
            rows = max(1, len(target) * _TASK_BYTES // target.nbytes)
            parts = [(target[at:][:rows], source[at:][:rows]) for at in range(0, len(target), rows)]
        for part in parts:
            task.append(part)
            if (filled := filled + part[0].nbytes) >= _TASK_BYTES // 2:
                yield task
                task, filled = [], 0
    yield task


def _copy(task: list[_Copy]) -> None:
    for target, source in task:
        np.copyto(target, source)
