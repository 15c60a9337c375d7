"""The interface through which formats read: one version of one object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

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

        Stay within `Store.prefetch_bytes` of the reader. Errors are left for the read to raise.
        `progress` is called, from any thread, with byte counts that add up to the range's length.
        """

    @abstractmethod
    def cancel_prefetch(self) -> None:
        """Drop this blob's prefetches that have not started."""


def chunks_of(blob: Blob, *, ahead_bytes: int, progress: Progress | None = None) -> Iterator[bytes]:
    """The whole blob in order, with up to `ahead_bytes` more on their way."""
    step, fetched_to = max(1, 2**22 // blob.block_size) * blob.block_size, 0
    try:
        for start in range(0, blob.size, step):
            blob.prefetch(fetched_to, fetched_to := start + min(ahead_bytes, 2**28))
            yield blob.read(start, start + step)
            if progress:
                progress(min(step, blob.size - start))
    finally:
        blob.cancel_prefetch()
