"""Steps through a header that is spread between the tensors of a file."""

from ..._validation import DamageError, TruncationError
from .._layout import MAX_HEADER_BYTES, ByteSource

_BUFFER_BYTES = 2**12


class Cursor:
    """What is skipped is not fetched, and does not count against the limit on headers."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self.position = source, 0
        self._buffer, self._buffer_start, self._taken = b"", 0, 0

    def skip(self, count: int) -> None:
        if (stop := self.position + count) > self._source.size:
            raise TruncationError(f"a value ends at byte {stop:,} of {self._source.size:,}")
        self.position = stop

    def take(self, count: int) -> bytes:
        start = self.position
        self.skip(count)
        self._taken += count
        if self._taken > MAX_HEADER_BYTES:
            raise DamageError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        at = start - self._buffer_start
        if at < 0 or at + count > len(self._buffer):
            to_block_end = self._source.block_size - start % self._source.block_size
            stop = start + max(count, min(_BUFFER_BYTES, to_block_end))
            self._buffer, self._buffer_start, at = self._source.read(start, stop), start, 0
        return self._buffer[at : at + count]

    def take_at(self, start: int, count: int) -> bytes:
        self.position = start
        return self.take(count)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise DamageError("a number has no end")
