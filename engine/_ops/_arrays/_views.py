"""Ops that give the same values another shape or meaning. In a plan they cost nothing."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._core import (
    INT64,
    MAX_RANK,
    Axes,
    Call,
    DType,
    Literal,
    Op,
    Shape,
    Tensor,
    apply,
    as_axes,
    as_shape,
    as_tensor,
    dispatch,
    element_count,
    format_shape,
    graph_for,
    is_static,
    no_gradient,
    pad_rank,
    register_op,
    require_indices,
)


def _identity_op(name: str, gradient: Any) -> Op:
    return register_op(
        Op(
            name,
            lambda x, **_: x,
            gradient=gradient,
            inputs=("x",),
            view=True,
            any_rank=True,
            any_device=True,
        )
    )


IDENTITY = _identity_op("identity", lambda call, upstream: [upstream])
STOP_GRADIENT = _identity_op("stop_gradient", no_gradient)
# What is computed from a barrier's output is never merged with the same work on its input.
BARRIER = _identity_op("barrier", lambda call, upstream: [upstream])
IDENTITY_N = register_op(
    Op(
        "identity_n",
        lambda *arrays, **_: arrays,
        shape=lambda *shapes: shapes,
        dtype=lambda *dtypes: dtypes,
        gradient=lambda call, *upstream: upstream,
        outputs=("*outputs",),
        multiple=True,
        view=True,
        any_rank=True,
        any_device=True,
    )
)


def identity(x: Any) -> Tensor:
    """`x` again, as a new tensor."""
    return apply(IDENTITY, x)


def identity_n(tensors: Iterable[Any]) -> list[Tensor]:
    """The tensors again, from one op. Each output's gradient goes to the matching input."""
    return apply(IDENTITY_N, *tensors)


def stop_gradient(x: Any) -> Tensor:
    """`x`, treated as a constant by differentiation."""
    return apply(STOP_GRADIENT, x)


def move(value: Tensor, device: str, *, beside: Tensor | None = None) -> Tensor:
    """`value` on `device`, and in the graph of `beside` if that is in one."""
    if isinstance(value, Literal) and (graph := graph_for([beside])) is not None:
        value = graph.capture(value)
    return dispatch(IDENTITY, [value], {}, device=device)[0]


SHAPE = register_op(
    Op(
        "shape",
        lambda x: np.array(x.shape, INT64),
        shape=lambda x: (None if x is None else len(x),),
        dtype=lambda _: INT64,
        gradient=no_gradient,
        inputs=("x",),
        any_rank=True,
    )
)


def shape(x: Any) -> Tensor:
    """The sizes of `x` as a tensor, for graphs in which `x.shape` leaves some open."""
    x = as_tensor(x)
    return as_tensor(np.array(x.shape, INT64)) if is_static(x.spec.shape) else apply(SHAPE, x)


def extent(x: Tensor, axes: Iterable[int] | None = None) -> Any:
    """The product of the sizes along `axes`: an int if it is known, and otherwise a tensor."""
    if axes is None and x.spec.shape is None:
        return shape(x).prod()
    sizes = [
        shape(x)[axis] if x.shape[axis] is None else x.shape[axis]
        for axis in (range(x.ndim) if axes is None else axes)
    ]
    return math.prod(sizes)


