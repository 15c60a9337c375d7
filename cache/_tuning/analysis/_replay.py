"""Runs a trace's steps through the cache's own rules, from an empty cache and with no bytes.

What is admitted and evicted is decided by `_eviction`, a loop's resident share by `_loops`, and
read-ahead and merging by `_pacing`, and pages by `_paging`.
This module stands in for the files, threads and store.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..._base import Lru
from ..._blocks import (
    BULK_DISTANCE_BYTES,
    PagePlanner,
    Stretch,
    blocks_ahead_on_disk,
    blocks_in_flight,
    blocks_per_request,
    loop_prefetch_room,
    prefetch_room,
    read_ahead_end,
    resident_blocks,
    streams_to_disk,
)
from ..._disk import FIXED_BYTES, Book, Loop, Row, admit
from ..._settings import CacheConfig
from ._book import MemoryBook
from ._events import Trace
from ._link import Link
from ._steps import END, HINT, IN_ORDER, LOOP, MAP, POINT, RELEASE, Block, Step, Steps

# Local costs, without which the smallest blocks would seem free: to make a block's file, and to
# open one in the course of a long read.
_STORE_SECONDS, _OPEN_SECONDS = 400e-6, 40e-6
_PASSED_OVER_COST = 0.5  # of replaying a block, for each one that eviction has to leave


class TooManyBlocksError(Exception):
    """Read-ahead or eviction has involved more blocks, beyond the steps' own, than were allowed."""


class ReplayBook(Book, Protocol):
    def touch(self, uses: Iterable[tuple[float, bool, str]]) -> None: ...


@dataclass
class Counts:
    misses: float = 0
    first_reads: float = 0  # reads that needed a fetch, and so are no hits
    requests: float = 0
    bytes_fetched: float = 0
    wait_seconds: float = 0
    peak_disk_bytes: float = 0
    peak_memory_bytes: float = 0  # of all processes together
    page_lookups: float = 0  # beyond one for each block that a read touches
    page_reads: dict[int, list[Block]] = field(default_factory=dict)  # by the step that they serve


@dataclass(eq=False)
class _Process:
    memory: Lru[str, None]
    memory_used: int = 0
    is_bypassing: bool = False
    loop: Loop | None = None
    looped: set[str] = field(default_factory=set)
    pins: Counter[str] = field(default_factory=Counter)
    runs: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)  # read, fetched to
    # A trace's prefetches ran as far ahead as its own cache allowed, so here they wait their turn.
    waiting: OrderedDict[str, Step] = field(default_factory=OrderedDict)
    ahead: dict[str, int] = field(default_factory=dict)  # bytes prefetched and yet to be read
    unpriced: list[tuple[Step, float]] = field(default_factory=list)  # fetches, with their weights
    ahead_bytes: int = 0
    planners: dict[int, PagePlanner] = field(default_factory=dict)  # by object
    plan: tuple[tuple[int, ...], list[Stretch]] = ((), [])  # the latest, and its read
    renewed: tuple[int, int, int] = (-1, 0, 0)  # an object, and blocks of it, from and up to


@dataclass
class _Mark:
    """An object's place in a loop that does not fit."""

    resident_blocks: float
    window_bytes: int
    ahead_bytes: float
    began: float


