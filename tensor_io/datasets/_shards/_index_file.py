"""An index that hosts share: every shard's summary and tables in one file.

    MAGIC, version (4 bytes) | tables | directory (JSON, zlib) | directory's length (8), MAGIC

The directory comes last so that the tables can be written as they are made. A reader takes only
the tables of the chunks that it reads.
"""

import json
import struct
import tempfile
import zlib
from collections.abc import Iterable
from typing import IO

from ....cache._base import replacing
from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json, require
from .._errors import DatasetChangedError
from ._catalog import ChunkCatalog
from ._shard import INDEX_VERSION, ShardIndex, Summary

MAGIC = b"MILLPOND-INDEX\r\n"
MAX_DIRECTORY_BYTES = 2**30
_HEAD = struct.Struct(f"<{len(MAGIC)}sI")
_TAIL = struct.Struct(f"<Q{len(MAGIC)}s")
_REBUILD = "build it again with `millpond index`"


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]


def publish_index(
    store: Store, path: str, catalog: ChunkCatalog, indexes: Iterable[ShardIndex]
) -> None:
    """Write the index whole or not at all, since other hosts may be reading an earlier one."""
    if store.is_local:
        with replacing(path) as file:
            _write_index(file, catalog, indexes)
        return
    with tempfile.NamedTemporaryFile(prefix="millpond-") as draft:
        _write_index(draft.file, catalog, indexes)
        draft.flush()
        store.fs.put_file(draft.name, path)


def _write_index(file: IO[bytes], catalog: ChunkCatalog, indexes: Iterable[ShardIndex]) -> None:
    file.write(_HEAD.pack(MAGIC, INDEX_VERSION))
    entries, offset = [], _HEAD.size
    for name, shard, (summary, tables) in zip(catalog.names, catalog.shards, indexes, strict=True):
        offsets = [offset]
        for table in tables:
            file.write(table)
            offsets.append(offset := offset + len(table))
        identity = {"name": name, "size": shard.blob.size, "version": shard.blob.version}
        entries.append({**identity, "layout": shard.layout, "summary": summary, "tables": offsets})
    directory = zlib.compress(json.dumps(entries).encode())
    file.write(directory + _TAIL.pack(len(directory), MAGIC))


def adopt_index(index: Blob, catalog: ChunkCatalog) -> None:
    """Give each shard its part of the index, which may cover other shards too."""
    try:
        entries = dict(
            map(_read_entry, expect(load_json(_read_directory(index)), list, "its list"))
        )
    except DamageError as cause:
        raise FormatError(f"the index {index.url} is damaged ({cause}); {_REBUILD}") from cause
    for name, shard in zip(catalog.names, catalog.shards, strict=True):
        blob = shard.blob
        if not (entry := entries.get((_base_name(name), blob.size, blob.version))):
            raise DatasetChangedError(
                f"{blob.url} has changed or appeared since the index {index.url} was made; "
                + _REBUILD
            )
        layout, summary, offsets = entry
        if layout != shard.layout:
            raise ValueError(
                f"the index {index.url} is for {layout} data, not {shard.layout}; "
                f"{_REBUILD} and the same format, dtype and window"
            )
        shard.adopt_index(summary, index, offsets)


def _read_entry(value: object) -> tuple[tuple[str, int, str], tuple[str, Summary, list[int]]]:
    """What identifies a shard, and its layout, summary and tables' offsets."""
    entry = expect(value, dict, "a shard's entry")
    name = _base_name(require(entry, "name", str))
    identity = name, require(entry, "size", int), require(entry, "version", str)
    summary, offsets = require(entry, "summary", dict), require(entry, "tables", list)
    return identity, (require(entry, "layout", str), summary, offsets)


def _read_directory(index: Blob) -> bytes:
    head = index.read(0, _HEAD.size)
    if index.size < _HEAD.size + _TAIL.size or not head.startswith(MAGIC):
        raise FormatError(f"{index.url} is not a millpond index; make one with `millpond index`")
    if (version := _HEAD.unpack(head)[1]) != INDEX_VERSION:
        raise FormatError(
            f"the index {index.url} has version {version}, and this millpond reads version "
            f"{INDEX_VERSION}; upgrade millpond"
        )
    stop = index.size - _TAIL.size
    length, magic = _TAIL.unpack(index.read(stop, index.size))
    if magic != MAGIC or length > stop:
        raise FormatError(f"the index {index.url} is cut short; {_REBUILD}")
    inflater, packed = zlib.decompressobj(), index.read(stop - length, stop)
    try:
        directory = inflater.decompress(packed, MAX_DIRECTORY_BYTES)
    except zlib.error as cause:
        raise DamageError(str(cause)) from cause
    if not inflater.eof:
        raise DamageError("its directory is incomplete or above 1 GiB")
    return directory
