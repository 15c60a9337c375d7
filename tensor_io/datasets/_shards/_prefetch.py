"""Fetching ahead along a known order of chunks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Self

from ....cache._blocks import ReadAhead, loop_prefetch_room
from ....fs._access import Store
from ._shard import Shard, Span

MAX_PREFETCH_BYTES = 128 * 2**20
_MAX_CHUNKS_AHEAD = 256  # so that a folder of tiny files is not all requested at once


def cache_capacity(store: Store) -> int:
    return max(store.disk_bytes, store.config.memory_bytes)


def prefetch_distance(store: Store, total_bytes: int, *, readers: int = 1) -> int:
    """In a cache too small for the data, what is fetched ahead takes room from what stays."""
    distance = min(MAX_PREFETCH_BYTES, store.prefetch_bytes)
    capacity = store.disk_bytes or store.config.memory_bytes
    room = loop_prefetch_room(capacity) // readers
    return distance if total_bytes <= capacity else min(distance, room)


class Prefetcher:
    """Call `advance` before reading each chunk. Leaving `with` drops what has not started.

    Only a shard's header may tell where its chunks lie, so headers are fetched further ahead still.
    """

    def __init__(self, chunks: Iterable[tuple[Shard, int]], distance: int) -> None:
        first, second = itertools.tee(chunks)
        self._headers = ReadAhead(_header_steps(first), distance, max_steps=_MAX_CHUNKS_AHEAD)
        steps = _data_steps(second, self._headers, distance)
        self._data, self._step = ReadAhead(steps, distance, max_steps=_MAX_CHUNKS_AHEAD), -1

    def advance(self) -> None:
        self._step += 1
        self._data.reach(self._step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._headers.close()
        self._data.close()


def _header_steps(chunks: Iterable[tuple[Shard, int]]) -> Iterator[list[Span]]:
    seen = set[Shard]()
    for shard, _ in chunks:
        yield [] if shard in seen else _unless_failing(shard.header_spans)
        seen.add(shard)


def _data_steps(
    chunks: Iterable[tuple[Shard, int]], headers: ReadAhead, distance: int
) -> Iterator[list[Span]]:
    for step, (shard, chunk) in enumerate(chunks):
        headers.window_bytes = distance if shard.fits_cache else distance // 4
        headers.reach(step)
        yield _unless_failing(partial(shard.spans, chunk))


def _unless_failing(find: Callable[[], list[Span]]) -> list[Span]:
    # The read will raise the same error, once the samples before it have been delivered.
    with suppress(OSError, ValueError):
        return find()
    return []
