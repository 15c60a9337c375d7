"""TensorFlow's tensor bundles: PREFIX.index places tensors in PREFIX.data-N-of-M files."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from .....fs._objects import Blob
from ...._errors import FormatError
from ...._tf_encodings import masked_crc32c, message_classes
from ...._validation import (
    DamageError,
    decode_text,
    require,
)
from ..._layout import (
    MAX_SHARDS,
    Access,
    Box,
    ByteSource,
    Contents,
    Joined,
    Manifest,
    Placeholder,
    Span,
    Strided,
    TensorEntry,
    TensorPiece,
    box_shape,
    checked_sizes,
    dtype_named,
    parsing,
    part_of,
    plain_spec,
    read_index_file,
    warn_left_out,
    whole,
)
from ._sorted_table import read_table, read_varint

_KIND = "TensorFlow checkpoint"
_STRING = 7
_DTYPE_NAMES = {1: "float32", 2: "float64", 14: "bfloat16", 19: "float16", 10: "bool"}
_DTYPE_NAMES |= {3: "int32", 5: "int16", 6: "int8", 9: "int64", 8: "complex64", 18: "complex128"}
_DTYPE_NAMES |= {4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64"}
_DTYPE_NAMES |= {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}  # qint8 and kin
_DTYPE_NAMES |= {24: "float8_e5m2", 25: "float8_e4m3fn"}
_SCHEMA = {
    "Header": {"num_shards": (1, "int32"), "endianness": (2, "int32"), "version": (3, "Version")},
    "Version": {"min_consumer": (2, "int32")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
        "slices": (7, "repeated Slice"),
    },
    "Shape": {"dim": (2, "repeated Dim")},
    "Dim": {"size": (1, "int64")},
    "Slice": {"extent": (1, "repeated Extent")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
}


@cache
def _messages() -> dict[str, Any]:
    return message_classes(_SCHEMA, purpose="Reading a TensorFlow checkpoint")


def _parse(message: str, data: bytes) -> Any:
    kind = _messages()[message]
    from google.protobuf.message import DecodeError

    try:
        return kind.FromString(data)
    except DecodeError as cause:
        raise DamageError(f"a bundle {message.lower()} is not a protocol buffer") from cause


def latest_index_name(source: ByteSource) -> str:
    """The index that a `checkpoint` state file points at, taken to lie beside it."""
    with parsing(source.url, "TensorFlow checkpoint state"):
        line = re.search(rb'model_checkpoint_path\s*:\s*"(.*)"', source.read(0, 2**14))
        if not line:
            raise DamageError("it names no checkpoint")
        # The text format writes other bytes as octal escapes. The path is often absolute on the
        # machine that trained, so only its last part means anything here.
        path = re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), line[1])
        return re.split(r"[/\\]", decode_text(path))[-1] + ".index"


def read_bundle(source: ByteSource, name: str) -> Manifest:
    with parsing(source.url, _KIND):
        table = read_table(read_index_file(source))
        if b"" not in table:
            raise DamageError("it has no header")
        header = _parse("Header", table.pop(b""))
        if not header.num_shards and not name.endswith(".index"):
            raise FormatError(
                f"{source.url} is a TensorFlow V1 checkpoint, from before tensor bundles; "
                "restore and save it with a newer TensorFlow"
            )
        if header.endianness or header.version.min_consumer > 1:
            raise FormatError(
                f"{source.url} is a big-endian or newer kind of tensor bundle; "
                "restore it with TensorFlow and export its weights as safetensors"
            )
        if not 0 <= (count := header.num_shards) <= MAX_SHARDS:
            raise DamageError(f"it claims {count:,} shards, and the limit is {MAX_SHARDS:,}")
    files = [f"{name.removesuffix('.index')}.data-{n:05}-of-{count:05}" for n in range(count)]
    return Manifest(files, partial(_assemble, source.url, table, files))


def _assemble(
    url: str, table: Mapping[bytes, bytes], files: list[str], blobs: Mapping[str, Blob]
) -> Contents:
    shards = {number: blobs[file] for number, file in enumerate(files)}
    entries: dict[str, TensorEntry] = {}
    others: dict[str, _Strings | Placeholder] = {}
    with parsing(url, _KIND):
        for key, value in table.items():
            if key.startswith(b"\0"):  # a slice, reached through its variable
                continue
            name, record = decode_text(key), _parse("Entry", value)
            if record.dtype == _STRING and not record.slices:
                others[name] = _Strings(_window(record, shards, name), record, name)
            elif record.dtype not in _DTYPE_NAMES:
                others[name] = Placeholder(f"tensorflow.DataType({record.dtype})")
            elif record.slices:
                entries[name] = _partitioned(name, record, table, shards)
            else:
                entries[name] = _Checksummed(_window(record, shards, name), record, name)
    unread = [name for name, value in others.items() if isinstance(value, Placeholder)]
    warn_left_out(url, unread, "millpond does not read their dtypes; restore them with TensorFlow")
    return Contents(entries, partial(_read_others, others))


def _shape(record: Any) -> list[int]:
    return [dim.size for dim in record.shape.dim]


def _window(record: Any, shards: Mapping[int, Blob], name: str) -> ByteSource:
    start, size = checked_sizes([record.offset, record.size], what=repr(name))
    return part_of(require(shards, record.shard_id), start, size, name=name)


def _partitioned(
    name: str, record: Any, table: Mapping[bytes, bytes], shards: Mapping[int, Blob]
) -> TensorEntry:
    pieces = []
    for part in record.slices:
        checked_sizes([extent.start for extent in part.extent], what=repr(name))
        extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
        stored = _parse("Entry", require(table, _slice_key(name, extents)))
        entry = _Checksummed(_window(stored, shards, name), stored, name)
        pieces.append(TensorPiece(tuple(start for start, _ in extents), entry))
    spec = plain_spec(dtype_named(_DTYPE_NAMES[record.dtype]), _shape(record), name=name)
    return Joined(spec, pieces, name=name)


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    """Zero, the name, the number of axes and each extent, in TensorFlow's order-keeping code."""
    axes = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\x01" + axes + numbers


