"""Checkpoints of several files: what names the files, and how their contents combine."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json, require
from .._layout import (
    MAX_SHARDS,
    ByteRange,
    ByteSource,
    Contents,
    Manifest,
    TensorEntry,
    parsing,
    read_index_file,
    warn_left_out,
)
from ._names import NumberedShard
from ._registry import FORMATS
from ._sniff import read_file

_ZIP_SUFFIXES = tuple(suffix for each in FORMATS if each.zip_member for suffix in each.suffixes)
_NAMED_OTHERWISE = (".h5", ".msgpack")  # their indexes name layers, or spell names differently


def read_json_index(source: ByteSource, name: str) -> Manifest:
    """A Hugging Face `*.index.json`, whose `weight_map` gives each tensor's file."""
    with parsing(source.url, "checkpoint index"):
        index = expect(load_json(read_index_file(source)), dict, "its JSON")
        if "weight_map" not in index:
            raise FormatError(
                f"{source.url} is JSON with no weight_map, so not a checkpoint's index; "
                "open the weights file or its folder"
            )
        homes = require(index, "weight_map", dict)
        files = [it for home in homes.values() for it in (home if type(home) is list else [home])]
        if not all(isinstance(file, str) for file in files):
            raise DamageError("its weight_map holds something other than file names")
        _warn_of_unlisted_shards(source.url, set(files))
        if files and all(file.endswith(_NAMED_OTHERWISE) for file in files):
            return Manifest(sorted({file.removeprefix("./") for file in files}), merge_files)
        if any(type(home) is list for home in homes.values()):
            raise DamageError("its weight_map puts a tensor in several files")
        homes = {tensor: file.removeprefix("./") for tensor, file in homes.items()}
        metadata = expect(index.get("metadata") or {}, dict, "its metadata")
    return Manifest(sorted(set(homes.values())), partial(Sharded, source.url, homes, metadata))


def _warn_of_unlisted_shards(url: str, files: Collection[str]) -> None:
    shards = [shard for shard in map(NumberedShard.parse, sorted(files)) if shard]
    numbers = {shard.number for shard in shards}
    if len({shard._replace(digits="") for shard in shards}) == 1:
        first = 0 if 0 in numbers else 1
        expected = range(first, first + min(shards[0].total, MAX_SHARDS))
        unlisted = [shards[0].sibling(number) for number in expected if number not in numbers]
        warn_left_out(url, unlisted, "the index does not list them; check that it is the right one")


class Sharded(Contents):
    """Reads a shard's header only when one of its tensors is wanted, since each costs a block."""

    def __init__(
        self, url: str, homes: dict[str, str], metadata: dict[str, Any], blobs: Mapping[str, Blob]
    ) -> None:
        super().__init__({}, metadata)
        self._url, self._blobs = url, blobs
        self._homes = dict(sorted(homes.items(), key=lambda item: item[1]))
        self._shards: dict[str, Contents] = {}

    @property
    def format(self) -> str:
        return next((shard.format for shard in self._first_shard()), "safetensors")

    @property
    def names(self) -> Collection[str]:
        return self._homes.keys()

    def entries(self, names: Iterable[str]) -> dict[str, TensorEntry]:
        homes = {name: self._homes[name] for name in names}
        self._read_headers(homes.values())
        entries: dict[str, TensorEntry] = {}
        for name, file in homes.items():
            if name not in self._shards[file].names:
                raise FormatError(
                    f"{self._url} puts {name!r} in {file}, which has no such tensor; the index "
                    "and the shard are from different saves, so download or save them again"
                )
            entries |= self._shards[file].entries([name])
        return entries

    def metadata(self) -> dict[str, Any]:
        own = next((shard.metadata() for shard in self._first_shard()), {})
        return super().metadata() | own

    def _first_shard(self) -> list[Contents]:
        files = sorted(self._blobs)[:1]
        self._read_headers(files)
        return [self._shards[file] for file in files]

    def _read_headers(self, files: Iterable[str]) -> None:
        unread = {file: self._blobs[file] for file in files if file not in self._shards}
        for file, shard in read_headers(unread).items():
            self._shards[file] = shard
            unlisted = [name for name in shard.names if name not in self._homes]
            warn_left_out(self._url, unlisted, f"{file} has them, but the index does not list them")


def read_headers(blobs: Mapping[str, Blob]) -> dict[str, Contents]:
    """The contents of whole files, with their first blocks fetched concurrently."""
    if len(blobs) > 1:
        for name, blob in blobs.items():
            blob.prefetch(0, 1)
            if name.endswith(_ZIP_SUFFIXES):  # a zip's directory is at its end
                blob.prefetch(max(0, blob.size - 1), blob.size)
    return {name: read_file(ByteRange(blob)) for name, blob in blobs.items()}


def merge_files(blobs: Mapping[str, Blob]) -> Contents:
    """Numbered files with no index, each holding different tensors."""
    parts = read_headers(blobs)
    entries: dict[str, TensorEntry] = {}
    for file, part in parts.items():
        if repeated := entries.keys() & part.names:
            raise FormatError(
                f"{blobs[file].url} repeats the tensor {min(repeated)!r} of an earlier shard; "
                "open each file by itself"
            )
        entries |= part.entries(part.names)
    first = next(iter(parts.values()))
    return Contents(entries, first.metadata).in_format(first.format)
