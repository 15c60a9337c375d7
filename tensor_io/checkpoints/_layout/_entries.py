"""Where a tensor's elements are, and how to read any box of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ..._npy import MAX_AXES
from ..._validation import DamageError, TruncationError
from ._access import SHARED, Access, Span
from ._byte_sources import ByteSource
from ._values import TensorSpec

Box = tuple[range, ...]  # the indices wanted along each axis, ascending

_GATHER_BYTES = 64 * 2**20  # the most that is read at once to pick scattered elements from


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def checked_sizes(sizes: object, *, what: str) -> tuple[int, ...]:
    """A shape, strides or offsets from a file, once they are known to be usable numbers."""
    if not isinstance(sizes, list | tuple):
        raise DamageError(f"{what} has something other than a list for its extents")
    if len(sizes) > MAX_AXES:
        raise DamageError(f"{what} has more than {MAX_AXES} axes")
    for size in sizes:
        if type(size) is not int or not 0 <= size < 2**63:
            raise DamageError(f"{what} has a negative, huge or non-integer extent")
    return tuple(sizes)


def plain_spec(dtype: np.dtype, shape: Sequence[int], *, name: str) -> TensorSpec:
    shape = checked_sizes(shape, what=repr(name))
    if math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**63:
        raise DamageError(f"{name!r} has the shape {shape}, which is larger than any array")
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return TensorSpec(dtype=native, shape=shape, stored_bytes=math.prod(shape) * dtype.itemsize)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class TensorEntry(ABC):
    spec: TensorSpec

    @abstractmethod
    def spans(self, box: Box) -> Iterator[Span]:
        """What `read` would fetch. Reads nothing itself."""

    @abstractmethod
    def read(self, box: Box, access: Access) -> np.ndarray: ...

    def packed(self) -> "TensorEntry":
        """The tensor as stored, if it is quantized."""
        return self


class Strided(TensorEntry):
    """Elements at regular steps in one source. `strides` count elements, and `offset` bytes."""

    def __init__(
        self,
        source: ByteSource,
        offset: int,
        dtype: np.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        *,
        name: str,
    ) -> None:
        self.spec = plain_spec(dtype, shape, name=name)
        (offset,) = checked_sizes([offset], what=repr(name))
        strides = row_major_strides(shape) if strides is None else strides
        strides = checked_sizes(strides, what=repr(name))
        if len(strides) != len(shape):
            raise DamageError(f"{name!r} has {len(strides)} strides for {len(shape)} axes")
        self._source, self._offset, self._stored_dtype = source, offset, dtype
        # An axis of one element may have any stride, and PyTorch's `view` looks at it.
        self._strides = tuple(
            stride * dtype.itemsize if size > 1 or stride * dtype.itemsize <= source.size else 0
            for stride, size in zip(strides, shape, strict=True)
        )
        if self.spec.size and (stop := self._extent(whole(shape))[1]) > source.size:
            raise TruncationError(f"{name!r} ends at byte {stop:,} of {source.size:,}")

    def spans(self, box: Box) -> Iterator[Span]:
        if all(box):
            for piece, _ in self._pieces(box, (slice(None),) * len(box)):
                yield self._source.locate(*self._extent(piece))

    def read(self, box: Box, access: Access) -> np.ndarray:
        if not all(box):
            return np.empty(box_shape(box), self.spec.dtype)
        if self._is_dense(box):
            view = self._view(box, access)
            return view.astype(self.spec.dtype, copy=access.copy)
        result = np.empty(box_shape(box), self.spec.dtype)
        for piece, place in self._pieces(box, (slice(None),) * len(box)):
            result[place] = self._view(piece, SHARED)
        return result

    def _extent(self, box: Box) -> tuple[int, int]:
        first = last = self._offset
        for indices, stride in zip(box, self._strides, strict=True):
            first += indices[0] * stride
            last += indices[-1] * stride
        return first, last + self._stored_dtype.itemsize

    def _steps(self, box: Box) -> list[int]:
        pairs = zip(box, self._strides, strict=True)
        return [indices.step * stride if len(indices) > 1 else 0 for indices, stride in pairs]

    def _is_dense(self, box: Box) -> bool:
        start, stop = self._extent(box)
        return stop - start <= math.prod(box_shape(box)) * self._stored_dtype.itemsize

    def _view(self, box: Box, access: Access) -> np.ndarray:
        data = self._source.map(*self._extent(box), access)
        # frombuffer holds the view, which holds the pin; ndarray() alone would let it go.
        flat = np.frombuffer(data, np.uint8)
        steps = [step or own for step, own in zip(self._steps(box), self._strides, strict=True)]
        return np.ndarray(box_shape(box), self._stored_dtype, flat, strides=steps)

    def _pieces(
        self, box: Box, place: tuple[slice, ...]
    ) -> Iterator[tuple[Box, tuple[slice, ...]]]:
        """Parts of the box with no whole block between their elements, and their places in it."""
        if self._is_dense(box):
            yield box, place
            return
        steps = self._steps(box)
        gap, reach = 0, self._stored_dtype.itemsize
        for step, indices in sorted(zip(steps, box, strict=True), key=lambda pair: pair[0]):
            gap = max(gap, step - reach)
            reach += step * (len(indices) - 1)
        block_size = self._source.block_size
        if gap < block_size and reach <= max(_GATHER_BYTES, block_size):
            yield box, place
            return
        axis = steps.index(max(steps))
        count = 1 if gap >= block_size else max(1, _GATHER_BYTES // steps[axis])
        count = min(count, len(box[axis]) - 1)
        base = place[axis].start or 0
        for first in range(0, len(box[axis]), count):
            part = box[axis][first : first + count]
            where = slice(base + first, base + first + len(part))
            yield from self._pieces(
                (*box[:axis], part, *box[axis + 1 :]), (*place[:axis], where, *place[axis + 1 :])
            )
