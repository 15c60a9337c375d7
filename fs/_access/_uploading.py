"""Uploads an object, and puts what was sent into the cache, so that reading it moves nothing."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from xxhash import xxh3_128_digest

from ...cache._base import Workers
from ...cache._records import OfflineError
from .._objects import DEFAULT_BLOCK_SIZE, Catalog, RemoteBlob, entry_in
from .._stores import S3Uploads, uploads_of
from ._store import Store, _CachedStore

Chunks = Iterable[bytes | memoryview]

_PART_BYTES = 2**24
_MAX_THREADS = 4

_workers = Workers(min(_MAX_THREADS, os.cpu_count() or 1))


class Uploader:
    """For a store where an object of any size appears at once, so that it needs no draft."""

    def __init__(self, catalog: Catalog, uploads: S3Uploads) -> None:
        self._catalog, self._uploads = catalog, uploads
        self.abort_unfinished = uploads.abort_unfinished

    @classmethod
    def of(cls, store: Store) -> "Uploader | None":
        if isinstance(store, _CachedStore) and (uploads := uploads_of(store._catalog.backend)):
            return cls(store._catalog, uploads)
        return None

    def upload(
        self, path: str, chunks: Chunks, *, size: int, again: Callable[[], Chunks] | None
    ) -> None:
        """A block's name holds its object's version, which the store gives only at the end. So
        the cache is filled from `again`, with the parts that prove to be those that were sent."""
        catalog, config = self._catalog, self._catalog.config_for(path)
        if config.offline:
            url = catalog.backend.describe(path)
            raise OfflineError(f"cannot change {url} while offline is set; unset it to write")
        unit = max(_PART_BYTES, -(-size // self._uploads.max_parts))
        unit += -unit % (config.block_size or DEFAULT_BLOCK_SIZE)
        checksums: list[bytes] = []

        def noted(part: bytes) -> bytes:
            checksums.append(xxh3_128_digest(part))
            return part

        try:
            version = self._uploads.upload(path, map(noted, _parts(chunks, unit, size)), size=size)
        finally:
            catalog.invalidate(path, below=False)
        if again and size <= catalog.cache.prefetch_bytes:
            with suppress(OSError):  # the object is written, whatever happens here
                record = catalog.stat(path, as_of=time.time())
                if (entry := entry_in(record)) and (entry.version, entry.size) == (version, size):
                    blob = RemoteBlob.of_record(catalog, path, record)
                    _fill(blob, _parts(again(), unit, size), checksums, unit)


def _fill(blob: RemoteBlob, parts: Iterable[bytes], checksums: list[bytes], unit: int) -> None:
    def store(numbered: tuple[int, bytes]) -> None:
        number, part = numbered
        if xxh3_128_digest(part) == checksums[number]:
            for at in range(0, len(part), blob.block_size):
                index = (number * unit + at) // blob.block_size
                blob.cache.tiers.accept(blob.source, index, part[at : at + blob.block_size])

    for _ in _workers.map(store, enumerate(parts)) if blob.caches else ():
        pass


def _parts(chunks: Chunks, length: int, size: int) -> Iterator[bytes]:
    """Copies, so that a part cannot change between its checksum and its upload."""
    pieces, total = list[memoryview](), 0
    for chunk in chunks:
        view = memoryview(chunk)
        while view:
            pieces.append(view[: length - total % length])
            view, total = view[len(pieces[-1]) :], total + len(pieces[-1])
            if total % length == 0:
                yield b"".join(pieces)
                pieces.clear()
    assert total == size
    if pieces or not size:
        yield b"".join(pieces)
