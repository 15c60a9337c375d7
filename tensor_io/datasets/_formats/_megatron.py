"""Megatron's indexed datasets: tokens in NAME.bin, and the sequences' places in NAME.idx.

    magic (9) | version (8) | type (1) | sequences (8) | documents (8) | lengths | offsets | ...

A length counts tokens in 4 bytes, and an offset counts bytes in 8.
"""

import struct
from typing import NamedTuple

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError
from .._shards import Buffer, Sample, Shard, Span
from ._format import DatasetFormat, ShardOptions
from ._listed import ListedShard
from ._rows import Rows, RowShard, count_tokens

MEGATRON_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2", 9: "<u4"}


class _Header(NamedTuple):
    dtype: np.dtype
    length: int


class _SequenceIndex:
    def __init__(self, blob: Blob, asked: np.dtype | None) -> None:
        self.blob, self._asked = blob, asked
        self._header: _Header | None = None

    @property
    def header(self) -> _Header:
        self._header = self._header or self._read_header()
        return self._header

    def _read_header(self) -> _Header:
        blob, lead = self.blob, self.blob.read(0, _HEADER.size)
        if len(lead) < _HEADER.size or not lead.startswith(MEGATRON_MAGIC):
            raise FormatError(f"{blob.url} is not a Megatron index; write or copy it again")
        _, version, code, length, _ = _HEADER.unpack(lead)
        if version != 1 or code not in _DTYPES:
            raise FormatError(
                f"{blob.url} has version {version} and type {code}; "
                "millpond reads version 1, with types 1 to 9"
            )
        if _HEADER.size + 12 * length > blob.size:
            raise FormatError(f"{blob.url} is cut short; write or copy it again")
        dtype = np.dtype(_DTYPES[code])
        if self._asked is not None and self._asked != dtype:
            raise ValueError(f"{blob.url} says that the tokens are {dtype}; leave dtype out")
        return _Header(dtype, length)

    def bounds(self, first: int, last: int) -> np.ndarray:
        dtype, length = self.header
        lengths = self._numbers("<i4", _HEADER.size, first, last)
        starts = self._numbers("<i8", _HEADER.size + 4 * length, first, last)
        stops = starts + lengths.astype(np.int64) * dtype.itemsize
        if (starts[1:] != stops[:-1]).any():
            raise DamageError(f"the lengths and offsets in {self.blob.url} disagree")
        return np.append(starts[:1], stops)

    def _numbers(self, dtype: str, base: int, first: int, last: int) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self.blob.read(base + first * width, base + last * width), dtype)


class _SequenceShard(ListedShard):
    def __init__(self, store: Store, blob: Blob, index: _SequenceIndex) -> None:
        super().__init__(store, blob, layout="megatron", companion=index.blob)
        self._index = index

    def _length(self) -> int:
        return self._index.header.length

    def _read_bounds(self, first: int, last: int) -> np.ndarray:
        return self._index.bounds(first, last)

    def _decode(self, record: Buffer) -> Sample:
        return {"data": np.frombuffer(record, self._index.header.dtype).copy()}

    def header_spans(self) -> list[Span]:
        if not self.known_summary():
            return [(self._index.blob, 0, 1)]
        return []


class _WindowShard(RowShard):
    def __init__(
        self, store: Store, blob: Blob, options: ShardOptions, index: _SequenceIndex
    ) -> None:
        super().__init__(store, blob, options, layout="megatron")
        self._index = index

    def _stored_rows(self) -> Rows:
        dtype, length = self._index.header
        if length and (stop := self._index.bounds(length - 1, length)[-1]) != self.blob.size:
            raise FormatError(
                f"{self.blob.url} has {self.blob.size:,} bytes, and its .idx describes {stop:,}; "
                "write or copy them again"
            )
        return count_tokens(self.blob, dtype)


def _open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
    assert options.companion
    index = _SequenceIndex(options.companion, options.dtype)
    if options.window:
        return _WindowShard(store, blob, options, index)
    return _SequenceShard(store, blob, index)


MEGATRON = DatasetFormat(
    "megatron",
    suffixes=(),
    open_shard=_open_shard,
    companion_suffix="idx",
    takes_dtype=True,
    takes_window=True,
)
