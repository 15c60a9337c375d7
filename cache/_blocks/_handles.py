"""Block files that one busy reader keeps at hand, so that a read costs little beyond its bytes."""

import os
from collections import Counter
from contextlib import suppress
from time import monotonic

from .._base import FileVersion, Region
from .._disk import PIECE_BYTES, Trailer, read_payload, read_payload_into
from ._source import BlockSource
from ._tiered_cache import TieredCache

_READS_BEFORE_MAPPING = 3
_PINNED_SHARE = 8  # a process's open files pin at most one part in this many of disk_bytes
_MAX_HELD, _MAX_OPEN = 4096, 32
# A mapped file is looked at again after any pause, and at intervals, in case it was tampered with.
_PAUSE_SECONDS, _TRUST_SECONDS = 0.0005, 0.1


class _OpenBlock:
    """For a reader in order. Each copy is verified, while the CPU's cache still has it."""

    __slots__ = ("descriptor", "index", "trailer")
    count = 0  # in this process

    def __init__(self, index: int, descriptor: int, trailer: Trailer) -> None:
        _OpenBlock.count += 1
        self.index, self.descriptor, self.trailer = index, descriptor, trailer

    def __del__(self, close: object = os.close) -> None:
        type(self).count -= 1
        if callable(close):
            close(self.descriptor)


class _MappedBlock:
    """For scattered reads. Each piece is verified once, when it is first read."""

    __slots__ = ("checked_at", "pages", "path", "trailer", "unverified", "version")
    count = 0  # in this process

    def __init__(self, descriptor: int, trailer: Trailer, path: str) -> None:
        _MappedBlock.count += 1
        self.path = path
        self.checked_at, self.version = 0.0, FileVersion.of(descriptor)
        self.trailer, self.unverified = trailer, set(_pieces(0, trailer.length))
        self.pages = Region(trailer.length)
        self.pages.place_file(0, descriptor, trailer.offset, trailer.length, populate=False)

    def __del__(self) -> None:
        type(self).count -= 1

    def verify(self, start: int, stop: int) -> bool:
        for piece in _pieces(start, stop):
            if piece in self.unverified:
                if not self.trailer.vouches_for(piece, memoryview(self.pages)):
                    return False
                self.unverified.discard(piece)
        return True


def _pieces(start: int, stop: int) -> range:
    return range(start // PIECE_BYTES, -(-stop // PIECE_BYTES))


class BlockHandles:
    """The open and mapped block files of one reader.

    Whenever it declines a read, the ordinary path serves it, and repairs any damage.
    """

    def __init__(self, cache: TieredCache, source: BlockSource, *, disk_bytes: int) -> None:
        self._cache, self._source, self._tiers = cache, source, cache.tiers
        self._limit = min(_MAX_HELD, disk_bytes // _PINNED_SHARE // source.block_size)
        self._open: _OpenBlock | None = None
        self._staging, self._reading_seconds = cache.staging(source), 0.0
        self._staged_index, self._staged = -1, b""  # held in place of an open block
        self._mapped: dict[int, _MappedBlock] = {}
        self._reads: Counter[int] = Counter()
        self._awake_since = self._awake_until = self._trusted_until = 0.0

    def read(self, index: int, start: int, stop: int) -> bytes | None:
        """A range of one block, which is not empty."""
        if (current := self._open) and current.index == index:
            try:
                started = monotonic()
                data = read_payload(current.descriptor, current.trailer, start, stop)
                self._reading_seconds += monotonic() - started
                return data
            except OSError:
                self._open = None
        if (block := self._mapped.get(index)) is None:
            return self._staged[start:stop] if index == self._staged_index else None
        now = monotonic()
        if now > self._awake_until or now > self._trusted_until:
            self._awake_since, self._trusted_until = now, now + _TRUST_SECONDS
        self._awake_until = now + _PAUSE_SECONDS
        is_trusted = block.checked_at >= self._awake_since or self._is_untouched(index, block, now)
        if is_trusted and (not block.unverified or block.verify(start, stop)):
            return block.pages[start:stop]
        del self._mapped[index]
        return None

    def read_into(self, index: int, start: int, out: memoryview) -> bool:
        if (current := self._open) and current.index == index:
            with suppress(OSError):
                started = monotonic()
                read_payload_into(current.descriptor, current.trailer, start, out)
                self._reading_seconds += monotonic() - started
                return True
            self._open = None
        if is_staged := index == self._staged_index:
            out[:] = memoryview(self._staged)[start : start + len(out)]
        return is_staged

    def note_scattered_read(self, index: int) -> None:
        self._reads[index] += 1
        if self._reads[index] >= _READS_BEFORE_MAPPING and self._has_room() and Region.can_map(1):
            del self._reads[index]
            with suppress(OSError), self._tiers.pinned(self._source, index) as file:
                if file:
                    self._mapped[index] = _MappedBlock(*file)
                    self._tiers.note_hit(self._source, index)

    def is_open(self, index: int) -> bool:
        return index == (self._open.index if self._open else self._staged_index)

    def advance_to(self, index: int) -> None:
        """For a reader in order: hold this block alone."""
        if self.is_open(index):
            return
        staging, source, is_next = (
            self._staging,
            self._source,
            index > 0 and self.is_open(index - 1),
        )
        staging.note_block(self._reading_seconds)
        self.release()
        if is_next:
            self._staging = staging
            if block := staging.take(index, source.blocks_of(0, source.size or 0).stop):
                self._staged_index, self._staged = index, block
                return
        if self._has_room() and _OpenBlock.count < _MAX_OPEN:
            self._open_block(index)
            if not self._open:
                self._cache.wait_for(self._source, index)
                self._open_block(index)

    def release(self) -> None:
        self._open, self._mapped = None, {}
        self._staging, self._reading_seconds = self._cache.staging(self._source), 0.0
        self._staged_index, self._staged = -1, b""

    def _open_block(self, index: int) -> None:
        with suppress(OSError), self._tiers.pinned(self._source, index) as file:
            if file:
                self._open = _OpenBlock(index, os.dup(file.descriptor), file.trailer)
                self._tiers.note_hit(self._source, index)

    def _has_room(self) -> bool:
        return _OpenBlock.count + _MappedBlock.count < self._limit

    def _is_untouched(self, index: int, block: _MappedBlock, now: float) -> bool:
        block.checked_at = now
        self._tiers.touch(self._source, index)
        return FileVersion.at(block.path) == block.version
