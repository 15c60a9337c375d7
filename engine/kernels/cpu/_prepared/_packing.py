"""Lays a weight out for this processor, and rounds it if that is allowed and faster."""

import numpy as np

from ...._ops import PreparedMatrix
from ..jit._target import host
from ._tiles import MAX_ROUNDED_DEPTH, STEP_BYTES, TOP_LEVEL, ByteTile, FloatTile


def prepare_matrix(weight: np.ndarray, bias: np.ndarray, *, reduced: bool) -> PreparedMatrix:
    """`weight` is float32 [outputs, inputs]."""
    (outputs, inputs), target = weight.shape, host()
    rounded = reduced and ByteTile.suits(target) and inputs <= MAX_ROUNDED_DEPTH
    rounded = rounded and bool(np.isfinite(weight).all())
    width = (ByteTile if rounded else FloatTile).width_for(target)
    missing = -outputs % width, -inputs % STEP_BYTES if rounded else 0
    if any(missing):
        weight = np.pad(weight, [(0, each) for each in missing])
    scales = sums = None
    if rounded:
        levels, scales = _round(weight)
        weight, sums = levels.view(np.int32), levels.sum(1, dtype=np.float32)
    panels = _aligned((len(weight) // width, weight.shape[1], width), weight.dtype)
    panels[...] = weight.reshape(len(panels), width, -1).swapaxes(1, 2)
    return PreparedMatrix(panels, np.pad(bias, (0, missing[0])), scales, sums, inputs, outputs)


def _round(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Levels so small that a lane's products in one step add up within 16 bits, for any input.

    A lane gets two neighbouring bytes from each word of the step. So its positive levels must
    add up to at most 128, and so must its negative ones.
    """
    most = 2**15 // TOP_LEVEL

    def heaviest(values: np.ndarray) -> np.ndarray:
        lanes = values.reshape(len(values), -1, STEP_BYTES // 4, 2, 2)
        parts = [lanes[:, :, word, :, byte] for word in range(lanes.shape[2]) for byte in (0, 1)]
        return np.max(sum(map(np.abs, parts)) + abs(sum(parts)), axis=(1, 2)) / 2

    scales = np.maximum(heaviest(weight) / (most - 1), np.float32(1e-30))
    levels = np.rint(weight / scales[:, None])
    while (over := heaviest(levels) > most).any():  # rounding has added too much
        scales[over] *= 1.02
        levels[over] = np.rint(weight[over] / scales[over, None])
    return levels.astype(np.int8, order="C"), scales


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """At the start of a cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
