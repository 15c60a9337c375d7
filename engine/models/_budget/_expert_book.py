"""What the expert cache knows of each expert, and a kernel that keeps it for a decode step.

The products of a layer leave the processor's caches cold, so Python between them is slow: a
quarter of a step. The kernel does the usual case alone, in which only pages come and go.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ....cache._base import THIS_THREAD, PageList, can_drop_together
from ...kernels.cpu._threads._launch import launch
from ._expert import Expert

if TYPE_CHECKING:
    from ...kernels.cpu.jit._code import Code
    from ...kernels.cpu.jit._values import Pointer, Value

ROOM, HELD_BYTES, MISSED_BYTES, _IS_DONE = range(4)  # in `totals`


def _floats(values: Sequence[float]) -> memoryview[float]:
    return np.array(values, np.float64).data.cast("B").cast("d")


class Book:
    """Columns with an entry for each expert. Views of memory are quicker to index than arrays."""

    def __init__(self, experts: Sequence[Expert], costs: Sequence[float]) -> None:
        count, self._width = len(experts), max(len(expert.pieces) for expert in experts)
        self.costs = _floats(costs)  # of a miss
        self.sizes = np.array([expert.size for expert in experts], np.int64).data
        self.is_held = np.zeros(count, np.int64).data  # from before it is read until its release
        self.worths = _floats([0] * count)
        self.ranks = _floats([math.inf] * count)  # the worth of each that may be evicted
        self.use_worth = _floats([1])
        self.totals = np.zeros(4, np.int64).data
        self._ranges = np.zeros((count, self._width, 2), np.int64)
        self._range_counts = np.zeros(count, np.int64)

    def set_pages(self, number: int, pages: PageList | None) -> None:
        """The mappings of an expert that is ready for good. The kernel leaves any other alone."""
        spans = [each.span for each in pages.members] if pages else []
        if spans:
            self._ranges[number, : len(spans)] = spans
        self._range_counts[number] = len(spans)

    def bind(self, first: int, choices: np.ndarray) -> Callable[[], int]:
        """A call that counts these uses, holds their experts and drops others to make room.

        If that would take more than moving pages, it changes nothing and returns 0.
        """
        count = len(self.sizes)
        columns = self.costs, self.worths, self.ranks, self.use_worth
        columns += self.sizes, self.is_held, self.totals
        arguments = [first, choices.size, count, self._width, choices, *map(np.asarray, columns)]
        spare = np.empty(count * (1 + 2 * self._width), np.int64)
        arguments += [self._ranges, self._range_counts, spare]
        kernel = _emit_admission, can_drop_together()
        step, totals = launch(kernel, arguments, tasks=1, work=count), self.totals

        def admit() -> int:
            step()
            return totals[_IS_DONE]

        return admit


def _emit_admission(code: Code, drops_together: bool) -> None:
    (first, pairs, count, width), choices = code.integers(4), code.pointer("int64")
    costs, worths, ranks, use_worth = (code.pointer("float64") for _ in range(4))
    sizes, is_held, totals, ranges, range_counts, victims = (
        code.pointer("int64") for _ in range(6)
    )
    never = code.as_real(code.value(0x7FF << 52), "float64")  # infinity
    can_do, new_bytes, freed_bytes, evicted = (code.variable(it) for it in (1, 0, 0, 0))
    with code.loop(0, pairs) as pair:
        number = first + choices.load(pair)
        is_first_use = code.variable(1)
        with code.loop(0, pair) as earlier, code.when(choices.load(earlier).equals(number - first)):
            is_first_use.set(0)
        new_bytes.add(sizes.load(number) * (1 - is_held.load(number)) * is_first_use.get())
        can_do.set(code.minimum(can_do.get(), range_counts.load(number)))
        ranks.store(number, never)
    excess = totals.load(HELD_BYTES) + new_bytes.get() - totals.load(ROOM)
    with code.repeat(lambda: (can_do.get() > 0) & (freed_bytes.get() < excess)):
        victim = _lowest(code, ranks, count)
        with code.either((ranks.load(victim) < never) & (range_counts.load(victim) > 0)) as cases:
            with cases[0]:
                ranks.store(victim, never)
                victims.store(evicted.get(), victim)
                evicted.add(1)
                freed_bytes.add(sizes.load(victim))
            with cases[1]:
                can_do.set(0)
    with code.when(can_do.get() > 0):
        dropped, words = victims + count, code.variable(0)
        with code.loop(0, evicted.get()) as index:
            is_held.store(victim := victims.load(index), code.value(0))
            with code.loop(0, 2 * range_counts.load(victim)) as word:
                dropped.store(words.get(), ranges.load(2 * width * victim + word))
                words.add(1)
        _drop(code, dropped, words.get() // 2, drops_together)
        with code.loop(0, pairs) as pair:
            is_held.store(number := first + choices.load(pair), code.value(1))
            worths.store(number, worths.load(number) + use_worth.load() * costs.load(number))
        totals.store(HELD_BYTES, totals.load(HELD_BYTES) + new_bytes.get() - freed_bytes.get())
        totals.store(MISSED_BYTES, totals.load(MISSED_BYTES) + new_bytes.get())
    for numbers, offset, length in ((choices, first, pairs), (victims, 0, evicted.get())):
        with code.loop(0, length) as index:
            number = numbers.load(index) + offset
            ranks.store(number, code.select(is_held.load(number) > 0, worths.load(number), never))
    totals.store(_IS_DONE, can_do.get())


def _lowest(code: Code, values: Pointer, count: Value) -> Value:
    """The place of the first of the lowest values."""
    place, lowest = code.variable(0), code.variable(values.load())
    with code.loop(1, count) as index, code.when(values.load(index) < lowest.get()):
        place.set(index)
        lowest.set(values.load(index))
    return place.get()


def _drop(code: Code, ranges: Pointer, count: Value, together: bool) -> None:
    """As `drop_pages` does."""
    advice, left = code.value(mmap.MADV_DONTNEED), code.variable(count)
    if together:
        length = code.variable(0)
        with code.loop(0, count) as index:
            length.add(ranges.load(2 * index + 1))
        with code.when(count > 0):
            arguments = code.value(THIS_THREAD), ranges.address, count, advice, code.value(0)
            done = code.call("process_madvise", count.ir.type, *(it.ir for it in arguments))
            left.set(code.select(count.like(done).equals(length.get()), 0, count))
    with code.loop(0, left.get()) as index:
        arguments = ranges.load(2 * index), ranges.load(2 * index + 1), advice
        code.call("madvise", count.truncate(32).ir.type, *(it.ir for it in arguments))
