"""What loading a model and loading an encoder share: their options, folders and weights."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ...cache._base import parse_size
from ...cache._settings import ConfigLike
from ...tensor_io._mpi import Ranks
from .._core import CPU, resolve_device
from ._budget._account import CommandBudget
from ._budget._overhead import lean_config
from ._budget._streamed import StreamedParameters, Streaming
from ._families._architecture import Layout, Parameters, is_reduced
from ._files._adapters import load_adapter
from ._files._addresses import model_url
from ._files._folder import ModelFolder
from ._files._weights import open_weights

Url = str | os.PathLike[str]
Progress = Callable[[int, int], None] | None


class Loading:
    """The options of one load, checked before anything is opened."""

    def __init__(
        self,
        url: Url,
        device: str,
        memory_budget: int | str | None,
        config: ConfigLike,
        storage_options: Mapping[str, Any] | None,
        precision: str,
        ranks: Ranks | None,
    ) -> None:
        self.device, self._reduced = resolve_device(device), is_reduced(precision)
        self._budget = None if memory_budget is None else _parse_budget(memory_budget, self.device)
        self._checks_budget = not isinstance(memory_budget, CommandBudget)
        self._config = config if self._budget is None else lean_config(config)
        self._url, self._storage_options, self._ranks = url, storage_options, ranks

    def open_folder(self, **options: Any) -> ModelFolder:
        shared = {"storage_options": self._storage_options, "ranks": self._ranks}
        return ModelFolder(self._url, config=self._config, **shared, **options)

    def open_parameters(
        self, folder: ModelFolder, architecture: Layout, adapter: Url | None, progress: Progress
    ) -> Parameters:
        """The weights arrive in the background."""
        device, budget, reduced, adapters = self.device, self._budget, self._reduced, {}
        if adapter is not None:
            is_beside = protocol_of(adapter) == protocol_of(self._url)
            adapters = load_adapter(
                adapter,
                folder,
                architecture,
                device,
                config=self._config,
                storage_options=self._storage_options if is_beside else None,
                ranks=self._ranks,
            )
        if budget is None:
            weights = open_weights(folder, architecture, progress, device)
            return Parameters(weights, adapters, reduced=reduced)
        streaming = Streaming(
            folder, architecture, budget, adapters, progress, checks_budget=self._checks_budget
        )
        return StreamedParameters(streaming.weights, adapters, reduced=reduced, streaming=streaming)


def _parse_budget(memory_budget: int | str, device: str) -> int:
    if device != CPU:
        raise NotImplementedError(
            f"a memory budget streams weights to the CPU only, not to {device}; leave one out"
        )
    return parse_size(memory_budget, name="memory_budget")


def protocol_of(url: Url) -> str:
    return model_url(url).rpartition("://")[0]