def _ordered_signed(number: int) -> bytes:
    """Two's complement in 7n bits, with the n bits above them flipped to give the length."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")


def _fails_checksum(source: ByteSource, name: str) -> FormatError:
    return FormatError(
        f"{name!r} in {source.url} fails its checksum, so the file is damaged or is from another "
        "save than its index; download or save it again"
    )


class _Checksummed(TensorEntry):
    """The checksum covers the whole tensor, so only a part of one larger than a block skips it."""

    def __init__(self, source: ByteSource, record: Any, name: str) -> None:
        self._source, self._crc, self._name = source, record.crc32c, name
        dtype = dtype_named(require(_DTYPE_NAMES, record.dtype))
        self._plain = Strided(source, 0, dtype, _shape(record), name=name)
        self.spec = self._plain.spec
        if self.spec.nbytes != source.size:
            raise DamageError(f"{name!r} has {source.size:,} bytes for {dtype} {self.spec.shape}")

    def _is_checked(self, box: Box) -> bool:
        return box_shape(box) == self.spec.shape or self._source.size <= self._source.block_size

    def spans(self, box: Box) -> Iterator[Span]:
        return self._plain.spans(whole(self.spec.shape) if self._is_checked(box) else box)

    def read(self, box: Box, access: Access) -> np.ndarray:
        if not self._is_checked(box):
            return self._plain.read(box, access)
        array = self._plain.read(whole(self.spec.shape), access)
        if masked_crc32c(array.reshape(-1).view(np.uint8).data) != self._crc:
            raise _fails_checksum(self._source, self._name)
        if box_shape(box) == self.spec.shape:
            return array
        return array[tuple(slice(part.start, part.stop, part.step) for part in box)].copy()


class _Strings:
    """A string tensor: varint lengths, a checksum of the lengths, then all the bytes."""

    def __init__(self, source: ByteSource, record: Any, name: str) -> None:
        self._source, self._crc, self._name = source, record.crc32c, name
        self._spec = plain_spec(np.dtype(object), _shape(record), name=name)

    def read(self) -> Any:
        data, position, lengths = self._source.read(0, self._source.size), 0, []
        with parsing(self._source.url, _KIND):
            for _ in range(self._spec.size):
                length, position = read_varint(data, position)
                if length >= 2**32:
                    raise DamageError(f"a string of {self._name!r} claims {length:,} bytes")
                lengths.append(length)
            fixed_lengths = b"".join(length.to_bytes(4, "little") for length in lengths)
        if masked_crc32c(fixed_lengths + data[position:]) != self._crc:
            raise _fails_checksum(self._source, self._name)
        strings, position = np.empty(len(lengths), object), position + 4
        for number, length in enumerate(lengths):
            strings[number], position = data[position : position + length], position + length
        return strings.reshape(self._spec.shape).tolist() if lengths else []


def _read_others(others: Mapping[str, _Strings | Placeholder]) -> dict[str, Any]:
    return {
        name: value.read() if isinstance(value, _Strings) else value
        for name, value in others.items()
    }
