"""Parquet. Each row group's rows are spread evenly over the chunks in which the group lies."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .....fs._access import Store
from .....fs._objects import Blob
from ...._errors import FormatError
from ...._validation import DamageError
from ..._shards import (
    CHUNK_BYTES,
    MAX_CHUNK_SAMPLES,
    Chunk,
    Cursor,
    Damage,
    Shard,
    Span,
    Summary,
    expansion_limit,
    too_expanded,
)
from .._format import DatasetFormat
from ._parquet_files import load_parquet, open_parquet, read_metadata
from ._parquet_pages import CheckedFile
from ._parquet_sizes import decoded_bytes, safe_batch_rows
from ._values import Segment, chunk_of, load_arrow

MAX_FOOTER_BYTES = 2**28
_MAGIC = b"PAR1"
_FEWER_COLUMNS = "choose fewer columns, or write it without compression and dictionaries"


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

    def __init__(self, blob: Blob, layout: _Layout, columns: list[str] | None, part: _Part) -> None:
        self.group, self.step = part.group, 0
        self.file = CheckedFile(blob, layout.metadata.row_group(part.group), layout.leaves)
        self._layout, self._columns = layout, columns
        self._batches: Iterator[Any] | None = None
        self._batch: Any = ()  # decoded, and starting at _row
        self._row = 0

    def _open(self, rows: int) -> Iterator[Any]:
        metadata, leaves, _ = self._layout
        rows = safe_batch_rows(self.file, metadata, self.group, leaves, at_most=rows)
        source = open_parquet(self.file, metadata)
        return source.iter_batches(rows, [self.group], self._columns, use_threads=False)

    def read(self, part: _Part) -> Iterator[Any]:
        self._batches = self._batches or self._open(len(part.rows))
        self.step = part.step + 1
        while self._row < part.rows.stop:
            if not len(self._batch):
                if (batch := next(self._batches, None)) is None:
                    raise DamageError("too few rows")
                self._batch = batch
            wanted = self._row >= part.rows.start
            goal = part.rows.stop if wanted else part.rows.start
            count = min(goal - self._row, len(self._batch))
            if wanted:
                yield self._batch.slice(0, count)
            self._batch, self._row = self._batch.slice(count), self._row + count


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
            try:
                metadata = read_metadata(self._remembered("footer", self._read_footer), self.blob)
            except DamageError as cause:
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
        if any(sum(len(part.rows) for part in each) > MAX_CHUNK_SAMPLES for each in parts):
            raise too_expanded(self.blob.url, _FEWER_COLUMNS)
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

    def header_spans(self) -> list[Span]:
        if self._parsed is None and self.store.recall(self._key("footer")) is None:
            return [(self.blob, max(0, self.blob.size - 8), self.blob.size)]
        return []

    def spans(self, chunk: int) -> list[Span]:
        return [
            (self.blob, start + size * step // steps, start + size * (step + 1) // steps)
            for group, step, steps, _ in self._layout.parts[chunk]
            for start, size in self._column_spans(group)
        ]

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        arrow, layout = load_arrow(), self._layout
        reader: _GroupReader | None = cursor.decoder if cursor else None
        segments: list[Segment] = []
        held, limit = 0, self._checked_limit(chunk)
        for part in layout.parts[chunk]:
            if not reader or (reader.group, reader.step) != (part.group, part.step):
                reader = _GroupReader(self.blob, layout, self._columns, part)
            offset = min((start for start, _ in self._column_spans(part.group)), default=0)
            try:
                decoded = []
                for batch in reader.read(part):
                    decoded.append((len(batch), batch, offset))
                    if (held := held + batch.nbytes) > limit:
                        raise too_expanded(self.blob.url, _FEWER_COLUMNS)
                segments += decoded
            except (OSError, DamageError, arrow.ArrowException) as cause:
                if reader.file.failure or isinstance(cause, MemoryError):
                    raise reader.file.failure or cause from None
                reason = f"row group {part.group} cannot be decoded ({cause})"
                segments.append((len(part.rows), Damage(offset, reason), offset))
                reader = None
            if part.step == part.steps - 1:
                reader = None
        return chunk_of(segments, expanded_bytes=held), reader and Cursor(0, decoder=reader)

    def _checked_limit(self, chunk: int) -> int:
        """How large the chunk may grow. Refuses it at once if the footer shows that it would."""
        metadata, leaves, parts = self._layout
        limit = expansion_limit(min(self.blob.size, CHUNK_BYTES))
        sizes = (decoded_bytes(metadata, it.group, leaves) // it.steps for it in parts[chunk])
        if sum(sizes) > limit:
            raise too_expanded(self.blob.url, _FEWER_COLUMNS)
        return limit

    def _summarize(self) -> Summary:
        return {"counts": [sum(len(part.rows) for part in parts) for parts in self._layout.parts]}


PARQUET = DatasetFormat(
    "parquet",
    suffixes=("parquet", "pq"),
    open_shard=lambda store, blob, options: ParquetShard(store, blob, columns=options.columns),
    recognizes=lambda lead: lead.startswith(_MAGIC + b"\x15"),  # and then a page's first field
    load_libraries=load_parquet,
    selects_columns=True,
)
