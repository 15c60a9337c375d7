"""Turns a plan into samples, loading the next window while this one is handed out."""

import itertools
import os
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....cache._base import Task, Workers, call_at_exit
from ....fs._objects import Blob
from .._order import MAX_WINDOW_BYTES, UNKNOWN, Anchors, Place, Plan, Window, damaged_state
from .._shards import (
    FREE_EXPANSION_BYTES,
    Chunk,
    ChunkCatalog,
    Cursor,
    Damage,
    Prefetcher,
    Recent,
    Sample,
    Shard,
    expansion_limit,
    too_expanded,
)
from ._pass import StreamEndedError
from ._steps import origins_of

_RUN_BYTES = 2**20  # decoded at a time: enough to spread the overhead, and still in the CPU's cache
_MAX_RUN_BYTES = 2**24  # once expanded
_MAX_RUN_SAMPLES = 4096
_EXIT_WAIT_SECONDS = 1.0


class Broken(NamedTuple):
    shard: Shard
    damage: Damage


class SampleRun(NamedTuple):
    """Samples in their final order, with the places before and after them."""

    samples: list[Sample | Broken]
    origins: list[int]
    start: Place
    end: Place

    def place_after(self, used: int) -> Place:
        start = self.start
        return self.end if used == len(self.samples) else start._replace(skip=start.skip + used)


class _Loaded(NamedTuple):
    window: Window
    chunks: list[Chunk]
    anchors: Anchors  # as they stand after it


class _SmallFiles:
    """Fetches a window's files in one batch, and has the next window's on their way."""

    def __init__(self, catalog: ChunkCatalog, windows: Iterator[Window]) -> None:
        self._catalog, self._windows = catalog, windows
        self._under_way: deque[Sequence[tuple[Blob, Task]]] = deque()

    def wait_for_window(self) -> dict[Blob, bytes]:
        """The files' bytes, where they have just come from the store."""
        shards, store, fetched = self._catalog.shards, self._catalog.store, {}
        while len(self._under_way) < 2 and (window := next(self._windows, None)):
            blobs = (shards[number].blob for number in window.pieces["shard"].tolist())
            self._under_way.append(store.prefetch_together(blobs))
        for blob, task in self._under_way.popleft()[::-1]:  # so that this thread wakes once
            if type(outcome := task.result()) is bytes:
                fetched[blob] = outcome
            elif outcome is None:  # it is left to the usual path, which need not wait its turn
                blob.prefetch(0, blob.size)
        return fetched

    def cancel(self) -> None:
        for _, task in itertools.chain.from_iterable(self._under_way):
            task.cancel()


class _WindowLoader:
    """Loads a plan's windows in turn, on one thread."""

    def __init__(self, catalog: ChunkCatalog, plan: Plan, prefetcher: Prefetcher) -> None:
        self._shards, self._prefetcher = catalog.shards, prefetcher
        self._windows = plan.remaining_windows()
        self._small_files = None
        if catalog.has_small_files:
            self._small_files = _SmallFiles(catalog, plan.remaining_windows())
        self._cursors = {(shard, chunk): Cursor(at) for shard, chunk, at in plan.place.anchors}
        self._thread, self._pid = Workers(1), os.getpid()
        self._is_abandoned = self._has_stopped = False
        self._coming = self._thread.submit(self._load_next)
        _loaders[id(self)] = self
        call_at_exit(_stop_loaders)

    def take(self) -> _Loaded | None:
        """The next window, or None after the last. The one after it starts to load."""
        try:
            loaded = self._coming.result()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # or the error would hold a window's data
            if self._is_abandoned:
                raise StreamEndedError from None
            raise
        if loaded:
            self._coming = self._thread.submit(self._load_next)
        return loaded

    def abandon(self) -> None:
        """Takes no lock and waits for nothing, since the garbage collector may be the caller."""
        was_abandoned, self._is_abandoned = self._is_abandoned, True
        # A forked child has neither the thread nor the prefetches.
        if not was_abandoned and self._pid == os.getpid() and not sys.is_finalizing():
            self._thread.run(self._stop)
            self._thread.close()

    def stop_waiting(self) -> None:
        """Ends a load that waits for the store."""
        self._coming.is_abandoned = True

    def _stop(self) -> None:
        self._prefetcher.__exit__()
        if self._small_files:
            self._small_files.cancel()
        # Freeing a decoder runs its library's code too, so it must be over before the exit.
        ended: Task[_Loaded | None] = Task()
        ended.set_exception(StreamEndedError())
        self._coming = ended
        self._cursors.clear()
        self._has_stopped = True

    @property
    def is_busy(self) -> bool:
        return self._pid == os.getpid() and not self._has_stopped

    def _load_next(self) -> _Loaded | None:
        if (window := next(self._windows, None)) is None:
            return None
        fetched = self._small_files.wait_for_window() if self._small_files else {}
        chunks, held = [], 0
        limit = expansion_limit(int(window.pieces["weight"].sum())) + FREE_EXPANSION_BYTES
        for shard, chunk, continues in window.pieces[["shard", "chunk", "continues"]].tolist():
            if self._is_abandoned:
                raise StreamEndedError
            if not self._small_files:
                self._prefetcher.advance()
            cursor = self._cursors.pop((shard, chunk), None)
            if fetched and (data := fetched.get(self._shards[shard].blob)):
                cursor = Cursor(0, data)
            loaded, cursor = self._shards[shard].load(chunk, cursor)
            chunks.append(loaded)
            if (held := held + loaded.expanded_bytes) > limit:
                url = self._shards[shard].blob.url
                raise too_expanded(f"{url}, with the shards that are shuffled with it,")
            if continues and cursor:
                self._cursors[shard, chunk + 1] = cursor
        anchors = (
            (shard, chunk, self._shards[shard].anchor(cursor))
            for (shard, chunk), cursor in self._cursors.items()
        )
        return _Loaded(window, chunks, tuple((s, c, at) for s, c, at in anchors if at is not None))


