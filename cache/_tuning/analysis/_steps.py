"""A trace as steps on the blocks of one block size, sampled down if there are too many.

Two kinds of sampling combine. By block: only every `stride`th block is followed, and stands for
that many. By time, where few blocks are read very often: some windows of the trace stand for all
of it, and between them each block's last use alone is kept, which leaves an LRU in the same state.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._blocks import IN_ORDER_PARTS, MIN_PAGE_BYTES, has_pages
from ..._disk import disk_charge, file_size
from .. import _trace_format as form
from ._events import Trace

MAX_STEPS = 40_000
_MIN_BLOCKS_PER_STEP = 1 / 20  # fewer followed blocks would say little about a small cache
_SLICE_STEPS = 2**18
_LEAD_IN = 1.5  # uncounted steps before a window, for each block; the optimum needs them to settle
_USUAL_LABEL = " " * 128
_FAR_AHEAD_BLOCKS = 256

# What a step does. The first four are reads.
POINT, RANGE, IN_ORDER, MAP, RELEASE, HINT, UNREAD_HINT, LOOP, END = range(9)
_ACTION_OF_KIND = np.array([END, POINT, MAP, RELEASE, HINT, LOOP], np.uint8)


class Block(NamedTuple):
    name: str
    subject: int
    number: int  # within the object
    size: int
    charge: int  # on disk


class Step(NamedTuple):
    action: int
    block: Block  # for a LOOP, `subject` is the loop's number
    process: int
    weight: float  # how many steps in time it stands for; 0 if it only sets the scene
    span: int  # how many blocks the whole event covers
    start: int
    stop: int
    run_start: int
    is_sparse: bool  # whether it may fetch pages


class Layout:
    """Numbers all blocks of all objects in one series."""

    def __init__(self, trace: Trace, block_size: int) -> None:
        self.block_size = block_size
        self.sizes = [it.size for it in trace.objects]
        self.block_sizes = [it.block_size or block_size for it in trace.objects]
        self.is_uniform = set(self.block_sizes) == {block_size}
        self.is_cached = np.array([it.block_size != 0 for it in trace.objects])
        self.has_pages = np.array(list(map(has_pages, self.sizes, self.block_sizes)), bool)
        self.unit = np.array(self.block_sizes)
        self.counts = -(-np.array(self.sizes) // self.unit)
        # Random gaps, or a stride could meet the same block of every object.
        gaps = np.random.default_rng(0).integers(1, 64, len(self.sizes))
        self.bases = np.cumsum(self.counts + gaps) - self.counts
        self._blocks: dict[tuple[int, ...], Block] = {}
        self._charges: dict[int, int] = {}

    def block(self, subject: int, number: int) -> Block:
        if not (block := self._blocks.get((subject, number))):
            block = self._make(f"{subject}-{number}", subject, number, self.block_sizes[subject])
            self._blocks[subject, number] = block
        return block

    def page(self, subject: int, unit: int, number: int) -> Block:
        """Its `number` is that of the block in which it begins."""
        if not (page := self._blocks.get((subject, unit, number))):
            page = self._make(f"{subject}-{unit}x{number}", subject, number, unit)
            page = page._replace(number=number * unit // self.block_sizes[subject])
            self._blocks[subject, unit, number] = page
        return page

    def _make(self, name: str, subject: int, number: int, unit: int) -> Block:
        size = max(0, min(unit, self.sizes[subject] - number * unit))
        if size not in self._charges:
            self._charges[size] = disk_charge(file_size(size, _USUAL_LABEL))
        return Block(name, subject, number, size, self._charges[size])

    def blocks_named(self, names: Iterable[str]) -> Iterator[Block]:
        """Without the pages among them."""
        for subject, _, number in (name.partition("-") for name in names):
            if number.isdecimal():
                yield self.block(int(subject), int(number))

    def followed(self, subject: int, first: int, stop: int, stride: int) -> Iterator[Block]:
        first += -(int(self.bases[subject]) + first) % stride
        return (self.block(subject, number) for number in range(first, stop, stride))


@dataclass
class Steps:
    layout: Layout
    steps: list[Step]
    stride: int
    is_thinned: bool  # sampled by time
    lookups: int  # of blocks by reads, in the whole trace

    def without_room_for(self, objects: set[int]) -> "Steps":
        """As a dataset reads shards that do not fit: it copies, and carries a record's start."""
        kept, skipped = list[Step](), 0.0
        for step in self.steps:
            block = step.block
            if step.action not in (MAP, RELEASE) or block.subject not in objects:
                kept.append(step)
            elif step.action == MAP:
                if (block.number + 1) * self.layout.block_sizes[block.subject] <= step.run_start:
                    skipped += step.weight * self.stride
                else:
                    kept.append(step._replace(action=RANGE))
        return replace(self, steps=kept, lookups=self.lookups - round(skipped))


class _Rows(NamedTuple):
    event: np.ndarray
    block: np.ndarray  # in the layout's series
    action: np.ndarray

    def take(self, which: np.ndarray) -> "_Rows":
        return _Rows(*(column[which] for column in self))


