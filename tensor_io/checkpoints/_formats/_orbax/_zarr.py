"""Zarr arrays of versions 2 and 3, with the codecs that Orbax and T5X use."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...._errors import FormatError
from ...._validation import DamageError, expect, load_json, require
from ..._layout import (
    Access,
    Box,
    ByteSource,
    Decoded,
    InMemory,
    Joined,
    Span,
    Strided,
    TensorEntry,
    TensorPiece,
    TensorSpec,
    checked_sizes,
    numeric_dtype,
    parsing,
    part_of,
    plain_spec,
    read_index_file,
    row_major_strides,
)
from ._codecs import COMPRESSIONS, MAX_RATIO, decompress, without_checksum

MAX_CHUNKS = 2**21  # of all arrays together

_KIND = "Zarr array"
_ABSENT = 2**64 - 1
_MAX_FILLED_BYTES = 2**36  # of one chunk that is not stored
_Shape = tuple[int, ...]


class _Codec(NamedTuple):
    """How one chunk is stored."""

    shape: _Shape  # in full, even at the array's edge
    dtype: np.dtype
    compression: str | None
    fill: Any  # the value of a chunk that is not stored; None if all must be
    inner: "_Codec | None" = None  # if it is a shard of smaller chunks
    is_index_first: bool = False


class ZarrArray:
    """An array's description, from which follow the keys of its chunks."""

    def __init__(self, source: ByteSource, name: str, *, may_omit_chunks: bool) -> None:
        self._source, self._name = source, name
        with parsing(self._label, _KIND):
            fields = expect(load_json(read_index_file(source)), dict, "its description")
            read = self._version_3 if fields.get("zarr_format") == 3 else self._version_2
            fill = fields.get("fill_value") if may_omit_chunks else None
            self._codec, self._key_of = read(fields, fill)
            self._spec = plain_spec(self._codec.dtype, require(fields, "shape"), name=name)
            self._grid = _grid(self._spec.shape, self._codec.shape)
        self.chunk_count = math.prod(map(len, self._grid))

    @property
    def _label(self) -> str:
        return f"{self._name!r} in {self._source.url}"

    def chunk_keys(self) -> list[str]:
        cells = itertools.product(*(map(str, range(len(axis))) for axis in self._grid))
        return [f"{self._name}/{self._key_of(cell)}" for cell in cells]

    def entry(self, chunks: Mapping[str, ByteSource]) -> TensorEntry:
        with parsing(self._label, _KIND):
            stored = [chunks.get(key) for key in self.chunk_keys()]
            return _tiled(self._spec, self._codec, stored, self._source, self._name)

    def _version_2(self, fields: dict[str, Any], fill: Any) -> tuple[_Codec, Callable[..., str]]:
        compressor = expect(fields.get("compressor") or {}, dict, "its compressor").get("id")
        if fields.get("filters") or fields.get("order") != "C":
            raise self._unsupported("filters or column-major order")
        if compressor not in (None, *COMPRESSIONS):
            raise self._unsupported(compressor)
        shape = checked_sizes(require(fields, "chunks"), what="a chunk")
        separator = expect(fields.get("dimension_separator", "."), str, "its separator")
        codec = _Codec(shape, numeric_dtype(require(fields, "dtype")), compressor, fill)
        return codec, lambda cell: separator.join(cell) or "0"

    def _version_3(self, fields: dict[str, Any], fill: Any) -> tuple[_Codec, Callable[..., str]]:
        (grid, sizes), (keys, options) = (
            _named(require(fields, key)) for key in ("chunk_grid", "chunk_key_encoding")
        )
        if (grid, keys) != ("regular", "default") or fields.get("storage_transformers"):
            raise self._unsupported(f"the grid {grid} and the keys {keys}")
        dtype, separator = (
            numeric_dtype(require(fields, "data_type")),
            options.get("separator", "/"),
        )
        expect(separator, str, "its separator")
        codec = self._codec_of(require(sizes, "chunk_shape"), dtype, fields, fill)
        return codec, lambda cell: separator.join(["c", *cell])

    def _codec_of(
        self, sizes: object, dtype: np.dtype, fields: dict[str, Any], fill: Any, depth: int = 0
    ) -> _Codec:
        shape = checked_sizes(sizes, what="a chunk")
        match steps := [_named(step) for step in require(fields, "codecs", list)]:
            case [("bytes", options), *rest] if options.get("endian", "little") == "little":
                if len(rest) <= 1 and all(name in COMPRESSIONS for name, _ in rest):
                    return _Codec(shape, dtype, rest[0][0] if rest else None, fill)
            case [("sharding_indexed", options)] if not depth:
                index = [_named(step) for step in require(options, "index_codecs", list)]
                if index == [("bytes", {"endian": "little"}), ("crc32c", {})]:
                    inner = self._codec_of(require(options, "chunk_shape"), dtype, options, fill, 1)
                    is_first = options.get("index_location") == "start"
                    return _Codec(shape, dtype, None, fill, inner, is_first)
        raise self._unsupported(", ".join(name for name, _ in steps))

    def _unsupported(self, what: object) -> FormatError:
        return FormatError(
            f"{self._label} is stored with {what!s:.100}, in a way that millpond does not read; "
            "restore it with Orbax and save it with the default settings"
        )


