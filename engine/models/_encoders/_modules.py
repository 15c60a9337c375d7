"""sentence-transformers' files: what comes before the encoder, and what is made of its result."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ....tensor_io.checkpoints._opening import is_plain_name
from .._files._folder import ModelFolder
from .._settings import Settings
from ._heads import Dense, Head, LayerNorm, Normalize
from ._pooling import Pooling

_LIST_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILES = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
)
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
USUAL_FILES = (
    *(_LIST_FILE, _MODEL_FILE, *_ENCODER_FILES),
    *("1_Pooling/config.json", "2_Normalize/config.json"),
)
MAX_MODULES = 64

_HEADS = {"Dense": Dense, "LayerNorm": LayerNorm, "Normalize": Normalize}
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
# The lengths for queries and documents apply to calls that have no counterpart here.
_HARMLESS_KEYS = {"unpad_inputs", "query_length", "document_length"}
_OTHERWISE = "use sentence-transformers for this model"


class _Module(NamedTuple):
    kind: str
    path: str

    @property
    def config_file(self) -> str:
        return f"{self.path}/config.json"

    @property
    def weights_files(self) -> list[str]:
        has_weights = self.kind in ("Dense", "LayerNorm")
        return [f"{self.path}/{name}" for name in _WEIGHTS_FILES if has_weights]


class Modules:
    """A folder's modules. With no list of them, it is the encoder and a mean over its tokens."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder, self._listed = folder, _read_list(folder)
        self._model = self._encoder = Settings({}, folder.url)
        if self._listed:
            self._model = folder.settings(_MODEL_FILE)
            files = (it for it in map(folder.settings, _ENCODER_FILES) if it.values)
            self._encoder = next(files, self._encoder)
        self._model.choice("model_type", ["SentenceTransformer"], "SentenceTransformer")
        _check_order(self._listed, folder.describe(_LIST_FILE))
        _refuse_other_options(self._encoder)
        self.lower_case = self._encoder.switch("do_lower_case")
        self.max_tokens = _optional_count(self._encoder, "max_seq_length")
        self.kept_width = _optional_count(self._model, "truncate_dim")
        self.prompts, self.default_prompt = _read_prompts(self._model)

    @property
    def files(self) -> list[str]:
        """Those that the modules after the encoder may have."""
        return [name for it in self._listed[1:] for name in (it.config_file, *it.weights_files)]

    def read_pooling(self) -> Pooling:
        if not self._listed:
            return Pooling(Settings({}, self._folder.url))
        return Pooling(self._folder.settings(self._listed[1].config_file, required=True))

    def read_heads(self, width: int, load: Callable[[str], Mapping[str, np.ndarray]]) -> list[Head]:
        """What follows a pooled vector of this width. `load` reads a file of weights."""
        heads: list[Head] = []
        for module in self._listed[2:]:
            names = module.weights_files
            config = self._folder.settings(module.config_file, required=bool(names))
            for key in ("module_input_name", "module_output_name"):
                config.choice(key, ["sentence_embedding"], "sentence_embedding")
            found = next(filter(self._folder.version, names), None)
            if names and not found:
                raise FileNotFoundError(
                    f"{self._folder.describe(names[0])} does not exist; copy the whole folder"
                )
            arrays = load(found) if found else {}
            heads.append(_HEADS[module.kind](config, arrays, heads[-1].width if heads else width))
        return heads


def _read_list(folder: ModelFolder) -> list[_Module]:
    """Without dropout, which does nothing outside training."""
    if (data := folder.read(_LIST_FILE)) is None:
        return []
    source = folder.describe(_LIST_FILE)
    try:
        entries = json.loads(data)
    except (ValueError, RecursionError) as cause:
        raise ValueError(f"{source} is not valid JSON ({cause}); copy it again") from cause
    listed = Settings({"the list": entries}, source)
    if not 0 < len(entries := listed.sequence("the list", dict)) <= MAX_MODULES:
        raise listed.invalid("the list", f"of 1 to {MAX_MODULES} modules")
    modules = []
    for number, values in enumerate(entries):
        entry = Settings(values, f"module {number} of {source}")
        name, path = str(entry.get("type")), entry.get("path", "")
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""
        if kind not in (known := ["Transformer", "Pooling", *_HEADS, "Dropout"]):
            raise NotImplementedError(
                f"{entry.source} is {name!r:.200}, which is not supported; "
                f"millpond runs sentence-transformers' {', '.join(known)}"
            )
        if kind == "Transformer" and path:
            raise entry.unsupported("path", "save the model again with sentence-transformers")
        if kind != "Transformer" and not (isinstance(path, str) and is_plain_name(path)):
            raise entry.invalid("path", "the name of a folder beside that file")
        modules.append(_Module(kind, path))
    return [module for module in modules if module.kind != "Dropout"] or modules


def _check_order(modules: list[_Module], source: str) -> None:
    kinds = [module.kind for module in modules]
    if kinds and (kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - set(_HEADS)):
        raise NotImplementedError(
            f"{source} lists {', '.join(kinds)}, which is not supported; millpond runs a "
            f"Transformer, then Pooling, then any of {', '.join(_HEADS)}"
        )


def _refuse_other_options(encoder: Settings) -> None:
    usual = {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
        "modality_config": _TEXT_ONLY,
    }
    for key in encoder.values.keys() - _HARMLESS_KEYS - {"max_seq_length", "do_lower_case"}:
        if encoder.get(key) != usual.get(key):
            encoder.refuse(key, _OTHERWISE)


def _optional_count(settings: Settings, name: str) -> int | None:
    return None if settings.get(name) is None else settings.count(name)


def _read_prompts(model: Settings) -> tuple[dict[str, str], str]:
    """By name, and the one that is used when none is chosen."""
    table = model.table("prompts")
    prompts = {name: table.get(name, "") for name in table.values}
    for name, text in prompts.items():
        if not isinstance(text, str):
            raise table.invalid(name, "text")
    if (default := model.get("default_prompt_name")) is None:
        return prompts, ""
    if not isinstance(default, str) or default not in prompts:
        raise model.invalid("default_prompt_name", "the name of one of its prompts")
    return prompts, prompts[default]
