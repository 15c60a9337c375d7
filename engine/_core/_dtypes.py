"""Element types: NumPy's promotion rules, extended to bfloat16."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from ._errors import DTypeError

DType = np.dtype[Any]

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


@cache
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def as_dtype(dtype: Any) -> DType:
    """The native-endian dtype that `dtype` names, if tensors can hold it."""
    found = np.dtype(dtype)
    if found.kind not in "biu" and not is_float(found):
        raise DTypeError(f"tensors hold booleans, integers or floats, not {found}")
    return found if found.isnative else found.newbyteorder("=")


def accumulator(dtype: DType) -> DType:
    """The type in which to compute: narrow floats lose too much in sums."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(accumulator(array.dtype), copy=False)


@cache
def promote(first: DType, second: DType) -> DType:
    try:
        return np.promote_types(first, second)
    except TypeError:  # NumPy knows no common type for bfloat16 and float16, say
        return np.promote_types(accumulator(first), accumulator(second))


def promote_with_scalar(dtype: DType, scalar: float) -> DType:
    """A Python number adopts the tensor's type unless it is of a higher kind."""
    return dtype if is_float(dtype) else np.result_type(dtype, scalar)


def require_float(*dtypes: DType, **_: Any) -> DType:
    """A dtype rule for ops whose inputs are floats of one type."""
    if not is_float(dtype := require_same(*dtypes)):
        raise DTypeError(f"needs floats, not {dtype}; cast it first")
    return dtype


def require_same(*dtypes: DType, **_: Any) -> DType:
    """A dtype rule for ops whose inputs have one type."""
    first = dtypes[0]
    for dtype in dtypes:
        if dtype != first:
            raise DTypeError(f"inputs are {first} and {dtype}; cast one of them")
    return first


def require_indices(dtype: DType) -> None:
    if not is_integer(dtype):
        raise DTypeError(f"indices must be integers, not {dtype}")
