"""The cache over a plain function, for data that no fsspec filesystem serves."""

import io
import math
import operator
import os
import time
from collections.abc import Callable
from functools import partial

from ._base import ForkSafeLock, Lru, boot_time, digest
from ._blocks import BlockSource, Reader, TieredCache
from ._counting import CacheStats, note_latency
from ._records import Answer, Dated, Freshness, OfflineError, Record, Topic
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
        self.topic, self.dated = topic, Dated(record, boot_time())
        self.indexes: set[int] = set()
        self.just_validated = False

    @property
    def record(self) -> Record:
        """Its value names the blocks, and its version is the signature."""
        return self.dated.by_this_clock()

    def open_range(self, start: int, stop: int) -> Reader:
        return io.BytesIO(self._fetch(self._path, start, stop - start))


def _answer(known: Record | None, token: str | None) -> Answer:
    """The blocks keep their name only while a signature vouches for them."""
    is_same = known and token is not None and token == known.version
    return Answer(known.value if known and is_same else os.urandom(16).hex(), token)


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
        self._freshness = Freshness(
            self._cache.records, self._config, self._cache.stats, clock=clock
        )
        self._lock = ForkSafeLock()  # so that a file and its blocks change together
        self._files: Lru[str, _File] = Lru(_MAX_TRACKED_FILES)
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
        if abs(self._clock() - self._pruned_at) >= _PRUNE_INTERVAL_SECONDS:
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
        known = self._recall(path)
        answer = _answer(known, str(token))._replace(asked_at=self._clock())
        (record,) = self._freshness.accept([(self._topic(path), known, answer)])
        self._adopt(path, record).just_validated = True
        return not known or known.version in (None, str(token))

    def remove_file(self, path: str) -> None:
        with self._lock:
            self._cache.records.discard(self._topic(path))
            self._drop_blocks(path)

    def flush(self) -> None:
        """Drop every file that this cache has read."""
        for path, _ in self._files.items():
            self.remove_file(path)

    def prune(self) -> None:
        """Drop expired files that no signature could renew. Reads do this about once a second."""
        self._pruned_at = self._clock()
        config = self._config
        if config.max_staleness in (0, math.inf) or config.offline or config.stale_on_error:
            return
        for path, file in self._files.items():
            if file.record.version is None and not self._freshness.is_usable(file.record):
                self.remove_file(path)

    def _open(self, path: str) -> _File:
        if file := self._files.get(path):
            was_validated, file.just_validated = file.just_validated, False
            if self._freshness.is_usable(file.record) or (
                was_validated and not self._config.max_staleness
            ):
                return file
        ask, recall = partial(self._ask, path), partial(self._recall, path)
        return self._adopt(
            path, self._freshness.answer(self._topic(path), ask, url=path, recall=recall)
        )

    def _ask(self, path: str) -> Answer:
        try:
            token = str(self._signature(path)) if self._signature else None
        except TimeoutError as error:
            if self._config.stale_on_error and self._recall(path):
                raise ConnectionError(error) from error
            raise
        return _answer(self._recall(path), token)

    def _topic(self, path: str) -> Topic:
        return Topic("file", f"fetcher://{digest(self._namespace, path)}")

    def _recall(self, path: str) -> Record | None:
        file = self._files.get(path)
        return self._cache.records.get(self._topic(path)) or (file.record if file else None)

    def _adopt(self, path: str, record: Record) -> _File:
        """The file that the record stands for. The blocks of any other go."""
        with self._lock:
            topic = self._topic(path)
            record = self._cache.records.get(topic) or record  # another thread may have a later one
            if not (file := self._files.get(path)) or file.record.value != record.value:
                self._drop_blocks(path)
                file = _File(self._fetch, path, topic, record, self._config.block_size)
                self._files.put(path, file)
            file.dated = Dated(record, boot_time())
            return file

    def _drop_blocks(self, path: str) -> None:
        if file := self._files.get(path):
            self._files.discard(path)
            file.retired = True
            self._cache.tiers.discard(file, file.indexes)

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
