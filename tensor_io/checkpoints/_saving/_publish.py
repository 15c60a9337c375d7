"""Puts shards in a store so that a reader finds the old checkpoint or the new one, never a mix.

Shards get names that no other save uses, and one rename or upload then makes them the checkpoint.
Readers prefer NAME.safetensors to its index, so where that file is being replaced by shards, its
removal is the step that counts.
"""

import glob
import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ....cache._base import on_first_use
from ....fs._access import Store, Uploader
from ..._validation import DamageError, expect, load_json, require
from .._formats import SAVED_SHARD
from ._shard_writer import OutputShard, encode_header

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".index.json"
# Not every format's: a name such as "run.h5" has always made a folder, and programs may rely on it.
_REFUSED_SUFFIXES = (
    _INDEX_SUFFIX,
    ".gguf",
    ".pt",
    ".pth",
    ".ckpt",
    ".index",
    ".bin",
    ".npz",
    ".npy",
)
_DEFAULT_NAME = "model.safetensors"
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{12}\.tmp")


class _File(NamedTuple):
    size: int
    chunks: Iterable[bytes | memoryview]


def _small_file(data: bytes) -> _File:
    return _File(len(data), [data])


def _shard_file(shard: OutputShard, metadata: Mapping[str, str]) -> _File:
    header = encode_header(shard.slots, metadata)
    return _File(
        len(header) + sum(slot.nbytes for slot in shard.slots),
        itertools.chain([header], shard.chunks),
    )


