"""LoRA adapters, in PEFT's folder format."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....cache._settings import ConfigLike
from ....tensor_io._mpi import Ranks
from ..._core import format_shape, tensor
from .._families._architecture import HEAD, Layout, LowRank
from .._settings import Settings
from ._folder import ModelFolder
from ._weights import StoredWeight, match_weights

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# The other ways to start an adapter also change the base weights, which the folder does not hold.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_ROWS_AT_ONCE = 1024


def tensor_names(projection: str) -> tuple[str, str]:
    """PEFT's names for a projection's down and up matrices."""
    stem = f"base_model.model.{projection}"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def base_model_name(url: str) -> str:
    """PEFT knows a Hub repository as owner/name, and has no name for a part of one."""
    repository = re.fullmatch(r"hf://([^/@]+(?:/[^/@]+)?)(?:@[^/]+)?", url)
    return repository[1] if repository else url


def load_adapter(
    url: str | os.PathLike[str],
    base: ModelFolder,
    architecture: Layout,
    device: str,
    *,
    config: ConfigLike,
    storage_options: Mapping[str, Any] | None,
    ranks: Ranks | None,
) -> dict[str, LowRank]:
    """By projection."""
    stored = match_weights(base, architecture)  # first, as a config may claim any number of layers
    folder = ModelFolder(
        url,
        config=config,
        storage_options=storage_options,
        files=[CONFIG_FILE],
        weights=WEIGHTS_FILE,
        ranks=ranks,
    )
    with folder.checkpoint as checkpoint:
        rank, scale = _read_rank_and_scale(folder.settings(CONFIG_FILE, required=True))
        keys, pairs = {_plain_name(key): key for key in checkpoint}, {}
        for projection, (inputs, outputs) in architecture.projections().items():
            names = [_plain_name(name) for name in tensor_names(projection)]
            if not any(name in keys for name in names):
                continue
            for name, shape in zip(names, [(rank, inputs), (outputs, rank)], strict=True):
                if name not in keys or checkpoint.specs[keys[name]].shape != shape:
                    raise ValueError(
                        f"{folder.url} has no {name} of shape {format_shape(shape)}; "
                        "use it with the model that it was trained on"
                    )
            pairs[projection] = [keys.pop(name) for name in names]
        # PEFT saves these unasked, whenever it suspects that the vocabulary was resized.
        for name in (architecture.embedding_name, HEAD):
            if pairs and (key := keys.pop(_plain_name(name), None)) is not None:
                table = stored.get(name) or stored[architecture.embedding_name]
                _require_unchanged(folder, key, base, table)
        if keys or not pairs:
            raise ValueError(
                f"{folder.url} holds {next(iter(keys.values()), 'no tensor')}, which adapts no "
                "projection in this model's layers; use it with the model that it was trained on"
            )
        arrays = checkpoint.load([key for pair in pairs.values() for key in pair], dtype=np.float32)
    return {
        projection: LowRank(tensor(arrays[down], device), tensor(arrays[up], device), scale)
        for projection, (down, up) in pairs.items()
    }


def _plain_name(key: str) -> str:
    """One adapter fits a multimodal model, in transformers 4's names or 5's, and its text half."""
    name = key.removeprefix("base_model.model.")
    return name.replace("model.language_model.", "model.").removeprefix("language_model.")


def _require_unchanged(
    adapter: ModelFolder, key: str, base: ModelFolder, table: StoredWeight
) -> None:
    """But for rounding. A quantized table is too far from its source to tell more than its size."""
    shape = base.checkpoint.specs[table.key].shape
    is_same = adapter.checkpoint.specs[key].shape == shape
    if is_same and not table.encoding:
        pair = adapter.checkpoint[key], base.checkpoint[table.key]
        for start in range(0, shape[0], _ROWS_AT_ONCE):
            saved, own = (it[start : start + _ROWS_AT_ONCE].astype(np.float32) for it in pair)
            is_same = is_same and np.allclose(saved, own, rtol=2**-8, atol=2**-24)
    if not is_same:
        raise NotImplementedError(
            f"{adapter.url} holds its own {_plain_name(key)}, which differs from the model's; "
            "merge it into the model with PEFT's merge_and_unload"
        )


def _read_rank_and_scale(settings: Settings) -> tuple[int, float]:
    settings.choice("peft_type", ["LORA"])
    advice = "merge it into the model with PEFT's merge_and_unload"
    for option in _UNSUPPORTED_OPTIONS:
        settings.refuse(option, advice)
    settings.choice("bias", ["none"], "none")
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise settings.unsupported("init_lora_weights", advice)
    rank = settings.count("r", 8)
    divisor = math.sqrt(rank) if settings.switch("use_rslora") else rank
    return rank, settings.positive("lora_alpha", 8) / divisor
