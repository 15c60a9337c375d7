"""Groups tensors into shards, and writes each as a safetensors file in bounded memory."""

import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from .._formats._safetensors import DTYPE_NAMES, METADATA_KEY
from .._layout import MAX_HEADER_BYTES
from .._loading import as_array

_CODES = {name: code for code, name in DTYPE_NAMES.items()}
_CHUNK_BYTES = 8 * 2**20
_DATA_ALIGNMENT = 64

Fetch = Callable[[list[str]], Iterator[Any]]  # yields the named tensors, in that order


class Slot(NamedTuple):
    """A tensor's place in a header."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class OutputShard(NamedTuple):
    slots: list[Slot]
    chunks: Iterable[bytes | memoryview]  # the data of all the slots, in order
    is_last: bool


def checked_slot(name: object, dtype: np.dtype, shape: tuple[int, ...]) -> Slot:
    if not isinstance(name, str) or name == METADATA_KEY:
        raise ValueError(f"{name!r} cannot name a tensor; use text other than {METADATA_KEY!r}")
    _require_unicode(name, f"the tensor name {name!r}")
    if dtype.name not in _CODES:
        raise ValueError(
            f"{name!r} has dtype {dtype}, which safetensors cannot store; "
            "convert it or leave it out"
        )
    return Slot(name, dtype, shape)


def _require_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise ValueError(
            f"{what} holds {text[cause.start]!r}, which a safetensors header cannot store because "
            "it is not valid Unicode; remove or replace it"
        ) from None


def planned_shards(
    slots: Iterable[Slot], fetch: Fetch, *, max_bytes: float
) -> Iterator[OutputShard]:
    """Shards of tensors whose shapes are known."""
    groups: list[list[Slot]] = [[]]
    filled = 0
    for slot in slots:
        if groups[-1] and filled + slot.nbytes > max_bytes:
            groups.append([])
            filled = 0
        groups[-1].append(slot)
        filled += slot.nbytes
    groups = [_widest_first(group) for group in groups]
    tensors = fetch([slot.name for group in groups for slot in group])
    for group in groups:
        yield OutputShard(group, _group_chunks(group, tensors), group is groups[-1])


def _group_chunks(slots: list[Slot], tensors: Iterator[Any]) -> Iterator[memoryview]:
    return itertools.chain.from_iterable(_tensor_chunks(slot, next(tensors)) for slot in slots)


def spooled_shards(pairs: Iterable[tuple[str, Any]], *, max_bytes: float) -> Iterator[OutputShard]:
    """Shards of a stream. The header comes first, so each shard waits in a temporary file."""
    seen: set[str] = set()
    with tempfile.TemporaryFile() as spool:
        starts: dict[Slot, int] = {}
        for name, tensor in pairs:
            array = as_array(tensor)
            slot = checked_slot(name, array.dtype, array.shape)
            if name in seen:
                raise ValueError(f"the tensor {name!r} was given twice; give each its own name")
            seen.add(name)
            if starts and spool.tell() + slot.nbytes > max_bytes:
                yield _spooled_shard(spool, starts, is_last=False)
                starts = {}
                spool.seek(0)
            starts[slot] = spool.tell()
            spool.writelines(_array_chunks(array))
        yield _spooled_shard(spool, starts, is_last=True)


def encode_header(slots: Iterable[Slot], metadata: Mapping[str, str]) -> bytes:
    for key, value in metadata.items():
        _require_unicode(key + value, f"metadata[{key!r}]")
    header: dict[str, object] = {METADATA_KEY: metadata} if metadata else {}
    position = 0
    for slot in slots:
        offsets = [position, position := position + slot.nbytes]
        code = _CODES[slot.dtype.name]
        header[slot.name] = {"dtype": code, "shape": slot.shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the names and metadata take {len(text):,} bytes, and a safetensors header holds "
            f"{MAX_HEADER_BYTES:,}; save large values as tensors"
        )
    return len(text).to_bytes(8, "little") + text


def _widest_first(slots: Iterable[Slot]) -> list[Slot]:
    """The format allows no padding, so only this order keeps every tensor aligned."""
    return sorted(slots, key=lambda slot: -slot.dtype.itemsize)


def _spooled_shard(spool: IO[bytes], starts: Mapping[Slot, int], *, is_last: bool) -> OutputShard:
    slots = _widest_first(starts)

    def chunks() -> Iterator[bytes]:
        for slot in slots:
            spool.seek(starts[slot])
            for done in range(0, slot.nbytes, _CHUNK_BYTES):
                yield spool.read(min(_CHUNK_BYTES, slot.nbytes - done))

    return OutputShard(slots, chunks(), is_last)


def _tensor_chunks(slot: Slot, tensor: Any) -> Iterator[memoryview]:
    array = as_array(tensor)
    if (array.dtype, array.shape) != (slot.dtype, slot.shape):
        raise ValueError(f"{slot.name!r} changed its dtype or shape during the save; save a copy")
    return _array_chunks(array)


def _array_chunks(array: np.ndarray) -> Iterator[memoryview]:
    """Row-major, little-endian bytes, copying no more than a chunk at once."""
    if array.nbytes <= _CHUNK_BYTES:
        dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
        yield np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    elif len(array) == 1:
        yield from _array_chunks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for first in range(0, len(array), rows):
            yield from _array_chunks(array[first : first + rows])
