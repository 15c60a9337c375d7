"""Basic slices: indexing by ints, ranges and new axes, which gives a view."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._core import (
    Arrays,
    Axes,
    Call,
    Op,
    Shape,
    Step,
    Tensor,
    apply,
    as_axes,
    as_tensor,
    kernel,
    register_op,
    require_same,
)
from ._views import filled_like

# One entry per axis of the input, or None for a new axis: an index, or (start, stop, step).
Key = tuple[int | tuple[int | None, int | None, int | None] | None, ...]
_EVERYTHING = (None, None, None)


def numpy_key(key: Key) -> tuple[Any, ...]:
    # The ellipsis makes NumPy give a view, not a scalar, when every axis is indexed.
    return (*(slice(*entry) if isinstance(entry, tuple) else entry for entry in key), ...)


def _sliced(x: Shape, *, key: Key) -> Shape:
    sizes, result = iter(enumerate(x)), []
    for entry in key:
        if entry is None:
            result.append(1)
            continue
        axis, size = next(sizes)
        if isinstance(entry, tuple):
            result.append(None if size is None else len(range(size)[slice(*entry)]))
        elif size is not None and not -size <= entry < size:
            raise IndexError(f"index {entry} is out of range for axis {axis} of size {size}")
    return tuple(result)


def _update_slice(base: np.ndarray, values: np.ndarray, *, key: Key) -> np.ndarray:
    result = base.copy()
    result[numpy_key(key)] = values
    return result


def _update_slice_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    blank = filled_like(call.inputs[1]) if call.needs[0] else None
    return [
        None if blank is None else apply(UPDATE_SLICE, upstream, blank, **call.attrs),
        apply(SLICE, upstream, **call.attrs),
    ]


SLICE = register_op(
    Op(
        "slice",
        lambda x, *, key: x[numpy_key(key)],
        shape=_sliced,
        gradient=lambda call, g: [
            apply(UPDATE_SLICE, filled_like(call.inputs[0]), g, **call.attrs)
        ],
        inputs=("x",),
        view=True,
    )
)
UPDATE_SLICE = register_op(
    Op(
        "update_slice",
        _update_slice,
        dtype=require_same,
        gradient=_update_slice_gradient,
        inputs=("base", "values"),
    )
)


@kernel(UPDATE_SLICE, "cpu")
def _bind_update_slice(inputs: Arrays, outputs: Arrays, *, key: Key) -> Step:
    (base, values), (result,) = inputs, outputs
    window = result[numpy_key(key)]

    def step() -> None:
        result[...] = base
        window[...] = values

    return step


def basic_slice(x: Tensor, entries: Iterable[Any]) -> Tensor:
    """`x[entries]`, where the entries are ints, slices and None, and cover every axis."""

    def plain(entry: Any) -> Any:
        if isinstance(entry, slice):
            if entry.step is not None and operator.index(entry.step) == 0:
                raise ValueError("a slice's step cannot be zero")
            return tuple(map(plain, (entry.start, entry.stop, entry.step)))
        return None if entry is None else operator.index(entry)

    key = tuple(map(plain, entries))
    return x if all(entry == _EVERYTHING for entry in key) else apply(SLICE, x, key=key)


def along(x: Tensor, axis: int, entry: Any) -> Tensor:
    return basic_slice(x, [entry if each == axis else slice(None) for each in range(x.ndim)])


def flip(x: Any, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`; by default, along all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    return basic_slice(x, [slice(None, None, -1 if n in axes else None) for n in range(x.ndim)])
