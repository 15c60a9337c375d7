"""A checkpoint's tensors as handles, matched against what an architecture calls for."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....tensor_io.checkpoints._layout import SHARED, TensorEntry, whole
from ....tensor_io.checkpoints._loading import Checkpoint, CheckpointInternals
from ..._core import CPU, FLOAT32, Tensor, Weight, backend_of, bfloat16, format_shape
from ..._ops import ENCODINGS, QuantizedWeight
from .._families._architecture import HEAD, Layout
from ._folder import ModelFolder
from ._scaled import ACTIVATION_SCALES, Quantization, Viewed, stored_bytes

_DTYPES = (FLOAT32, bfloat16, np.dtype(np.float16))
_ROWS_COMPARED = 2048  # at a time


class StoredWeight(NamedTuple):
    key: str  # its name in the checkpoint
    entry: TensorEntry  # of the bytes as they are stored, with rows along the first axis
    encoding: str | None
    scales: str | None = None  # the name of the weight that holds them, if they are kept apart
    block: tuple[int, int] | None = None  # the rows and columns that share one of those

    def weight(
        self,
        load: Callable[[], np.ndarray],
        *,
        name: str,
        rows: int | None = None,
        resident: bool = True,
        device: str = CPU,
        scales: Tensor | None = None,
    ) -> Weight:
        """A handle for the array that `load` reads from the entry: all of it, or so many rows."""
        spec = self.entry.spec
        shape = spec.shape if rows is None else (rows, *spec.shape[1:])
        options = {"shape": shape, "name": name, "resident": resident, "device": device}
        if self.scales:
            options |= {"scales": scales, "block": self.block}
        if self.encoding:
            return QuantizedWeight(load, encoding=self.encoding, **options)
        return Weight(load, dtype=spec.dtype, **options)


def choose_head(folder: ModelFolder, architecture: Layout, *, compares: bool = False) -> None:
    """A head that is stored apart from the embedding is used, even if the config ties the two.

    transformers does so if they differ. If they are equal the logits are the same either way, so
    they are read and compared only on request.
    """
    names = architecture.embedding_name, HEAD
    keys = [key for name in names if (key := _stored_key(folder, architecture.spellings(name)))]
    if architecture.is_tied and len(keys) == 2:
        entries = list(map(CheckpointInternals(folder.checkpoint).entry, keys))
        embedding, head = (
            [(blob.path, start, stop) for blob, start, stop in it.spans(whole(it.spec.shape))]
            for it in entries
        )
        architecture.is_tied = embedding == head or (compares and _are_equal(*entries))


def _are_equal(first: TensorEntry, second: TensorEntry) -> bool:
    shape = first.spec.shape
    if not shape or shape != second.spec.shape:
        return False
    starts = range(0, shape[0], _ROWS_COMPARED)
    boxes = ((range(shape[0])[at : at + _ROWS_COMPARED], *whole(shape[1:])) for at in starts)
    return all(np.array_equal(first.read(box, SHARED), second.read(box, SHARED)) for box in boxes)


def match_weights(folder: ModelFolder, architecture: Layout) -> dict[str, StoredWeight]:
    """Checks the headers, and fetches nothing. The weights are in the order of first use."""
    checkpoint, weights = folder.checkpoint, {}
    internals, quantization = CheckpointInternals(checkpoint), _quantization(folder)
    for name, shape in architecture.shapes():
        spellings = list(architecture.spellings(name))
        if architecture.is_tied and name == architecture.embedding_name:
            spellings += architecture.spellings(HEAD)
        if (key := _stored_key(folder, spellings)) is None:
            raise ValueError(
                f"{folder.url} has no tensor {spellings[0]}, which its {_config_name(folder)} "
                "calls for; check that the weights and the config belong together"
            )
        is_matrix = len(shape) > 1 and not name.endswith(("bias", "conv1d.weight"))
        is_table = name in (architecture.embedding_name, HEAD)
        scaling = (
            is_matrix and not is_table and quantization.scaling(checkpoint, key, shape, folder.url)
        )
        if not scaling:
            _check(folder, key, shape, is_matrix)
            weights[name] = StoredWeight(
                key, internals.entry(key), checkpoint.specs[key].quantization
            )
            continue
        scales, scales_name = internals.entry(scaling.key), f"{name}.scales"
        if scaling.block:
            _check(folder, scaling.key, scales.spec.shape, is_matrix=False)
        scales = Viewed(scales, scaling.scales_shape, scales.spec.dtype)
        weights[scales_name] = StoredWeight(scaling.key, scales, None)
        entry = stored_bytes(internals.entry(key), len(shape))
        weights[name] = StoredWeight(key, entry, scaling.encoding, scales_name, scaling.block)
    _refuse_leftovers(folder, architecture, {each.key for each in weights.values()})
    return weights


def _stored_key(folder: ModelFolder, spellings: Sequence[str]) -> str | None:
    return next((each for each in spellings if each in folder.checkpoint), None)


def _quantization(folder: ModelFolder) -> Quantization:
    config = folder.settings("config.json")
    is_nested = config.get("quantization_config") is None
    return Quantization(config.table("text_config") if is_nested else config)


def _config_name(folder: ModelFolder) -> str:
    return "header" if folder.is_gguf else "config.json"


def _check(folder: ModelFolder, key: str, shape: tuple[int, ...], is_matrix: bool) -> None:
    spec, encodings = folder.checkpoint.specs[key], ENCODINGS if is_matrix else ()
    if spec.shape != shape:
        raise ValueError(
            f"{key} in {folder.url} has shape {format_shape(spec.shape)}, but its "
            f"{_config_name(folder)} calls for {format_shape(shape)}; "
            "check that they belong together"
        )
    if spec.dtype not in _DTYPES or spec.quantization not in (None, *encodings):
        others = f", or as {', '.join(encodings)}" if folder.is_gguf and encodings else ""
        raise NotImplementedError(
            f"{key} in {folder.url} is {spec.quantization or spec.dtype}, which is not "
            f"supported; use weights in float32, float16 or bfloat16{others}"
        )


def _refuse_leftovers(folder: ModelFolder, architecture: Layout, used: set[str]) -> None:
    """A config has no key for some variants of an architecture. Only their tensors give them away.

    A folder may hold other things beside the model, such as a vision tower or a value head. There,
    a tensor counts if it lies in a layer that runs, or beside a weight that is used.
    """
    if architecture.is_tied and architecture.head_name:
        used = used | {HEAD}  # a copy of the embedding, if it is there
    homes = {_home(key) for key in used}
    for key in folder.checkpoint:
        if key in used or architecture.is_idle(key) or key.endswith(ACTIVATION_SCALES):
            continue
        if folder.is_gguf or _home(key) in homes:
            raise NotImplementedError(
                f"{folder.url} holds {key}, which its {_config_name(folder)} has no use for; "
                "it is a variant that is not supported, or the two do not belong together"
            )


def _home(key: str) -> str:
    """The layer that a tensor is in, or else its module."""
    layer = re.match(r"(.*?\.)?\d+\.", key)
    return layer[0] if layer else key.rpartition(".")[0]


def open_weights(
    folder: ModelFolder,
    architecture: Layout,
    progress: Callable[[int, int], None] | None,
    device: str = CPU,
) -> dict[str, Tensor]:
    """Checks the headers and starts fetching, layer by layer. No tensor is waited for."""
    checkpoint, stored = folder.checkpoint, match_weights(folder, architecture)
    weights: dict[str, Tensor] = {}
    for name, each in stored.items():
        load = functools.partial(_read, checkpoint, each)
        # A GPU keeps a copy of its own, so there the mapping need not stay.
        weights[name] = each.weight(
            functools.cache(load) if device == CPU else load,
            name=name,
            device=device,
            scales=weights[each.scales] if each.scales else None,
        )
    total = sum(each.entry.spec.nbytes for each in stored.values())
    backend_of(device).require_room(total)
    # The checkpoint also counts the gaps that it fetches across, some of them twice.
    report = progress and (lambda done, planned: progress(done * total // planned, total))
    CheckpointInternals(checkpoint).prefetch(
        [each.key for each in stored.values()], progress=report
    )
    return weights


def _read(checkpoint: Checkpoint, stored: StoredWeight) -> np.ndarray:
    array, spec = CheckpointInternals(checkpoint).read(stored.key), stored.entry.spec
    return array.view(spec.dtype).reshape(spec.shape)
