"""Random weights in each stored form, with the values that `gguf` or torch finds in them."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import millpond.engine as mp
from millpond.engine._ops import ENCODINGS, QuantizedWeight
from tests.support.gguf_files import decode, encode
from tests.support.kernels import normal, random


class StoredWeight(NamedTuple):
    stored: np.ndarray
    values: np.ndarray
    attrs: dict = {}  # noqa: RUF012
    scales: tuple = ()

    def tensor(self):
        if not self.attrs:
            return mp.tensor(self.stored)
        scales = mp.tensor(self.scales[0]) if self.scales else None
        options = {"shape": self.stored.shape, "scales": scales, **self.attrs}
        return QuantizedWeight(lambda: self.stored, **options)

    def part(self, index):
        scales = tuple(each[index].copy() for each in self.scales)
        return StoredWeight(self.stored[index].copy(), self.values[index], self.attrs, scales)


def fp8_values(stored, scales, block):
    import torch

    values = torch.tensor(stored).view(torch.float8_e4m3fn).float().numpy()
    spread = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
    return values * spread[..., : stored.shape[-2], : stored.shape[-1]]


def mxfp4_values(pairs, exponents):
    """The same codes as GGUF's blocks, in which a byte holds values i and i + 16."""
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*exponents.shape, 2, 16)
    blocks = np.concatenate([exponents[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], -1)
    return decode(blocks.reshape(*pairs.shape[:-1], -1), "MXFP4")


def random_weight(kind, *shape, block=(128, 128)):
    *leading, rows, depth = shape
    if kind in ENCODINGS:
        stored = encode(normal(*shape), kind)
        return StoredWeight(stored, decode(stored, kind), {"encoding": kind})
    if kind == "FP8":
        stored = (random.integers(127, size=shape) | random.integers(2, size=shape) << 7).astype(
            "u1"
        )
        sizes = *leading, -(-rows // block[0]), -(-depth // block[1])
        scales = random.uniform(0.005, 0.02, sizes).astype(
            bfloat16 if block[0] == 1 else np.float32
        )
        values = fp8_values(stored, scales, block)
        return StoredWeight(stored, values, {"encoding": kind, "block": block}, (scales,))
    if kind == "MXFP4_SPLIT":
        stored = random.integers(256, size=(*leading, rows, depth // 2), dtype=np.uint8)
        scales = random.integers(124, 128, (*leading, rows, depth // 32), np.uint8)
        return StoredWeight(stored, mxfp4_values(stored, scales), {"encoding": kind}, (scales,))
    stored = normal(*shape, dtype=bfloat16 if kind == "bfloat16" else kind)
    return StoredWeight(stored, stored.astype(np.float32))
