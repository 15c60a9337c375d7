"""Quantized folders, whose scales are tensors of their own: FP8, and gpt-oss's MXFP4."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....tensor_io.checkpoints._layout import Access, Box, Span, TensorEntry, TensorSpec, whole
from ....tensor_io.checkpoints._loading import Checkpoint
from ..._core import format_shape
from .._settings import Settings

_FP8 = "float8_e4m3fn"
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")
_MXFP4_VALUES, _MXFP4_BYTES = 32, 16  # of a block
# These serve kernels that round activations to 8 bits too. Here activations stay as they are.
ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".input_scale_ub")


class Scaling(NamedTuple):
    encoding: str
    key: str  # of the scales
    scales_shape: tuple[int, ...]
    block: tuple[int, int] | None  # the rows and columns that share a scale


class Quantization:
    """A config's quantization_config. Whatever would need more than scales is refused."""

    def __init__(self, config: Settings) -> None:
        self._method = self._block = None
        if not (settings := config.table("quantization_config")).values:
            return
        if settings.get("quant_method") not in (*_FP8_METHODS, "mxfp4"):
            advice = "use a GGUF file, or weights in float32, float16, bfloat16, FP8 or MXFP4"
            raise settings.unsupported("quant_method", advice)
        self._method = settings.get("quant_method")
        if self._method == "compressed-tensors":
            settings.choice("format", ("float-quantized", "naive-quantized"))
            for name in ("kv_cache_scheme", "transform_config"):
                settings.refuse(name, "only the weights may be quantized, and by scales alone")
            settings.table("sparsity_config").choice("format", ["dense"], "dense")
            groups = settings.table("config_groups")
            blocks = [
                _block(groups.table(name).table("weights"), "block_structure")
                for name in groups.values
            ]
            self._block = next(filter(None, blocks), None)
        else:
            self._block = _block(settings, "weight_block_size")

    def scaling(
        self, checkpoint: Checkpoint, key: str, shape: tuple[int, ...], url: str
    ) -> Scaling | None:
        """How the tensor at `key` becomes the matrix, or the stack of them, that has `shape`."""
        spec, specs = checkpoint.specs[key], checkpoint.specs
        if self._method == "mxfp4" and key.endswith("_blocks") and spec.dtype == np.uint8:
            name = key.removesuffix("_blocks") + "_scales"
            blocks = (*shape[:-1], shape[-1] / _MXFP4_VALUES)
            found = specs[name].shape if name in specs and specs[name].dtype == np.uint8 else None
            if spec.shape != (*blocks, _MXFP4_BYTES) or found != blocks:
                raise ValueError(
                    f"{key} and {name} in {url} do not make the {format_shape(shape)} that its "
                    "config.json calls for; check that they belong together"
                )
            return Scaling("MXFP4_SPLIT", name, specs[name].shape, None)
        if self._method not in _FP8_METHODS or spec.dtype.name != _FP8 or spec.shape != shape:
            return None
        names = [f"{key}_scale_inv", f"{key}_scale"]
        if (name := next(filter(specs.__contains__, names), None)) is None:
            raise ValueError(f"{url} has no tensor {names[0]}, which FP8 calls for; copy it again")
        *stack, rows, columns = shape
        for block in filter(None, [self._block, (rows, columns), (1, columns)]):
            grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
            if _without_ones(specs[name].shape) == _without_ones(grid):
                return Scaling("FP8", name, grid, block)
        raise ValueError(
            f"{name} in {url} has shape {format_shape(specs[name].shape)}, which is no scale for "
            "the whole matrix, for each row, or for each block that its config.json names"
        )


class Viewed(TensorEntry):
    """An entry's bytes under another shape or dtype. Parts are read along the first axis."""

    def __init__(self, entry: TensorEntry, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._entry = entry
        self.spec: TensorSpec = dataclasses.replace(entry.spec, shape=shape, dtype=dtype)

    def spans(self, box: Box) -> Iterator[Span]:
        return self._entry.spans(self._covering(box))

    def read(self, box: Box, access: Access) -> np.ndarray:
        covering = self._covering(box)
        array = self._entry.read(covering, access).view(self.spec.dtype)
        array = array.reshape(-1, *self.spec.shape[1:])
        rest = (slice(each.start, each.stop, each.step) for each in box[1:])
        return array[slice(None), *rest]

    def _covering(self, box: Box) -> Box:
        shape = self._entry.spec.shape
        return (box[0], *whole(shape[1:])) if shape[:1] == self.spec.shape[:1] else whole(shape)


def stored_bytes(entry: TensorEntry, rank: int) -> TensorEntry:
    """As bytes, with everything past the first `rank - 1` axes in one."""
    shape = entry.spec.shape
    return Viewed(entry, (*shape[: rank - 1], math.prod(shape[rank - 1 :])), np.dtype(np.uint8))


def _block(settings: Settings, name: str) -> tuple[int, int] | None:
    if settings.get(name) is None:
        return None
    if len(sizes := settings.sequence(name, int)) != 2 or min(sizes) < 1:
        raise settings.invalid(name, "the rows and the columns of a block")
    return sizes[0], sizes[1]


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
