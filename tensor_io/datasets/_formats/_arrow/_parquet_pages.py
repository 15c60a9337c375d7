"""Checks page headers as pyarrow comes to them, since it takes whatever room they claim."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Any

from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import Buffer, expansion_limit, too_expanded
from ._parquet_files import BlobFile

_MAX_HEADER_BYTES, _MAX_DEPTH = 2**24, 8
# A header's fields in Thrift. Each kind of page has a field of its own, which begins with a count.
_KIND, _UNPACKED, _STORED, _COUNT = 1, 2, 3, 1
_DICTIONARY, _FIELD_OF_KIND = 2, {0: 5, 2: 7, 3: 8}
_INT32, _INTEGERS, _BINARY, _STRUCT = 5, (4, 5, 6), 8, 12
_FIXED_BYTES = {1: 0, 2: 0, 3: 1, 7: 8}


@dataclass(slots=True)
class _Column:
    values_left: int
    largest_page: int = 0


class CheckedFile(BlobFile):
    """For reading some columns of one row group."""

    def __init__(self, blob: Blob, group: Any, leaves: list[int]) -> None:
        super().__init__(blob)
        chunks = [group.column(leaf) for leaf in leaves]
        self._columns = [_Column(chunk.num_values) for chunk in chunks]
        # Where each column's next header lies.
        self._headers = sorted((_start_of(chunk), at) for at, chunk in enumerate(chunks))
        stored = sum(max(0, chunk.total_compressed_size) for chunk in chunks)
        self._room = expansion_limit(min(blob.size, stored))

    def read(self, size: int = -1) -> bytes:
        start, data, headers = self._position, super().read(size), self._headers
        at = bisect_left(headers, (start,))
        while at < len(headers) and headers[at][0] < start + len(data):
            offset, number = headers[at]
            if (column := self._columns[number]).values_left > 0:
                fields, length = self._header_at(offset, memoryview(data)[offset - start :])
                self._admit(fields, column)
                insort(headers, (offset + length + fields[_STORED], number))
            del headers[at]
        return data

    def _header_at(self, offset: int, data: Buffer) -> tuple[dict[int, Any], int]:
        while True:
            try:
                return _read_struct(data, 0, 0)
            except IndexError:
                if len(data) >= min(_MAX_HEADER_BYTES, self.blob.size - offset):
                    raise DamageError("a page's header has no end") from None
                data = self.fetch(offset, offset + 4 * len(data) + 1024)

    def _admit(self, fields: dict[int, Any], column: _Column) -> None:
        kind, unpacked, stored = (_count_in(fields, it) for it in (_KIND, _UNPACKED, _STORED))
        if kind in _FIELD_OF_KIND:
            count = _count_in(fields.get(_FIELD_OF_KIND[kind]), _COUNT)
            if count > (max(unpacked, stored) if kind == _DICTIONARY else column.values_left):
                raise DamageError("a page claims more values than it can have")
            column.values_left -= 0 if kind == _DICTIONARY else count
        # A column's dictionary stays in memory, beside one page at a time.
        growth = unpacked if kind == _DICTIONARY else max(0, unpacked - column.largest_page)
        column.largest_page += 0 if kind == _DICTIONARY else growth
        self._room -= growth
        if self._room < 0:
            raise too_expanded(f"a page of {self.blob.url}", "write it with smaller pages")


def _start_of(chunk: Any) -> int:
    dictionary = chunk.dictionary_page_offset or 0
    return dictionary if 0 < dictionary < chunk.data_page_offset else chunk.data_page_offset


def _count_in(fields: object, number: int) -> int:
    count = fields.get(number) if isinstance(fields, dict) else None
    if type(count) is not int or not 0 <= count < 2**31:
        raise DamageError("a page's header is damaged")
    return count


def _read_struct(data: Buffer, at: int, depth: int) -> tuple[dict[int, Any], int]:
    """The 32-bit integers and the structs of a struct in Thrift's compact form, and its end."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data[at]:
        kind, number, at = head & 15, number + (head >> 4), at + 1
        if head < 16:
            number, at = _read_integer(data, at)
        if kind in _INTEGERS:
            value, at = _read_integer(data, at)
            if kind == _INT32:
                fields[number] = value
        elif kind == _BINARY:
            length, at = _read_varint(data, at)
            at += length
        elif kind == _STRUCT and depth < _MAX_DEPTH and number not in fields:
            fields[number], at = _read_struct(data, at, depth + 1)
        elif kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        else:
            raise DamageError("a page's header is damaged")
        if not 0 < number < 2**15:
            raise DamageError("a page's header is damaged")
    return fields, at + 1


def _read_integer(data: Buffer, at: int) -> tuple[int, int]:
    value, at = _read_varint(data, at)
    return (value >> 1) ^ -(value & 1), at


def _read_varint(data: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for step in range(10):
        value |= ((octet := data[at + step]) & 127) << 7 * step
        if octet < 128:
            return value, at + step + 1
    raise DamageError("a page's header is damaged")
