"""A checkpoint's tensors as handles, matched against what an architecture calls for."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....tensor_io.checkpoints._layout import TensorEntry
from ....tensor_io.checkpoints._loading import CheckpointInternals
from ..._core import CPU, FLOAT32, Tensor, Weight, backend_of, bfloat16, format_shape
from ..._ops import ENCODINGS, QuantizedWeight
from .._families._architecture import Architecture
from .._families._gguf import ROPE_DIVISORS, gguf_name
from ._folder import ModelFolder

_DTYPES = (FLOAT32, bfloat16, np.dtype(np.float16))


class StoredWeight(NamedTuple):
    key: str  # its name in the checkpoint
    entry: TensorEntry  # of the bytes as they are stored, with rows along the first axis
    encoding: str | None

    def weight(
        self,
        load: Callable[[], np.ndarray],
        *,
        name: str,
        rows: int | None = None,
        resident: bool = True,
        device: str = CPU,
    ) -> Weight:
        """A handle for the array that `load` reads from the entry: all of it, or so many rows."""
        spec = self.entry.spec
        shape = spec.shape if rows is None else (rows, *spec.shape[1:])
        options = {"shape": shape, "name": name, "resident": resident, "device": device}
        if self.encoding:
            return QuantizedWeight(load, encoding=self.encoding, **options)
        return Weight(load, dtype=spec.dtype, **options)


def match_weights(folder: ModelFolder, architecture: Architecture) -> dict[str, StoredWeight]:
    """Checks the headers, and fetches nothing. The weights are in the order of first use."""
    checkpoint, weights = folder.checkpoint, {}
    config = "header" if folder.is_gguf else "config.json"
    for name, shape in architecture.shapes():
        spellings = [name, name.removeprefix(architecture.prefix)]
        if architecture.is_tied and name == architecture.embedding_name:
            spellings.append("lm_head.weight")
        if folder.is_gguf:
            spellings = [gguf_name(name)]
        if (key := next((each for each in spellings if each in checkpoint), None)) is None:
            raise ValueError(
                f"{folder.url} has no tensor {spellings[0]}, which its {config} calls for; "
                "check that the weights and the config belong together"
            )
        spec = checkpoint.specs[key]
        encodings = ENCODINGS if len(shape) == 2 else ()
        if spec.dtype not in _DTYPES or spec.quantization not in (None, *encodings):
            others = f", or as {', '.join(encodings)}" if folder.is_gguf and encodings else ""
            raise NotImplementedError(
                f"{key} in {folder.url} is {spec.quantization or spec.dtype}, which is not "
                f"supported; use weights in float32, float16 or bfloat16{others}"
            )
        if spec.shape != shape:
            raise ValueError(
                f"{key} in {folder.url} has shape {format_shape(spec.shape)}, but its "
                f"{config} calls for {format_shape(shape)}; check that they belong together"
            )
        entry = CheckpointInternals(checkpoint).entry(key)
        weights[name] = StoredWeight(key, entry, spec.quantization)
    # GGUF has no key for some variants of an architecture. Only their tensors give them away.
    known = {ROPE_DIVISORS, *(each.key for each in weights.values())}
    if folder.is_gguf and (unused := set(checkpoint) - known):
        raise NotImplementedError(
            f"{folder.url} holds {min(unused)}, which is not supported; "
            "only plain Llama, Mistral and Qwen2 layers run"
        )
    return weights


def open_weights(
    folder: ModelFolder,
    architecture: Architecture,
    progress: Callable[[int, int], None] | None,
    device: str = CPU,
) -> dict[str, Tensor]:
    """Checks the headers and starts fetching, layer by layer. No tensor is waited for."""
    checkpoint, stored = folder.checkpoint, match_weights(folder, architecture)
    weights: dict[str, Tensor] = {}
    for name, each in stored.items():
        load = functools.partial(CheckpointInternals(checkpoint).read, each.key)
        # A GPU keeps a copy of its own, so there the mapping need not stay.
        weights[name] = each.weight(
            functools.cache(load) if device == CPU else load, name=name, device=device
        )
    total = sum(each.entry.spec.nbytes for each in stored.values())
    backend_of(device).require_room(total)
    # The checkpoint also counts the gaps that it fetches across, some of them twice.
    report = progress and (lambda done, planned: progress(done * total // planned, total))
    CheckpointInternals(checkpoint).prefetch(
        [each.key for each in stored.values()], progress=report
    )
    return weights
