"""Reads many tensors on all cores: mapping, checksums, casts and inflating release the GIL."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ....cache._base import Workers
from ....cache._blocks import ReadAhead
from .._layout import SHARED, Access, BatchAccess, Box, Span, TensorEntry, box_shape, is_floating

Part = tuple[TensorEntry, Box]

_BATCH_BYTES = 48 * 2**20  # one thread's task, and about the most that a small tensor keeps mapped
_HEADER_BYTES = 2**10  # what a span may hold beside its tensor
_MAX_THREADS = 8


class Reading(NamedTuple):
    access: Access
    floats: np.dtype | None  # what floating-point tensors become

    def casts(self, entry: TensorEntry) -> bool:
        stored = entry.spec.dtype
        return self.floats is not None and self.floats != stored and is_floating(stored)

    def keeps_bytes(self, part: Part, spans: list[Span]) -> bool:
        """Whether the array is likely to be all that is read for it, and so is worth mapping."""
        entry, box = part
        wanted_bytes = math.prod(box_shape(box)) * entry.spec.dtype.itemsize
        read_bytes = sum(span.stop - span.start for span in spans)
        return abs(read_bytes - wanted_bytes) < _HEADER_BYTES and not self.casts(entry)

    def read(self, part: Part) -> np.ndarray:
        entry, box = part
        if self.casts(entry):
            return entry.read(box, SHARED).astype(self.floats)
        return entry.read(box, self.access)


def spans_of(parts: Mapping[str, Part]) -> dict[str, list[Span]]:
    return {name: list(entry.spans(box)) for name, (entry, box) in parts.items()}


def read_all(
    parts: Mapping[str, Part],
    reading: Reading,
    *,
    window_bytes: int,
    finish: Callable[[str, np.ndarray], Any] | None = None,
) -> dict[str, Any]:
    """Every part, in no particular order, or what `finish` makes of it on the reading thread."""
    spans = spans_of(parts)
    steps = {name: step for step, name in enumerate(spans)}
    windows = _windows(parts, spans, reading if finish is None else None, window_bytes)
    ahead = ReadAhead(spans.values(), next(iter(windows.values()), 0))
    ahead.reach(0)
    is_in_order = not ahead.has_asked_for_all

    def read_batch(names: list[str]) -> dict[str, Any]:
        if is_in_order:
            ahead.window_bytes = min(ahead.window_bytes, windows[names[0]])
            ahead.reach(steps[names[0]])
        in_place = [name for name in names if reading.keeps_bytes(parts[name], spans[name])]
        access = BatchAccess(reading.access, (span for name in in_place for span in spans[name]))
        together = Reading(access, reading.floats)
        arrays = ((name, together.read(parts[name])) for name in names)
        return {name: finish(name, array) if finish else array for name, array in arrays}

    batches = list(_batches(spans))
    if len(batches) == 1:
        return read_batch(batches[0])
    if not is_in_order:
        # All is requested, so order is free, and a large batch left to last would idle the cores.
        batches.sort(key=lambda names: -sum(parts[name][0].spec.nbytes for name in names))
    # The batches within the cap go first, then the one across it, then the rest. Otherwise later
    # fetches would evict the blocks that an earlier batch has yet to map.
    arrays: dict[str, Any] = {}
    for _, stage in groupby(batches, lambda names: (windows[names[0]] > 0, windows[names[-1]] > 0)):
        arrays |= _read_together(read_batch, stage)
    return arrays


def _read_together(
    read_batch: Callable[[list[str]], dict[str, Any]], batches: Iterable[list[str]]
) -> dict[str, Any]:
    futures = [_workers().submit(partial(read_batch, batch)) for batch in batches]
    try:
        return {name: array for future in futures for name, array in future.result().items()}
    finally:
        for future in futures:
            future.cancel()


def _windows(
    parts: Mapping[str, Part],
    spans: Mapping[str, list[Span]],
    kept: Reading | None,
    window_bytes: int,
) -> dict[str, int]:
    """How far to fetch ahead from each part, given the reading whose arrays are kept.

    Mapped arrays pin their blocks, and a block that is fetched ahead with no room is fetched again.
    """
    room = next((span.blob.unmapped_bytes for its in spans.values() for span in its), math.inf)
    windows = {}
    for name, its_spans in spans.items():
        windows[name] = int(max(0, min(window_bytes, room)))
        is_mapped = kept and not kept.access.copy and kept.keeps_bytes(parts[name], its_spans)
        room -= sum(span.stop - span.start for span in its_spans) if is_mapped else 0
    return windows


def _batches(spans: Mapping[str, list[Span]]) -> Iterator[list[str]]:
    batch, filled = [], 0
    for name, its_spans in spans.items():
        size = sum(span.stop - span.start for span in its_spans)
        if batch and filled + size > _BATCH_BYTES:
            yield batch
            batch, filled = [], 0
        batch.append(name)
        filled += size
    if batch:
        yield batch


@cache
def _workers() -> Workers:
    return Workers(min(_MAX_THREADS, os.cpu_count() or 1))
