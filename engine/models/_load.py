"""From a URL to a model."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ...cache._settings import ConfigLike
from ...tensor_io.checkpoints._opening import opening_together
from ._families._table import read_architecture
from ._files._weights import choose_head
from ._generation._rules import checked_overrides
from ._loading import Loading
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
    generation_config: Mapping[str, Any] | None = None,
) -> Model:
    """Open a folder as transformers saves it, or a GGUF file. The weights arrive in the background.

    Within `memory_budget`, the weights that fit stay in memory and the rest are streamed.
    `config` is the cache's. `adapter` is a LoRA folder as PEFT saves it; it gets `storage_options`
    if its protocol is the model's. `precision="reduced"` lets products round their inputs to the
    weights' type, and halves the key-value cache. `progress(done, total)` is told, from any thread,
    how many bytes of the weights are here. `comm` is as for `open_checkpoint`. `generation_config`
    replaces settings of the model's generation_config.json.
    """
    overrides = checked_overrides(generation_config)
    with ExitStack() as on_failure, opening_together(comm, url) as ranks:
        loading = Loading(url, device, memory_budget, config, storage_options, precision, ranks)
        return _open(loading, on_failure, adapter, progress, overrides)


def load_for_training(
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
    """As `load_model`, but it waits to see whether a tied head that is stored too is only a copy.

    If so the two stay one tensor, and are trained as one.
    """
    with ExitStack() as on_failure, opening_together(comm, url) as ranks:
        loading = Loading(url, device, memory_budget, config, storage_options, precision, ranks)
        return _open(loading, on_failure, adapter, progress, {}, compares_head=True)


def _open(
    loading: Loading,
    on_failure: ExitStack,
    adapter: str | os.PathLike[str] | None,
    progress: Callable[[int, int], None] | None,
    overrides: Mapping[str, Any],
    *,
    compares_head: bool = False,
) -> Model:
    folder = loading.open_folder(progress=progress)
    on_failure.push(lambda failure, *_: folder.checkpoint.close() if failure else None)
    settings = folder.settings("config.json", required=True)
    architecture = read_architecture(settings, folder.checkpoint)
    choose_head(folder, architecture, compares=compares_head)
    parameters = loading.open_parameters(folder, architecture, adapter, progress)
    return Model(folder, architecture, parameters, overrides)