class Replay:
    """One pass over a trace's steps under one config, which counts what they would cost."""

    def __init__(
        self,
        trace: Trace,
        sample: Steps,
        config: CacheConfig,
        link: Link,
        *,
        record_bytes: int,
        book: ReplayBook | None = None,
        spare_blocks: float = math.inf,
    ) -> None:
        self._spare_blocks = self._spare_loop_work = spare_blocks
        self._declared: set[int] = set()
        self._loops, self._sample, self._config, self._link = trace.loops, sample, config, link
        self._layout, self._stride = sample.layout, sample.stride
        self._book = book or MemoryBook()
        self._limit = config.disk_bytes - FIXED_BYTES - min(record_bytes, config.disk_bytes // 8)
        self._capacity = max(config.disk_bytes, config.memory_bytes)
        self._counts, self._now = Counts(), 0.0
        self._processes: dict[int, _Process] = {}
        self._on_disk: dict[str, int] = {}  # bytes charged
        self._pins: dict[str, int] = {}
        self._marks: dict[int, _Mark] = {}
        self._ever_fetched: set[str] = set()
        self._unread: dict[str, tuple[_Process, float]] = {}  # who fetched it, and its weight
        self._announced: dict[str, _Process] = {}  # whose prefetch is waiting or under way
        self._spared: set[str] = set()  # the blocks that a loader awaits, which go last
        self._disk_used = self._pinned_bytes = self._memory_used = self._ahead_bytes = 0

    def run(self) -> Counts:
        processes = self._processes
        for number, step in enumerate(self._sample.steps):
            self._now += 1
            if not (process := processes.get(step.process)):
                process = processes[step.process] = _Process(Lru(self._config.memory_bytes))
            if step.is_sparse and step.action != END and self._use_pages(process, step, number):
                continue
            if (action := step.action) <= MAP:
                self._read(process, step)
            elif action == RELEASE:
                self._unpin(process, step.block.name, 1)
            elif action == LOOP:
                self._declare_loop(step.block.subject)
            elif action == END:
                self._end(processes.pop(step.process))
            else:
                self._hint(process, step)
        for name in ("misses", "first_reads", "requests", "bytes_fetched", "wait_seconds"):
            vars(self._counts)[name] *= self._stride
        self._counts.page_lookups *= self._stride
        return self._counts

    def _read(self, process: _Process, step: Step) -> None:
        action, block, counts = step.action, step.block, self._counts
        name, announcer = block.name, self._announced.pop(block.name, None)
        if announcer:
            self._price_prefetches(announcer)
            announcer.waiting.pop(name, None)
            self._leave_ahead(announcer, name)
        if action != POINT:
            counts.wait_seconds += step.weight * _OPEN_SECONDS
            if action == IN_ORDER:
                self._read_ahead(process, step)
        fetcher = self._unread.pop(name, None)
        if self._renew(process, block):
            if fetcher and fetcher[0] is process:
                counts.first_reads += fetcher[1]
            if process.memory_used:
                process.memory.get(name)
        else:
            window = self._blocks_in_flight(block) if action != POINT else 1
            unit = self._layout.block_sizes[block.subject]
            in_memory = action == POINT or (
                action != IN_ORDER
                and not streams_to_disk(
                    step.span, window=window, block_size=unit, room=self._room(process)
                )
            )
            if not in_memory and action != IN_ORDER:
                window = blocks_ahead_on_disk(window, block_size=unit, room=self._room(process))
            self._renew_rest(process, step, window)
            weight = self._fetch(process, block, step.weight, in_memory=in_memory)
            counts.first_reads += weight
            self._price(block, weight, span=step.span, backlog=min(step.span, window))
        # Sampling by time parts most mappings from their releases.
        if action == MAP and name in self._on_disk and not self._sample.is_thinned:
            self._pinned_bytes += 0 if name in self._pins else self._on_disk[name]
            self._pins[name] = self._pins.get(name, 0) + 1
            process.pins[name] += 1
        if announcer:
            self._start_prefetches(announcer)

    def _use_pages(self, process: _Process, step: Step, number: int) -> bool:
        """Read or prefetch the step's part of its block. False if the whole block is to be used."""
        subject, layout, counts = step.block.subject, self._layout, self._counts
        block_size, is_read = layout.block_sizes[subject], step.action <= MAP
        base, used = step.block.number * block_size, list[Block]()
        if self._has(process, step.block):
            return False
        for stretch in self._plan(process, step):
            if stretch.stop <= base or base + block_size <= stretch.start:
                continue
            if stretch.unit == block_size:
                return False
            indexes = stretch._replace(
                start=max(stretch.start, base), stop=min(stretch.stop, base + block_size)
            ).indexes
            fetched_bytes, weight = 0, 0.0
            for index in indexes:
                page = layout.page(subject, stretch.unit, index)
                if not self._renew(process, page):
                    is_alone = is_read and len(stretch.indexes) == 1
                    weight = self._fetch(process, page, step.weight, in_memory=is_alone)
                    self._unread[page.name] = process, weight
                    counts.wait_seconds += weight * _STORE_SECONDS
                    fetched_bytes += page.size
                if is_read and index * stretch.unit < step.stop:
                    used.append(page)
                    fetcher = self._unread.pop(page.name, None)
                    counts.first_reads += fetcher[1] if fetcher and fetcher[0] is process else 0
            if (
                fetched_bytes and stretch.start >= base
            ):  # else its request began in the block before
                counts.requests += weight
                counts.wait_seconds += weight * self._link.seconds_per_block(
                    fetched_bytes,
                    merged=1,
                    requests_in_flight=1 if is_read else self._config.concurrency,
                )
        if is_read:
            counts.page_reads[number] = used
            counts.page_lookups += step.weight * (len(used) - 1)
        return True

    def _plan(self, process: _Process, step: Step) -> list[Stretch]:
        subject, layout = step.block.subject, self._layout
        block_size, read = layout.block_sizes[subject], (subject, step.start, step.stop)

        def has(unit: int, index: int) -> bool:
            if unit == block_size:
                return self._has(process, layout.block(subject, index))
            return self._has(process, layout.page(subject, unit, index))

        if process.plan[0] != read or step.block.number == step.start // block_size:
            if subject not in process.planners:
                process.planners[subject] = PagePlanner(layout.sizes[subject], block_size)
            process.plan = read, process.planners[subject].plan(step.start, step.stop, has)
        return process.plan[1]

    def _has(self, process: _Process, block: Block) -> bool:
        name = block.name
        return name in self._on_disk or name in process.memory or name in self._announced

    def _renew(self, process: _Process, block: Block) -> bool:
        """Whether the block is cached."""
        if block.name not in self._on_disk:
            return block.name in process.memory
        self._now += 1
        self._book.touch([(self._now, self._is_passing(block), block.name)])
        return True

    def _renew_rest(self, process: _Process, step: Step, window: int) -> None:
        """The cache looks a range up before it fetches, so its gaps do not evict the rest of it."""
        if step.span == 1:
            return
        subject, first = step.block.subject, step.block.number + 1
        stop = min(first - 1 + window, -(-step.stop // self._layout.block_sizes[subject]))
        known, since, until = process.renewed
        process.renewed = subject, first, stop
        if known == subject and since < first <= until:
            first = until
        for block in self._followed(subject, first, stop):
            self._renew(process, block)

    def _is_passing(self, block: Block) -> bool:
        mark = self._marks.get(block.subject)
        return mark is not None and block.number >= mark.resident_blocks

    def _fetch(self, process: _Process, block: Block, weight: float, *, in_memory: bool) -> float:
        """Returns the weight that it counts with."""
        if block.name not in self._ever_fetched:  # no first fetch is lost to sampling by time
            self._ever_fetched.add(block.name)
            weight = 1
        counts = self._counts
        counts.misses += weight
        counts.bytes_fetched += weight * block.size
        on_disk = self._store(process, block)
        process.is_bypassing = not on_disk and self._config.disk_bytes > 0
        if (in_memory or not on_disk) and self._config.memory_bytes:
            process.memory.put(block.name, None, block.size * self._stride)
            grown = process.memory.weight - process.memory_used
            process.memory_used += grown
            self._memory_used += grown
            counts.peak_memory_bytes = max(counts.peak_memory_bytes, self._memory_used)
        return weight

    def _store(self, process: _Process, block: Block) -> bool:
        if mark := self._marks.get(block.subject):
            looped = process.looped
            looped.add(str(block.subject))
            process.loop = Loop(
                mark.window_bytes, mark.began, lambda row: row.name.split("-")[0] in looped
            )
        self._now += 1
        charge = block.charge * self._stride
        (admitted,), _, _ = admit(
            self._book,
            [[Row(block.name, charge, self._now, self._is_passing(block))]],
            limit=self._limit,
            loop=process.loop,
            remove=self._remove if self._pinned_bytes < self._disk_used else None,
            now=self._now - 0.5,
        )
        if admitted:
            self._on_disk[block.name] = charge
            self._disk_used += charge
            if self._disk_used > self._counts.peak_disk_bytes:
                self._counts.peak_disk_bytes = self._disk_used
        return bool(admitted)

    def _remove(self, row: Row) -> bool:
        if row.name in self._pins or row.name in self._spared:
            self._spend(_PASSED_OVER_COST)  # every search may pass over all of these again
            return False
        self._disk_used -= self._on_disk.pop(row.name)
        return True

    def _unpin(self, process: _Process, name: str, count: int) -> None:
        if count := min(count, process.pins[name]):
            process.pins[name] -= count
            self._pins[name] -= count
            if not self._pins[name]:
                del self._pins[name]
                self._pinned_bytes -= self._on_disk[name]

    def _room(self, process: _Process) -> int:
        bypassing = process.is_bypassing
        return prefetch_room(self._config.memory_bytes if bypassing else self._capacity)

    def _blocks_in_flight(self, block: Block) -> int:
        unit = self._layout.block_sizes[block.subject]
        return blocks_in_flight(unit, self._config.concurrency)

    def _price(
        self, block: Block, weight: float, *, span: int, backlog: int, bulk: bool = False
    ) -> None:
        """`span` neighbours were asked for together, and `backlog` blocks are on their way."""
        merged = in_flight = 1
        if backlog > 1:
            unit, concurrency = self._layout.block_sizes[block.subject], self._config.concurrency
            most = blocks_per_request(backlog, unit, concurrency, bulk=bulk)
            merged = span / math.ceil(span / most)
            in_flight = min(concurrency, max(1, backlog / merged))
        seconds = self._link.seconds_per_block(
            block.size, merged=merged, requests_in_flight=in_flight
        )
        self._counts.requests += weight / merged
        self._counts.wait_seconds += weight * (seconds + _STORE_SECONDS)

    def _read_ahead(self, process: _Process, step: Step) -> None:
        subject, layout = step.block.subject, self._layout
        unit, run = layout.block_sizes[subject], (subject, step.run_start)
        start = max(step.start, step.block.number * unit)
        read_to, fetched_to = process.runs.get(run, (0, 0))
        since = max(start, fetched_to) if start >= read_to else start  # else it began again
        until = read_ahead_end(
            start, step.stop, run_start=step.run_start, block_size=unit, room=self._room(process)
        )
        until = min(until, layout.sizes[subject])
        process.runs[run] = start, max(since, until)
        if until <= since:
            return
        first, stop = since // unit, -(-until // unit)
        span, backlog = min(stop - first, stop - step.block.number), stop - step.block.number
        bulk = since - start >= BULK_DISTANCE_BYTES
        blocks = self._followed(subject, first, stop)
        for block in [it for it in blocks if not self._renew(process, it)]:
            weight = self._fetch(process, block, step.weight, in_memory=False)
            self._unread[block.name] = process, weight
            self._price(block, weight, span=span, backlog=backlog, bulk=bulk)

    def _hint(self, process: _Process, step: Step) -> None:
        name = step.block.name
        if not (announcer := self._announced.get(name)):
            self._announced[name], process.waiting[name] = process, step
            self._start_prefetches(process)
        elif name in announcer.ahead:
            self._renew(process, step.block)

    def _start_prefetches(self, process: _Process) -> None:
        room = prefetch_room(self._capacity)
        while process.waiting:
            step = next(iter(process.waiting.values()))
            block, mark = step.block, self._marks.get(step.block.subject)
            size = block.size * self._stride
            if process.ahead and (
                process.ahead_bytes + size > room
                or (mark and self._ahead_bytes + size > mark.ahead_bytes)
            ):
                return
            del process.waiting[block.name]
            if not self._renew(process, block):
                self._renew_rest(process, step, room // self._layout.block_sizes[block.subject])
                weight = self._fetch(process, block, step.weight, in_memory=False)
                self._unread[block.name] = process, weight
                process.unpriced.append((step, weight))
            if step.action == HINT:
                process.ahead[block.name] = size
                process.ahead_bytes += size
                self._ahead_bytes += size
                if mark:
                    self._spared.add(block.name)
            else:
                del self._announced[block.name]

    def _leave_ahead(self, process: _Process, name: str) -> None:
        size = process.ahead.pop(name, 0)
        process.ahead_bytes -= size
        self._ahead_bytes -= size
        self._spared.discard(name)

    def _price_prefetches(self, process: _Process) -> None:
        """Only once a reader needs one is it known how many were on their way together."""
        backlog = (max(len(process.ahead), len(process.unpriced)) - 1) * self._stride + 1
        for step, weight in process.unpriced:
            self._price(step.block, weight, span=step.span, backlog=max(backlog, step.span))
        process.unpriced.clear()

    def _declare_loop(self, number: int) -> None:
        # A loop that is declared again changes little, so past a limit only new ones are replayed.
        if (is_hurried := self._spare_loop_work < 0) and number in self._declared:
            return
        self._declared.add(number)
        self._spare_loop_work -= len(self._loops[number].objects) + len(self._on_disk)
        loop, layout, disk_bytes = self._loops[number], self._layout, self._config.disk_bytes
        ahead = min(loop.ahead_bytes[-1], loop_prefetch_room(disk_bytes))
        window_bytes = int(np.interp(ahead, loop.ahead_bytes, loop.window_bytes))
        counts = layout.counts[loop.objects].tolist()
        costs = [layout.block(subject, 0).charge for subject in loop.objects]
        parts = disk_bytes and resident_blocks(
            counts, costs, capacity_bytes=disk_bytes, window_bytes=window_bytes
        )
        began = self._now
        for at, subject in enumerate(loop.objects):
            if not parts:
                self._marks.pop(subject, None)
                continue
            self._marks[subject] = _Mark(parts[at], window_bytes, ahead, began)
        if is_hurried or not parts:
            return
        turns = {subject: at for at, subject in enumerate(loop.objects)}
        held = (it for it in layout.blocks_named(self._on_disk) if it.subject in turns)
        for block in sorted(held, key=lambda it: (turns[it.subject], it.number)):
            if block.number + 1 <= self._marks[block.subject].resident_blocks:
                self._now += 1
                self._book.touch([(self._now, False, block.name)])

    def _followed(self, subject: int, first: int, stop: int) -> Iterator[Block]:
        self._spend(max(stop - first, 0) / self._stride)
        return self._layout.followed(subject, first, stop, self._stride)

    def _spend(self, blocks: float) -> None:
        self._spare_blocks -= blocks
        if self._spare_blocks < 0:
            raise TooManyBlocksError

    def _end(self, process: _Process) -> None:
        self._price_prefetches(process)
        for name in [*process.waiting, *process.ahead]:
            del self._announced[name]
            self._leave_ahead(process, name)
        for name, count in process.pins.items():
            self._unpin(process, name, count)
        self._memory_used -= process.memory_used
