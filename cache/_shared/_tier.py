"""Reads an object's blocks from the shared tier, and puts there those that it had to fetch."""

import io
import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress

from .._blocks import BlockSource, Reader
from .._counting import CacheStats
from ._claims import Claims, Holder
from ._format import CHECKSUM_BYTES, claim_name, entry_name, pack, unpack
from ._guard import GuardedStore, Unavailable
from ._store import SharedStore

_MAX_TURNS = 3  # after a dead holder, hosts race for the next claim instead of all fetching
_MAX_WAIT_SECONDS = 60.0  # for a holder that is alive but gets nowhere
_FIRST_NAP_SECONDS, _MAX_NAP_SECONDS = 0.02, 0.5

OpenRange = Callable[[int, int], Reader]

_log = logging.getLogger("millpond.cache")


class SharedCache:
    """It holds only bytes. Which version is current is always the store's word."""

    def __init__(self, store: SharedStore, stats: CacheStats, *, concurrency: int) -> None:
        self._store, self._stats = GuardedStore(store, concurrency=concurrency), stats
        self._claims = Claims(self._store, concurrency=concurrency)

    def open_range(self, source: BlockSource, start: int, stop: int, direct: OpenRange) -> Reader:
        """As `direct` would, which reads from the store."""
        if start % source.block_size or (stop % source.block_size and stop != source.size):
            return direct(start, stop)
        blocks = self._blocks if source.supports_ranges else self._blocks_in_one_download
        return _BlockReader(blocks(source, source.blocks_of(start, stop), direct))

    def _blocks(
        self, source: BlockSource, indexes: range, direct: OpenRange
    ) -> Generator[bytes, None, None]:
        for index in indexes:
            name, length = entry_name(source.block_name(index)), source.block_length(index)
            with ExitStack() as claim:
                if (block := self._await_or_claim(name, length, claim)) is None:
                    start = index * source.block_size
                    with closing(direct(start, start + length)) as reader:
                        block = bytes(reader.read(length))
                    self._put(name, block)
            yield block

    def _blocks_in_one_download(
        self, source: BlockSource, indexes: range, direct: OpenRange
    ) -> Generator[bytes, None, None]:
        """For a store that sends only whole objects, so that the work cannot be divided."""
        assert source.size is not None
        names, served = (entry_name(source.block_name(index)) for index in indexes), indexes.start
        with suppress(Unavailable):
            for name in names:
                if (block := self._get(name, source.block_length(served))) is None:
                    break
                yield block
                served += 1
        if served < indexes.stop:
            with closing(direct(0, source.size)) as reader:
                for index in range(indexes.stop):
                    block = bytes(reader.read(source.block_length(index)))
                    if index >= served:
                        self._put(entry_name(source.block_name(index)), block)
                        yield block

    def _await_or_claim(self, name: str, length: int, claim: ExitStack) -> bytes | None:
        """The block, or None if we are to fetch it. Closing `claim` gives back what we took."""
        turn, naps = 0, _naps()
        with suppress(Unavailable):
            if (block := self._get(name, length)) is not None:
                return block
            watch = self._claims.watch(claim_name(name, turn))
            while turn < _MAX_TURNS:
                if self._claims.take(claim_name(name, turn)):
                    claim.callback(self._release, name, turn)
                    return self._get(name, length, is_first=False)  # it may just have come
                holder = Holder.ALIVE
                while holder is Holder.ALIVE:
                    if not next(naps, False):
                        return None
                    holder = watch.look()
                    if holder is not Holder.ALIVE and (
                        block := self._get(name, length, is_first=False)
                    ):
                        return block
                if holder is Holder.DEAD:
                    _log.debug("the host that was fetching %s has fallen silent", name)
                    watch = self._claims.watch(claim_name(name, turn := turn + 1))
        return None

    def _release(self, name: str, turn: int) -> None:
        self._claims.release(claim_name(name, turn))
        for earlier in range(turn):
            with suppress(Unavailable):
                self._store.delete(claim_name(name, earlier))

    def _get(self, name: str, length: int, *, is_first: bool = True) -> bytes | None:
        if (stored := self._store.get(name, length + CHECKSUM_BYTES + 1)) is None:
            return None
        if (block := unpack(name, stored, length)) is not None:
            self._stats.shared_hits += 1
        elif is_first:
            _log.info("%s in the shared cache is damaged, and will be written again", name)
            self._stats.repairs += 1
        return block

    def _put(self, name: str, block: bytes) -> None:
        with suppress(Unavailable):
            self._store.put(name, pack(name, block))


def _naps() -> Iterator[bool]:
    """Growing pauses, until it is not worth waiting any longer."""
    deadline, nap = time.monotonic() + _MAX_WAIT_SECONDS, _FIRST_NAP_SECONDS
    while time.monotonic() < deadline:
        time.sleep(nap)
        nap = min(1.5 * nap, _MAX_NAP_SECONDS)
        yield True


class _BlockReader:
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks, self._current = blocks, io.BytesIO()

    def read(self, count: int, /) -> bytes:
        data = self._current.read(count)
        while len(data) < count and (block := next(self._blocks, b"")):
            self._current = io.BytesIO(block)
            data += self._current.read(count - len(data))
        return data

    def close(self) -> None:
        self._blocks.close()
