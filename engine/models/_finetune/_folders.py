"""Writing a model or an adapter into a folder, in any store."""

import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from fsspec.registry import known_implementations

from ....cache._settings import ConfigLike
from ....fs._access import open_store_to_write
from ....tensor_io.checkpoints._saving import (
    Destination,
    checked_slot,
    metadata_text,
    planned_shards,
    save_checkpoint,
)
from ..._core import is_float
from .._families._architecture import HEAD
from .._files import _adapters
from .._files._folder import MODEL_FILES, RARE_FILES
from .._files._weights import match_weights
from .._loading import Url, protocol_of
from .._model import Model

WEIGHTS_FILES = ("model.safetensors", "model.safetensors.index.json", _adapters.WEIGHTS_FILE)
RESULT_FILES = (*MODEL_FILES, *WEIGHTS_FILES, _adapters.CONFIG_FILE)
_SHARD_BYTES = 5 * 10**9

Change = Callable[[np.ndarray], np.ndarray]


class Places(NamedTuple):
    """How a run reaches its URLs."""

    model: Url
    config: ConfigLike = None
    storage_options: Mapping[str, Any] | None = None

    def options(self, url: Url) -> dict[str, Any]:
        """Storage options are by protocol, as for a chained URL, or else the model's."""
        given = self.storage_options or {}
        if given and all(name in known_implementations for name in given):
            return {"config": self.config, "storage_options": given.get(protocol_of(url))}
        shared = given if protocol_of(url) == protocol_of(self.model) else None
        return {"config": self.config, "storage_options": shared or None}


class OutputFolder:
    """Each of its files is replaced whole or not at all."""

    def __init__(self, url: Url, places: Places) -> None:
        if not os.fspath(url).strip():
            raise ValueError("`output` is empty; name a folder")
        self._url, self.options = os.fspath(url), places.options(url)
        self._store, self._path = open_store_to_write(url, **self.options, max_staleness=0)
        self.url = self._store.describe(self._path)
        self._destination = Destination(self._store, self._path)
        if not self._destination.is_folder or self._store.fs.isfile(self._path):
            raise ValueError(f"`output` is {self.url}, which names a file; name a folder")

    def present(self, names: Collection[str]) -> list[str]:
        paths = {name: self._store.join(self._path, name) for name in names}
        opened = self._store.open_together(paths.values())
        return [name for name, path in paths.items() if path in opened]

    def read(self, name: str) -> bytes | None:
        path = self._store.join(self._path, name)
        blob = self._store.open_together([path]).get(path)
        return None if blob is None else blob.read(0, blob.size)

    def file_url(self, name: str) -> str:
        return self._store.join(self._url, name)

    def put(self, name: str, data: bytes) -> None:
        above, file = posixpath.split(name)
        home = self._store.join(self._path, above) if above else self._path
        Destination(self._store, home).put(file, [data])

    def save(
        self, name: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]
    ) -> None:
        save_checkpoint(self.file_url(name), arrays, metadata=metadata, **self.options)

    def save_changed(
        self,
        model: Model,
        changes: Mapping[str, Change],
        dtype: np.dtype | None,
        metadata: Mapping[str, Any],
    ) -> None:
        """The model's stored tensors, one at a time. `changes` go by the architecture's names."""
        checkpoint, architecture = model._folder.checkpoint, model._architecture
        stored = match_weights(model._folder, architecture)
        by_key = {stored[name].key: change for name, change in changes.items()}
        heads = architecture.spellings(HEAD) if architecture.is_tied else ()
        copies = set(heads) - {stored[architecture.embedding_name].key}  # which would go stale
        dtypes = {
            key: dtype if dtype is not None and is_float(spec.dtype) else spec.dtype
            for key, spec in checkpoint.specs.items()
            if key not in copies
        }

        def fetch(keys: list[str]) -> Iterator[np.ndarray]:
            for key, array in checkpoint.stream(keys):
                changed = by_key[key](array) if key in by_key else array
                yield changed.astype(dtypes[key], copy=False)

        slots = [checked_slot(key, it, checkpoint.specs[key].shape) for key, it in dtypes.items()]
        shards = planned_shards(slots, fetch, max_bytes=_SHARD_BYTES)
        self._destination.publish(shards, metadata_text(metadata))

    def clear_litter(self, names: Collection[str]) -> None:
        """A run that is killed while it saves leaves a draft, as large as the file to be."""
        with suppress(OSError, NotImplementedError):
            listed = self._store.fs.ls(self._path, detail=False)
            found = [self._store.split(path)[1] for path in listed]
            self._destination.clear_litter(found, names.__contains__)


def model_files(model: Model, dtype: str | None) -> dict[str, bytes]:
    """The config and the tokenizer, for weights that now have `dtype`."""
    folder, names = model._folder, (*MODEL_FILES, *RARE_FILES)
    files = {name: data for name in names if (data := folder.read(name)) is not None}
    types = {"dtype": dtype, "torch_dtype": dtype} if dtype else {}
    tying = {"tie_word_embeddings": model._architecture.is_tied}
    config = _changed(folder.settings("config.json").values, {**types, **tying}) | tying
    return files | {"config.json": to_json(config)}


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Only where it has those keys, in the configs of its parts too."""
    parts = {k: v for k, v in config.items() if k.endswith("_config") and isinstance(v, dict)}
    own = {key: value for key, value in changes.items() if key in config}
    return {**config, **{key: _changed(part, changes) for key, part in parts.items()}, **own}


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
