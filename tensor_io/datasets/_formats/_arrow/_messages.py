"""The framing of Arrow's IPC messages.

    marker (4) | the description's length (4) | the description, a FlatBuffer | the body

pyarrow cannot tell a message that is not all there yet from a damaged one, and it allocates what a
message claims. So the few fields that give sizes are read here first.
"""

import struct
from typing import NamedTuple

import numpy as np

from ...._validation import DamageError
from ..._shards import Buffer

MAX_DESCRIPTION_BYTES = 2**26
END, SCHEMA, DICTIONARY, BATCH = range(4)
MARKER = b"\xff\xff\xff\xff"
_PREFIX = struct.Struct("<4si")


class Message(NamedTuple):
    kind: int
    stop: int  # may lie beyond the buffer, and then the fields below are 0
    rows: int = 0
    decoded_bytes: int = 0


class _Table(NamedTuple):
    """A FlatBuffer's table."""

    data: bytes
    position: int

    def _read(self, code: str, position: int) -> int:
        if not 0 <= position <= len(self.data) - struct.calcsize(code):
            raise DamageError("a message's description is damaged")
        return struct.unpack_from(code, self.data, position)[0]

    def _field(self, number: int) -> int | None:
        fields = self.position - self._read("<i", self.position)
        if 6 + 2 * number > self._read("<H", fields):
            return None
        offset = self._read("<H", fields + 4 + 2 * number)
        return self.position + offset if offset else None

    def number(self, field: int, code: str) -> int:
        return 0 if (at := self._field(field)) is None else self._read(code, at)

    def follow(self, position: int) -> "_Table":
        return _Table(self.data, position + self._read("<I", position))

    def table(self, field: int) -> "_Table | None":
        return None if (at := self._field(field)) is None else self.follow(at)

    def structs(self, field: int, width: int) -> np.ndarray:
        """A vector of structs, each of so many int64."""
        if (vector := self.table(field)) is None:
            return np.zeros((0, width), int)
        count = width * self._read("<I", vector.position)
        self._read("<I", vector.position + 8 * count)
        return np.frombuffer(self.data, "<i8", count, vector.position + 4).reshape(-1, width)


def dictionary_spans(footer: bytes) -> list[tuple[int, int]]:
    """Where a file's footer says that the messages with its dictionaries lie."""
    blocks = _Table(footer, 0).follow(0).structs(2, 3).tolist()
    if any(start < 0 or body < 0 for start, _, body in blocks):
        raise DamageError("its footer is damaged")
    return [(start, start + description % 2**32 + body) for start, description, body in blocks]


def read_message(data: Buffer, position: int) -> Message | None:
    """None if the buffer ends within the message's description."""
    if (start := position + _PREFIX.size) > len(data):
        return None
    marker, length = _PREFIX.unpack_from(data, position)
    if marker != MARKER or not 0 <= length <= MAX_DESCRIPTION_BYTES:
        raise DamageError("a message's length is damaged")
    if not length:
        return Message(END, start)
    if (body := start + length) > len(data):
        return None
    message = _Table(bytes(data[start:body]), 0).follow(0)
    kind, stop = message.number(1, "B"), body + message.number(3, "<Q")
    if kind not in (SCHEMA, DICTIONARY, BATCH):
        raise DamageError("a message is of an unknown kind")
    if kind == SCHEMA or stop > len(data):
        return Message(kind, stop)
    header = message.table(2)
    if not (batch := header.table(1) if header and kind == DICTIONARY else header):
        raise DamageError("a message has no rows")
    return Message(kind, stop, batch.number(0, "<Q"), _decoded_bytes(batch, data, body, stop))


def _decoded_bytes(batch: _Table, data: Buffer, body: int, stop: int) -> int:
    size = stop - body
    if batch.table(3):  # each buffer is compressed, and starts with its full size
        buffers = batch.structs(2, 2).tolist()
        starts = (body + offset for offset, length in buffers if length >= 8 and offset >= 0)
        size += sum(
            max(0, int.from_bytes(data[at : at + 8], "little", signed=True)) for at in starts
        )
    # Nulls and runs take no room in Arrow, and a pointer each in Python.
    return max(size, 4 * sum(map(abs, batch.structs(1, 2)[:, 0].tolist())))
