"""Fetching ahead along a known order of chunks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from ...fs._store import Store
from ._shard import Shard

MAX_PREFETCH_BYTES = 128 * 2**20
_MIN_REQUEST_WEIGHT = 2**18  # so that a folder of tiny files is not all requested at once


def cache_capacity(store: Store) -> int:
    return max(store.config.disk_bytes, store.config.memory_bytes)


def prefetch_distance(store: Store, total_bytes: int, *, readers: int = 1) -> int:
    """In a cache too small for the data, what is fetched ahead takes room from what stays."""
    distance = min(MAX_PREFETCH_BYTES, store.prefetch_bytes)
    capacity = store.config.disk_bytes or store.config.memory_bytes
    return distance if total_bytes <= capacity else min(distance, capacity // 16 // readers)


class _Scout:
    """Visits chunks up to a distance ahead of the reader."""

    def __init__(
        self, chunks: Iterable[tuple[Shard, int]], visit: Callable[[Shard, int], None], reach: int
    ) -> None:
        self._chunks, self._visit, self._reach = iter(chunks), visit, reach
        self.ahead: deque[tuple[Shard, int]] = deque()  # each with its weight
        self._ahead_bytes = 0

    def advance(self) -> None:
        if self.ahead:
            self._ahead_bytes -= self.ahead.popleft()[1]
        while not self.ahead or self._ahead_bytes < self._reach:
            if not (step := next(self._chunks, None)):
                return
            shard, chunk = step
            weight = max(_MIN_REQUEST_WEIGHT, len(range(*shard.extent(chunk))))
            self.ahead.append((shard, weight))
            self._ahead_bytes += weight
            try:
                self._visit(shard, chunk)
            except (OSError, ValueError):
                continue  # the read will raise it, when the samples before it are delivered


class Prefetcher:
    """Call `advance` before reading each chunk. Leaving `with` drops what has not started."""

    def __init__(self, chunks: Iterable[tuple[Shard, int]], distance: int) -> None:
        first, second = itertools.tee(chunks)
        self._headers = _Scout(first, lambda shard, _: shard.prefetch_header(), distance * 5 // 4)
        self._data = _Scout(second, lambda shard, chunk: shard.prefetch(chunk), distance)

    def advance(self) -> None:
        self._headers.advance()
        self._data.advance()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for shard in {shard for shard, _ in self._headers.ahead}:
            shard.blob.cancel_prefetch()
