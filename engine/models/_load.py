"""From a URL to a model."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ...cache._base import parse_size
from ...cache._settings import ConfigLike
from ...tensor_io.checkpoints._opening import opening_together
from .._core import CPU, resolve_device
from ._budget._account import CommandBudget
from ._budget._streamed import StreamedParameters, Streaming, lean_config
from ._families._architecture import Parameters, is_reduced
from ._families._table import read_architecture
from ._files._adapters import load_adapter
from ._files._folder import ModelFolder
from ._files._weights import choose_head, match_weights, open_weights
from ._model import Model


def load_model(
    url: str | os.PathLike[str],
    *,
    device: str = "cpu",
    memory_budget: int | str | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    precision: str = "full",
    progress: Callable[[int, int], None] | None = None,
    comm: Any = None,
) -> Model:
    """Open a folder as transformers saves it, or a GGUF file. The weights arrive in the background.

    Within `memory_budget`, the weights that fit stay in memory and the rest are streamed.
    `config` is the cache's. `adapter` is a LoRA folder as PEFT saves it; it gets `storage_options`
    if its protocol is the model's. `precision="reduced"` lets products round their inputs to the
    weights' type, and halves the key-value cache. `progress(done, total)` is told, from any thread,
    how many bytes of the weights are here. `comm` is as for `open_checkpoint`.
    """
    with ExitStack() as on_failure, opening_together(comm, url) as ranks:
        device, reduced = resolve_device(device), is_reduced(precision)
        budget = None if memory_budget is None else _parse_budget(memory_budget, device)
        config = config if budget is None else lean_config(config)
        folder = ModelFolder(
            url, config=config, storage_options=storage_options, ranks=ranks, progress=progress
        )
        on_failure.push(lambda failure, *_: folder.checkpoint.close() if failure else None)
        settings = folder.settings("config.json", required=True)
        architecture = read_architecture(settings, folder.checkpoint)
        choose_head(folder, architecture)
        adapters = {}
        if adapter is not None:
            match_weights(folder, architecture)  # first, as a config may claim any number of layers
            options = storage_options if _protocol(adapter) == _protocol(url) else None
            adapters = load_adapter(
                adapter, architecture, device, config=config, storage_options=options, ranks=ranks
            )
        if budget is None:
            weights = open_weights(folder, architecture, progress, device)
            parameters = Parameters(weights, adapters, reduced=reduced)
        else:
            checks = not isinstance(memory_budget, CommandBudget)
            streaming = Streaming(
                folder, architecture, budget, adapters, progress, checks_budget=checks
            )
            parameters = StreamedParameters(
                streaming.weights, adapters, reduced=reduced, streaming=streaming
            )
        return Model(folder, architecture, parameters)


def _parse_budget(memory_budget: int | str, device: str) -> int:
    if device != CPU:
        raise NotImplementedError(
            f"a memory budget streams weights to the CPU only, not to {device}; leave one out"
        )
    return parse_size(memory_budget, name="memory_budget")


def _protocol(url: str | os.PathLike[str]) -> str:
    return os.fspath(url).rpartition("://")[0]
