"""A checkpoint's tensors as handles, matched against what an architecture calls for."""

import functools
from collections.abc import Callable

import numpy as np

from .._dtypes import FLOAT32, bfloat16
from .._shapes import format_shape
from .._tensor import Tensor, Weight
from ._architecture import Architecture
from ._folder import ModelFolder

_DTYPES = (FLOAT32, bfloat16, np.dtype(np.float16))


def open_weights(
    folder: ModelFolder, architecture: Architecture, progress: Callable[[int, int], None] | None
) -> dict[str, Tensor]:
    """Checks the headers and starts fetching, layer by layer. No tensor is waited for."""
    checkpoint = folder.checkpoint
    weights: dict[str, Tensor] = {}
    order = []
    for name, shape in architecture.shapes():
        spellings = [name, name.removeprefix(architecture.prefix)]
        if architecture.is_tied and name == architecture.embedding_name:
            spellings.append("lm_head.weight")
        if (stored := next((each for each in spellings if each in checkpoint), None)) is None:
            raise ValueError(
                f"{folder.url} has no tensor {name}, which its config.json calls for; "
                "check that the weights and the config belong together"
            )
        spec = checkpoint.specs[stored]
        if spec.dtype not in _DTYPES:
            raise NotImplementedError(
                f"{stored} in {folder.url} is {spec.dtype}, which is not supported; "
                "use weights in float32, float16 or bfloat16"
            )
        if spec.shape != shape:
            raise ValueError(
                f"{stored} in {folder.url} has shape {format_shape(spec.shape)}, but its "
                f"config.json calls for {format_shape(shape)}; check that they belong together"
            )
        load = functools.cache(functools.partial(checkpoint.__getitem__, stored))
        weights[name] = Weight(load, dtype=spec.dtype, shape=shape, name=name)
        order.append(stored)
    total = sum(weight.size * weight.dtype.itemsize for weight in weights.values())
    # The checkpoint also counts the gaps that it fetches across, some of them twice.
    report = progress and (lambda done, planned: progress(done * total // planned, total))
    checkpoint._prefetch(order, progress=report)
    return weights
