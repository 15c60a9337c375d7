"""NumPy's indexing, turned into boxes that can be read without the rest of the tensor."""

import operator
from typing import Any

import numpy as np

from ....cache._blocks import ReadAhead
from .._layout import SHARED, Access, Box, TensorEntry, box_shape, whole


def read_indexed(
    entry: TensorEntry, index: Any, access: Access, *, window_bytes: int
) -> np.ndarray:
    """`tensor[index]`, for integers, slices, `...`, None, and a list or mask on the first axis."""
    shape = entry.spec.shape
    items = list(index) if isinstance(index, tuple) else [index]
    named_axes = sum(item is not None and item is not Ellipsis for item in items)
    if named_axes > len(shape) or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    box, rows, rest, axis = list(whole(shape)), None, [], 0
    for item in items:
        if item is None or item is Ellipsis:
            rest.append(item)
            axis += 0 if item is None else len(shape) - named_axes
            continue
        if isinstance(item, slice):
            indices = box[axis][item]
            box[axis] = indices if indices.step > 0 else indices[::-1]
            rest.append(slice(None, None, 1 if indices.step > 0 else -1))
        elif np.ndim(item) == 0:
            position = _positions(item, shape[axis])
            box[axis] = range(operator.index(position), operator.index(position) + 1)
            rest.append(0)
        elif axis == 0:
            positions = _positions(item, shape[0])
            rows, order = np.unique(positions, return_inverse=True)
            rest.append(order.reshape(positions.shape))
        else:
            raise IndexError("a list or mask can index only the first axis; slice the others")
        axis += 1
    boxes = [tuple(box)] if rows is None else [(run, *box[1:]) for run in _runs(rows)]
    if not any(item is Ellipsis for item in rest):
        rest.append(...)  # keeps a single element an array
    return _read_stacked(entry, boxes, access, window_bytes)[tuple(rest)]


def _positions(item: Any, size: int) -> np.ndarray:
    positions = np.asarray(item)
    if positions.dtype == bool and positions.shape == (size,):
        return np.flatnonzero(positions)
    if positions.size and positions.dtype.kind not in "iu":
        raise IndexError(f"{item!r:.60} is not an index for an axis of size {size}")
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return np.asarray(positions.astype(np.int64) % max(size, 1))


def _runs(rows: np.ndarray) -> list[range]:
    groups = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return [range(group[0], group[-1] + 1) if len(group) else range(0) for group in groups]


def _read_stacked(
    entry: TensorEntry, boxes: list[Box], access: Access, window_bytes: int
) -> np.ndarray:
    ahead = ReadAhead(map(entry.spans, boxes), window_bytes)
    ahead.reach(0)
    if len(boxes) == 1:
        return entry.read(boxes[0], access)
    row_count = sum(len(box[0]) for box in boxes)
    result = np.empty((row_count, *box_shape(boxes[0])[1:]), entry.spec.dtype)
    row = 0
    for step, box in enumerate(boxes):
        ahead.reach(step)
        result[row : row + len(box[0])] = entry.read(box, SHARED)
        row += len(box[0])
    return result


def rank_box(shape: tuple[int, ...], axis: int | None, *, rank: int, world_size: int) -> Box:
    """One rank's part, cut as `torch.chunk` and DTensor cut it: the last parts may be short."""
    box = list(whole(shape))
    if axis is not None and -len(shape) <= axis < len(shape):
        part = -(-shape[axis] // world_size)
        box[axis] = box[axis][rank * part : (rank + 1) * part]
    return tuple(box)
