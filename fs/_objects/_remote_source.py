"""One version of a stored object, as a source of blocks."""

import io
import json
import os
import time
import weakref
from collections.abc import Callable
from contextlib import closing
from json.encoder import encode_basestring_ascii as _quoted
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ...cache._base import digest, raise_if_abandoned
from ...cache._blocks import BlockSource, Reader
from ...cache._counting import Waiting
from ...cache._records import OfflineError
from ...cache._settings import patience_of
from .._stores import Download, ObjectInfo
from .._stores.transport import ObjectChangedError, Patience, changed_error, note_answer, redact
from ._catalog import Catalog
from ._shared_tier import shared_tier

DEFAULT_BLOCK_SIZE = 4 * 2**20  # the unit of work when `block_size` is 0


class Survey(NamedTuple):
    """What one whole download showed of an object that has no version, or no stated size.

    A single reply is of one version. The checksums tell if a block fetched later is too.
    """

    token: str  # names its blocks
    size: int
    checksums: list[int]


class RemoteSource(BlockSource):
    def __init__(
        self, catalog: Catalog, path: str, entry: ObjectInfo, survey: Survey | None
    ) -> None:
        self.catalog, self.path, self.entry, self.survey = catalog, path, entry, survey
        self.url, self.config = catalog.backend.describe(path), catalog.config_for(path)
        self.store = catalog.store_of(path)
        size = survey.size if survey else entry.size
        super().__init__(
            identity=catalog.backend.identity(path),
            version=survey.token if survey else str(entry.token),
            size=size,
            block_size=self.config.block_size or DEFAULT_BLOCK_SIZE,
            label=_label(self.url, entry),
        )
        self.supports_ranges, self.trace = entry.size is not None, None
        if catalog.recorder:
            has_own_size = self.config.block_size != catalog.config.block_size
            self.trace = catalog.recorder.follow(
                identity=catalog.backend.identity(path),
                version=survey.token if survey else str(entry.token),
                url=redact(self.url),
                size=size or 0,
                block_size=self.config.block_size if has_own_size else None,
            )

    def open_range(self, start: int, stop: int) -> Reader:
        place = self.config.shared_cache
        if not place or self.survey or self.config.offline:  # a survey's blocks have private names
            return self.open_directly(start, stop)
        source = weakref.proxy(self)  # a paused download must not keep it alive
        tier = shared_tier(place, self.catalog.cache, self.config.concurrency)
        return tier.open_range(source, start, stop, lambda *span: source.open_directly(*span))

    def open_directly(self, start: int, stop: int) -> Reader:
        return _GuardedReader(self, start, stop)

    @property
    def holds_replies(self) -> bool:
        return self.catalog.backend.holds_replies

    def patience(self) -> Callable[[BaseException], None]:
        return Patience(self.store, patience_of(self.config)).wait_out

    def download(self, start: int, stop: int | None, *, is_checked: bool = False) -> Download:
        if self.config.offline:
            raise OfflineError(
                f"{self.url} is not cached from byte {start} on, and offline is set; "
                "fetch it while online"
            )
        stop = None if self.entry.size is None else stop
        return Download(self.catalog.backend, self.path, self.entry, start, stop, is_checked)


def _label(url: str, entry: ObjectInfo) -> str:
    """As `json.dumps` writes it, which takes five times as long."""
    version = "null" if entry.version is None else _quoted(entry.version)
    size = "null" if entry.size is None else entry.size
    return f'{{"url": {_quoted(url)}, "version": {version}, "size": {size}}}'


class _GuardedReader:
    """Checks a surveyed object's blocks, and has the catalog forget an object that changed."""

    def __init__(self, source: RemoteSource, start: int, stop: int) -> None:
        self._source = weakref.proxy(source)  # a paused download must not keep it alive
        self._download = source.download(start, stop, is_checked=bool(source.survey))
        self._next_index, self._block = start // source.block_size, io.BytesIO()
        self._trace, self._began = source.trace, time.monotonic()

    def read(self, count: int) -> bytes:
        try:
            if not (survey := self._source.survey):
                data = self._download.read(count)
            else:
                data = self._block.read(count) or self._load_block(survey).read(count)
        except ObjectChangedError:
            self._source.catalog.invalidate(self._source.path, below=False)
            raise
        note_answer(self._source.store)
        return data

    def _load_block(self, survey: Survey) -> io.BytesIO:
        block = self._download.read(self._source.block_length(self._next_index))
        if xxh3_64_intdigest(block) != survey.checksums[self._next_index]:
            raise changed_error(self._source.url)
        self._next_index, self._block = self._next_index + 1, io.BytesIO(block)
        return self._block

    def close(self) -> None:
        self._download.close()
        if self._trace and (received := self._download.received_bytes):
            self._trace.fetch(received, began=self._began, answered=self._download.answered_at)


def survey_object(catalog: Catalog, path: str, entry: ObjectInfo, *, since: float) -> Survey:
    """The survey for this sighting of the object, which downloads it if there is none yet."""
    identity, block_size = catalog.backend.identity(path), catalog.config_for(path).block_size
    key = digest("survey 1", identity, entry.version or since, block_size)
    if known := catalog.cache.recall(key):
        return Survey(*json.loads(known))
    try:
        with Waiting(catalog.cache.stats):
            survey = catalog.patiently(path, lambda: _download_whole(catalog, path, entry))
    except ObjectChangedError:
        catalog.invalidate(path, below=False)
        raise
    catalog.cache.remember(key, json.dumps(survey).encode())
    catalog.cache.tiers.publish_counts()
    return survey


def _download_whole(catalog: Catalog, path: str, entry: ObjectInfo) -> Survey:
    survey = Survey(os.urandom(16).hex(), 0, [])
    source, size = RemoteSource(catalog, path, entry, survey), 0
    with closing(source.download(0, None)) as download:
        while block := download.read(source.block_size):
            raise_if_abandoned()
            catalog.cache.tiers.offer(source, len(survey.checksums), block)
            survey.checksums.append(xxh3_64_intdigest(block))
            size += len(block)
    if entry.size not in (None, size):
        raise changed_error(source.url)
    return survey._replace(size=size)
