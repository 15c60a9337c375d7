"""Copies to a GPU, through a fixed number of pinned buffers.

A GPU reads only pinned memory at full speed, and faster than one core can fill it. So several
threads fill buffers while the GPU drains others.
"""

import os
import queue
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...cache._base import Workers
from ._driver import Gpu

BUFFER_BYTES = 8 * 2**20
BUFFER_COUNT = 16
_MAX_THREADS = 12


class _Slot:
    buffer: np.ndarray | None = None  # pinned on first use
    wait_until_drained: Callable[[], None] | None = None


def upload(gpu: Gpu, array: np.ndarray, pointer: int, *, owner: Any) -> None:
    """Queue a copy of `array`, in row-major order, to `pointer`. It may be changed on return.

    `owner` keeps the target's memory, which a thread may still write to after an interruption.
    """
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    slots = _slots(gpu)

    def send(start: int, owner: Any = owner) -> None:
        part, slot = data[start : start + BUFFER_BYTES], slots.get()
        try:
            if slot.buffer is None:
                slot.buffer = gpu.pinned_buffer(BUFFER_BYTES)
            if slot.wait_until_drained:
                slot.wait_until_drained()
            slot.buffer[: part.size] = part
            gpu.copy(pointer + start, slot.buffer.ctypes.data, part.size)
            slot.wait_until_drained = gpu.mark()
        finally:
            slots.put(slot)

    starts = range(0, data.size, BUFFER_BYTES)
    list(_workers().map(send, starts) if len(starts) > 1 else map(send, starts))


@cache
def _slots(gpu: Gpu) -> "queue.SimpleQueue[_Slot]":
    """Taken in turn, so the next one is the likeliest to be drained."""
    slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
    for _ in range(BUFFER_COUNT):
        slots.put(_Slot())
    return slots


@cache
def _workers() -> Workers:
    return Workers(min(_MAX_THREADS, os.cpu_count() or 1))
