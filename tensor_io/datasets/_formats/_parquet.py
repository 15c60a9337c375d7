"""Parquet. Each row group's rows are spread evenly over the chunks in which the group lies."""

import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....cache._base import import_extra
from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError
from .._shards import CHUNK_BYTES, Chunk, Cursor, Damage, Sample, Shard, Summary
from ._format import DatasetFormat

MAX_FOOTER_BYTES = 2**28
_MAGIC = b"PAR1"
_BUFFER_BYTES = 2**18  # for each column, so that a large row group is never in memory whole


@functools.cache
def load_libraries() -> tuple[Any, Any]:
    names = ("pyarrow", "pyarrow.parquet")
    arrow, parquet, _ = (
        import_extra(name, extra="parquet", purpose="Reading Parquet")
        for name in (*names, "pyarrow.compute")
    )
    return arrow, parquet


class _BlobFile(io.RawIOBase):
    """Remembers the store's failure, which pyarrow would make look like damage."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._blob.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._blob.read(self._position, self._position + size)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(data)
        return data


class _Part(NamedTuple):
    """The `step`th of the `steps` parts of a row group."""

    group: int
    step: int
    steps: int
    rows: range


class _Layout(NamedTuple):
    metadata: Any
    leaves: list[int]  # the stored columns that the selected fields are made of
    parts: list[list[_Part]]  # by chunk


class _GroupReader:
    """Decodes the parts of one row group in turn."""

    def __init__(self, blob: Blob, metadata: Any, columns: list[str] | None, part: _Part) -> None:
        self.group, self.step = part.group, 0
        self.file = _BlobFile(blob)
        self._row = 0
        source = load_libraries()[1].ParquetFile(
            self.file,
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self._batches: Iterator[Any] = source.iter_batches(
            max(1, len(part.rows)), [part.group], columns, use_threads=False
        )
        self._batch: Any = ()  # decoded, and starting at _row

    def read(self, part: _Part) -> list[Any]:
        self.step, batches = part.step + 1, []
        while self._row < part.rows.stop:
            if not len(self._batch):
                if (batch := next(self._batches, None)) is None:
                    raise DamageError("too few rows")
                self._batch = batch
            wanted = self._row >= part.rows.start
            goal = part.rows.stop if wanted else part.rows.start
            count = min(goal - self._row, len(self._batch))
            if wanted:
                batches.append(self._batch.slice(0, count))
            self._batch, self._row = self._batch.slice(count), self._row + count
        return batches


class ParquetShard(Shard):
    reads_blocks_once = False

    def __init__(self, store: Store, blob: Blob, *, columns: list[str] | None) -> None:
        super().__init__(store, blob, layout="parquet")
        self._columns = columns
        self._parsed: _Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parsed": None}

    @property
    def _layout(self) -> _Layout:
        if self._parsed is None:
            arrow, parquet = load_libraries()
            footer = self._remembered("footer", self._read_footer)
            try:
                metadata = parquet.read_metadata(arrow.BufferReader(footer))
            except (OSError, arrow.ArrowException) as cause:
                raise FormatError(
                    f"{self.blob.url} has a damaged footer ({cause}); write or copy it again"
                ) from cause
            self._parsed = _Layout(metadata, self._select(metadata), self._divide(metadata))
        return self._parsed

    def _read_footer(self) -> bytes:
        size = self.blob.size
        tail = self.blob.read(max(0, size - 8), size)
        length = int.from_bytes(tail[:4], "little") + 8
        if not tail.endswith(_MAGIC) or length > min(size, MAX_FOOTER_BYTES):
            raise FormatError(
                f"{self.blob.url} does not end in a Parquet footer of up to 256 MiB: it is cut "
                "short, encrypted or not Parquet; write or copy it again"
            )
        return _MAGIC + self.blob.read(size - length, size)

    def _select(self, metadata: Any) -> list[int]:
        if self._columns is None:
            return list(range(metadata.num_columns))
        names = metadata.schema.to_arrow_schema().names
        if missing := [name for name in self._columns if name not in names]:
            raise ValueError(f"{self.blob.url} has no column {missing[0]!r}; it has {names}")
        paths = (metadata.schema.column(leaf).path + "." for leaf in range(metadata.num_columns))
        prefixes = tuple(name + "." for name in self._columns)
        return [leaf for leaf, path in enumerate(paths) if path.startswith(prefixes)]

    def _divide(self, metadata: Any) -> list[list[_Part]]:
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        sizes = (
            sum(max(0, group.column(at).total_compressed_size) for at in range(group.num_columns))
            for group in groups
        )
        edges = [offset // CHUNK_BYTES for offset in itertools.accumulate(sizes, initial=0)]
        parts: list[list[_Part]] = [[] for _ in range(self.chunk_count)]
        for number, group in enumerate(groups):
            first = min(edges[number], self.chunk_count - 1)
            steps = max(1, min(edges[number + 1], self.chunk_count) - first)
            for step in range(steps):
                rows = range(group.num_rows * step // steps, group.num_rows * (step + 1) // steps)
                parts[first + step].append(_Part(number, step, steps, rows))
        return parts

    def entry_chunks(self) -> Sequence[int]:
        if self.chunk_count == 1:
            return (0,)
        return [at for at, parts in enumerate(self._layout.parts) if parts and not parts[0].step]

    def _column_spans(self, group: int) -> list[tuple[int, int]]:
        columns = map(self._layout.metadata.row_group(group).column, self._layout.leaves)
        return [
            (column.dictionary_page_offset or column.data_page_offset, column.total_compressed_size)
            for column in columns
        ]

    def prefetch_header(self) -> None:
        if self._parsed is None and self.store.recall(self._key("footer")) is None:
            self.blob.prefetch(max(0, self.blob.size - 8), self.blob.size)

    def prefetch(self, chunk: int) -> None:
        spans: list[list[int]] = []
        for group, step, steps, _ in self._layout.parts[chunk]:
            for start, size in self._column_spans(group):
                first, last = start + size * step // steps, start + size * (step + 1) // steps
                if spans and spans[-1][1] == first:  # so that neighbours can share a request
                    spans[-1][1] = last
                else:
                    spans.append([first, last])
        for first, last in spans:
            self.blob.prefetch(first, last)

    def load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        arrow, _ = load_libraries()
        reader: _GroupReader | None = cursor.decoder if cursor else None
        segments: list[tuple[int, Any]] = []  # a number of rows, and their batch or their damage
        for part in self._layout.parts[chunk]:
            if not reader or (reader.group, reader.step) != (part.group, part.step):
                reader = _GroupReader(self.blob, self._layout.metadata, self._columns, part)
            try:
                segments += [(len(batch), batch) for batch in reader.read(part)]
            except (OSError, DamageError, arrow.ArrowException) as cause:
                if reader.file.failure or isinstance(cause, MemoryError):
                    raise reader.file.failure or cause from None
                offset = min(start for start, _ in self._column_spans(part.group))
                reason = f"row group {part.group} cannot be decoded ({cause})"
                segments.append((len(part.rows), Damage(offset, reason)))
                reader = None
            if part.step == part.steps - 1:
                reader = None
        return _chunk_of(segments), reader and Cursor(0, decoder=reader)

    def _summarize(self) -> Summary:
        return {"counts": [sum(len(part.rows) for part in parts) for parts in self._layout.parts]}


def _chunk_of(segments: list[tuple[int, Any]]) -> Chunk:
    edges = np.cumsum([0, *(count for count, _ in segments)])

    def take(ordinals: list[int]) -> list[Sample | Damage]:
        places = np.array(ordinals)
        owners = edges.searchsorted(places, "right") - 1
        found: list[Any] = [None] * len(places)
        for owner in np.unique(owners).tolist():
            slots, source = np.flatnonzero(owners == owner), segments[owner][1]
            if isinstance(source, Damage):
                samples = [source] * len(slots)
            else:
                samples = _to_samples(source.take(places[slots] - edges[owner]))
            for slot, sample in zip(slots.tolist(), samples, strict=True):
                found[slot] = sample
        return found

    return Chunk(int(edges[-1]), take)


def _to_samples(batch: Any) -> list[Sample]:
    names = batch.schema.names
    rows = zip(*map(_to_values, batch.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _to_values(column: Any) -> list[Any]:
    """Python values, except that a list of numbers with no null in it is an array."""
    types = load_libraries()[0].types
    lists = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    numbers = (types.is_integer, types.is_floating, types.is_boolean)
    if not any(test(column.type) for test in lists):
        return column.to_pylist()
    if not any(test(column.type.value_type) for test in numbers):
        return column.to_pylist()
    flat = column.flatten()
    if flat.null_count or column.null_count:
        return [_to_array(row.values) for row in column]
    values, stops = _to_array(flat), column.value_lengths().to_numpy().cumsum().tolist()
    return [values[start:stop] for start, stop in itertools.pairwise([0, *stops])]


def _to_array(values: Any) -> Any:
    if values is None or values.null_count:
        return values and values.to_pylist()
    return values.to_numpy(zero_copy_only=False, writable=True)


PARQUET = DatasetFormat(
    "parquet",
    suffixes=("parquet", "pq"),
    open_shard=lambda store, blob, options: ParquetShard(store, blob, columns=options.columns),
    load_libraries=load_libraries,
    selects_columns=True,
    ignores_packing=True,
)
