"""Shards whose samples all have one size: the rows of a .npy file, and windows of tokens."""

import functools
import math
import struct
from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._npy import NPY_MAGIC, read_npy_header
from .._shards import (
    CHUNK_BYTES,
    EMPTY_CHUNK,
    Chunk,
    Cursor,
    Damage,
    Recent,
    Sample,
    Shard,
    Span,
    Summary,
)
from ._format import DatasetFormat, ShardOptions

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): np.dtype("<u2"), (20240801, 7): np.dtype("<u4")}  # magic, version
_SHORT_COLUMN_BYTES = 2**14


class Rows(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]  # of one row
    length: int
    start: int
    fortran_order: bool = False
    stride: int | None = None  # in elements, if rows overlap or have gaps between them

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def step_bytes(self) -> int:
        return self.stride * self.dtype.itemsize if self.stride else self.row_bytes

    def offset_of(self, row: int) -> int:
        return self.start + row * self.step_bytes

    def count_before(self, offset: int) -> int:
        """How many rows are complete at this offset."""
        count = (offset - self.start - self.row_bytes) // self.step_bytes + 1
        return min(self.length, max(0, count))


def count_tokens(blob: Blob, dtype: np.dtype) -> Rows:
    if blob.size % dtype.itemsize:
        raise FormatError(
            f"{blob.url} has {blob.size:,} bytes, which is not a whole number of "
            f"{dtype} tokens; check dtype, and that the file is complete"
        )
    return Rows(dtype, (), blob.size // dtype.itemsize, 0)


class RowShard(Shard):
    """An array's rows or, given `window`, windows of a flat array."""

    def __init__(self, store: Store, blob: Blob, options: ShardOptions, *, layout: str) -> None:
        self._dtype, self._window = options.dtype, options.window
        self._stride = None if options.stride == options.window else options.stride
        layout = ",".join(map(str, filter(None, [layout, self._window, self._stride])))
        super().__init__(store, blob, layout=layout, companion=options.companion)
        self._known_rows: Rows | None = None

    @abstractmethod
    def _stored_rows(self) -> Rows: ...

    @property
    def _rows(self) -> Rows:  # not a cached_property, which has one lock for all instances
        self._known_rows = self._known_rows or self._find_rows()
        return self._known_rows

    def _find_rows(self) -> Rows:
        rows, window = self._stored_rows(), self._window
        if not window:
            return rows
        if rows.shape:
            raise ValueError(
                f"window= cuts up a flat array, and {self.blob.url} has shape "
                f"{(rows.length, *rows.shape)}; leave window out to read its rows"
            )
        length = max(0, (rows.length - window) // (self._stride or window) + 1)
        return Rows(rows.dtype, (window,), length, rows.start, stride=self._stride)

    def _row_range(self, chunk: int) -> tuple[int, int]:
        start, stop = self.extent(chunk)
        return self._rows.count_before(start), self._rows.count_before(stop)

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        rows, (first, last) = self._rows, self._row_range(chunk)
        if rows.fortran_order:
            return _chunk_of(self._gather_columns(first, last)), None
        data = self._read_on(cursor or Cursor(rows.offset_of(first)), chunk)
        used = (last - first) * rows.step_bytes
        following = Cursor(rows.offset_of(last), data[used:] if used else data)
        if not used:
            return EMPTY_CHUNK, following
        strides = (rows.step_bytes, rows.dtype.itemsize) if rows.stride else None
        found = np.ndarray((last - first, *rows.shape), rows.dtype, data, strides=strides)
        return _chunk_of(found)._replace(sample_bytes=rows.row_bytes), following

    def _column_spans(self, first: int, last: int) -> list[tuple[int, int]]:
        """Each column's part of these rows. Short columns are read whole, many at a time."""
        rows, width = self._rows, self._rows.dtype.itemsize
        stop, column_bytes = rows.offset_of(rows.length), max(1, rows.length) * width
        if column_bytes > _SHORT_COLUMN_BYTES:
            starts = range(rows.start, stop, column_bytes)
            return [(start + first * width, start + last * width) for start in starts]
        step = CHUNK_BYTES // column_bytes * column_bytes
        return [(start, min(stop, start + step)) for start in range(rows.start, stop, step)]

    def _gather_columns(self, first: int, last: int) -> np.ndarray:
        rows, spans = self._rows, self._column_spans(first, last) if last > first else []
        parts = (self.blob.read(*span) for span in spans)
        if rows.length * rows.dtype.itemsize <= _SHORT_COLUMN_BYTES:
            columns = (np.frombuffer(part, rows.dtype).reshape(-1, rows.length) for part in parts)
            parts = (each[:, first:last].tobytes() for each in columns)
        return np.ndarray((last - first, *rows.shape), rows.dtype, b"".join(parts), order="F")

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        rows, (first, _) = self._rows, self._row_range(chunk)
        if rows.fortran_order:
            return super().read_as_stored(chunk, ordinals, recent)
        starts = (rows.offset_of(first + place) for place in ordinals)
        data = b"".join(self.blob.read(start, start + rows.row_bytes) for start in starts)
        found = np.ndarray((len(ordinals), *rows.shape), rows.dtype, data)
        return _chunk_of(found).take(list(range(len(ordinals))))

    def spans(self, chunk: int) -> list[Span]:
        if not self._rows.fortran_order:
            return super().spans(chunk)
        return [(self.blob, *span) for span in self._column_spans(*self._row_range(chunk))]

    def _summarize(self) -> Summary:
        ranges = map(self._row_range, range(self.chunk_count))
        return {"counts": [last - first for first, last in ranges]}


def _chunk_of(rows: np.ndarray) -> Chunk:
    native = rows.dtype.newbyteorder("=")

    def take(ordinals: list[int]) -> list[Sample | Damage]:
        return [{"data": row} for row in rows[ordinals].astype(native, order="C", copy=False)]

    return Chunk(len(rows), take)


class _TokenShard(RowShard):
    def __init__(self, store: Store, blob: Blob, options: ShardOptions) -> None:
        assert options.dtype is not None
        super().__init__(store, blob, options, layout=f"tokens,{options.dtype.itemsize}")

    def _stored_rows(self) -> Rows:
        assert self._dtype is not None
        return count_tokens(self.blob, self._dtype)


class _HeadedShard(RowShard):
    def header_spans(self) -> list[Span]:
        if self._known_rows is None and self.store.recall(self._key("header")) is None:
            return [(self.blob, 0, 1)]
        return []


class _NpyShard(_HeadedShard):
    def _stored_rows(self) -> Rows:
        blob = self.blob

        def fetch() -> bytes:
            return blob.read(0, read_npy_header(blob.read, size=blob.size, url=blob.url).data_start)

        text = self._remembered("header", fetch)
        dtype, shape, fortran_order, start = read_npy_header(
            lambda first, last: text[first:last], size=blob.size, url=blob.url
        )
        if not shape or not math.prod(shape[1:]):
            raise FormatError(f"{blob.url} has shape {shape}; a dataset needs rows that hold data")
        return Rows(dtype, shape[1:], shape[0], start, fortran_order and len(shape) > 1)


class _LlmcShard(_HeadedShard):
    """Tokens after a header of 256 int32: a magic number, a version and the number of tokens."""

    def _stored_rows(self) -> Rows:
        blob, header = self.blob, self._remembered("header", lambda: self.blob.read(0, 12))
        if (dtype := _llmc_dtype(header)) is None:
            raise FormatError(f"{blob.url} lacks the llm.c header that the other files have")
        if self._dtype is not None and self._dtype != dtype:
            raise ValueError(f"{blob.url} says that its tokens are {dtype}; leave dtype out")
        length = int.from_bytes(header[8:], "little")
        if (size := _LLMC_HEADER_BYTES + length * dtype.itemsize) != blob.size:
            raise FormatError(
                f"{blob.url} has {blob.size:,} bytes, and its header promises {size:,}; "
                "write or copy it again"
            )
        return Rows(dtype, (), length, _LLMC_HEADER_BYTES)


def _llmc_dtype(lead: bytes) -> np.dtype | None:
    return _LLMC_DTYPES.get(struct.unpack_from("<ii", lead)) if len(lead) >= 12 else None


NPY = DatasetFormat(
    "npy",
    suffixes=("npy",),
    open_shard=functools.partial(_NpyShard, layout="npy"),
    recognizes=lambda lead: lead.startswith(NPY_MAGIC),
    takes_window=True,
)
TOKENS = DatasetFormat(
    "tokens",
    suffixes=("bin",),
    open_shard=_TokenShard,
    takes_dtype=True,
    takes_window=True,
    needs=("dtype", "window"),
)
LLMC = DatasetFormat(
    "llmc",
    suffixes=(),
    open_shard=functools.partial(_LlmcShard, layout="llmc"),
    recognizes=lambda lead: _llmc_dtype(lead) is not None,
    takes_dtype=True,
    takes_window=True,
    needs=("window",),
)
