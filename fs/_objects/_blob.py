"""The interface through which formats read: one version of one object."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from ...cache._blocks import ReadAhead

Progress = Callable[[int], None]


class Blob(ABC):
    """One version of one object. Safe across threads and forks; a pickled copy keeps the version.

    Ranges are end-exclusive and clamped to the size. Once the version is gone from the store,
    reading what is not cached raises `ObjectChangedError`.
    """

    path: str  # as the store's filesystem spells it; may hold credentials
    url: str  # free of credentials, for messages
    identity: str  # names the object on any host, and is free of credentials
    version: str
    size: int
    block_size: int  # the unit of fetching, never 0

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """A copy of the range. Missing blocks are fetched concurrently, ahead of any prefetch."""

    @abstractmethod
    def map(self, start: int, stop: int, *, writable: bool = False) -> memoryview:
        """The range without a copy where that is possible, verified, and pinned while it is alive.

        A mapped view's address is congruent to `start` modulo 64. A writable view is a private
        copy-on-write mapping of its own.
        """

    @abstractmethod
    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None:
        """Start fetching the range and return at once. Prefetches run in the order given.

        Use `ReadAhead` for more than a little. Errors are left for the read to raise.
        `progress` is called, from any thread, with byte counts that add up to the range's length.
        """

    @property
    def unmapped_bytes(self) -> float:
        """How much more its cache can hold, beside what is mapped. Prefetches past it are lost."""
        return math.inf

    def block_name(self, index: int) -> str:
        """Equal for the blocks that one fetch serves."""
        return f"{id(self)}-{index}"

    @abstractmethod
    def cancel_prefetch(self) -> None:
        """Drop this blob's prefetches that have not started."""


def chunks_of(blob: Blob, *, ahead_bytes: int, progress: Progress | None = None) -> Iterator[bytes]:
    """The whole blob in order, with up to `ahead_bytes` more on their way."""
    length = max(1, 2**22 // blob.block_size) * blob.block_size
    starts = range(0, blob.size, length)
    steps = ([(blob, start, start + length)] for start in starts)
    with ReadAhead(steps, min(ahead_bytes, 2**28)) as ahead:
        for step, start in enumerate(starts):
            ahead.reach(step)
            yield blob.read(start, start + length)
            if progress:
                progress(min(length, blob.size - start))
