"""Indexing by tensors: gather, scatter and sorting."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._core import (
    BOOL,
    INT64,
    Call,
    DType,
    Op,
    Shape,
    Tensor,
    accumulator,
    apply,
    as_tensor,
    broadcast_shapes,
    is_compatible,
    no_gradient,
    register_op,
    require_indices,
    require_same,
)
from .._elementwise import astype, where
from ._creation import arange
from ._slicing import basic_slice
from ._views import (
    broadcast_like,
    expand_dims,
    extent,
    filled_like,
    moveaxis,
    reshape,
    reshape_like,
)


def _indexed_dtype(x: DType, *indices: DType, **_: Any) -> DType:
    for index in indices:
        require_indices(index)
    return x


def _gathered(x: Shape, *indices: Shape) -> Shape:
    if len(indices) > len(x):
        raise IndexError(f"{len(indices)} indices are too many for {len(x)} axes")
    return (*broadcast_shapes(*indices), *x[len(indices) :])


def _gather_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    x, *indices = call.inputs
    return [apply(SCATTER_ADD, filled_like(x), upstream, *indices), *[None] * len(indices)]


# x[i, j, ...]: the indices broadcast together and pick along the leading axes.
GATHER = register_op(
    Op(
        "gather",
        lambda x, *indices: x[indices],
        shape=_gathered,
        dtype=_indexed_dtype,
        gradient=_gather_gradient,
        inputs=("x", "*indices"),
    )
)


def _scatter_add(base: np.ndarray, values: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    result = base.astype(accumulator(base.dtype))
    np.add.at(result, indices, values.astype(result.dtype, copy=False))
    return result


def _scatter(base: np.ndarray, values: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    result = base.copy()
    result[indices] = values
    return result


def _scatter_add_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    indices = call.inputs[2:]
    picked = apply(GATHER, upstream, *indices) if call.needs[1] else None
    return [upstream, picked, *[None] * len(indices)]


def _scatter_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    base, values, *indices = call.inputs
    # Of several values sent to one place, only the one that stayed there has an effect.
    numbers = _numbered(values)
    stayed = apply(SCATTER, broadcast_like(-1, base), numbers, *indices)
    won = apply(GATHER, stayed, *indices) == numbers
    picked = where(won, apply(GATHER, upstream, *indices), 0)
    return [where(stayed < 0, upstream, 0), picked, *[None] * len(indices)]


def _scatter_op(name: str, reference: Any, gradient: Any) -> Op:
    def dtype(base: DType, values: DType, *indices: DType) -> DType:
        return _indexed_dtype(require_same(base, values), *indices)

    def shape(base: Shape, values: Shape, *indices: Shape) -> Shape:
        if not is_compatible(values, _gathered(base, *indices)):
            raise ValueError("the values do not have the shape that the indices select")
        return base

    inputs = ("base", "values", "*indices")
    return register_op(Op(name, reference, shape, dtype, gradient, inputs))


SCATTER_ADD = _scatter_op("scatter_add", _scatter_add, _scatter_add_gradient)
SCATTER = _scatter_op("scatter", _scatter, _scatter_gradient)

NONZERO = register_op(
    Op(
        "nonzero",
        lambda x: np.stack(np.nonzero(x)),
        shape=lambda x: (len(x), None),
        dtype=lambda _: INT64,
        gradient=no_gradient,
        inputs=("x",),
    )
)


def nonzero(x: Any) -> tuple[Tensor, ...]:
    """The positions of the true elements, as one vector per axis."""
    return tuple(apply(NONZERO, x))


def _as_index(value: Any) -> Tensor:
    index = as_tensor(value)
    return astype(index, INT64) if isinstance(value, list) and not index.size else index


def _numbered(x: Tensor) -> Tensor:
    """Each element's position in the flattened tensor."""
    return reshape_like(arange(extent(x)), x)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or elements of the flattened tensor."""
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    axis = normalize_axis_index(axis, x.ndim)
    return _gather_axes(x, [axis], [_as_index(indices)], axis)


def _gather_axes(x: Tensor, axes: Sequence[int], indices: Sequence[Tensor], place: int) -> Tensor:
    """Index `axes` together, and put the indices' own axes at `place` in the result."""
    picked = apply(GATHER, moveaxis(x, axes, range(len(axes))), *indices)
    if not place:
        return picked
    count = picked.ndim - (x.ndim - len(axes))
    return moveaxis(picked, range(count), range(place, place + count))


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tensor:
    """From each line of `x` along `axis`, the elements at that line's `indices`."""
    x, indices = as_tensor(x), _as_index(indices)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices {indices.spec} must have the rank of {x.spec}")
    axis = normalize_axis_index(axis, x.ndim)

    def lines(other: int) -> Tensor:
        return expand_dims(arange(extent(x, [other])), range(1, x.ndim - other))

    return apply(GATHER, x, *[indices if each == axis else lines(each) for each in range(x.ndim)])


