"""From a URL to a model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ...cache._config import ConfigLike
from .._devices import resolve_device
from ._adapters import load_adapter
from ._architecture import Architecture, Parameters
from ._folder import ModelFolder
from ._gpt2 import GPT2
from ._llama import Llama
from ._model import Model
from ._settings import Settings
from ._weights import open_weights

_FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
}


def read_architecture(config: Settings) -> Architecture:
    family = _FAMILIES[config.choice("model_type", _FAMILIES)]
    classes = config.get("architectures") or ["Model"]
    if not isinstance(classes, list) or not str(classes[0]).endswith(("CausalLM", "Model")):
        raise config.unsupported("architectures", "only models that predict the next token run")
    config.refuse("quantization_config", "use weights in float32, float16 or bfloat16")
    if not config.switch("is_causal", True):
        raise config.unsupported("is_causal", "only models that predict the next token run")
    return family(config)


def load_model(
    url: str | os.PathLike[str],
    *,
    device: str = "cpu",
    memory_budget: int | str | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Open a folder as transformers saves it. The weights arrive in the background, in order.

    `config` is the cache's. `adapter` is a LoRA folder as PEFT saves it; it gets `storage_options`
    if its protocol is the model's. `progress(done, total)` is told, from any thread, how many
    bytes of the weights are here.
    """
    resolve_device(device)
    if memory_budget is not None:
        raise NotImplementedError(
            "a memory budget is not supported; leave it out, and the weights are mapped whole"
        )
    folder = ModelFolder(url, config=config, storage_options=storage_options)
    try:
        architecture = read_architecture(folder.settings("config.json", required=True))
        adapters = {}
        if adapter is not None:
            is_same_store = _protocol(adapter) == _protocol(url)
            options = storage_options if is_same_store else None
            adapters = load_adapter(adapter, architecture, config=config, storage_options=options)
        weights = open_weights(folder, architecture, progress)
    except BaseException:
        folder.checkpoint.close()
        raise
    return Model(folder, architecture, Parameters(weights, adapters))


def _protocol(url: str | os.PathLike[str]) -> str:
    return os.fspath(url).rpartition("://")[0]
