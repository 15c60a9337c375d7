"""From Arrow's record batches to samples."""

import functools
import itertools
from typing import Any

import numpy as np

from .....cache._base import import_extra
from ..._shards import Chunk, Damage, Sample

# So many rows, their batch or their damage, and the offset in the file to blame.
Segment = tuple[int, Any, int]


@functools.cache
def load_arrow() -> Any:
    purpose = "Reading Parquet or Arrow"
    import_extra("pyarrow.compute", extra="parquet", purpose=purpose)
    return import_extra("pyarrow", extra="parquet", purpose=purpose)


def chunk_of(segments: list[Segment], *, expanded_bytes: int) -> Chunk:
    edges = np.cumsum([0, *(count for count, _, _ in segments)])

    def take(ordinals: list[int]) -> list[Sample | Damage]:
        places = np.array(ordinals)
        owners = edges.searchsorted(places, "right") - 1
        found: list[Any] = [None] * len(places)
        for owner in np.unique(owners).tolist():
            slots, (_, source, offset) = np.flatnonzero(owners == owner), segments[owner]
            if isinstance(source, Damage):
                samples = [source] * len(slots)
            else:
                samples = _take(source, places[slots] - edges[owner], offset)
            for slot, sample in zip(slots.tolist(), samples, strict=True):
                found[slot] = sample
        return found

    return Chunk(int(edges[-1]), take, expanded_bytes)


def _take(batch: Any, rows: np.ndarray, offset: int) -> list[Any]:
    if not batch.num_columns:
        return [{} for _ in rows]
    try:
        columns = [_to_values(_pick(column, rows)) for column in batch.columns]
        names = batch.schema.names
    except MemoryError:
        raise
    except (ArithmeticError, LookupError, ValueError, load_arrow().ArrowException) as cause:
        if len(rows) == 1:  # text that is not UTF-8, say, or a date after the year 9999
            return [Damage(offset, f"a value cannot be given in Python ({cause!s:.200})")]
        return [_take(batch, rows[at : at + 1], offset)[0] for at in range(len(rows))]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _pick(column: Any, rows: np.ndarray) -> Any:
    try:
        return column.take(rows)
    except NotImplementedError:  # string_view has no `take`, for one
        return load_arrow().concat_arrays([column.slice(row, 1) for row in rows.tolist()])


def _to_values(column: Any) -> list[Any]:
    """Python values, except that a list of numbers with no null in it is an array."""
    types = load_arrow().types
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