_loaders: "weakref.WeakValueDictionary[int, _WindowLoader]" = weakref.WeakValueDictionary()


def _stop_loaders() -> None:
    """Let each thread leave its decoder: one that is killed inside pyarrow aborts the process."""
    loaders = [loader for reference in _loaders.valuerefs() if (loader := reference())]
    for loader in loaders:
        loader.abandon()
        loader.stop_waiting()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while any(loader.is_busy for loader in loaders) and time.monotonic() < deadline:
        time.sleep(0.005)


def stream(catalog: ChunkCatalog, plan: Plan, prefetcher: Prefetcher) -> Generator[SampleRun]:
    loader, place = _WindowLoader(catalog, plan, prefetcher), plan.place
    try:
        while loaded := loader.take():
            following = Place(place.window + 1, 0, loaded.anchors)
            yield from _runs(catalog, plan, loaded, place, following)
            place = following
            del loaded
    finally:
        loader.abandon()


def _runs(
    catalog: ChunkCatalog, plan: Plan, loaded: _Loaded, place: Place, following: Place
) -> Iterator[SampleRun]:
    window, pieces = loaded.window, loaded.window.pieces
    lengths = np.array([chunk.length for chunk in loaded.chunks])
    sizes = np.where(pieces["stop"] == UNKNOWN, lengths, pieces["stop"]) - pieces["first"]
    left = (int(sizes.sum()) if window.stop is None else window.stop) - window.start
    if left < 0:
        raise damaged_state("its place is past the end of a window")
    count, stored = int(lengths.sum()), int(pieces["weight"].sum())
    held = max(stored, sum(chunk.expanded_bytes for chunk in loaded.chunks))
    per_run = min(_MAX_RUN_SAMPLES, max(2 * len(pieces), _RUN_BYTES * count // stored))
    sample_bytes = max(held // max(1, count), *(chunk.sample_bytes for chunk in loaded.chunks))
    per_run = max(1, min(per_run, _MAX_RUN_BYTES // max(1, sample_bytes)))
    owner_shards = [catalog.shards[number] for number in pieces["shard"].tolist()]
    owner_chunks = catalog.first_chunk[pieces["shard"]] + pieces["chunk"]
    for owners, ordinals in plan.order.positions(window, sizes):
        for start in range(0, len(owners), per_run):
            span = slice(start, start + per_run)
            samples: list[Any] = [None] * len(owners[span])
            for owner, slots, places in group_by(owners[span], ordinals[span]):
                for slot, sample in zip(slots, loaded.chunks[owner].take(places), strict=True):
                    is_damage = type(sample) is Damage
                    samples[slot] = Broken(owner_shards[owner], sample) if is_damage else sample
            left -= len(samples)
            end = place._replace(skip=place.skip + len(samples)) if left else following
            yield SampleRun(
                samples, origins_of(owner_chunks[owners[span]], ordinals[span]), place, end
            )
            place = end


def stream_as_given(catalog: ChunkCatalog, plan: Plan) -> Generator[SampleRun]:
    """An unshuffled selection in its own order, which only random access can follow."""
    place, recent, firsts = plan.place, Recent(MAX_WINDOW_BYTES), catalog.first_samples()
    for window in plan.remaining_windows():
        chunks = catalog.first_chunk[window.pieces["shard"]] + window.pieces["chunk"]
        stops = window.pieces["stop"]
        sizes = np.where(stops == UNKNOWN, np.diff(firsts)[chunks], stops) - window.pieces["first"]
        for owners, ordinals in plan.order.positions(window, sizes):
            indexes = firsts[chunks[owners]] + ordinals
            for start in range(0, len(indexes), 16):
                samples, origins = read_at(catalog, indexes[start : start + 16], recent)
                end = place._replace(skip=place.skip + len(samples))
                yield SampleRun(samples, origins, place, place := end)
        place = Place(place.window + 1)


def read_at(
    catalog: ChunkCatalog, indexes: np.ndarray, recent: Recent
) -> tuple[list[Sample | Broken], list[int]]:
    """Random access. Gives the samples and their origins."""
    stored = indexes if catalog.stored_index is None else catalog.stored_index[indexes]
    firsts = catalog.first_samples()
    owners = firsts.searchsorted(stored, "right") - 1
    found: list[Any] = [None] * len(stored)
    for owner, slots, ordinals in group_by(owners, stored - firsts[owners]):
        shard = catalog.shards[catalog.shard_of[owner]]
        samples = shard.read(int(catalog.chunk_of[owner]), ordinals, recent)
        for slot, sample in zip(slots, samples, strict=True):
            found[slot] = Broken(shard, sample) if isinstance(sample, Damage) else sample
    return found, origins_of(owners, stored - firsts[owners])


def group_by(owners: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, list[int], list[int]]]:
    """Each owner, the slots at which it stands, and the values in those slots."""
    order = np.argsort(owners, kind="stable")
    slots, values_in_order = order.tolist(), values[order].tolist()
    start = 0
    for owner, count in zip(*(each.tolist() for each in np.unique_counts(owners)), strict=True):
        yield owner, slots[start : start + count], values_in_order[start : start + count]
        start += count