class Destination:
    """NAME.safetensors and its index, given the path of either or of their folder."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._token = store, secrets.token_hex(6)
        self._unpublished: list[str] = []
        self.folder, name = store.split(path)
        self._wants_index = name.lower().endswith(_SUFFIX + _INDEX_SUFFIX)
        self._name = name[: -len(_INDEX_SUFFIX)] if self._wants_index else name
        self.is_folder = not self._name.lower().endswith(_SUFFIX)
        if self.is_folder:
            if name.lower().endswith(_REFUSED_SUFFIXES) and not store.fs.isdir(path):
                raise ValueError(
                    f"{store.describe(path)} is named for another format, and millpond writes only "
                    "safetensors; name a .safetensors file or a folder"
                )
            self.folder, self._name = path, _DEFAULT_NAME

    @classmethod
    def of_folder(cls, store: Store, folder: str) -> "Destination":
        """For `put`, in a folder of any name."""
        return cls(store, store.join(folder, _DEFAULT_NAME))

    @on_first_use
    def _uploader(self) -> Uploader | None:
        return Uploader.of(self._store, self.folder)

    def publish(self, shards: Iterable[OutputShard], metadata: Mapping[str, str]) -> None:
        if self._name == _DEFAULT_NAME:
            metadata = {"format": "pt", **metadata}  # transformers 4 refuses a model without it
        index_name = self._name + _INDEX_SUFFIX
        try:
            commit, is_sharded = self._write_shards(shards, metadata)
            replaced = self._own_shards(index_name)
        except BaseException:
            self._discard(self._unpublished)
            raise
        # From here a failure may hide a success, so the new shards must stay.
        commit()
        with suppress(FileNotFoundError):
            self._store.fs.rm_file(self._path(self._name if is_sharded else index_name))
        self._discard(replaced)

    def put(self, name: str, chunks: Iterable[bytes], *, size: int | None = None) -> None:
        """Create or replace another file in the folder, whole or not at all.

        With its `size`, the chunks are not held in memory together.
        """
        try:
            file = _small_file(b"".join(chunks)) if size is None else _File(size, chunks)
            commit = self._stage(name, file)
        except BaseException:
            self._discard([self._draft_name(name)])
            raise
        commit()

    def add(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        """Write a file under a new name, which nothing refers to yet."""
        self._write(name, _File(sum(map(len, chunks)), chunks))

    def clear_litter(self, names: Iterable[str], is_over: Callable[[str], bool]) -> None:
        """Remove what killed writers left of the files for whose names `is_over` holds."""
        drafts = filter(None, map(_DRAFT.fullmatch, names))
        self._discard(draft[0] for draft in drafts if is_over(draft[1]))
        if self._uploader:
            with suppress(PermissionError):  # which leaves it to the bucket's lifecycle rules
                self._uploader.abort_unfinished(self.folder, is_over)

    def _write_shards(
        self, shards: Iterable[OutputShard], metadata: Mapping[str, str]
    ) -> tuple[Callable[[], None], bool]:
        """The step that publishes the save, and whether it is sharded."""
        homes, total_bytes = {}, 0
        for number, shard in enumerate(shards, 1):
            file = _shard_file(shard, metadata)
            if number == 1 and shard.is_last and not (self._wants_index and shard.slots):
                return self._stage(self._name, file), False
            name = f"{self._name[: -len(_SUFFIX)]}-{self._token}-{number:05}{_SUFFIX}"
            self._write(name, file)
            homes |= {slot.name: name for slot in shard.slots}
            total_bytes += sum(slot.nbytes for slot in shard.slots)
        index = {"metadata": {"total_size": total_bytes}, "weight_map": homes}
        text = json.dumps(index, indent=2).encode() + b"\n"
        return self._stage(self._name + _INDEX_SUFFIX, _small_file(text)), True

    def _stage(self, name: str, file: _File) -> Callable[[], None]:
        """Returns the one step that makes the file appear. An upload needs no draft."""
        if self._uploader:
            return partial(self._upload, name, file)
        self._write(draft := self._draft_name(name), file)
        return partial(self._rename, draft, name)

    def _upload(self, name: str, file: _File) -> None:
        assert self._uploader
        self._uploader.upload(self._path(name), file.chunks, size=file.size)

    def _own_shards(self, index_name: str) -> set[str]:
        """The shards of the present index that millpond wrote. Other tools' files are left."""
        path = self._path(index_name)
        self._store.fs.invalidate_cache(path)
        try:
            index = expect(load_json(self._store.fs.cat_file(path)), dict, "the index")
            files = require(index, "weight_map", dict).values()
            names = {expect(file, str, "a shard's name") for file in files}
        except (DamageError, FileNotFoundError):
            return set()
        stem = self._name[: -len(_SUFFIX)]
        return {name for name in names if (own := SAVED_SHARD.fullmatch(name)) and own[1] == stem}

    def _draft_name(self, name: str) -> str:
        return f".{name}.{self._token}.tmp"

    def _path(self, name: str) -> str:
        return self._store.join(self.folder, name)

    def _write(self, name: str, contents: _File) -> None:
        self._unpublished.append(name)
        if self._uploader:
            self._upload(name, contents)
            return
        with self._create(name) as file:
            for chunk in contents.chunks:
                file.write(chunk)
            if self._store.is_local:
                file.flush()
                os.fsync(file.fileno())

    def _create(self, name: str) -> Any:
        fs = self._store.fs
        try:
            return fs.open(self._path(name), "wb")
        except FileNotFoundError:
            # Not done up front: an object store needs no folder, and would make a mistyped bucket.
            fs.makedirs(self.folder, exist_ok=True)
            return fs.open(self._path(name), "wb")

    def _rename(self, draft: str, name: str) -> None:
        if not self._store.is_local:
            if glob.has_magic(self._path(draft)):  # fsspec's `mv` would take it for a pattern
                with suppress(NotImplementedError):
                    self._store.fs.cp_file(self._path(draft), self._path(name))
                    self._discard([draft])
                    return
            self._store.fs.mv(self._path(draft), self._path(name))
            return
        os.replace(self._path(draft), self._path(name))
        # The rename must reach the disk before the old shards' removal does.
        folder = os.open(self.folder or "/", os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError, NotImplementedError):  # a leftover costs only space
                self._store.fs.rm_file(self._path(name))
