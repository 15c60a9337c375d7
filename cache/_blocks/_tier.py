"""What a place that holds blocks has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from .._disk import DiskTier, Trailer
from ._source import BlockSource


class BlockFile(NamedTuple):
    """An open file that holds a block. Mappings of the descriptor keep it from eviction."""

    descriptor: int
    trailer: Trailer
    path: str


class Tier(ABC):
    """Holds blocks on this host. It gives only verified bytes, and its faults are only misses.

    Readers call it on their own threads, so finding and reading take no lock.
    """

    @abstractmethod
    def has(self, source: BlockSource, index: int) -> bool: ...

    @abstractmethod
    def read(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        """Part of a block, or None on a miss."""

    @abstractmethod
    def read_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool: ...

    def write(self, source: BlockSource, index: int, block: bytes | memoryview) -> bool:
        """Whether the block was kept."""
        return False

    def discard(self, source: BlockSource, indexes: Iterable[int]) -> None:
        return None

    def pinned(self, source: BlockSource, index: int) -> AbstractContextManager[BlockFile | None]:
        """None unless a file holds the block. `DamageError` from the body drops the file."""
        return nullcontext()


class BlockFiles(Tier):
    """The cache folder's file for each block."""

    def __init__(self, disk: DiskTier) -> None:
        self._disk = disk

    def has(self, source: BlockSource, index: int) -> bool:
        return self._disk.has(source.block_name(index))

    def read(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        return self._disk.read(source.block_name(index), start, stop)

    def read_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool:
        return self._disk.read_into(source.block_name(index), start, out)

    def write(self, source: BlockSource, index: int, block: bytes | memoryview) -> bool:
        name, passing = source.block_name(index), source.is_passing(index)
        return self._disk.has(name) or self._disk.write(name, block, source.label, passing=passing)

    def discard(self, source: BlockSource, indexes: Iterable[int]) -> None:
        self._disk.discard([source.block_name(index) for index in indexes])

    @contextmanager
    def pinned(self, source: BlockSource, index: int) -> Iterator[BlockFile | None]:
        with self._disk.pinned(name := source.block_name(index)) as entry:
            yield BlockFile(*entry, self._disk.folder.entry_path(name)) if entry else None
