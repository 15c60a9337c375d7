"""Uploads an object, and keeps what passes in the cache, so that reading it moves nothing."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from ...cache._base import Workers
from ...cache._records import OfflineError
from .._objects import Catalog, RemoteBlob, entry_in
from .._stores import ObjectInfo, Uploads, uploads_to
from ._store import Store, _CachedStore

Chunks = Iterable[bytes | memoryview]

_PART_BYTES, _PART_STEP_BYTES = 2**24, 2**20
_MAX_THREADS = 4

_workers = Workers(min(_MAX_THREADS, os.cpu_count() or 1))


class Uploader:
    """For a store where an object of any size appears at once, so that it needs no draft."""

    def __init__(self, catalog: Catalog, uploads: Uploads) -> None:
        self._catalog, self._uploads = catalog, uploads
        self.abort_unfinished = uploads.abort_unfinished

    @classmethod
    def of(cls, store: Store, folder: str) -> "Uploader | None":
        if not isinstance(store, _CachedStore):
            return None
        if store._catalog.config_for(folder).offline:  # where its filesystem refuses to write
            return None
        uploads = uploads_to(store._catalog.backend, folder)
        return cls(store._catalog, uploads) if uploads else None

    def upload(self, path: str, chunks: Chunks, *, size: int) -> None:
        catalog = self._catalog
        if catalog.config_for(path).offline:
            url = catalog.backend.describe(path)
            raise OfflineError(f"cannot change {url} while offline is set; unset it to write")
        part_bytes = max(_PART_BYTES, -(-size // self._uploads.max_parts))
        part_bytes += -part_bytes % _PART_STEP_BYTES
        # Copies, so that the store and the cache get the same bytes.
        parts = map(b"".join, _cut(chunks, part_bytes, size))
        passing = _PassingBlocks(catalog, path, size)
        try:
            try:
                version = self._uploads.upload(path, passing.keep(parts), size=size)
            finally:
                catalog.invalidate(path, below=False)
            with suppress(OSError):  # the object is written, whatever happens here
                passing.name_after(version)
        finally:
            passing.discard()


class _PassingBlocks:
    """A block's name holds its object's version, which the store gives only at the end.

    Until then the blocks are stored under a version that no reader can know.
    """

    def __init__(self, catalog: Catalog, path: str, size: int) -> None:
        self._catalog, self._path, self._size = catalog, path, size
        entry = ObjectInfo.of({"size": size}, f"uploading-{os.urandom(16).hex()}")
        blob = RemoteBlob(catalog, path, entry, None)
        self._source, self._tiers, self._count = blob.source, catalog.cache.tiers, 0
        self._is_wanted = blob.caches and self._tiers.disk and size <= catalog.cache.prefetch_bytes

    def keep(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        cutter = _Cutter(self._source.block_size, self._size)
        for part in parts:
            for pieces in cutter.add(part) if self._is_wanted else ():
                block = pieces[0] if len(pieces) == 1 else b"".join(pieces)
                self._count += 1
                self._tiers.write_to_disk(self._source, self._count - 1, block)
            yield part

    def name_after(self, version: str | None) -> None:
        """Unless another writer has already replaced the object."""
        if not (self._count and version):
            return
        record = self._catalog.stat(self._path, as_of=time.time())
        if (entry := entry_in(record)) and (entry.version, entry.size) == (version, self._size):
            source = RemoteBlob.of_record(self._catalog, self._path, record).source
            move = partial(self._tiers.move, self._source, source)
            for _ in _workers.map(move, range(self._count)):
                pass

    def discard(self) -> None:
        self._tiers.discard(self._source, range(self._count))


class _Cutter:
    """Cuts a stream of known size into runs of one length, each given as views of the stream."""

    def __init__(self, length: int, size: int) -> None:
        self._length, self._size, self._pieces, self.total = length, size, list[memoryview](), 0

    def add(self, chunk: bytes | memoryview) -> Iterator[list[memoryview]]:
        view = memoryview(chunk)
        while view:
            piece = view[: self._length - self.total % self._length]
            view, self.total = view[len(piece) :], self.total + len(piece)
            self._pieces.append(piece)
            if self.total % self._length == 0 or self.total == self._size:
                pieces, self._pieces = self._pieces, []
                yield pieces


def _cut(chunks: Chunks, length: int, size: int) -> Iterator[list[memoryview]]:
    cutter = _Cutter(length, size)
    for chunk in chunks:
        yield from cutter.add(chunk)
    assert cutter.total == size
    if not size:
        yield []
