"""flax.serialization: one MessagePack value, in which an extension type holds each array.

The msgpack library would copy every array to parse the file. This skips over their data.
"""

import itertools
import struct
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from ..._errors import FormatError
from ..._validation import DamageError, decode_text, expect, require
from .._layout import (
    MAX_NEST_DEPTH,
    SHARED,
    Access,
    ByteRange,
    ByteSource,
    Contents,
    Leaf,
    Span,
    Strided,
    contents_of_nest,
    numeric_dtype,
    parsing,
    plain_spec,
)
from ._cursor import Cursor

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_FIXED_EXTENSIONS = dict(zip(range(0xD4, 0xD9), (1, 2, 4, 8, 16), strict=True))
_SIZED = {0xC4: ("bytes", 1), 0xC5: ("bytes", 2), 0xC6: ("bytes", 4)}
_SIZED |= {0xC7: ("extension", 1), 0xC8: ("extension", 2), 0xC9: ("extension", 4)}
_SIZED |= {0xD9: ("text", 1), 0xDA: ("text", 2), 0xDB: ("text", 4)}
_SIZED |= {0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types
_CHUNKED = "__msgpack_chunked_array__"  # marks an array over 1 GiB, stored as flat pieces
_MAX_VALUES = 2**23


def read_contents(source: ByteSource) -> Contents:
    with parsing(source.url, "Flax file"):
        return contents_of_nest(read_tree(source))


def read_tree(source: ByteSource, *, allows_references: bool = False) -> dict[Any, Any]:
    """The saved dict, with a `Leaf` for each array. A reference names an array in other files."""
    reader = _Reader(source, allows_references)
    tree = expect(reader.value("", 0), dict, "its value")
    if reader.cursor.position != source.size:
        raise DamageError(f"its value ends at byte {reader.cursor.position:,} of {source.size:,}")
    return tree


def referenced_name(value: object) -> str | None:
    """Where early Orbax, or T5X, put an array that it kept out of this file."""
    match value:
        case str() if value.startswith("PLACEHOLDER://"):
            return value.removeprefix("PLACEHOLDER://")
        case {"driver": str(), "kvstore": {"path": str(path)}}:
            return path
    return None


class _Reader:
    def __init__(self, source: ByteSource, allows_references: bool) -> None:
        self._source, self._allows_references = source, allows_references
        self.cursor, self._count = Cursor(source), 0
        self._data_of: dict[Leaf, ByteSource] = {}

    def value(self, name: str, depth: int) -> Any:
        self._count += 1
        if depth > MAX_NEST_DEPTH or self._count > _MAX_VALUES:
            raise DamageError(
                f"it has values nested more than {MAX_NEST_DEPTH} deep, or over {_MAX_VALUES:,}"
            )
        kind, size = self._header()
        match kind:
            case "text":
                value = decode_text(self.cursor.take(size))
            case "bytes":
                value = self.cursor.take(size)
            case "list":
                value = [self.value(name, depth + 1) for _ in range(size)]
            case "map":
                value = self._map(name, size, depth)
            case "extension":
                value = self._extension(name, size, depth)
            case _:
                value = size
        if not self._allows_references and referenced_name(value) is not None:
            raise FormatError(
                f"{self._source.url} only refers to the array {name!r}, which is in another file; "
                "open the checkpoint's folder, with this file in it as `checkpoint`"
            )
        return value

    def _header(self) -> tuple[str, Any]:
        """A kind and its size, or "plain" and a whole value."""
        (code,) = self.cursor.take(1)
        if code < 0x80 or code >= 0xE0:
            return "plain", code if code < 0x80 else code - 0x100
        if code < 0xA0:
            return "map" if code < 0x90 else "list", code % 16
        if code < 0xC0:
            return "text", code % 32
        if code in _CONSTANTS:
            return "plain", _CONSTANTS[code]
        if code in _NUMBERS:
            layout = struct.Struct(f">{_NUMBERS[code]}")
            return "plain", layout.unpack(self.cursor.take(layout.size))[0]
        if code in _FIXED_EXTENSIONS:
            return "extension", _FIXED_EXTENSIONS[code]
        kind, width = require(_SIZED, code)
        return kind, int.from_bytes(self.cursor.take(width))

    def _map(self, name: str, size: int, depth: int) -> Any:
        items = {}
        for _ in range(size):
            key = expect(self.value(name, depth + 1), str | int, "a key")
            if key in items:
                raise DamageError(f"the key {key!r} appears twice")
            items[key] = self.value(f"{name}.{key}"[-200:].lstrip("."), depth + 1)
        return self._joined(name, items) if _CHUNKED in items else items

    def _extension(self, name: str, size: int, depth: int) -> Any:
        (code,), stop = self.cursor.take(1), self.cursor.position + size
        if code == _COMPLEX:
            match self.value(name, depth + 1):
                case [float(real), float(imaginary)] if self.cursor.position == stop:
                    return complex(real, imaginary)
        elif code in (_ARRAY, _SCALAR) and self._header() == ("list", 3):
            shape, dtype = self.value(name, depth + 1), numeric_dtype(self.value(name, depth + 1))
            kind, length = self._header()
            if kind == "bytes" and self.cursor.position + length == stop:
                data = ByteRange(self._source, self.cursor.position, length)
                self.cursor.skip(length)
                leaf = self._leaf(name, data, dtype, shape)
                return leaf.entry.read((), SHARED)[()] if code == _SCALAR and not shape else leaf
        raise DamageError(f"{name!r} is no array or number that Flax writes")

    def _leaf(self, name: str, data: ByteSource, dtype: Any, shape: Any) -> Leaf:
        if (spec := plain_spec(dtype, shape, name=name)).nbytes != data.size:
            raise DamageError(f"{name!r} has {data.size:,} bytes for {dtype} {spec.shape}")
        leaf = Leaf(name, Strided(data, 0, dtype, spec.shape, name=name), "numpy")
        self._data_of[leaf] = data
        return leaf

    def _joined(self, name: str, fields: dict[Any, Any]) -> Leaf:
        shape, chunks = (_in_order(require(fields, key, dict)) for key in ("shape", "chunks"))
        dtypes = {expect(it, Leaf, f"a piece of {name!r}").entry.spec.dtype for it in chunks}
        if len(dtypes) != 1:
            raise DamageError(f"the pieces of {name!r} are missing, or differ in dtype")
        data = _Concatenated([self._data_of[chunk] for chunk in chunks])
        return self._leaf(name, data, dtypes.pop(), shape)


def _in_order(items: dict[Any, Any]) -> list[Any]:
    return [require(items, str(index)) for index in range(len(items))]


class _Concatenated(ByteSource):
    """Pieces of one file, end to end."""

    def __init__(self, pieces: Sequence[ByteSource]) -> None:
        self._pieces = pieces
        *self._starts, self.size = itertools.accumulate((it.size for it in pieces), initial=0)
        self.url, self.block_size = pieces[0].url, pieces[0].block_size

    def _parts(self, start: int, stop: int) -> list[tuple[ByteSource, int, int]]:
        first, last = (bisect_right(self._starts, at) - 1 for at in (start, max(start, stop - 1)))
        pairs = zip(self._pieces[first : last + 1], self._starts[first:], strict=False)
        return [(piece, max(0, start - at), stop - at) for piece, at in pairs]

    def read(self, start: int, stop: int) -> bytes:
        return b"".join(piece.read(*extent) for piece, *extent in self._parts(start, stop))

    def map(self, start: int, stop: int, access: Access) -> memoryview:
        (piece, first, last), *others = parts = self._parts(start, stop)
        if not others:
            return piece.map(first, last, access)
        return memoryview(bytearray().join(it.map(a, b, SHARED) for it, a, b in parts))

    def locate(self, start: int, stop: int) -> Span:
        spans = [piece.locate(*extent) for piece, *extent in self._parts(start, stop)]
        return Span(spans[0].blob, min(it.start for it in spans), max(it.stop for it in spans))
