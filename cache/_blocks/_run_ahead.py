"""Read-ahead for a reader whose order is only guessed, from how far it has gone in order."""

from ._pacing import BULK_DISTANCE_BYTES, read_ahead_end
from ._read_ahead import Progress, ReadAhead
from ._source import BlockSource
from ._tiered_cache import TieredCache


class _Blocks:
    """Its prefetches are left out of traces, since a replay makes the same guess by itself."""

    def __init__(self, cache: TieredCache, source: BlockSource) -> None:
        self.cache, self._source, self.read_at = cache, source, 0
        self.size, self.block_size = source.size or 0, source.block_size

    def block_name(self, index: int) -> str:
        return self._source.block_name(index)

    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None:
        bulk = start - self.read_at >= BULK_DISTANCE_BYTES
        self.cache.prefetch(self._source, start, stop, progress, bulk=bulk)

    def cancel_prefetch(self) -> None:
        self.cache.cancel_prefetch(self._source)


class RunAhead:
    """Follows one run of reads, from `start` on. Each block is a step, and the window grows."""

    def __init__(self, cache: TieredCache, source: BlockSource, start: int) -> None:
        self._blocks = blocks = _Blocks(cache, source)
        unit = blocks.block_size
        self._base, self._until = start - start % unit, 0
        steps = ([(blocks, at, at + unit)] for at in range(self._base, blocks.size, unit))
        self._ahead = ReadAhead(steps, 0)

    def reach(self, start: int, stop: int, *, run_start: int) -> None:
        unit, room = self._blocks.block_size, self._blocks.cache.prefetch_bytes
        until = read_ahead_end(start, stop, run_start=run_start, block_size=unit, room=room)
        if until > max(self._until, start):
            self._blocks.read_at, self._until = start, until
            self._ahead.window_bytes = until - (start - start % unit)
            self._ahead.reach((start - self._base) // unit)

    def close(self) -> None:
        self._ahead.close()
