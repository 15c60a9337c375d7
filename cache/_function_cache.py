"""The cache over a plain function, for data that no fsspec filesystem serves."""

import io
import math
import operator
import os
import time
from collections.abc import Callable

from cachetools import LRUCache

from ._base import ForkSafeLock, digest
from ._blocks import BlockSource, Reader, TieredCache
from ._counting import CacheStats, note_latency
from ._records import OfflineError, Record, Topic, is_fresh
from ._settings import CacheConfig
from ._tuning import Recorder

Fetch = Callable[[str, int, int], bytes]

_MAX_TRACKED_FILES = 2**16
_PRUNE_INTERVAL_SECONDS = 1.0


class _File(BlockSource):
    """A path's blocks, from one confirmation until it changes or is dropped."""

    def __init__(self, fetch: Fetch, path: str, topic: Topic, record: Record, block: int) -> None:
        super().__init__(
            identity=topic.subject, version=record.value, size=None, block_size=block, label=""
        )
        self._fetch, self._path = fetch, path
        self.topic, self.record = topic, record  # the record's version is the signature
        self.indexes: set[int] = set()
        self.just_validated = False

    def open_range(self, start: int, stop: int) -> Reader:
        return io.BytesIO(self._fetch(self._path, start, stop - start))


class BlockCache:
    """An LRU cache of the blocks that `fetcher(path, offset, count)` returns.

    A short block ends a file. `signature(path)`, if given, returns a token that changes whenever
    the file does: an expired file whose token is unchanged is then not fetched again.
    Blocks on disk are shared with every `BlockCache` of the same `namespace`.
    """

    def __init__(
        self,
        fetcher: Fetch,
        config: CacheConfig | None = None,
        *,
        signature: Callable[[str], object] | None = None,
        namespace: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._config = config or CacheConfig.load()
        self._fetcher, self._signature, self._clock = fetcher, signature, clock
        # Two fetchers may give the same path different bytes, so sharing is never assumed.
        self._namespace = os.urandom(16).hex() if namespace is None else namespace
        self._cache, self._recorder = TieredCache(self._config), Recorder.of(self._config)
        self._lock = ForkSafeLock()  # guards the table of files
        self._files: LRUCache[str, _File] = LRUCache(_MAX_TRACKED_FILES)
        self._pruned_at = clock()

    @property
    def size(self) -> int:
        """Bytes held in memory."""
        self.prune()
        return self._cache.tiers.memory.size

    def stats(self) -> CacheStats:
        return self._cache.snapshot_stats()

    def read(self, path: str, offset: int, count: int) -> bytes:
        """Up to `count` bytes. Raises EOFError if `offset` is at or past the end of the file."""
        offset, count = operator.index(offset), operator.index(count)
        if offset < 0 or count < 0:
            raise ValueError(f"cannot read {count} bytes at {offset} of {path}; use 0 or more")
        if not count:
            return b""
        if not self._config.block_size or count > self._cache.capacity_bytes:
            return self._fetch(path, offset, count)
        if self._clock() - self._pruned_at >= _PRUNE_INTERVAL_SECONDS:
            self.prune()
        file, parts = self._open(path), list[bytes]()
        for index in file.blocks_of(offset, offset + count):
            start, stop = file.part_of(index, offset, offset + count)
            file.indexes.add(index)
            parts.append(self._cache.read_block(file, index, start, stop))
            if len(parts[-1]) < stop - start:
                break
        if not any(parts):
            raise EOFError(f"offset {offset} is past the end of {path}")
        if self._recorder:  # under a digest, since the path may hold anything
            name, version = file.topic.subject, file.record.value
            self._recorder.follow(
                identity=name, version=version, url=name, size=None, block_size=None
            ).read(offset, sum(map(len, parts)), offset)
        return b"".join(parts)

    def validate_signature(self, path: str, token: object) -> bool:
        """Record the file's version as of now. False if it changed, which drops its blocks."""
        with self._lock:
            file = self._lookup(path)
            unchanged = not file or file.record.version == str(token)
            first_seen = bool(file and file.record.version is None)
            self._confirm(path, str(token), self._clock()).just_validated = True
        return unchanged or first_seen

    def remove_file(self, path: str) -> None:
        with self._lock:
            if file := self._lookup(path):
                del self._files[path]
                file.retired = True
                self._cache.records.discard(file.topic)
                self._cache.tiers.discard(file, file.indexes)

    def flush(self) -> None:
        """Drop every file that this cache has read."""
        with self._lock:
            for path in list(self._files):
                self.remove_file(path)

    def prune(self) -> None:
        """Drop expired files that no signature could renew. Reads do this about once a second."""
        self._pruned_at = self._clock()
        config = self._config
        if config.max_staleness in (0, math.inf) or config.offline or config.stale_on_error:
            return
        with self._lock:
            for path, file in list(self._files.items()):
                if file.record.version is None and not self._is_fresh(file):
                    self.remove_file(path)

    def _open(self, path: str) -> _File:
        with self._lock:
            file = self._lookup(path)
            if file and (self._is_fresh(file) or self._config.offline):
                file.just_validated = False
                return file
            if not self._signature:
                return self._confirm(path, None, self._clock())
        self._require_online(path)
        asked_at = self._clock()
        try:
            token = str(self._signature(path))
        except (ConnectionError, TimeoutError):
            if file and self._config.stale_on_error:
                return file
            raise
        with self._lock:
            return self._confirm(path, token, asked_at)

    def _is_fresh(self, file: _File) -> bool:
        if not (limit := self._config.max_staleness):
            return file.just_validated
        return is_fresh(file.record.confirmed, now=self._clock(), max_staleness=limit)

    def _topic(self, path: str) -> Topic:
        return Topic("file", f"fetcher://{digest(self._namespace, path)}")

    def _lookup(self, path: str) -> _File | None:
        if path not in self._files and (record := self._cache.records.get(self._topic(path))):
            self._track(path, record)
        return self._files.get(path)

    def _track(self, path: str, record: Record) -> _File:
        file = _File(self._fetch, path, self._topic(path), record, self._config.block_size)
        self._files[path] = file
        return file

    def _confirm(self, path: str, token: str | None, now: float) -> _File:
        file = self._lookup(path)
        if file and token is not None and token == file.record.version:
            file.record = file.record._replace(confirmed=now)
        else:
            self.remove_file(path)
            file = self._track(path, Record(os.urandom(16).hex(), token, now, now))
        self._cache.records.put(file.topic, file.record)
        return file

    def _require_online(self, path: str) -> None:
        if self._config.offline:
            raise OfflineError(f"{path} is not cached and offline is set; fetch it while online")

    def _fetch(self, path: str, offset: int, count: int) -> bytes:
        self._require_online(path)
        self._cache.stats.requests += 1
        started = time.monotonic()
        data = self._fetcher(path, offset, count)
        note_latency(self._cache.stats, time.monotonic() - started)
        if (received := len(data)) > count:
            raise OSError(f"the fetcher gave {received} bytes of {path} when asked for {count}")
        self._cache.stats.bytes_fetched += received
        if received < count and self._config.block_size == count:
            self._check_is_last(path, offset // count)
        return data

    def _check_is_last(self, path: str, index: int) -> None:
        with self._lock:
            file = self._files.get(path)
            later = [other for other in list(file.indexes) if other > index] if file else []
            if file and any(self._cache.tiers.has(file, other) for other in later):
                self.remove_file(path)
                raise OSError(
                    f"block {index} of {path} is short although a later one is cached, so the "
                    "file has changed or the fetcher cut it; read it again"
                )
