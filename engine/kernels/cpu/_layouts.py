"""Which arrays the layer kernels can read in place."""

import numpy as np

from ..._core import FLOAT32, INT64, bfloat16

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
