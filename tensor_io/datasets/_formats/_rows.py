"""Shards whose samples all have one size: the rows of a .npy file, and windows of tokens."""

import math
from typing import NamedTuple

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._npy import read_npy_header
from .._shards import EMPTY_CHUNK, Chunk, Cursor, Damage, Recent, Sample, Shard, Summary
from ._format import DatasetFormat, ShardOptions


class Rows(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]  # of one row
    length: int
    start: int
    fortran_order: bool = False

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def offset_of(self, row: int) -> int:
        return self.start + row * self.row_bytes

    def count_before(self, offset: int) -> int:
        """How many rows are complete at this offset."""
        return min(self.length, max(0, offset - self.start) // self.row_bytes)


class RowShard(Shard):
    """A flat file of tokens, given `dtype` and `window`. Otherwise a .npy file."""

    def __init__(
        self, store: Store, blob: Blob, *, dtype: np.dtype | None, window: int | None
    ) -> None:
        layout = "npy" if dtype is None else f"tokens,{dtype.itemsize}"
        super().__init__(store, blob, layout=f"{layout},{window}" if window else layout)
        self._dtype, self._window = dtype, window
        self._known_rows: Rows | None = None

    @property
    def _rows(self) -> Rows:  # not a cached_property, which has one lock for all instances
        self._known_rows = self._known_rows or self._find_rows()
        return self._known_rows

    def _find_rows(self) -> Rows:
        rows = self._read_header() if self._dtype is None else self._count_tokens(self._dtype)
        if self._window:
            if rows.shape:
                raise ValueError(
                    f"window= cuts up a flat array, and {self.blob.url} has shape "
                    f"{(rows.length, *rows.shape)}; leave window out to read its rows"
                )
            return Rows(rows.dtype, (self._window,), rows.length // self._window, rows.start)
        return rows

    def _count_tokens(self, dtype: np.dtype) -> Rows:
        if self.blob.size % dtype.itemsize:
            raise FormatError(
                f"{self.blob.url} has {self.blob.size:,} bytes, which is not a whole number of "
                f"{dtype} tokens; check dtype, and that the file is complete"
            )
        return Rows(dtype, (), self.blob.size // dtype.itemsize, 0)

    def _read_header(self) -> Rows:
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

    def _row_range(self, chunk: int) -> tuple[int, int]:
        start, stop = self.extent(chunk)
        return self._rows.count_before(start), self._rows.count_before(stop)

    def load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        rows, (first, last) = self._rows, self._row_range(chunk)
        if rows.fortran_order:
            return _chunk_of(self._gather_columns(first, last)), None
        data = self._read_on(cursor or Cursor(rows.offset_of(first)), chunk)
        used = (last - first) * rows.row_bytes
        following = Cursor(rows.offset_of(last), data[used:] if used else data)
        if not used:
            return EMPTY_CHUNK, following
        return _chunk_of(np.ndarray((last - first, *rows.shape), rows.dtype, data)), following

    def _column_spans(self, first: int, last: int) -> list[tuple[int, int]]:
        rows, width = self._rows, self._rows.dtype.itemsize
        starts = range(rows.start, rows.offset_of(rows.length), max(1, rows.length) * width)
        return [(start + first * width, start + last * width) for start in starts]

    def _gather_columns(self, first: int, last: int) -> np.ndarray:
        data = b"".join(self.blob.read(*span) for span in self._column_spans(first, last))
        return np.ndarray((last - first, *self._rows.shape), self._rows.dtype, data, order="F")

    def read(self, chunk: int, ordinals: list[int], recent: Recent) -> list[Sample | Damage]:
        rows, (first, _) = self._rows, self._row_range(chunk)
        if rows.fortran_order:
            return super().read(chunk, ordinals, recent)
        starts = (rows.offset_of(first + place) for place in ordinals)
        data = b"".join(self.blob.read(start, start + rows.row_bytes) for start in starts)
        found = np.ndarray((len(ordinals), *rows.shape), rows.dtype, data)
        return _chunk_of(found).take(list(range(len(ordinals))))

    def prefetch_header(self) -> None:
        is_known = self._dtype is not None or self._known_rows is not None
        if not is_known and self.store.recall(self._key("header")) is None:
            self.blob.prefetch(0, 1)

    def prefetch(self, chunk: int) -> None:
        if not self._rows.fortran_order:
            return super().prefetch(chunk)
        for span in self._column_spans(*self._row_range(chunk)):
            self.blob.prefetch(*span)
        return None

    def _summarize(self) -> Summary:
        ranges = map(self._row_range, range(self.chunk_count))
        return {"counts": [last - first for first, last in ranges]}


def _chunk_of(rows: np.ndarray) -> Chunk:
    native = rows.dtype.newbyteorder("=")

    def take(ordinals: list[int]) -> list[Sample | Damage]:
        return [{"data": row} for row in rows[ordinals].astype(native, order="C", copy=False)]

    return Chunk(len(rows), take)


def _open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
    return RowShard(store, blob, dtype=options.dtype, window=options.window)


NPY = DatasetFormat("npy", suffixes=("npy",), open_shard=_open_shard, takes_window=True)
TOKENS = DatasetFormat(
    "tokens", suffixes=("bin",), open_shard=_open_shard, takes_dtype=True, takes_window=True
)
