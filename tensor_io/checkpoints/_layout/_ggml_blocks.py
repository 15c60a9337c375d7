"""GGML's quantized blocks as float32. A decoder takes one block's bytes in each row."""

from collections.abc import Callable
from functools import partial

import numpy as np

_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view("<f2").astype(np.float32)


def _fields(packed: np.ndarray, bits: int, *, run: int) -> np.ndarray:
    """Unpack `bits`-wide fields. Each `run` bytes give all their lowest fields, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), -1).view(np.int8)


def _scaled(levels: np.ndarray, scales: np.ndarray, shifts: np.ndarray | None = None) -> np.ndarray:
    """`levels * scale + shift`, for equal groups of levels that each have one scale and shift."""
    values = levels.reshape(*scales.shape, -1) * scales[..., None]
    if shifts is not None:
        values += shifts[..., None]
    return values


def _small_block(blocks: np.ndarray, *, bits: int, has_minimum: bool) -> np.ndarray:
    levels = _fields(blocks[:, -16:], 4, run=16)
    if bits == 5:
        levels |= _fields(blocks[:, -20:-16], 1, run=1) << 4
    if has_minimum:
        return _scaled(levels, _half(blocks, 0), _half(blocks, 2))
    return _scaled(levels - (1 << bits - 1), _half(blocks, 0))


def _q8_0(blocks: np.ndarray) -> np.ndarray:
    return _scaled(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q2_k(blocks: np.ndarray) -> np.ndarray:
    scales, minimums = blocks[:, :16] & 15, blocks[:, :16] >> 4
    levels = _fields(blocks[:, 16:80], 2, run=32)
    return _scaled(levels, _half(blocks, 80) * scales, -(_half(blocks, 82) * minimums))


def _q3_k(blocks: np.ndarray) -> np.ndarray:
    levels = _fields(blocks[:, 32:96], 2, run=32) | _fields(blocks[:, :32], 1, run=32) << 2
    scales = _fields(blocks[:, 96:104], 4, run=8) | _fields(blocks[:, 104:108], 2, run=4) << 4
    return _scaled(levels - 4, _half(blocks, 108) * (scales - 32))


def _q4_k_or_q5_k(blocks: np.ndarray, *, bits: int) -> np.ndarray:
    # Eight 6-bit scales and minimums. The first four of each have a byte; the last four have a
    # nibble of `rest`, and their top bits in what those bytes have spare.
    first_scales, first_minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first_scales & 63, first_scales >> 6 << 4 | rest & 15])
    minimums = np.hstack([first_minimums & 63, first_minimums >> 6 << 4 | rest >> 4])
    levels = _fields(blocks[:, -128:], 4, run=32)
    if bits == 5:
        levels |= _fields(blocks[:, 16:48], 1, run=32) << 4
    return _scaled(levels, _half(blocks, 0) * scales, -(_half(blocks, 2) * minimums))


def _q6_k(blocks: np.ndarray) -> np.ndarray:
    levels = _fields(blocks[:, :128], 4, run=64) | _fields(blocks[:, 128:192], 2, run=32) << 4
    return _scaled(levels - 32, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_nl(blocks: np.ndarray) -> np.ndarray:
    return _scaled(_IQ4_LEVELS[_fields(blocks[:, 2:], 4, run=16)], _half(blocks, 0))


def _iq4_xs(blocks: np.ndarray) -> np.ndarray:
    scales = _fields(blocks[:, 4:8], 4, run=1) | _fields(blocks[:, 2:4], 2, run=1) << 4
    levels = _IQ4_LEVELS[_fields(blocks[:, 8:], 4, run=16)]
    return _scaled(levels, _half(blocks, 0) * (scales - 32))


def _tq2_0(blocks: np.ndarray) -> np.ndarray:
    return _scaled(_fields(blocks[:, :64], 2, run=32) - 1, _half(blocks, 64))


def _mxfp4(blocks: np.ndarray) -> np.ndarray:
    # The levels are doubled to be whole, so the exponent's bias is 128 and not 127.
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _scaled(_FP4_LEVELS[_fields(blocks[:, 1:], 4, run=16)], scales)


DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Q4_0": partial(_small_block, bits=4, has_minimum=False),
    "Q4_1": partial(_small_block, bits=4, has_minimum=True),
    "Q5_0": partial(_small_block, bits=5, has_minimum=False),
    "Q5_1": partial(_small_block, bits=5, has_minimum=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, bits=4),
    "Q5_K": partial(_q4_k_or_q5_k, bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "TQ2_0": _tq2_0,
    "MXFP4": _mxfp4,
}
