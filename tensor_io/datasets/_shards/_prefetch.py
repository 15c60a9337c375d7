"""Fetching ahead along a known order of chunks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self

from ....cache._blocks import loop_prefetch_room
from ....fs._access import Store
from ._shard import Shard

MAX_PREFETCH_BYTES = 128 * 2**20
RENEWALS = 8  # of each waiting block, while the reader covers the distance to it
_MAX_CHUNKS_AHEAD = 256  # so that a folder of tiny files is not all requested at once


def cache_capacity(store: Store) -> int:
    return max(store.disk_bytes, store.config.memory_bytes)


def prefetch_distance(store: Store, total_bytes: int, *, readers: int = 1) -> int:
    """In a cache too small for the data, what is fetched ahead takes room from what stays."""
    distance = min(MAX_PREFETCH_BYTES, store.prefetch_bytes)
    capacity = store.disk_bytes or store.config.memory_bytes
    room = loop_prefetch_room(capacity) // readers
    return distance if total_bytes <= capacity else min(distance, room)


class _Scout:
    """Visits chunks up to a distance ahead of the reader."""

    def __init__(
        self, chunks: Iterable[tuple[Shard, int]], visit: Callable[[Shard, int], None], reach: int
    ) -> None:
        self._chunks, self._visit, self.reach = iter(chunks), visit, reach
        self.ahead: deque[tuple[Shard, int, int]] = deque()  # shard, chunk and weight
        self._ahead_bytes = 0
        self._next = next(self._chunks, None)

    def pass_one(self) -> int:
        weight = self.ahead.popleft()[2] if self.ahead else 0
        self._ahead_bytes -= weight
        return weight

    def run_ahead(self) -> None:
        while self._next:
            shard, chunk = self._next
            weight = max(self.reach // _MAX_CHUNKS_AHEAD, 1, len(range(*shard.extent(chunk))))
            if self.ahead and self._ahead_bytes + weight > self.reach:
                return
            self._next = next(self._chunks, None)
            self.ahead.append((shard, chunk, weight))
            self._ahead_bytes += weight
            self.visit(shard, chunk)

    def visit(self, shard: Shard, chunk: int) -> None:
        # The read will raise the same error, once the samples before it have been delivered.
        with suppress(OSError, ValueError):
            self._visit(shard, chunk)


class Prefetcher:
    """Call `advance` before reading each chunk. Leaving `with` drops what has not started."""

    def __init__(self, chunks: Iterable[tuple[Shard, int]], distance: int) -> None:
        first, second = itertools.tee(chunks)
        self._headers = _Scout(first, lambda shard, _: shard.prefetch_header(), distance * 5 // 4)
        self._data = _Scout(second, lambda shard, chunk: shard.prefetch(chunk), distance)
        self._passed_bytes = 0

    def advance(self) -> None:
        self._headers.pass_one()
        self._passed_bytes += self._data.pass_one()
        if self._passed_bytes * RENEWALS >= self._data.reach:
            # To an LRU, a block that was just read looks more useful than one still waiting.
            self._passed_bytes = 0
            for shard, chunk, _ in self._data.ahead:
                if not shard.fits_cache:
                    self._data.visit(shard, chunk)
        self._headers.run_ahead()
        self._data.run_ahead()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for shard in {shard for shard, _, _ in self._headers.ahead}:
            shard.blob.cancel_prefetch()
