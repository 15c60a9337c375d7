"""The blocks of objects that are kept whole for a local copy."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .._base import FileVersion, Lru
from .._disk import (
    DATA,
    PIECE_BYTES,
    SUMS,
    DamageError,
    DiskTier,
    Trailer,
    reaches,
    read_payload,
    read_payload_into,
    read_sums,
)
from ._source import BlockSource
from ._tier import BlockFile, Tier

_MAX_KNOWN_BYTES = 2**22
_MAX_DAMAGED = 2**16

_log = logging.getLogger("millpond.cache")


class WholeFiles(Tier):
    """A damaged block is a miss and no more, since a pinned path may be using the rest."""

    def __init__(self, disk: DiskTier) -> None:
        self._disk, self._entries = disk, disk.folder.entries
        self._trailers: Lru[str, Trailer] = Lru(_MAX_KNOWN_BYTES)
        self._damaged: Lru[str, object] = Lru(_MAX_DAMAGED)  # by block, with the files' state then

    def has(self, source: BlockSource, index: int) -> bool:
        name = source.whole_file
        if not (name and reaches(self._entries, name, _span(source, index)[1])):
            return False
        seen = self._damaged.get(source.block_name(index))
        return seen is None or seen != self._state_of(name)

    def read(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        if not (trailer := self._trailer(source, index)):
            return None
        lead = index * source.block_size - trailer.offset
        stop = min(stop, source.block_length(index))
        try:
            descriptor = os.open(f"{self._entries}{source.whole_file}/{DATA}", os.O_RDONLY)
            try:
                return read_payload(descriptor, trailer, lead + start, lead + max(start, stop))
            finally:
                os.close(descriptor)
        except OSError as error:
            self._note_damage(source, index, error)
            return None

    def read_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool:
        with self._opened(source, index) as file:
            if file:
                lead = index * source.block_size - file.trailer.offset
                try:
                    read_payload_into(file.descriptor, file.trailer, lead + start, out)
                except OSError as error:
                    raise DamageError(str(error)) from error
                return True
        return False

    @contextmanager
    def pinned(self, source: BlockSource, index: int) -> Iterator[BlockFile | None]:
        """Only where blocks begin on the edges of pieces, since it is pieces that are verified."""
        if source.block_size % PIECE_BYTES:
            yield None
            return
        with self._opened(source, index) as file:
            yield file

    @contextmanager
    def _opened(self, source: BlockSource, index: int) -> Iterator[BlockFile | None]:
        file, path = None, f"{self._entries}{source.whole_file}/{DATA}"
        with ExitStack() as stack:
            if trailer := self._trailer(source, index):
                try:
                    descriptor = os.open(path, os.O_RDONLY)
                    stack.callback(os.close, descriptor)
                    with suppress(BlockingIOError):  # a program that uses the path may lock it too
                        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if os.fstat(descriptor).st_size < trailer.offset + trailer.length:
                        raise DamageError("it is cut short")  # a mapping would fault
                    file = BlockFile(descriptor, trailer, path)
                except OSError as error:
                    self._note_damage(source, index, error)
            try:
                yield file
            except DamageError as error:
                self._note_damage(source, index, error)

    def _trailer(self, source: BlockSource, index: int) -> Trailer | None:
        if not (name := source.whole_file):
            return None
        block = source.block_name(index)
        if not (trailer := self._trailers.get(block)):
            if not self.has(source, index):
                return None
            try:
                with open(f"{self._entries}{name}/{SUMS}", "rb", buffering=0) as sums:
                    trailer = read_sums(sums.fileno(), name, *_span(source, index))
            except OSError as error:
                self._note_damage(source, index, error)
                return None
            self._trailers.put(block, trailer, 256 + len(trailer.pieces))
        self._disk.space.touch(name)
        return trailer

    def _note_damage(self, source: BlockSource, index: int, cause: OSError) -> None:
        assert source.whole_file
        self._trailers.discard(block := source.block_name(index))
        if reaches(self._entries, source.whole_file, _span(source, index)[1]):  # else just evicted
            _log.info("passing over block %d of %s: %s", index, source.whole_file, cause)
            self._disk.stats.repairs += 1
            self._damaged.put(block, self._state_of(source.whole_file))

    def _state_of(self, name: str) -> object:
        return [FileVersion.at(f"{self._entries}{name}/{file}") for file in (DATA, SUMS)]


def _span(source: BlockSource, index: int) -> tuple[int, int]:
    """The whole pieces of the object that hold the block."""
    assert source.size is not None
    start = index * source.block_size
    stop = start + source.block_length(index)
    return start - start % PIECE_BYTES, min(stop + -stop % PIECE_BYTES, source.size)
