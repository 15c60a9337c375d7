"""Kernels bound to their arguments, as steps that a plan can replay and merge."""

import array
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ._compiler import Kernel, address_of
from ._pool import ROW_WORDS, SCRATCH_BYTES, private_memory, runner, thread_count

Argument = np.ndarray | int | float | None

# Work is counted in multiply-adds, or elements touched.
_WORK_WORTH_SHARING = 2**15
_WORK_BETWEEN_INTERRUPTS = 2**32  # Python sees Ctrl-C only between native calls


class _ThreadScratch(threading.local):
    def __init__(self) -> None:
        self.memory, self.address = private_memory(SCRATCH_BYTES)


_scratch = _ThreadScratch()


class _Launch(NamedTuple):
    row: tuple[int, int, int, bool]  # of the pool's table
    work: int
    owned: object  # whatever the row's addresses point into


class NativeStep:
    """Launches that run in order: in one native call, unless that would take too long."""

    __slots__ = ("_calls", "_launches", "_run", "_table")

    def __init__(self, launches: Sequence[_Launch]) -> None:
        self._launches, self._run = launches, runner()
        self._table = array.array("q", [word for each in launches for word in each.row])
        start = stop = self._table.buffer_info()[0]
        self._calls: list[tuple[int, int]] = []
        work = 0
        for each in launches:
            if work > _WORK_BETWEEN_INTERRUPTS:
                self._calls.append((start, stop))
                start, work = stop, 0
            stop, work = stop + 8 * ROW_WORDS, work + each.work
        self._calls.append((start, stop))

    def __call__(self) -> None:
        for start, stop in self._calls:
            self._run(start, stop, _scratch.address)

    @staticmethod
    def merge(steps: Sequence["NativeStep"]) -> "NativeStep":
        return NativeStep([each for step in steps for each in step._launches])


def _word(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return argument or 0


def launch(kernel: Kernel, arguments: Sequence[Argument], *, tasks: int, work: int) -> NativeStep:
    """A step that runs the kernel's tasks. Arrays are passed by address, and None as 0."""
    words = array.array("q", map(_word, arguments))
    is_shared = tasks > 1 and work >= _WORK_WORTH_SHARING and thread_count() > 1
    row = (address_of(kernel), words.buffer_info()[0], tasks, is_shared)
    return NativeStep([_Launch(row, work, (words, arguments))])
