"""What the cache knows of an object: how its blocks are named, and how to get its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from .._base import digest


class Reader(Protocol):
    def read(self, count: int, /) -> bytes:
        """Exactly `count` bytes, or fewer only at the end of an object of unknown size."""
        ...

    def close(self) -> None: ...


class RangeIgnoredError(OSError):
    """The store can only send the object from its start."""


class BlockSource(ABC):
    """One version of one object."""

    def __init__(
        self, *, identity: str, version: str, size: int | None, block_size: int, label: str
    ) -> None:
        self.key = digest(identity, version, block_size)
        self.size, self.block_size, self.label = size, block_size, label
        self.whole_file: str | None = None  # the entry that would hold it as one ordinary file
        self.supports_ranges = True
        self.cancellations = 0  # each drops the prefetches that had not started
        self.retired = False  # blocks still on their way are not to be stored
        # In a declared loop, blocks from `resident_blocks` on pass through a window.
        self.resident_blocks: float = float("inf")
        self.window_bytes, self.loop_began = 0, 0.0

    def __str__(self) -> str:
        """For log lines. A label is JSON, so it holds no control character."""
        return self.label or f"object {self.key}"

    @property
    def holds_replies(self) -> bool:
        """Whether a reader holds its whole range in memory before it gives any of it."""
        return False

    @abstractmethod
    def open_range(self, start: int, stop: int) -> Reader:
        """A reader of these bytes, which raises rather than give another version's."""

    def patience(self) -> Callable[[BaseException], None]:
        """Begins one wait. The result raises a fetch's error, or pauses for a retry."""

        def give_up(error: BaseException) -> None:
            raise error

        return give_up

    def block_name(self, index: int) -> str:
        return f"b-{self.key}-{index}"

    def is_passing(self, index: int) -> bool:
        return index >= self.resident_blocks

    def block_length(self, index: int) -> int:
        if self.size is None:
            return self.block_size
        return min(self.block_size, self.size - index * self.block_size)

    def blocks_of(self, start: int, stop: int) -> range:
        if start >= stop:
            return range(0)
        return range(start // self.block_size, -(-stop // self.block_size))

    def part_of(self, index: int, start: int, stop: int) -> tuple[int, int]:
        """Where the object's range falls inside one block."""
        base = index * self.block_size
        return max(start - base, 0), min(stop - base, self.block_length(index))
