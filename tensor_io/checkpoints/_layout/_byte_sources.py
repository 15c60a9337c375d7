"""Runs of bytes that hold tensors: a file, a part of one, or a member of an archive."""

import io
from abc import ABC, abstractmethod
from typing import Any

from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import (
    DamageError,
)
from ._access import Access, Span


class ByteSource(ABC):
    """Ranges are as for `Blob`: end-exclusive, and clamped to the size."""

    url: str
    size: int
    block_size: int  # reading across a smaller gap is as cheap as skipping it

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def map(self, start: int, stop: int, access: Access) -> memoryview: ...

    @abstractmethod
    def locate(self, start: int, stop: int) -> Span:
        """What reading the range would fetch. Reads nothing itself."""


class ByteRange(ByteSource):
    """A blob or another source, or `size` bytes of it from `start`."""

    def __init__(self, outer: Blob | ByteSource, start: int = 0, size: int | None = None) -> None:
        self._outer, self._start = outer, start
        self.url, self.block_size = outer.url, outer.block_size
        self.size = outer.size - start if size is None else size

    def _range(self, start: int, stop: int) -> tuple[int, int]:
        return self._start + min(start, self.size), self._start + min(stop, self.size)

    def read(self, start: int, stop: int) -> bytes:
        return self._outer.read(*self._range(start, stop))

    def map(self, start: int, stop: int, access: Access) -> memoryview:
        if isinstance(self._outer, ByteSource):
            return self._outer.map(*self._range(start, stop), access)
        return access.map(self._outer, *self._range(start, stop))

    def locate(self, start: int, stop: int) -> Span:
        if isinstance(self._outer, ByteSource):
            return self._outer.locate(*self._range(start, stop))
        return Span(self._outer, *self._range(start, stop))


class InMemory(ByteSource):
    """Bytes that came with a header in `home`, such as those inside a pickle."""

    def __init__(self, data: bytes, home: ByteSource) -> None:
        self._data, self._blob = data, home.locate(0, 0).blob
        self.url, self.size, self.block_size = home.url, len(data), home.block_size

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def map(self, start: int, stop: int, access: Access) -> memoryview:
        part = memoryview(self._data)[start:stop]
        return memoryview(bytearray(part)) if access.writable else part

    def locate(self, start: int, stop: int) -> Span:
        return Span(self._blob, 0, 0)


def part_of(blob: Blob | ByteSource, start: int, size: int, *, name: str) -> ByteRange:
    """The bytes at which an index places `name`, once they are known to lie inside the file."""
    if start + size > blob.size:
        raise FormatError(
            f"{blob.url} is truncated: {name!r} ends at byte {start + size:,} of {blob.size:,}; "
            "download or save it again"
        )
    return ByteRange(blob, start, size)


class _RawFile(io.RawIOBase):
    def __init__(self, source: ByteSource, budget: int) -> None:
        self._source, self._budget = source, budget
        self._position = self._consumed = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        # Filling the buffer must not cost a block that the parser may never need.
        to_block_end = self._source.block_size - self._position % self._source.block_size
        count = len(buffer) if len(buffer) > HeaderFile.BUFFER_BYTES else to_block_end
        data = self._source.read(self._position, self._position + min(len(buffer), count))
        self._position += len(data)
        self._consumed += len(data)
        if self._consumed > self._budget:
            raise DamageError(f"its header is over the limit of {self._budget:,} bytes")
        buffer[: len(data)] = data
        return len(data)


class HeaderFile(io.BufferedReader):
    """A source as a file for parsers, in which no damaged length can cause a large allocation."""

    BUFFER_BYTES = 2**16

    def __init__(self, source: ByteSource, *, budget: int) -> None:
        super().__init__(_RawFile(source, budget), self.BUFFER_BYTES)
        self._size, self._budget = source.size, budget

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > self.BUFFER_BYTES:
            if size > self._budget:
                raise DamageError(
                    f"a field of {size:,} bytes is over the limit of {self._budget:,}"
                )
            size = max(0, min(size, self._size - self.tell()))
        return super().read(size)
