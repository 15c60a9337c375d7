"""An index that hosts share: every shard's summary and tables in one file.

    MAGIC, version (4 bytes) | tables | directory (JSON, zlib) | directory's length (8), MAGIC

The directory comes last so that the tables can be written as they are made. A reader takes only
the tables of the chunks that it reads.
"""

import json
import re
import struct
import tempfile
import zlib
from collections.abc import Iterable
from typing import IO, NamedTuple

from ....cache._base import replacing
from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json, require
from .._errors import DatasetChangedError
from ._catalog import ChunkCatalog
from ._shard import INDEX_VERSION, NUMBERING, Shard, ShardIndex, Summary, numbering_in

MAGIC = b"MILLPOND-INDEX\r\n"
MAX_DIRECTORY_BYTES = 2**30
_FREE_BYTES = 2**25  # a directory may expand to this, whatever its stored size
_HEAD = struct.Struct(f"<{len(MAGIC)}sI")
_TAIL = struct.Struct(f"<Q{len(MAGIC)}s")
_is_checksum = re.compile(r"[0-9a-fA-F]{32}").search  # equal versions then mean equal bytes
_REBUILD = "build it again with `millpond index`"


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]


def _folder_name(blob: Blob) -> str:
    return _base_name(blob.url.rpartition("/")[0])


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
        identity |= {"folder": _folder_name(shard.blob), "stamp": shard.stamp}
        identity["numbering"] = catalog.numbering
        entries.append({**identity, "layout": shard.layout, "summary": summary, "tables": offsets})
    directory = zlib.compress(json.dumps(entries).encode())
    file.write(directory + _TAIL.pack(len(directory), MAGIC))


class _Entry(NamedTuple):
    name: str  # below the folder that the indexed shards shared
    folder: str | None  # the name of the one it lay in
    stamp: str | None
    layout: str
    summary: Summary
    tables: list[int]


class IndexFile:
    """An index that has been read. It may cover other shards than the dataset's too."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self.numbering = blob, NUMBERING
        self._entries: dict[tuple[str, int, str], list[_Entry]] = {}  # by base name, size, version
        try:
            for value in expect(load_json(_read_directory(blob)), list, "its list"):
                identity, entry = _read_entry(value)
                self._entries.setdefault(identity, []).append(entry)
                self.numbering = numbering_in(value)
        except DamageError as cause:
            raise _damaged(blob, cause) from cause

    def _entry_of(self, blob: Blob) -> _Entry | None:
        """Files in different folders may share a name, a size, and a version that is a date."""
        twins = self._entries.get((_base_name(blob.url), blob.size, blob.version), [])
        if _is_checksum(blob.version):
            return next(iter(twins), None)
        fitting = [
            each
            for each in twins
            if f"/{blob.url}".endswith(f"/{each.name}")
            and each.folder in (None, _folder_name(blob))
        ]
        if not fitting and blob.identity.startswith("file:"):  # its version holds its inode
            fitting = twins
        return max(fitting, key=lambda each: len(each.name), default=None)

    def layout_of(self, blob: Blob) -> str | None:
        return (entry := self._entry_of(blob)) and entry.layout

    def give_to(self, shards: Iterable[Shard], *, numbering: int) -> None:
        """In another numbering than its own, it gives only what holds for both."""
        url, users = self._blob.url, {}
        for shard in shards:
            blob, entry = shard.blob, self._entry_of(shard.blob)
            if numbering != self.numbering and not (
                entry and entry.layout == shard.layout and shard.is_unrevised(entry.summary)
            ):
                continue
            is_taken = users.setdefault(id(entry), blob.identity) != blob.identity
            if not entry or (is_taken and not _is_checksum(blob.version)):
                raise DatasetChangedError(
                    f"{blob.url} has changed or appeared since the index {url} was made; {_REBUILD}"
                )
            if entry.layout != shard.layout:
                raise ValueError(
                    f"the index {url} is for {entry.layout} data, not {shard.layout}; "
                    f"{_REBUILD} and the same format, dtype and window"
                )
            if entry.stamp not in (None, shard.stamp):
                continue  # it may have been rewritten, or only chmod-ed; counting it again is safe
            try:
                shard.adopt_index(entry.summary, self._blob, entry.tables)
            except DamageError as cause:
                raise _damaged(self._blob, cause) from cause


def _damaged(index: Blob, cause: DamageError) -> FormatError:
    return FormatError(f"the index {index.url} is damaged ({cause}); {_REBUILD}")


def _read_entry(value: object) -> tuple[tuple[str, int, str], _Entry]:
    fields = expect(value, dict, "a shard's entry")
    entry = _Entry(
        require(fields, "name", str),
        expect(fields.get("folder"), str | None, "a shard's folder"),
        expect(fields.get("stamp"), str | None, "a shard's stamp"),
        require(fields, "layout", str),
        require(fields, "summary", dict),
        require(fields, "tables", list),
    )
    size, version = require(fields, "size", int), require(fields, "version", str)
    return (_base_name(entry.name), size, version), entry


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
    if length > MAX_DIRECTORY_BYTES:
        raise DamageError("its directory is above 1 GiB")
    inflater, limit = zlib.decompressobj(), min(MAX_DIRECTORY_BYTES, _FREE_BYTES + 64 * length)
    try:
        directory = inflater.decompress(index.read(stop - length, stop), limit)
    except zlib.error as cause:
        raise DamageError(str(cause)) from cause
    if not inflater.eof:
        raise DamageError(f"its directory is incomplete, or expands beyond {limit:,} bytes")
    # Lists, objects and strings take far more room as Python objects than numbers do.
    if sum(map(directory.count, b'[{"')) > _FREE_BYTES // 16 + 32 * length:
        raise DamageError("its directory has more entries than its size allows")
    return directory
