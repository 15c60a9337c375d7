"""A stored object read through the cache."""

import operator
from contextlib import closing, suppress
from typing import Any, Self

from ...cache._base import digest
from ...cache._blocks import PendingFetch, RangeIgnoredError, SparseReader, has_pages
from ...cache._counting import Waiting
from ...cache._disk import whole_file_name
from ...cache._records import Record
from .._stores import ObjectInfo
from .._stores.transport import ObjectChangedError, missing_error
from ._blob import Blob, Progress
from ._catalog import Catalog, entry_in
from ._remote_source import RemoteSource, Survey, survey_object


class RemoteBlob(Blob):
    """One version of a store's object, whose bytes come through the cache."""

    _allows_pages = False
    _sparse: SparseReader | None = None

    def __init__(
        self, catalog: Catalog, path: str, entry: ObjectInfo, survey: Survey | None
    ) -> None:
        self.source = source = RemoteSource(catalog, path, entry, survey)
        self.cache, self.entry = catalog.cache, entry
        self.path, self.url, self.identity = path, source.url, catalog.backend.identity(path)
        self.size, self.block_size = source.size or 0, source.block_size
        self.version = entry.version or digest(survey and survey.checksums)
        source.whole_file = whole_file_name(digest(self.identity, self.version, self.size))
        self.caches = 0 < source.config.block_size <= self.cache.capacity_bytes

    @classmethod
    def of(cls, catalog: Catalog, path: str, entry: ObjectInfo, *, since: float) -> Self:
        """`since` is when the entry was first seen, and stands in for a version it lacks."""
        if entry.version is not None and entry.size is not None:
            return cls(catalog, path, entry, None)
        return cls(catalog, path, entry, survey_object(catalog, path, entry, since=since))

    @classmethod
    def of_record(cls, catalog: Catalog, path: str, record: Record) -> Self:
        if not (entry := entry_in(record)):
            raise missing_error(catalog.backend.describe(path))
        if not entry.is_file:
            url = catalog.backend.describe(path)
            raise FileNotFoundError(f"{url} is a folder; name a file in it")
        return cls.of(catalog, path, entry, since=record.since)

    @classmethod
    def current(cls, catalog: Catalog, path: str) -> Self:
        path = catalog.pin(path)
        with suppress(ObjectChangedError):  # from a survey, which has voided the record
            return cls.of_record(catalog, path, catalog.stat(path))
        return cls.of_record(catalog, path, catalog.stat(path))

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        loop = (source.resident_blocks, source.window_bytes, source.loop_began)
        return type(self), (source.catalog, self.path, self.entry, source.survey), loop

    def __setstate__(self, loop: tuple[float, int, float]) -> None:
        self.source.resident_blocks, self.source.window_bytes, self.source.loop_began = loop

    def allow_pages(self) -> Self:
        """For a reader that does not say what it will read next, so that misses may fetch pages."""
        source = self.source
        # A survey's checksums are of whole blocks, and so are the shared tier's entries.
        if not (self._allows_pages or source.survey or source.config.shared_cache):
            self._allows_pages, source.trace = True, source.trace and source.trace.sparse()
            if self.caches and has_pages(self.size, self.block_size):
                self._sparse = SparseReader(self.cache, source)
        return self

    def may_fetch_pages(self, index: int) -> bool:
        """Whether a small read of this block would leave the rest of it unfetched."""
        return bool(self._sparse) and not self.cache.has_or_awaits(self.source, index)

    def read(self, start: int, stop: int) -> bytes:
        if trace := self.source.trace:
            start, stop = self._clamp(start, stop)
            if 0 <= start < stop:
                trace.read(start, stop - start, start)
        return self.read_untraced(start, stop)

    def read_untraced(self, start: int, stop: int) -> bytes:
        """For an open file, which records its own reads."""
        start, stop = self._clamp(start, stop)
        if not 0 <= start < stop:
            return self._nothing(start)
        if not self.caches and (data := self._read_directly(start, stop)) is not None:
            return data
        if self._sparse:
            return self._sparse.read(start, stop)
        return self.cache.read(self.source, start, stop)

    def read_without_storing(self, start: int, stop: int) -> bytes:
        """For bytes that the disk has no room for: only they are fetched, and not whole blocks."""
        start, stop = self._clamp(start, stop)
        if self.has_range(start, stop) or self.source.config.shared_cache:  # which holds blocks
            return self.read(start, stop)
        return self._read_directly(start, stop) or self.read(start, stop)

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out`, which must not reach past the end. Untraced too."""
        if self._sparse and len(out):
            self._sparse.read_into(operator.index(start), out)
        elif self.caches:
            self.cache.read_into(self.source, operator.index(start), out)
        else:
            out[:] = self.read_untraced(start, start + len(out))

    def map(self, start: int, stop: int, *, writable: bool = False) -> memoryview:
        start, stop = self._clamp(start, stop)
        if not (self.caches and 0 <= start < stop):
            data = self.read(start, stop)
            return memoryview(bytearray(data) if writable else data)
        view = self.cache.map(self.source, start, stop, writable=writable)
        if trace := self.source.trace:
            trace.map(start, view)
        return view

    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None:
        self.start_fetching(start, stop, progress)

    def start_fetching(
        self, start: int, stop: int, progress: Progress | None
    ) -> list[PendingFetch]:
        start, stop = self._clamp(max(start, 0), stop)
        if trace := self.source.trace:
            trace.prefetch(start, stop)
        if self._sparse and start < stop and not progress:
            return self._sparse.prefetch(start, stop)
        if self.caches:
            return self.cache.prefetch(self.source, start, stop, progress)
        if progress:
            progress(max(0, stop - start))
        return []

    @property
    def unmapped_bytes(self) -> float:
        return self.cache.unmapped_bytes

    def block_name(self, index: int) -> str:
        return self.source.block_name(index)

    def cancel_prefetch(self) -> None:
        if self._sparse:
            self._sparse.cancel_prefetch()
        else:
            self.cache.cancel_prefetch(self.source)

    def has_range(self, start: int, stop: int) -> bool:
        tiers, source = self.cache.tiers, self.source
        return all(tiers.has(source, index) for index in source.blocks_of(start, stop))

    def is_on_disk(self) -> bool:
        tiers, source = self.cache.tiers, self.source
        return all(tiers.has_on_disk(source, index) for index in source.blocks_of(0, self.size))

    def _clamp(self, start: int, stop: int) -> tuple[int, int]:
        """As plain integers, since NumPy's would overflow."""
        return operator.index(start), min(operator.index(stop), self.size)

    def _nothing(self, start: int) -> bytes:
        if start < 0:
            raise ValueError(f"cannot read {self.url} from byte {start}; start at 0 or later")
        return b""

    def _read_directly(self, start: int, stop: int) -> bytes | None:
        """With nowhere to keep a block, fetch just the bytes wanted, if the store allows it."""
        if self.source.survey or not self.source.supports_ranges:
            return None

        def attempt() -> bytes:
            with closing(self.source.open_range(start, stop)) as reader:
                return reader.read(stop - start)

        with suppress(RangeIgnoredError):
            with Waiting(self.cache.stats):
                data = self.source.catalog.patiently(self.path, attempt)
            self.cache.stats.bytes_served += stop - start
            self.cache.tiers.publish_counts()
            return data
        return None
