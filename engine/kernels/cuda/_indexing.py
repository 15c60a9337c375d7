"""Indexing by arrays. A kernel cannot raise, so the host waits to see the extreme indices first."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..._core import BOOL, INT64
from ._arguments import bits, c_type, flat, strided
from ._array import DeviceArray, row_major
from ._reductions import reduce, scan, sorting_order
from ._steps import Arrays, Steps, binds


def check_extremes(steps: Steps, indices: DeviceArray, check: Callable[[np.ndarray], None]) -> None:
    """In each run, calls `check` with the smallest and the largest index."""
    extremes = steps.scratch([2], indices.dtype)
    for place, name in enumerate(("min", "max")):
        reduce(steps, name, indices, range(indices.ndim), extremes[place])
    steps.then(lambda: check(extremes.to_host()))


def _check_indices(axis: int, size: int, extremes: np.ndarray) -> None:
    for index in extremes.tolist():
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")


def _offsets(steps: Steps, x: DeviceArray, indices: Arrays, strides: Sequence[int]) -> DeviceArray:
    """The sum of each index, counted from the start of its axis of `x`, times its stride."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    total = steps.fill(steps.scratch(shape, INT64), 0)
    for axis, index in enumerate(indices if total.size else ()):
        check_extremes(steps, index, partial(_check_indices, axis, x.shape[axis]))
        term = steps.map("remainder", steps.scratch(index.shape, INT64), index, x.shape[axis])
        steps.map("add", total, total, steps.map("multiply", term, term, strides[axis]))
    return total


@binds("gather")
def _gather(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    (x, *indices), (out,) = inputs, outputs
    first = x.restrided(x.shape[len(indices) :], x.strides[len(indices) :])
    offsets = _offsets(steps, x, indices, x.strides)[(..., *[None] * first.ndim)]
    steps.spread("gather", out.size, *strided(bits(out), bits(first), offsets))


def _scatter(steps: Steps, inputs: Arrays, outputs: Arrays, *, adds: bool) -> None:
    base, values, *indices = inputs
    out = steps.copy(outputs[0], base)
    if not values.size:
        return
    rows = _offsets(steps, out, indices, row_major(out.shape[: len(indices)], 1)).reshape([-1])
    values, width = steps.dense(values), math.prod(out.shape[len(indices) :])
    if not adds:
        out, values = bits(out), bits(values)
    arguments = flat(out), flat(values), rows, sorting_order(steps, rows), rows.size, width, adds
    steps.spread(f"scatter<{c_type(out.dtype)}>", values.size, *arguments)


binds("scatter")(partial(_scatter, adds=False))
binds("scatter_add")(partial(_scatter, adds=True))


def nonzero(x: DeviceArray) -> DeviceArray:
    if not x.ndim:
        raise ValueError("nonzero needs at least one axis")
    if not x.size:
        return DeviceArray.empty(x.gpu, [x.ndim, 0], INT64)
    counting = Steps(x.gpu)
    counts = counting.scratch([x.size], INT64)
    scan(counting, counting.dense(x, BOOL).reshape([-1]), counts)
    counting()
    steps, found = Steps(x.gpu), counts[-1].tolist()
    out, positions = DeviceArray.empty(x.gpu, [x.ndim, found], INT64), steps.scratch([found], INT64)
    steps.spread("compact", x.size, counts, positions, x.size)
    for axis, stride in enumerate(row_major(x.shape, 1)):
        steps.map("floor_divide", out[axis], positions, stride)
        steps.map("remainder", out[axis], out[axis], x.shape[axis])
    steps()
    return out