def _is_basic(entry: Any) -> bool:
    plain = entry is None or entry is ... or isinstance(entry, slice | int | np.integer)
    return plain and not isinstance(entry, bool)


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == BOOL:
        if not entry.ndim:
            raise IndexError("a boolean index needs at least one axis")
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, by NumPy's rules."""
    given = [e if _is_basic(e) else _as_index(e) for e in (key if type(key) is tuple else (key,))]
    spare = x.ndim - sum(map(_axes_used, given))
    ellipses = sum(entry is ... for entry in given)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for a tensor of {x.spec}")
    has_tensors = any(isinstance(entry, Tensor) for entry in given)
    entries: list[Any] = []
    indices: dict[int, Tensor] = {}  # by axis of the sliced tensor
    places: list[int] = []  # in the key as written, where even an empty ellipsis separates
    for place, entry in enumerate(given if ellipses else [*given, ...]):
        if entry is ...:
            entries += [slice(None)] * spare
        elif not has_tensors or entry is None or isinstance(entry, slice):
            entries.append(entry)
        else:
            places.append(place)
            axis = sum(each is not None for each in entries)
            for index in _integer_indices(x, axis, as_tensor(entry)):
                indices[len(entries)] = index
                entries.append(slice(None))
    sliced = basic_slice(x, entries)
    if not indices:
        return sliced
    adjacent = places[-1] - places[0] == len(places) - 1
    return _gather_axes(sliced, [*indices], [*indices.values()], min(indices) if adjacent else 0)


def _integer_indices(x: Tensor, axis: int, index: Tensor) -> Sequence[Tensor]:
    if index.dtype != BOOL:
        return [index]
    if not is_compatible(index.shape, x.shape[axis : axis + index.ndim]):
        raise IndexError(f"the mask {index.spec} does not match {x.spec} at axis {axis}")
    return nonzero(index)


def _scatter_at(op: Op, x: Any, key: Any, values: Any) -> Tensor:
    x = as_tensor(x)
    positions = _numbered(x)[key]
    spread = broadcast_like(astype(as_tensor(values, x.dtype), x.dtype), positions)
    return reshape_like(apply(op, reshape(x, -1), spread, positions), x)


def scatter(x: Any, key: Any, values: Any) -> Tensor:
    """A copy of `x` after `x[key] = values`. Where positions repeat, the last value stays."""
    return _scatter_at(SCATTER, x, key, values)


def scatter_add(x: Any, key: Any, values: Any) -> Tensor:
    """A copy of `x` with `values` added at `key`. Repeated positions add up."""
    return _scatter_at(SCATTER_ADD, x, key, values)


ARGSORT = register_op(
    Op(
        "argsort",
        partial(np.argsort, stable=True),
        dtype=lambda _, *, axis: INT64,
        gradient=no_gradient,
        inputs=("x",),
    )
)


def argsort(x: Any, axis: int = -1) -> Tensor:
    """The positions that would sort `x` along `axis`. Equal elements keep their order."""
    x = as_tensor(x)
    return apply(ARGSORT, astype(x, accumulator(x.dtype)), axis=normalize_axis_index(axis, x.ndim))


def sort(x: Any, axis: int = -1) -> Tensor:
    """`x` in ascending order along `axis`."""
    return take_along_axis(x, argsort(x, axis), axis)
