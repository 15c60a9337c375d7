"""Kernels bound to their arguments, as steps that a plan can replay and merge."""

from __future__ import annotations

import array
import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..jit._compiler import Kernel, address_of
from ._pool import MAX_TASKS, ROW_WORDS, SCRATCH_BYTES, private_memory, runner, thread_count

if TYPE_CHECKING:
    from ..jit._code import Code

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
    arguments: Sequence[Argument] = ()
    writes: np.ndarray | None = None  # all that it writes, if that is known

    def is_independent_of(self, other: _Launch) -> bool:
        return self._spares(other) and other._spares(self)

    def _spares(self, other: _Launch) -> bool:
        return self.writes is not None and not any(
            isinstance(each, np.ndarray) and np.may_share_memory(each, self.writes)
            for each in other.arguments
        )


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

    def then(self, later: NativeStep) -> NativeStep:
        """For one that needs this one's results, so that `merge` would look in vain."""
        return NativeStep([*self._launches, *later._launches])

    @staticmethod
    def merge(steps: Sequence[NativeStep]) -> NativeStep:
        """Launches that do not touch each other's results become one, with one wait at its end."""
        done: list[_Launch] = []
        group: list[_Launch] = []
        for each in (each for step in steps for each in step._launches):
            if not all(map(each.is_independent_of, group)):
                done += _together(group)
                group = []
            (group if each.row[3] else done).append(each)
        return NativeStep(done + _together(group))


def _emit_together(code: Code) -> None:
    """Its tasks are those of each row of a table in turn."""
    rows, first = code.integer(), code.variable(0)
    with code.loop(0, rows) as index:
        row = code.arguments + 1 + index * ROW_WORDS
        start = code.maximum(code.start - first.get(), 0)
        stop = code.minimum(code.stop - first.get(), row.load(2))
        with code.when(start < stop):
            code.run(row.load(0), code.at(row.load(1)), start, stop, code.scratch)
        first.add(row.load(2))


def _together(group: list[_Launch]) -> list[_Launch]:
    tasks, work = sum(each.row[2] for each in group), sum(each.work for each in group)
    if len(group) < 2 or tasks > MAX_TASKS or work > _WORK_BETWEEN_INTERRUPTS:
        return group
    words = array.array("q", [len(group), *(word for each in group for word in each.row)])
    row = (address_of((_emit_together,)), words.buffer_info()[0], tasks, True)
    return [_Launch(row, work, (words, group))]


def data_address(array: np.ndarray) -> int:
    """As C's `PyArray_DATA`, which NumPy's ABI fixes. `ctypes.data` takes several times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def _word(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return data_address(argument)
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return argument or 0


def launch(
    kernel: Kernel,
    arguments: Sequence[Argument],
    *,
    tasks: int,
    work: int,
    writes: np.ndarray | None = None,
    owned: object = None,
) -> NativeStep:
    """A step that runs the kernel's tasks. Arrays are passed by address, and None as 0.

    If the one argument that it `writes` is named, it may run beside other such steps. `owned` keeps
    alive the arrays that it reaches through a table of addresses.
    """
    words = array.array("q", [it if type(it) is int else _word(it) for it in arguments])
    is_shared = 1 < tasks <= MAX_TASKS and work >= _WORK_WORTH_SHARING and thread_count() > 1
    row = (address_of(kernel), words.buffer_info()[0], tasks, is_shared)
    return NativeStep([_Launch(row, work, (words, owned), arguments, writes)])
