"""Which arrays the layer kernels can read in place."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._core import FLOAT32, INT64, bfloat16
from ..._ops import decoded_shape, scale_block
from ._encodings import RUN

# The names that kernels know them by. Looking up `dtype.name` takes microseconds.
WEIGHT_TYPES = {FLOAT32: "float32", np.dtype(np.float16): "float16", bfloat16: "bfloat16"}


def is_dense(*arrays: np.ndarray) -> bool:
    """Whether all are float32, contiguous and not empty."""
    return all(each.dtype == FLOAT32 and each.flags.c_contiguous and each.size for each in arrays)


def is_index(array: np.ndarray) -> bool:
    return array.dtype == INT64 and array.flags.c_contiguous


def weight_type(*arrays: np.ndarray) -> str | None:
    """The float type that these contiguous arrays share, if they do."""
    dtype = arrays[0].dtype
    if all(each.dtype == dtype and each.flags.c_contiguous and each.size for each in arrays):
        return WEIGHT_TYPES.get(dtype)
    return None


def element_strides(array: np.ndarray) -> list[int] | None:
    if any(stride % array.itemsize for stride in array.strides):
        return None
    return [stride // array.itemsize for stride in array.strides]


class ScaleLayout(NamedTuple):
    """How a kernel finds the scales that lie apart from a matrix."""

    dtype: str = ""  # empty if there are none
    stride: int = 0
    rows: int = 1  # of the matrix, for each row of scales
    shift: int = 0  # from a value's position in its row to its scale's


def scale_layout(
    matrix: np.ndarray, scales: np.ndarray | None, encoding: str | None, block: Sequence[int] | None
) -> ScaleLayout | None:
    """None unless each run of values has one scale, which a shift finds."""
    if scales is None or not encoding:
        return ScaleLayout()
    (rows, columns), depth = scale_block(encoding, block), decoded_shape(matrix.shape, encoding)[-1]
    dtype = "uint8" if scales.dtype == np.uint8 else WEIGHT_TYPES.get(scales.dtype)
    strides = element_strides(scales)
    if not dtype or not strides or depth % RUN:
        return None
    if columns >= depth:
        return ScaleLayout(dtype, strides[-2], rows, depth.bit_length())
    if columns % RUN or columns.bit_count() != 1 or strides[-1] != 1:
        return None
    return ScaleLayout(dtype, strides[-2], rows, columns.bit_length() - 1)


def row_stride(array: np.ndarray) -> int | None:
    """If the array is float32 rows at equal distances, as a slice of the last axis leaves them."""
    if is_dense(array):
        return array.shape[-1] if array.ndim else 1
    if array.dtype != FLOAT32 or not array.size or not (strides := element_strides(array)):
        return None
    axes = [each for each in zip(array.shape[:-1], strides, strict=False) if each[0] > 1]
    is_even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    return axes[-1][1] if axes and is_even and strides[-1] == 1 else None