def _reshaped(x: Shape | None, *, shape: Shape) -> Shape:
    if x is None:
        return tuple(None if size == -1 else size for size in shape)
    if None in shape[len(x) :]:
        raise ValueError(f"None keeps a size of the input, which has only {len(x)}")
    kept = {axis for axis, size in enumerate(shape) if size is None and x[axis] is None}
    sizes = [x[axis] if size is None else size for axis, size in enumerate(shape)]
    count = element_count(tuple(size for axis, size in enumerate(x) if axis not in kept))
    given = math.prod(size for size in sizes if size not in (None, -1))
    if count is None:
        return tuple(None if size == -1 else size for size in sizes)
    if -1 in sizes and (given == 0 and None in shape):  # an empty batch: the rest decides
        rest = [
            size for axis, size in enumerate(x) if axis >= len(shape) or shape[axis] is not None
        ]
        count, given = math.prod(rest), math.prod(n for n in shape if n not in (None, -1))
    if (given == 0 or count % given) if -1 in sizes else count != given:
        raise ValueError(f"cannot reshape {count} elements to {format_shape(shape)}")
    return tuple(count // given if size == -1 else size for size in sizes)


def _restore_shape(call: Call, upstream: Tensor) -> list[Tensor | None]:
    return [reshape_like(upstream, call.inputs[0]), *[None] * (len(call.inputs) - 1)]


RESHAPE = register_op(
    Op(
        "reshape",
        lambda x, *, shape: x.reshape(_reshaped(x.shape, shape=shape)),
        shape=_reshaped,
        gradient=_restore_shape,
        inputs=("x",),
        view=True,
        any_rank=True,
    )
)
RESHAPE_LIKE = register_op(
    Op(
        "reshape_like",
        lambda x, like: x.reshape(like.shape),
        shape=lambda x, like: like,
        gradient=_restore_shape,
        inputs=("x", "like"),
        view=True,
        any_rank=True,
    )
)


def _dtype_with_sizes(x: DType, sizes: DType) -> DType:
    require_indices(sizes)
    return x


def _shape_from_sizes(_: Shape | None, sizes: Shape | None) -> Shape | None:
    if sizes is not None and len(sizes) != 1:
        raise ValueError("the sizes must be a vector")
    if sizes is not None and (sizes[0] or 0) > MAX_RANK:
        raise ValueError(f"a shape has at most {MAX_RANK} sizes")
    return None if sizes is None or sizes[0] is None else (None,) * sizes[0]


RESHAPE_TO = register_op(
    Op(
        "reshape_to",
        lambda x, sizes: x.reshape(sizes.tolist()),
        shape=_shape_from_sizes,
        dtype=_dtype_with_sizes,
        gradient=_restore_shape,
        inputs=("x", "sizes"),
        any_rank=True,
    )
)


def reshape(x: Any, shape: Any) -> Tensor:
    """`x` in another shape. One size may be -1, and None keeps the input's size on that axis.

    In a graph, the shape may also be a tensor.
    """
    x = as_tensor(x)
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    if isinstance(shape, Tensor) and shape.spec.shape != ():
        return apply(RESHAPE_TO, x, shape)
    if any(isinstance(size, Tensor) for size in sizes):
        return apply(RESHAPE_TO, x, list(sizes))
    sizes = tuple(None if size is None else operator.index(size) for size in sizes)
    if sizes.count(-1) > 1 or any(size is not None and size < -1 for size in sizes):
        raise ValueError(f"cannot reshape to {format_shape(sizes)}: only one size may be -1")
    return x if sizes == x.spec.shape else apply(RESHAPE, x, shape=sizes)


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    return reshape(x, like.shape) if is_static(like.spec.shape) else apply(RESHAPE_LIKE, x, like)


def _transposed(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    if sorted(axes) != list(range(len(x))):
        raise ValueError(f"axes {list(axes)} are not a permutation of the input's")
    return tuple(x[axis] for axis in axes)


TRANSPOSE = register_op(
    Op(
        "transpose",
        lambda x, *, axes: x.transpose(axes),
        shape=_transposed,
        gradient=lambda call, g: [transpose(g, np.argsort(call.attrs["axes"]).tolist())],
        inputs=("x",),
        view=True,
    )
)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the given order; by default, reversed."""
    x = as_tensor(x)
    unchanged = tuple(range(x.ndim))
    order = unchanged[::-1] if axes is None else as_axes(axes, x.ndim)
    return x if order == unchanged else apply(TRANSPOSE, x, axes=order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x)
    first, second = (normalize_axis_index(axis, x.ndim) for axis in (axis1, axis2))
    return transpose(x, [{first: second, second: first}.get(n, n) for n in range(x.ndim)])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with some axes moved to new positions, the others keeping their order."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return transpose(x, order)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """`x` with axes of size 1 at the given positions of the result."""
    x = as_tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added = as_axes(axis, rank)
    return x[tuple(None if position in added else slice(None) for position in range(rank))]


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    """`x` without the given axes, or all axes, of size 1."""
    x = as_tensor(x)
    if axis is None and None in x.shape:
        raise ValueError(f"squeeze needs an axis, because {x.spec} has open sizes")
    axes = [n for n in range(x.ndim) if x.shape[n] == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[each] not in (1, None) for each in axes):
        raise ValueError(f"cannot squeeze axis {axis} of {x.spec}: its size is not 1")
    return x[tuple(0 if position in axes else slice(None) for position in range(x.ndim))]


def _broadcast(x: Shape | None, shape: Shape | None) -> Shape | None:
    if x is not None and shape is not None:
        pairs = zip(pad_rank(x, len(shape)), shape, strict=False)
        if len(x) > len(shape) or any(a not in (1, None, b) and b is not None for a, b in pairs):
            raise ValueError(f"cannot broadcast {format_shape(x)} to {format_shape(shape)}")
    return shape


def _sum_back(call: Call, upstream: Tensor) -> list[Tensor | None]:
    # Broadcasting and summing are each other's gradients, so one must import the other late.
    from ._reductions import sum_like

    return [sum_like(upstream, call.inputs[0]), *[None] * (len(call.inputs) - 1)]


BROADCAST_TO = register_op(
    Op(
        "broadcast_to",
        lambda x, *, shape: np.broadcast_to(x, shape),
        shape=_broadcast,
        gradient=_sum_back,
        inputs=("x",),
        view=True,
        any_rank=True,
    )
)
BROADCAST_LIKE = register_op(
    Op(
        "broadcast_like",
        lambda x, like: np.broadcast_to(x, like.shape),
        shape=_broadcast,
        gradient=_sum_back,
        inputs=("x", "like"),
        view=True,
        any_rank=True,
    )
)
BROADCAST_TO_SIZES = register_op(
    Op(
        "broadcast_to_sizes",
        lambda x, sizes: np.broadcast_to(x, sizes.tolist()),
        shape=_shape_from_sizes,
        dtype=_dtype_with_sizes,
        gradient=_sum_back,
        inputs=("x", "sizes"),
        any_rank=True,
    )
)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x` repeated to fill `shape`, which in a graph may be a tensor."""
    x = as_tensor(x)
    if isinstance(shape, Tensor):
        return apply(BROADCAST_TO_SIZES, x, shape)
    sizes = as_shape(shape)
    return x if sizes == x.spec.shape else apply(BROADCAST_TO, x, shape=sizes)


def broadcast_like(x: Any, like: Tensor) -> Tensor:
    x = like._beside(as_tensor(x))  # before it grows
    if is_static(like.spec.shape):
        return broadcast_to(x, like.shape)
    return apply(BROADCAST_LIKE, x, like)


def filled_like(like: Tensor, value: float = 0, dtype: DType | None = None) -> Tensor:
    """One value in the shape and dtype of `like`, taking no memory."""
    return broadcast_like(as_tensor(value, like.dtype if dtype is None else dtype), like)
