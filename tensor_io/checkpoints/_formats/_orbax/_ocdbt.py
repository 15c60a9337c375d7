"""OCDBT, TensorStore's key-value store: a manifest, and a B+tree whose nodes lie in data files.

Every record stores its entries as columns: all their first fields, then all their second.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...._errors import FormatError
from ...._validation import DamageError, TruncationError, decode_text
from ..._layout import (
    MAX_HEADER_BYTES,
    ByteRange,
    ByteSource,
    Folder,
    InMemory,
    parsing,
    part_of,
    read_index_file,
)
from .._cursor import Cursor
from ._codecs import decompress, without_checksum

MANIFEST_NAME = "manifest.ocdbt"

_KIND = "OCDBT store"
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_MAX_BYTES = 4 * MAX_HEADER_BYTES  # of all the nodes, with their keys written out
_ENTRY_BYTES = 64  # what an entry costs beside its text


class _Place(NamedTuple):
    base: bytes  # the part of the path that the files named by a node there start with
    path: str
    start: int
    size: int


class _Node(NamedTuple):
    place: _Place
    height: int
    key_prefix: bytes


def read_store(folder: Folder) -> dict[str, ByteSource]:
    """The values of the newest version, by key. Each level of the tree is one round of requests."""
    manifest, reader = ByteRange(folder.open([MANIFEST_NAME])[MANIFEST_NAME]), _Reader()
    with parsing(manifest.url, _KIND):
        level = reader.root(manifest)
    while level:
        sources = _sources(folder, [node.place for node in level])
        for source in sources:
            source.locate(0, min(source.size, MAX_HEADER_BYTES)).prefetch()
        below = []
        for node, source in zip(level, sources, strict=True):
            with parsing(source.url, _KIND):
                below += reader.children(node, source)
        level = below
    outside = _sources(folder, list(reader.outside.values()))
    return reader.inline | dict(zip(reader.outside, outside, strict=True))


def _sources(folder: Folder, places: list[_Place]) -> list[ByteSource]:
    blobs = folder.open({place.path for place in places})
    return [part_of(blobs[it.path], it.start, it.size, name="a value") for it in places]


class _Reader:
    def __init__(self) -> None:
        self.inline: dict[str, ByteSource] = {}
        self.outside: dict[str, _Place] = {}
        self._room = _MAX_BYTES

    def root(self, source: ByteSource) -> list[_Node]:
        self._open(source, _MANIFEST_MAGIC)
        self._cursor.skip(16)  # the store's id
        if self._cursor.varint():
            raise FormatError(
                f"{source.url} has numbered manifests, which Orbax does not write; "
                "restore the checkpoint and save it again"
            )
        self._column(2)  # limits for writers
        self._cursor.skip(1)
        self._cursor.skip(4 if self._cursor.varint() else 0)  # the compression, and its level
        files = self._files(b"")
        if not (count := self._cursor.varint()):
            raise DamageError("it has no version")
        self._column(count)  # generations, of which the last is the newest
        heights = self._cursor.take(count)
        *_, (file, start, size) = zip(*(self._column(count) for _ in range(3)), strict=True)
        if not self._column(count)[-1]:  # the number of keys
            return []
        return [_Node(_place(files, file, start, size), heights[-1], b"")]

    def children(self, node: _Node, source: ByteSource) -> list[_Node]:
        """A leaf has none, and its values are kept."""
        self._open(source, _NODE_MAGIC)
        if self._cursor.take(1)[0] != node.height:
            raise DamageError("a node is at the wrong height")
        files, count = self._files(node.place.base), self._cursor.varint()
        shared, fresh = self._column(count - 1), self._column(count)
        common = self._column(count if node.height else 0)
        keys = list(self._texts(shared, fresh, node.key_prefix))
        if node.height:
            places = zip(*(self._column(count) for _ in range(3)), strict=True)
            return [
                _Node(_place(files, *place), node.height - 1, key[: len(node.key_prefix) + length])
                for key, length, place in zip(keys, common, places, strict=True)
            ]
        sizes, kinds = self._column(count), self._column(count)
        outside = sum(map(bool, kinds))
        places = zip(self._column(outside), self._column(outside), strict=True)
        for key, size, is_outside in zip(map(decode_text, keys), sizes, kinds, strict=True):
            if is_outside:
                self.outside[key] = _place(files, *next(places), size)
            else:
                self.inline[key] = InMemory(self._cursor.take(size), source)
        return []

    def _open(self, source: ByteSource, magic: bytes) -> None:
        data = read_index_file(source)
        if not data.startswith(magic) or int.from_bytes(data[4:12], "little") != len(data):
            raise TruncationError("a record is not of the kind or the length that it should be")
        match (data := without_checksum(data))[12:14]:
            case b"\0\0":
                body = data[14:]
            case b"\0\1":
                body = decompress("zstd", data[14:], min(self._room, MAX_HEADER_BYTES))
            case _:
                raise FormatError(
                    f"{source.url} is a newer kind of OCDBT store than millpond reads; "
                    "restore it with Orbax and export its weights as safetensors"
                )
        self._spend(len(data) + len(body))
        self._cursor = Cursor(InMemory(body, source))

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise DamageError(f"its index is over the limit of {_MAX_BYTES:,} bytes")

    def _column(self, count: int) -> list[int]:
        self._spend(8 * max(0, count))
        return [self._cursor.varint() for _ in range(count)]

    def _texts(self, shared: list[int], fresh: list[int], prefix: bytes) -> Iterator[bytes]:
        """Each shares its start with the one before."""
        text = b""
        for kept, added in zip([0, *shared], fresh, strict=False):
            if kept > len(text):
                raise DamageError("a key shares more than the one before it has")
            text = text[:kept] + self._cursor.take(added)
            self._spend(_ENTRY_BYTES + len(prefix) + len(text))
            yield prefix + text

    def _files(self, base: bytes) -> list[tuple[bytes, str]]:
        count = self._cursor.varint()
        shared, fresh, lengths = self._column(count - 1), self._column(count), self._column(count)
        paths = zip(self._texts(shared, fresh, base), lengths, strict=True)
        return [(path[: len(base) + length], decode_text(path)) for path, length in paths]


def _place(files: list[tuple[bytes, str]], file: int, start: int, size: int) -> _Place:
    if file >= len(files):
        raise DamageError("a value is in a file that its node does not list")
    return _Place(*files[file], start, size)
