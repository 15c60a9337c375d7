"""Ops that join tensors, cut them apart, pad them and repeat them."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._core import (
    Arrays,
    Axes,
    Call,
    Op,
    Shape,
    Step,
    Tensor,
    apply,
    as_tensor,
    is_static,
    kernel,
    register_op,
    require_same,
    sharpen,
)
from .._elementwise import promoted
from ._creation import arange
from ._indexing import take
from ._slicing import along, basic_slice
from ._views import broadcast_to, expand_dims, extent, filled_like, moveaxis, reshape, reshape_like


def _concatenated(*shapes: Shape, axis: int) -> Shape:
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError("the inputs differ in rank")
    sizes = [shape[axis] for shape in shapes]
    rest = reduce(sharpen, [(*shape[:axis], None, *shape[axis + 1 :]) for shape in shapes])
    return (*rest[:axis], None if None in sizes else sum(sizes), *rest[axis + 1 :])


def _concatenate_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    axis, gradients = call.attrs["axis"], []
    ends = itertools.accumulate((extent(part, [axis]) for part in call.inputs), initial=0)
    for (start, stop), needed in zip(itertools.pairwise(ends), call.needs, strict=True):
        if not needed:
            gradients.append(None)
        elif isinstance(stop, Tensor):
            gradients.append(take(upstream, arange(start, stop), axis))
        else:
            gradients.append(along(upstream, axis, slice(start, stop)))
    return gradients


CONCATENATE = register_op(
    Op(
        "concatenate",
        lambda *parts, axis: np.concatenate(parts, axis),
        shape=_concatenated,
        dtype=require_same,
        gradient=_concatenate_gradient,
    )
)


@kernel(CONCATENATE, "cpu")
def _bind_concatenate(inputs: Arrays, outputs: Arrays, *, axis: int) -> Step:
    return partial(np.concatenate, tuple(inputs), axis, outputs[0])


def concatenate(tensors: Iterable[Any], axis: int | None = 0) -> Tensor:
    """The tensors joined along an existing axis or, with None, flattened first."""
    if not (parts := [as_tensor(part) for part in tensors]):
        raise ValueError("concatenate needs at least one tensor")
    if axis is None:
        return concatenate([reshape(part, -1) for part in parts])
    return apply(CONCATENATE, *promoted(*parts), axis=normalize_axis_index(axis, parts[0].ndim))


def stack(tensors: Iterable[Any], axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    if not (parts := list(tensors)):
        raise ValueError("stack needs at least one tensor")
    return concatenate([expand_dims(part, axis) for part in promoted(*parts)], axis)


def _split_shapes(x: Shape, *, sections: int | tuple[int, ...], axis: int) -> list[Shape]:
    size = x[axis]
    if not isinstance(sections, int):
        spans = itertools.pairwise([0, *sections, None])
        sizes = [None if size is None else len(range(size)[a:b]) for a, b in spans]
        if size is not None and sum(filter(None, sizes)) != size:
            raise ValueError(f"the split points {list(sections)} are not in order")
    elif sections < 1 or (size is not None and size % sections):
        raise ValueError(f"axis {axis} does not divide into {sections} equal parts")
    else:
        sizes = [None if size is None else size // sections] * sections
    return [(*x[:axis], part, *x[axis + 1 :]) for part in sizes]


def _split_gradient(call: Call, *upstream: Tensor | None) -> list[Tensor]:
    pairs = zip(upstream, call.outputs, strict=True)
    parts = [filled_like(output) if gradient is None else gradient for gradient, output in pairs]
    return [concatenate(parts, call.attrs["axis"])]


SPLIT = register_op(
    Op(
        "split",
        lambda x, *, sections, axis: np.split(x, sections, axis),
        shape=_split_shapes,
        dtype=lambda x, *, sections, axis: (
            [x] * (sections if isinstance(sections, int) else len(sections) + 1)
        ),
        gradient=_split_gradient,
        inputs=("x",),
        outputs=("*parts",),
        multiple=True,
    )
)


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut along `axis`, into that many equal parts or at those positions."""
    x = as_tensor(x)
    given = np.asarray(indices_or_sections, np.int64).tolist()
    sections = tuple(given) if isinstance(given, list) else given
    return apply(SPLIT, x, sections=sections, axis=normalize_axis_index(axis, x.ndim))


def unstack(x: Any, axis: int = 0) -> list[Tensor]:
    """The slices of `x` along `axis`."""
    return list(moveaxis(x, axis, 0))


def _pad_gradient(call: Call, upstream: Tensor) -> list[Tensor]:
    return [basic_slice(upstream, [slice(a, -b or None) for a, b in call.attrs["widths"]])]


PAD = register_op(
    Op(
        "pad",
        lambda x, *, widths, value: np.pad(x, widths, constant_values=value),
        shape=lambda x, *, widths, value: tuple(
            None if size is None else size + a + b for size, (a, b) in zip(x, widths, strict=True)
        ),
        gradient=_pad_gradient,
        inputs=("x",),
    )
)


def pad(x: Any, pad_width: Any, *, constant_values: float = 0) -> Tensor:
    """`x` with a constant around it: one width, one (before, after) pair, or a pair per axis."""
    x = as_tensor(x)
    widths = np.broadcast_to(np.asarray(pad_width, np.int64), (x.ndim, 2))
    if (widths < 0).any():
        raise ValueError(f"pad widths cannot be negative: {widths.tolist()}")
    if not widths.any():
        return x
    value = np.asarray(constant_values).item()
    return apply(PAD, x, widths=tuple(map(tuple, widths.tolist())), value=value)


def _repeat_axis(x: Tensor, axis: int, count: int, *, whole: bool) -> Tensor:
    """`x` with `axis` made `count` times longer, by repeating the whole axis or each element."""
    if count == 1:
        return x
    size = extent(x, [axis])
    if not is_static(x.shape):
        positions = arange(size * count)
        return take(x, positions % size if whole else positions // count, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    pair = (count, size) if whole else (size, count)
    spread = broadcast_to(expand_dims(x, axis if whole else axis + 1), (*before, *pair, *after))
    return reshape(spread, (*before, size * count, *after))


def tile(x: Any, reps: int | Sequence[int]) -> Tensor:
    """`x` repeated as a whole along each axis."""
    x, counts = as_tensor(x), np.atleast_1d(reps).tolist()
    x = expand_dims(x, range(len(counts) - x.ndim))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeat_axis(x, axis, count, whole=True)
    return x


def repeat(x: Any, repeats: int, axis: int | None = None) -> Tensor:
    """Each element of `x` repeated along `axis`, or along the flattened tensor."""
    x, axis = (reshape(x, -1), 0) if axis is None else (as_tensor(x), axis)
    return _repeat_axis(x, normalize_axis_index(axis, x.ndim), repeats, whole=False)


def roll(x: Any, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """`x` shifted along `axis`, with what falls off one end put back at the other."""
    x = as_tensor(x)
    if axis is None:
        return reshape_like(roll(reshape(x, -1), shift, 0), x)
    if isinstance(shift, Sequence) or isinstance(axis, Sequence):
        for steps, each in np.broadcast(shift, axis):
            x = roll(x, int(steps), int(each))
        return x
    size = extent(x, [normalize_axis_index(axis, x.ndim)])
    return take(x, (arange(size) - shift) % size, axis)
