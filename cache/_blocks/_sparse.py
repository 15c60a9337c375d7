"""Reads that may be scattered: served by whole blocks where those are held, and else by pages."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from .._base import Lru
from ._fetcher import PendingFetch
from ._paging import PagePlanner, Stretch
from ._source import BlockSource, RangeIgnoredError, Reader
from ._tiered_cache import TieredCache, filled_bytes

_MAX_PLANNERS = 1024
# By object, since `cat_file` has a new source for each read.
_planners: weakref.WeakKeyDictionary[TieredCache, Lru[str, PagePlanner]] = (
    weakref.WeakKeyDictionary()
)


class _NoRangesError(OSError):
    """As RangeIgnoredError, at which the fetcher would store the whole object in pages."""


class _Pages(BlockSource):
    """An object in pages of one size. They share its key, and so are listed and cleared with it."""

    def __init__(self, whole: BlockSource, page_size: int) -> None:
        super().__init__(
            identity="", version="", size=whole.size, block_size=page_size, label=whole.label
        )
        self.key, self._whole = whole.key, whole

    @property
    def holds_replies(self) -> bool:
        return self._whole.holds_replies

    def block_name(self, index: int) -> str:
        return f"b-{self.key}-{self.block_size}x{index}"

    def open_range(self, start: int, stop: int) -> Reader:
        return _PageReader(self._whole, start, stop)

    def patience(self) -> Callable[[BaseException], None]:
        return self._whole.patience()


class _PageReader:
    def __init__(self, whole: BlockSource, start: int, stop: int) -> None:
        self._whole = whole
        with self._needing_ranges():
            self._reader = whole.open_range(start, stop)

    def read(self, count: int, /) -> bytes:
        with self._needing_ranges():
            return self._reader.read(count)

    def close(self) -> None:
        self._reader.close()

    @contextmanager
    def _needing_ranges(self) -> Iterator[None]:
        try:
            yield
        except RangeIgnoredError:
            self._whole.supports_ranges = False
            raise _NoRangesError from None


class SparseReader:
    """For a source that `has_pages`. Ranges are not empty, and lie within the object."""

    def __init__(self, cache: TieredCache, source: BlockSource) -> None:
        self._cache, self._whole = cache, source
        self._sources = {source.block_size: source}

    def read(self, start: int, stop: int) -> bytes:
        cache, whole = self._cache, self._whole
        index, offset = divmod(start, whole.block_size)
        is_in_one = (end := offset + stop - start) <= whole.block_size
        if is_in_one and (part := cache.tiers.read(whole, index, offset, end)) is not None:
            cache.stats.bytes_served += len(part)
            return part
        with suppress(_NoRangesError):
            stretches = self._plan(start, stop)
            if len(stretches) == 1 and stretches[0].stop == stop:
                return cache.read(self._source(stretches[0].unit), start, stop)
            return filled_bytes(stop - start, partial(self._fill, stretches))
        return cache.read(whole, start, stop)

    def read_into(self, start: int, out: memoryview) -> None:
        try:
            self._fill(self._plan(start, start + len(out)), out)
        except _NoRangesError:
            self._cache.read_into(self._whole, start, out)

    def prefetch(self, start: int, stop: int) -> list[PendingFetch]:
        index, offset = divmod(start, self._whole.block_size)
        if offset + stop - start <= self._whole.block_size and self._cache.renew(
            self._whole, index
        ):
            return []
        return [fetch for stretch in self._plan(start, stop) for fetch in self._prefetch(stretch)]

    def cancel_prefetch(self) -> None:
        for source in list(self._sources.values()):
            self._cache.cancel_prefetch(source)

    def _plan(self, start: int, stop: int) -> list[Stretch]:
        cache, whole = self._cache, self._whole
        if not whole.supports_ranges:
            return [Stretch(whole.block_size, start, stop)]
        if (planners := _planners.get(cache)) is None:
            planners = _planners.setdefault(cache, Lru(_MAX_PLANNERS))
        if not (planner := planners.get(whole.key)):
            planner = PagePlanner(whole.size or 0, whole.block_size)
            planners.put(whole.key, planner, 1)
        return planner.plan(
            start, stop, lambda unit, index: cache.has_or_awaits(self._source(unit), index)
        )

    def _fill(self, stretches: list[Stretch], out: memoryview) -> None:
        start, block_size = stretches[0].start, self._whole.block_size
        stop = start + len(out)
        if len(stretches) > 1 or stretches[0].stop > stop:
            for (
                stretch
            ) in stretches:  # so that they come side by side. Whole blocks pace themselves.
                if stretch.is_missing and stretch.unit != block_size:
                    self._prefetch(stretch)
        for stretch in sorted(stretches, key=lambda it: it.unit != block_size):
            with out[stretch.start - start : min(stretch.stop, stop) - start] as part:
                self._cache.read_into(self._source(stretch.unit), stretch.start, part)

    def _prefetch(self, stretch: Stretch) -> list[PendingFetch]:
        return self._cache.prefetch(self._source(stretch.unit), stretch.start, stretch.stop)

    def _source(self, unit: int) -> BlockSource:
        return self._sources.get(unit) or self._sources.setdefault(unit, _Pages(self._whole, unit))
