"""Arrays in a GPU's memory. They make views as NumPy's do, and leave all computing to kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ....tensor_io._cuda import Gpu
from ..._core import INT64, DType

Sizes = tuple[int, ...]


def row_major(shape: Sequence[int], item_bytes: int) -> Sizes:
    strides = [item_bytes] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class DeviceArray:
    __slots__ = ("dtype", "gpu", "owner", "pointer", "shape", "size", "strides")

    def __init__(
        self, gpu: Gpu, owner: Any, pointer: int, dtype: DType, shape: Sizes, strides: Sizes | None
    ) -> None:
        self.gpu, self.owner, self.pointer, self.dtype = gpu, owner, pointer, dtype
        self.shape, self.size = shape, math.prod(shape)
        self.strides = row_major(shape, dtype.itemsize) if strides is None else strides  # bytes

    @staticmethod
    def empty(gpu: Gpu, shape: Sequence[int], dtype: DType) -> "DeviceArray":
        memory = gpu.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(gpu, memory, memory.ptr, dtype, tuple(shape), None)

    @property
    def device(self) -> str:
        return self.gpu.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        expected = self.dtype.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != expected:
                return not self.size
            expected *= size
        return True

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Self:
        pointer = self.pointer + offset
        return type(self)(self.gpu, self.owner, pointer, self.dtype, tuple(shape), tuple(strides))

    def view(self, dtype: DType) -> Self:
        """The same elements, read as another dtype of their size."""
        return type(self)(self.gpu, self.owner, self.pointer, dtype, self.shape, self.strides)

    def transpose(self, axes: Sequence[int]) -> Self:
        return self.restrided([self.shape[n] for n in axes], [self.strides[n] for n in axes])

    def swapaxes(self, first: int, second: int) -> Self:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        if (shape := tuple(shape)) == self.shape:
            return self
        added = len(shape) - self.ndim
        pairs = list(zip(self.shape, shape[added:], strict=False))
        if added < 0 or min(shape) < 0 or any(own not in (1, new) for own, new in pairs):
            raise ValueError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        kept = [0 if own == 1 else step for own, step in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, [0] * added + kept)

    def reshaped_view(self, shape: Sequence[int]) -> Self | None:
        """None if the elements would have to move."""
        if self.is_row_major:
            return self.restrided(shape, row_major(shape, self.dtype.itemsize))
        runs = merge_axes(self.shape, [self.strides])[::-1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restrided(shape, strides[::-1])

    def reshape(self, shape: Sequence[int]) -> "DeviceArray":
        if -1 in shape and (known := -math.prod(shape)) > 0:
            shape = [self.size // known if size == -1 else size for size in shape]
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.size} elements to {list(shape)}")
        view = self.reshaped_view(shape)
        return self.copy().reshape(shape) if view is None else view

    def __getitem__(self, key: Any) -> Self:
        entries = list(key) if isinstance(key, tuple) else [key]
        spare = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        place = entries.index(...) if ... in entries else len(entries)
        entries[place : place + 1] = [slice(None)] * spare
        axes, shape, strides, offset = zip(self.shape, self.strides, strict=True), [], [], 0
        for entry in entries:
            size, stride = (1, 0) if entry is None else next(axes)
            picked = range(size)[slice(None) if entry is None else entry]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(stride * picked.step)
                picked = picked.start if picked else 0
            offset += picked * stride
        return self.restrided(shape, strides, offset)

    def __setitem__(self, key: Any, values: Any) -> None:
        from ._copies import bind_copy

        bind_copy(self[key], values)()

    def copy(self) -> "DeviceArray":
        result = DeviceArray.empty(self.gpu, self.shape, self.dtype)
        result[...] = self
        return result

    def to_host(self) -> np.ndarray:
        if not self.is_row_major:
            return self.copy().to_host()
        result = np.empty(self.shape, self.dtype)
        if self.size:
            self.gpu.copy(result.ctypes.data, self.pointer, self.nbytes)
            self.gpu.synchronize()
        return result

    def tolist(self) -> Any:
        return self.to_host().tolist()

    def overlaps(self, other: "DeviceArray") -> bool:
        if other.gpu is not self.gpu or not (self.size and other.size):
            return False
        mine, theirs = self._span(), other._span()
        return mine.start < theirs.stop and theirs.start < mine.stop

    def _span(self) -> range:
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        start = self.pointer + sum(reach for reach in reaches if reach < 0)
        return range(start, start + sum(map(abs, reaches)) + self.dtype.itemsize)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.broadcast_to:  # which the references of views call
            return NotImplemented
        return self.broadcast_to(*args[1:], **kwargs)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"an array on {self.device} cannot be read by NumPy; copy it to the host")

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"


class Ramp(DeviceArray):
    """Integers that take no memory: kernels read each element's address as its value."""

    __slots__ = ()

    @classmethod
    def of(cls, gpu: Gpu, start: int, shape: Sizes = (), steps: Sizes | None = None) -> Self:
        """By default, `start` and the numbers after it, in row-major order."""
        return cls(gpu, None, start, INT64, shape, row_major(shape, 1) if steps is None else steps)

    @property
    def is_row_major(self) -> bool:
        return False


def merge_axes(shape: Sizes, strides: Sequence[Sizes]) -> list[tuple[int, Sizes]]:
    """The fewest axes that walk several arrays of one shape in row-major order, innermost first.

    Each is a size, and a stride for every array.
    """
    merged: list[tuple[int, Sizes]] = []
    for size, steps in zip(shape[::-1], list(zip(*strides, strict=True))[::-1], strict=True):
        if size == 1:
            continue
        inner_size, inner = merged[-1] if merged else (0, ())
        if merged and all(map(_continues, steps, inner, itertools.repeat(inner_size))):
            merged[-1] = size * inner_size, inner
        else:
            merged.append((size, steps))
    return merged


def _continues(stride: int, inner_stride: int, inner_size: int) -> bool:
    return stride == inner_stride * inner_size