def _joined(parts: list[_Rows]) -> _Rows:
    nothing = _Rows(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8))
    return _Rows(*map(np.concatenate, zip(nothing, *parts, strict=True)))


class _Expander:
    """Turns stretches of events into a row for each followed block that they touch."""

    def __init__(self, trace: Trace, layout: Layout) -> None:
        self._events, self._layout, self.length = trace.events, layout, len(trace.events.kind)
        self.lookups, spans = 0, 0
        self._loops = np.flatnonzero(trace.events.kind == form.LOOP)
        for at in range(0, self.length, _SLICE_STEPS):
            part = slice(at, at + _SLICE_STEPS)
            first, last = self.extents(part)
            span = last - first + 1
            spans += int(span.sum())
            self.lookups += int(span.sum(where=trace.events.kind[part] <= form.MAP))
        self.spans = spans

    def extents(self, part: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last block of each event. They cross for an event that has none."""
        events, layout = self._events, self._layout
        start, subject = events.start[part], self.objects(part)
        unit = layout.block_size if layout.is_uniform else layout.unit[subject]
        base = layout.bases[subject]
        first, last = start // unit + base, (start + events.length[part] - 1) // unit + base
        if not layout.is_cached.all():
            last = np.where(layout.is_cached[subject], last, first - 1)
        if len(self._loops):
            last = np.where(events.kind[part] == form.LOOP, first - 1, last)
        return first, last

    def objects(self, part: slice | np.ndarray) -> np.ndarray:
        subject = self._events.subject[part]
        return subject * (self._events.kind[part] != form.LOOP) if len(self._loops) else subject

    def slices(self, since: int, until: int, stride: int) -> Iterator[_Rows]:
        step = max(1, min(_SLICE_STEPS, _SLICE_STEPS * stride * self.length // max(self.spans, 1)))
        for at in range(since, until, step):
            yield self._expand(at, min(at + step, until), stride)

    def _expand(self, since: int, until: int, stride: int) -> _Rows:
        events, (first, last) = self._events, self.extents(slice(since, until))
        lowest = (first + (stride - 1)) // stride
        counts = last // stride - lowest + 1
        chosen = np.flatnonzero(counts > 0)
        event, counts, first, last = chosen + since, counts[chosen], first[chosen], last[chosen]
        action = _ACTION_OF_KIND[events.kind[event]]
        start, run_start = events.start[event], events.run_start[event]
        is_read, unit = action == POINT, self._layout.unit[events.subject[event]]
        action[is_read & (last > first)] = RANGE
        is_run = is_read & (start.astype(np.float32) != run_start)
        action[is_run & (start - run_start >= unit // IN_ORDER_PARTS)] = IN_ORDER
        block = lowest[chosen]
        if (total := int(counts.sum())) > len(event):
            block = np.repeat(block - (np.cumsum(counts) - counts), counts) + np.arange(total)
            event, action = np.repeat(event, counts), np.repeat(action, counts)
        # Reading a block again at once changes nothing.
        process, is_new = events.process[event], np.ones(len(event), bool)
        is_new[1:] = (block[1:] != block[:-1]) | (action[1:] != action[:-1]) | (action[1:] >= MAP)
        is_new[1:] |= process[1:] != process[:-1]
        if (is_sparse := self.is_sparse(event, action)).any():  # unless it takes other pages
            start = events.start[event]
            for edge in (start, start + events.length[event] - 1):
                page = edge // MIN_PAGE_BYTES
                is_new[1:] |= is_sparse[1:] & (page[1:] != page[:-1])
        return _Rows(event, block * stride, action).take(is_new)

    def is_sparse(self, event: np.ndarray, action: np.ndarray) -> np.ndarray:
        found = self._events.is_sparse[event] & ((action <= RANGE) | (action >= HINT))
        return found & self._layout.has_pages[self.objects(event)]

    def rows(self, since: int, until: int, stride: int) -> _Rows:
        return _joined(list(self.slices(since, until, stride)))

    def last_uses(self, since: int, until: int, stride: int) -> _Rows:
        kept = _joined([])
        for rows in self.slices(since, until, stride):
            kept = _last_of_each(_joined([kept, rows.take(rows.action != RELEASE)]), stride)
        return kept

    def loops(self) -> _Rows:
        count = len(self._loops)
        return _Rows(self._loops, np.full(count, -1), np.full(count, LOOP, np.uint8))


def _last_of_each(rows: _Rows, stride: int) -> _Rows:
    keys = rows.block // stride
    if keys.max(initial=0) > 4 * _SLICE_STEPS:  # too sparse for a table
        keys = np.unique(keys, return_inverse=True)[1]
    last = np.full(keys.max(initial=0) + 1, -1)
    last[keys] = np.arange(len(keys))
    return rows.take(np.sort(last[last >= 0]))


def _stride_near(ratio: float, *, direction: int) -> int:
    """1 or an odd prime, which no layout of records is likely to share a period with."""
    stride = math.ceil(ratio) if direction > 0 else max(1, math.floor(ratio))
    while stride > 1 and (
        stride == 2 or any(stride % it == 0 for it in range(2, math.isqrt(stride) + 1))
    ):
        stride += direction
    return max(1, stride)


def steps_of(
    trace: Trace, block_size: int, *, max_steps: float = MAX_STEPS, min_stride: int = 1
) -> Steps:
    layout = Layout(trace, block_size)
    expander = _Expander(trace, layout)
    # A first look, which shows how many rows there are and how many different blocks.
    stride = _stride_near(expander.spans / (8 * max_steps), direction=1)
    rows = expander.rows(0, expander.length, stride)
    total, distinct = len(rows.block) * stride, max(len(np.unique(rows.block)), 1) * stride
    wanted = min(
        _stride_near(total / max_steps, direction=1),
        _stride_near(distinct / (max_steps * _MIN_BLOCKS_PER_STEP), direction=-1),
    )
    if not len(rows.block):  # the look missed every block, so there are few
        total, wanted = expander.spans, 1
    wanted = max(wanted, _stride_near(min_stride, direction=1))
    stride, is_same = wanted, wanted == stride
    weights = None
    if total / stride <= 1.5 * max_steps:
        rows = rows if is_same else expander.rows(0, expander.length, stride)
        total, distinct = len(rows.block) * stride, len(np.unique(rows.block)) * stride
    if total / stride > 1.5 * max_steps:
        rows, weights = _thin(expander, stride, total / stride, distinct / stride, max_steps)
    steps = _listed(trace, layout, expander, rows, weights)
    return Steps(layout, steps, stride, weights is not None, expander.lookups)


def _thin(
    expander: _Expander, stride: int, total: float, distinct: float, max_steps: float
) -> tuple[_Rows, np.ndarray]:
    length = expander.length
    strata = int(min(np.clip(max_steps / 2 / ((1 + _LEAD_IN) * distinct), 3, 16), length))
    width = length // strata
    counted = int(np.clip(max_steps / 2 / strata * length / total, 1, width))
    lead_in = int(min(_LEAD_IN * distinct * length / total, (width - counted) // 2))
    parts, weights, done = list[_Rows](), list[float](), 0
    for number in range(strata):
        since = number * width + (width - counted) // 2
        parts.append(expander.last_uses(done, since - lead_in, stride))
        parts.append(expander.rows(since - lead_in, since, stride))
        parts.append(expander.rows(since, done := since + counted, stride))
        weights += [-1, 0, length / strata / counted]
    parts.append(expander.last_uses(done, length, stride))
    return _joined(parts), np.repeat([*weights, -1], [len(part.event) for part in parts])


def _listed(
    trace: Trace, layout: Layout, expander: _Expander, rows: _Rows, weights: np.ndarray | None
) -> list[Step]:
    """`weights` is -1 for the last uses between windows."""
    events, loops = trace.events, expander.loops()
    weight = np.ones(len(rows.event)) if weights is None else weights
    weight, rows = np.append(weight, np.zeros(len(loops.event))), _joined([rows, loops])
    order = rows.event.argsort(kind="stable")
    weight, (event, block, action) = weight[order], rows.take(order)
    subject, (first, last) = events.subject[event], expander.extents(event)
    span, is_sparse = last - first + 1, expander.is_sparse(event, action)
    if weights is not None:
        is_hinted = np.isin(subject, events.subject[events.kind == form.PREFETCH])
        span[(weight < 0) & (is_hinted | (action == IN_ORDER))] = _FAR_AHEAD_BLOCKS
        action[(weight < 0) & (action != POINT)] = RANGE
    _mark_unread_hints(block, action)
    number = np.where(action == LOOP, 0, block - layout.bases[expander.objects(event)])
    blocks = (
        Block("", it, 0, 0, 0) if is_loop else layout.block(it, at)
        for it, at, is_loop in zip(subject.tolist(), number.tolist(), action == LOOP, strict=True)
    )
    start, process = events.start[event], events.process[event]
    numbers = (process, weight.clip(0), span, start, start + events.length[event])
    numbers += (events.run_start[event].astype(np.int64), is_sparse)
    columns = (column.tolist() for column in numbers)
    steps = list(map(Step, action.tolist(), blocks, *columns))
    ends = dict(zip(process.tolist(), range(len(steps)), strict=True))
    listed = []
    for at, step in enumerate(steps):
        listed.append(step)
        if ends[step.process] == at:
            listed.append(step._replace(action=END))
    return listed


def _mark_unread_hints(block: np.ndarray, action: np.ndarray) -> None:
    names, keys = np.unique(block, return_inverse=True)
    last_read, reads = np.full(len(names), -1), np.flatnonzero(action <= MAP)
    last_read[keys[reads]] = reads
    action[(action == HINT) & (last_read[keys] < np.arange(len(keys)))] = UNREAD_HINT
