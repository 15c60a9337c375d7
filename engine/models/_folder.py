"""A model's folder: its weights and the small files beside them, all at one version."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ...cache._config import ConfigLike
from ...cache._units import format_size
from ...fs._store import open_store
from ...tensor_io.checkpoints._open import open_with_companions
from ._settings import Settings

MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MAX_FILE_BYTES = 256 * 2**20


class ModelFolder:
    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
        files: Sequence[str] = MODEL_FILES,
        weights: str | None = None,
    ) -> None:
        """`weights` names the weights' file, where it is not one that folders are searched for."""
        store, path = open_store(url, config=config, storage_options=storage_options)
        self.url = store.describe(path).rstrip("/")
        self.checkpoint, self._files = open_with_companions(
            store, store.join(path, weights) if weights else path, files
        )

    def describe(self, name: str) -> str:
        return self._files[name].url if name in self._files else f"{self.url}/{name}"

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        if (blob := self._files.get(name)) is None:
            return None
        if blob.size > MAX_FILE_BYTES:
            raise ValueError(
                f"{blob.url} has {format_size(blob.size)}, more than the limit of "
                f"{format_size(MAX_FILE_BYTES)}; check that it is the right file"
            )
        return blob.read(0, blob.size)

    def settings(self, name: str, *, required: bool = False) -> Settings:
        if required and name not in self._files:
            raise FileNotFoundError(
                f"there is no {name} beside the weights at {self.url}; "
                "give a folder as save_pretrained writes it"
            )
        return Settings.parse(self.read(name), self.describe(name))