def _named(value: object) -> tuple[str, dict[str, Any]]:
    fields = expect(value, dict, "a setting")
    return require(fields, "name", str), expect(fields.get("configuration", {}), dict, "a setting")


def _grid(shape: _Shape, chunk_shape: _Shape) -> list[range]:
    """The chunks' corners along each axis."""
    if len(shape) != len(chunk_shape) or not all(chunk_shape):
        raise DamageError(f"it has the shape {shape} and chunks of {chunk_shape}")
    grid = [range(0, size, step) for size, step in zip(shape, chunk_shape, strict=True)]
    if math.prod(len(axis) or 1 for axis in grid) > MAX_CHUNKS:
        raise DamageError(f"it has more than {MAX_CHUNKS:,} chunks")
    return grid


def _tiled(
    spec: TensorSpec,
    codec: _Codec,
    stored: list[ByteSource | None],
    home: ByteSource,
    name: str,
    full_shape: _Shape | None = None,
) -> TensorEntry:
    """`stored` has a source for each cell of the grid over `full_shape`, which `spec` may crop."""
    pieces, corners = [], itertools.product(*_grid(full_shape or spec.shape, codec.shape))
    for corner, source in zip(corners, stored, strict=True):
        axes = zip(spec.shape, corner, codec.shape, strict=True)
        part = plain_spec(
            spec.dtype, [max(0, min(n, size - at)) for size, at, n in axes], name=name
        )
        if not part.size:
            continue
        if source is None:
            if codec.fill is None or part.nbytes > _MAX_FILLED_BYTES:
                raise DamageError(f"its chunk at {corner} is missing")
            decode = partial(_filled, part, codec.fill)
            entry: TensorEntry = Decoded(InMemory(b"", home), part, decode, name=name)
        elif codec.inner:
            entry = _Shard(source, part, codec, name)
        else:
            entry = _chunk(source, part, codec, name)
        pieces.append(TensorPiece(corner, entry))
    return Joined(spec, pieces, name=name)


def _chunk(source: ByteSource, spec: TensorSpec, codec: _Codec, name: str) -> TensorEntry:
    size = plain_spec(codec.dtype, codec.shape, name=name).nbytes
    if size > source.size * MAX_RATIO if codec.compression else size != source.size:
        raise DamageError(f"a chunk has {source.size:,} bytes for {codec.dtype} {codec.shape}")
    if codec.compression:
        return Decoded(source, spec, partial(_decompressed, codec, size), name=name)
    return Strided(source, 0, codec.dtype, spec.shape, row_major_strides(codec.shape), name=name)


def _decompressed(codec: _Codec, size: int, data: memoryview) -> np.ndarray:
    if len(plain := decompress(codec.compression or "", data, size)) != size:
        raise DamageError(f"a chunk holds {len(plain):,} bytes and not {size:,}")
    array = np.frombuffer(plain, codec.dtype).reshape(codec.shape)
    return array.astype(codec.dtype if codec.dtype.isnative else codec.dtype.newbyteorder("="))


def _filled(spec: TensorSpec, fill: Any, _: memoryview) -> np.ndarray:
    """Orbax fills with zero."""
    if fill not in (0, [0, 0]):
        raise DamageError(f"a chunk is missing, and its fill value {fill!r:.50} is not zero")
    return np.zeros(spec.shape, spec.dtype)


class _Shard(TensorEntry):
    """Chunks in one value, with an index that is read when the first of them is."""

    def __init__(self, source: ByteSource, spec: TensorSpec, codec: _Codec, name: str) -> None:
        assert codec.inner
        self._source, self.spec, self._name = source, spec, name
        self._codec, self._inner = codec, codec.inner
        self._index_bytes = 16 * math.prod(map(len, _grid(codec.shape, codec.inner.shape))) + 4
        is_too_small = codec.fill is None and spec.nbytes > source.size * MAX_RATIO
        if self._index_bytes > source.size or is_too_small:
            raise DamageError(f"a shard has {source.size:,} bytes for {codec.dtype} {codec.shape}")

    @cached_property
    def _chunks(self) -> TensorEntry:
        source, name = self._source, self._name
        start = 0 if self._codec.is_index_first else source.size - self._index_bytes
        with parsing(f"{name!r} in {source.url}", _KIND):
            index = without_checksum(source.read(start, start + self._index_bytes))
            stored: list[ByteSource | None] = [
                None if at == _ABSENT else part_of(source, at, size, name=name)
                for at, size in np.frombuffer(index, "<u8").reshape(-1, 2).tolist()
            ]
            return _tiled(self.spec, self._inner, stored, source, name, self._codec.shape)

    def spans(self, box: Box) -> Iterator[Span]:
        yield self._source.locate(0, self._source.size)

    def read(self, box: Box, access: Access) -> np.ndarray:
        return self._chunks.read(box, access)
