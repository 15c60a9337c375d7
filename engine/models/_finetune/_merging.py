"""Folds an adapter into a copy of its model's weights."""

import functools
from typing import Any

import numpy as np

from ....tensor_io.checkpoints._loading import floating_dtype
from .._families._architecture import LowRank
from .._files._weights import match_weights
from .._loading import Url
from .._model import Model
from ._folders import WEIGHTS_FILES, OutputFolder, Places, model_files


def merge(model: Model, output: Url, places: Places, dtype: Any) -> str:
    """Returns the folder's URL. The weights go last, so a killed merge can be run again."""
    base, architecture = model._folder, model._architecture
    if base.is_gguf or any(it.encoding for it in match_weights(base, architecture).values()):
        raise ValueError(
            f"{base.url} is {'a GGUF file' if base.is_gguf else 'quantized'}, which an adapter "
            "cannot be merged into; name the model's unquantized safetensors"
        )
    dtype = None if dtype is None else floating_dtype(dtype)
    folder = OutputFolder(output, places)
    if present := folder.present([*WEIGHTS_FILES, "pytorch_model.bin"]):
        raise FileExistsError(f"{folder.url} already holds {present[0]}; choose another `output`")
    folder.clear_litter(WEIGHTS_FILES)
    for name, data in model_files(model, None if dtype is None else dtype.name).items():
        folder.put(name, data)
    changes = {
        f"{projection}.weight": functools.partial(_merged, adapter, architecture.transposed)
        for projection, adapter in model._parameters.adapters.items()
    }
    folder.save_changed(model, changes, dtype, {"format": "pt"})
    return folder.url


def _merged(adapter: LowRank, transposed: bool, weight: np.ndarray) -> np.ndarray:
    change = (adapter.up.numpy() * np.float32(adapter.scale)) @ adapter.down.numpy()
    return weight.astype(np.float32) + (change if transposed else change.T)
