"""From a URL to an encoder."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ....cache._settings import ConfigLike
from ....fs._stores.transport import ObjectChangedError
from ....tensor_io.checkpoints._opening import opening_together
from .._files._adapters import CONFIG_FILE as ADAPTER_FILE
from .._files._folder import MODEL_FILES, ModelFolder
from .._loading import Loading
from ._bert import read_encoder
from ._encoder import Encoder
from ._layers import choose_layers
from ._modules import USUAL_FILES, Modules

_FILES = (*MODEL_FILES, *USUAL_FILES, ADAPTER_FILE)
_ATTEMPTS = 3


def load_encoder(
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
) -> Encoder:
    """Open a BERT, RoBERTa, XLM-R, DistilBERT or MPNet folder as sentence-transformers would.

    The options are those of `load_model`. With `precision="reduced"`, an x86 processor computes
    the layers' products in 8-bit integers.
    """
    with ExitStack() as on_failure, opening_together(comm, url) as ranks:
        loading = Loading(url, device, memory_budget, config, storage_options, precision, ranks)
        open_folder = partial(loading.open_folder, progress=progress)
        folder, modules = _open_with_modules(open_folder)
        on_failure.push(lambda failure, *_: folder.checkpoint.close() if failure else None)
        if folder.is_gguf:
            raise NotImplementedError(
                f"{folder.url} is a GGUF file; give an encoder's folder, as transformers saves it"
            )
        if adapter is None and folder.version(ADAPTER_FILE):
            raise NotImplementedError(
                f"{folder.describe(ADAPTER_FILE)} describes an adapter; load it with `adapter`"
            )
        architecture = read_encoder(
            folder.settings("config.json", required=True), folder.checkpoint
        )
        pooling = modules.read_pooling()
        heads = modules.read_heads(
            architecture.width * len(pooling.modes), partial(_read_weights, loading, folder)
        )
        parameters = loading.open_parameters(folder, architecture, adapter, progress)
        layers = choose_layers(
            parameters,
            architecture.inner_width,
            loading.device,
            is_streamed=memory_budget is not None,
        )
        return Encoder(folder, architecture, layers, modules, pooling, heads)


def _open_with_modules(open_folder: Callable[..., ModelFolder]) -> tuple[ModelFolder, Modules]:
    """Opens the folder again if it lists unusual files, so that all are of one version."""
    files, attempts = _FILES, 0
    while True:
        folder = open_folder(files=files)
        with ExitStack() as unless_kept:
            unless_kept.enter_context(folder.checkpoint)
            modules = Modules(folder)
            if set(modules.files) <= set(files):
                unless_kept.pop_all()
                return folder, modules
        if (attempts := attempts + 1) == _ATTEMPTS:
            raise ObjectChangedError(f"{folder.url} keeps being replaced; try again")
        files = tuple(dict.fromkeys([*_FILES, *modules.files]))


def _read_weights(loading: Loading, folder: ModelFolder, name: str) -> dict[str, np.ndarray]:
    with loading.open_folder(files=(), weights=name).checkpoint as checkpoint:
        if checkpoint.version != folder.version(name):
            raise ObjectChangedError(f"{folder.describe(name)} was just replaced; try again")
        return checkpoint.load(dtype=np.float32)
