"""Blocks from stores that can only send an object from its start."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from .._base import in_flight, start_afresh_after_forks
from .._disk import Claim
from .._settings import CacheConfig
from ._source import BlockSource, Reader
from ._tiers import Tiers


@dataclass
class _Cursor:
    """An open download, kept between reads so that a sequential pass costs one of them."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    reader: Reader | None = None
    next_index: int = 0

    def close(self) -> None:
        if self.reader:
            self.reader.close()
        self.reader, self.next_index = None, 0


class Sweeps:
    def __init__(
        self,
        tiers: Tiers,
        config: CacheConfig,
        room_bytes: int,
        *,
        deliver: Callable[[BlockSource, int, bytes], None],
    ) -> None:
        self._tiers, self._concurrency, self._room_bytes = tiers, config.concurrency, room_bytes
        self._deliver = weakref.WeakMethod(deliver)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._cursors: weakref.WeakKeyDictionary[BlockSource, _Cursor] = weakref.WeakKeyDictionary()

    def reach(self, source: BlockSource, index: int, settled: Callable[[int], bool]) -> None:
        """Download up to this block, storing and delivering every block on the way."""
        cursor = self._cursors.setdefault(source, _Cursor())
        while not cursor.lock.acquire(timeout=0.05):
            if settled(index):
                return
        try:
            with self._sole_downloader(source, index, settled) as claim:
                if not settled(index):
                    with in_flight(self._concurrency):
                        self._advance(source, cursor, index, claim)
        except BaseException:
            cursor.close()
            raise
        finally:
            cursor.lock.release()

    @contextmanager
    def _sole_downloader(
        self, source: BlockSource, index: int, settled: Callable[[int], bool]
    ) -> Iterator[Claim | None]:
        disk, name, claim = self._tiers.disk, f"b-{source.key}-whole", None
        with suppress(OSError):
            while disk and not settled(index) and not (claim := disk.claim(name)):
                if not disk.folder.await_claim(name, until_published=source.block_name(index)):
                    break
        try:
            yield claim
        finally:
            if claim:
                claim.release()

    def _advance(
        self, source: BlockSource, cursor: _Cursor, index: int, claim: Claim | None
    ) -> None:
        assert source.size is not None
        count = len(source.blocks_of(0, source.size))
        if cursor.next_index > index:
            cursor.close()
        reader = cursor.reader = cursor.reader or source.open_range(0, source.size)
        # Where it all fits, finishing now spares every later miss a download from the start.
        stop = count if source.size <= self._room_bytes else index + 1
        for at in range(cursor.next_index, stop):
            block = reader.read(source.block_length(at))
            cursor.next_index += 1
            if claim:
                claim.note_progress()
            self._tiers.offer(source, at, block)
            if cursor.next_index == count:  # before its reader goes on
                cursor.close()
            if deliver := self._deliver():
                deliver(source, at, block)
