"""Kernel arguments. A struct is written as a tuple of its fields, each of which is 8 bytes."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ..._core import DType, is_float
from ._array import DeviceArray, Ramp, merge_axes
from ._sources import enum

_MAX_RANK = 8


def pack(value: Any) -> Any:
    """What CuPy passes by value. An array stands for its address, and None for a null pointer."""
    words = list(_words(value))
    if not isinstance(value, tuple):
        return np.float64(value) if isinstance(value, float) else np.int64(words[0])
    packed = struct.pack("".join("d" if isinstance(x, float) else "q" for x in words), *words)
    return np.frombuffer(packed, f"V{len(packed)}")


def _words(value: Any) -> Iterator[int | float]:
    for field in value if isinstance(value, tuple) else (value,):
        if isinstance(field, tuple):
            yield from _words(field)
        else:
            yield field.pointer if isinstance(field, DeviceArray) else 0 if field is None else field


@cache
def dtype_code(dtype: DType) -> int:
    if (code := enum("common.cuh", "DType").get(dtype.name)) is None:
        raise NotImplementedError(
            f"a GPU can hold {dtype} but not compute in it; cast it on the CPU"
        )
    return code


@cache
def c_type(dtype: DType) -> str:
    """The type in which kernels compute on this dtype."""
    if is_float(dtype):
        return "double" if dtype.itemsize == 8 else "float"
    return "u64" if dtype == np.uint64 else "i64"


def bits(array: DeviceArray) -> DeviceArray:
    """For kernels that only move elements, and must change none."""
    return array.view(np.dtype(f"u{array.dtype.itemsize}"))


def flat(array: DeviceArray | None) -> tuple[Any, ...]:
    """A `Flat` or `Floats`, of a row-major array."""
    return (0, 0, 0) if array is None else (array, dtype_code(array.dtype), array.dtype.itemsize)


def strided(*arrays: DeviceArray) -> list[tuple[int, ...]]:
    """The `Extent` of the first array, then a `View` of each, broadcast to that."""
    shape = arrays[0].shape
    axes = merge_axes(shape, [array.broadcast_to(shape).strides for array in arrays])
    if len(axes) > _MAX_RANK:
        raise NotImplementedError(
            f"a GPU kernel walks at most {_MAX_RANK} axes that cannot be merged, and shape "
            f"{list(shape)} has {len(axes)}; transpose or broadcast it in two steps"
        )
    unused = (0,) * (_MAX_RANK - len(axes))
    described = [(arrays[0].size, len(axes), *[size for size, _ in axes], *unused)]
    for number, array in enumerate(arrays):
        is_ramp = isinstance(array, Ramp)
        code = enum("common.cuh", "DType")["ramp"] if is_ramp else dtype_code(array.dtype)
        described.append((array.pointer, code, *[steps[number] for _, steps in axes], *unused))
    return described
