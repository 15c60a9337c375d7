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
from .._families._architecture import Layout, LowRank
from .._settings import Settings
from ._folder import ModelFolder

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
# One adapter fits a multimodal model, under transformers 4's names or 5's, and its text half.
_TEXT_HALF = re.compile(r"^base_model\.model\.(model\.(language_model\.)?|language_model\.model\.)")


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
    architecture: Layout,
    device: str,
    *,
    config: ConfigLike,
    storage_options: Mapping[str, Any] | None,
    ranks: Ranks | None,
) -> dict[str, LowRank]:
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
        loaded = checkpoint.load(dtype=np.float32).items()
    stem = f"base_model.model.{architecture.prefix}"
    is_decoder = architecture.prefix.startswith("model.")
    arrays = {_TEXT_HALF.sub(stem, name) if is_decoder else name: it for name, it in loaded}
    adapters = {}
    for projection, (inputs, outputs) in architecture.projections().items():
        names = tensor_names(projection)
        if not any(name in arrays for name in names):
            continue
        for name, shape in zip(names, [(rank, inputs), (outputs, rank)], strict=True):
            if name not in arrays or arrays[name].shape != shape:
                raise ValueError(
                    f"{folder.url} has no {name} of shape {format_shape(shape)}; "
                    "use it with the model that it was trained on"
                )
        down, up = (tensor(arrays.pop(name), device) for name in names)
        adapters[projection] = LowRank(down, up, scale)
    if arrays or not adapters:
        raise ValueError(
            f"{folder.url} holds {next(iter(arrays), 'no tensor')}, which adapts no projection in "
            "this model's layers; use it with the model that it was trained on"
        )
    return adapters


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
