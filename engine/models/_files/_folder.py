"""A model's folder: its weights and the small files beside them, all at one version.

A GGUF file holds all of that itself, and stands in for a folder.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ....cache._base import format_size
from ....cache._records import OfflineError
from ....cache._settings import ConfigLike
from ....fs._access import open_store
from ....fs._objects import Blob
from ....tensor_io._mpi import Ranks
from ....tensor_io.checkpoints._formats import CHECKPOINT_SUFFIXES
from ....tensor_io.checkpoints._loading import ByteProgress, CheckpointInternals
from ....tensor_io.checkpoints._opening import open_with_companions
from .._families._table import read_gguf_config
from .._settings import Settings
from ._addresses import choose_file, model_url, offering_tags, require_no_bare_name, split_tag

MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# Few models need these, so they are looked for only when they would be used.
RARE_FILES = ("added_tokens.json", "chat_template.json", "additional_chat_templates/tool_use.jinja")
MAX_FILE_BYTES = 256 * 2**20


class ModelFolder:
    """An open checkpoint, with the config and tokenizer files of the same version."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
        files: Sequence[str] = MODEL_FILES,
        weights: str | None = None,
        ranks: Ranks | None = None,
        progress: ByteProgress | None = None,
    ) -> None:
        """`weights` names the weights' file, where it is not one that folders are searched for."""
        url, tag = split_tag(model_url(url))
        require_no_bare_name(url)
        store, path = open_store(url, config=config, storage_options=storage_options)
        if tag:
            path = choose_file(store, path, tag)
        self.store, self.url = store, store.describe(path).rstrip("/")
        is_file = path.lower().endswith(CHECKPOINT_SUFFIXES)
        self._path = store.split(path)[0] if is_file else path
        with offering_tags(store, path):
            self.checkpoint, self._files = open_with_companions(
                store,
                store.join(self._path, weights) if weights else path,
                () if path.lower().endswith(".gguf") else files,
                ranks=ranks,
                progress=progress,
            )
        self.is_gguf = CheckpointInternals(self.checkpoint).format == "gguf"
        if self.is_gguf:
            self._files = {}  # what lies beside it may belong to another model

    def describe(self, name: str) -> str:
        return self._files[name].url if name in self._files else f"{self.url}/{name}"

    def version(self, name: str) -> str | None:
        """None if there is no such file."""
        return self._files[name].version if name in self._files else None

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        if (blob := self._files.get(name) or self._find_rare(name)) is None:
            return None
        if blob.size > MAX_FILE_BYTES:
            raise ValueError(
                f"{blob.url} has {format_size(blob.size)}, more than the limit of "
                f"{format_size(MAX_FILE_BYTES)}; check that it is the right file"
            )
        return blob.read(0, blob.size)

    def settings(self, name: str, *, required: bool = False) -> Settings:
        if self.is_gguf and name == "config.json":
            return self._gguf_config
        if required and name not in self._files:
            raise FileNotFoundError(
                f"there is no {name} beside the weights at {self.url}; "
                "give a folder as save_pretrained writes it"
            )
        return Settings.parse(self.read(name), self.describe(name))

    def _find_rare(self, name: str) -> Blob | None:
        if self.is_gguf or name not in RARE_FILES:
            return None
        path = self.store.join(self._path, name)
        # A bucket that may not be listed refuses a name that it lacks.
        with suppress(PermissionError, OfflineError, NotADirectoryError):
            return self.store.open_together([path]).get(path)
        return None

    @functools.cached_property
    def _gguf_config(self) -> Settings:
        return read_gguf_config(self.checkpoint, self.url)
