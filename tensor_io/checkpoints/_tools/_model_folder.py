"""The files beside a model's weights, which a converted folder needs too."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json
from .._formats import CHECKPOINT_SUFFIXES, part_classes
from .._layout import MAX_HEADER_BYTES
from .._opening import is_plain_name

PIPELINE_INDEX = "model_index.json"

# These are asked for by name, since plain HTTP has no listings.
_MARKS = ("config.json", "adapter_config.json", "modules.json", PIPELINE_INDEX)
MODEL_FILES = (
    *_MARKS,
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "scheduler_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS_SUFFIXES = (*CHECKPOINT_SUFFIXES, ".distcp", ".onnx_data", ".onnx.data", ".ot")
_TEMPLATES = "additional_chat_templates"


class ModelFolder:
    """`files` are to be copied. `left_behind` names what else is there, but for its own weights.

    Only a folder that was named, and that has a model's config, is listed: any other may hold
    anything.
    """

    def __init__(
        self, store: Store, path: str, found: Mapping[str, Blob], *, is_wanted: bool
    ) -> None:
        self._store, self.files = store, dict(found)
        self.left_behind: list[str] = []
        self._path = store.split(next(iter(found.values())).path)[0] if found else path
        if not is_wanted:
            return
        modules = self._modules()
        parts = part_classes(self.settings(PIPELINE_INDEX))
        is_named = store.join(path, "x") == store.join(self._path, "x")
        if is_named and any(mark in found for mark in _MARKS):
            self._add_listed("", known_folders={*modules, *parts, _TEMPLATES})
        for name in [*modules, *parts]:
            if not is_plain_name(name):
                raise FormatError(
                    f"{store.describe(self._path)} names the part {name!r:.200}, which could lead "
                    "outside its folder; parts must have plain relative names"
                )
            # A module's own weights, such as a projection's, are not among the converted tensors.
            names = [*MODEL_FILES, *(_MODULE_WEIGHTS if name in modules else ())]
            self._add([f"{name}/{file}" for file in names])
            self._add_listed(f"{name}/")

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's keys, or none if it is absent or holds anything else."""
        return found if isinstance(found := self._json(name), dict) else {}

    def is_quantized(self, part: str) -> bool:
        return bool(self.settings(f"{part}config.json").get("quantization_config"))

    def weights_name(self, part: str = "") -> str:
        """What the library that wrote the config looks for."""
        if "_diffusers_version" in self.settings(f"{part}config.json"):
            return "diffusion_pytorch_model.safetensors"
        is_adapter = f"{part}adapter_config.json" in self.files and "config.json" not in self.files
        return "adapter_model.safetensors" if is_adapter else "model.safetensors"

    def contents(self, name: str, floats: np.dtype | None) -> bytes:
        """The file, with a config made true of the converted weights."""
        config = self.settings(name) if name.rpartition("/")[2] == "config.json" else {}
        is_converted = "/" not in name or PIPELINE_INDEX in self.files
        changed = {key: it for key, it in config.items() if key != "transformers_weights"}
        changed = _with_dtype(changed, floats.name) if floats is not None else changed
        if is_converted and changed != config:
            return json.dumps(changed, indent=2).encode() + b"\n"
        return self.files[name].read(0, self.files[name].size)

    def _json(self, name: str) -> Any:
        if (blob := self.files.get(name)) and blob.size <= MAX_HEADER_BYTES:
            with suppress(DamageError):
                return load_json(blob.read(0, blob.size))
        return None

    def _modules(self) -> list[str]:
        """The folders of a sentence-transformers model's pooling and other steps."""
        with suppress(DamageError):
            modules = expect(self._json("modules.json"), list, "its modules")
            paths = (expect(module, dict, "a module").get("path") for module in modules)
            return [path.strip("/") for path in paths if isinstance(path, str) and path.strip("./")]
        return []

    def _add(self, names: list[str]) -> None:
        paths = {self._store.join(self._path, name): name for name in names}
        with suppress(PermissionError):  # how a bucket that may not be listed says "absent"
            opened = self._store.open_together(paths)
            self.files |= {paths[path]: blob for path, blob in opened.items()}

    def _add_listed(self, prefix: str, known_folders: set[str] | None = None) -> None:
        wanted = []
        for name, entry in self._listing(prefix):
            if entry["type"] == "directory":
                if name == _TEMPLATES:
                    self._add_listed(f"{name}/")
                elif name not in (known_folders or ()):
                    self.left_behind.append(f"{name}/")
            elif name not in self.files and not _is_weights(name):
                is_large = (entry.get("size") or 0) > MAX_HEADER_BYTES
                (self.left_behind if is_large or not is_plain_name(name) else wanted).append(name)
        self._add(wanted)
        self.left_behind += [name for name in wanted if name not in self.files]

    def _listing(self, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
        folder = self._store.join(self._path, prefix.rstrip("/")) if prefix else self._path
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            entries: Any = self._store.fs.ls(folder, detail=True)
            for entry in sorted(entries, key=lambda entry: entry["name"]):
                name = self._store.split(entry["name"].rstrip("/"))[1]
                if name and not name.startswith("."):
                    yield prefix + name, entry


def _is_weights(name: str) -> bool:
    """Weights in any format, their indexes, and a trainer's states would all be out of date."""
    name = name.lower()
    return name.endswith(_WEIGHTS_SUFFIXES) or (".index." in name and name.endswith(".json"))


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Also in the configs of its parts, such as `text_config`, which outrank the outer one."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and isinstance(value, str):
            changed[key] = dtype
        elif isinstance(value, dict) and key != "quantization_config":
            changed[key] = _with_dtype(value, dtype)
    return changed
