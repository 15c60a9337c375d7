"""Reductions and scans. Narrow floats are accumulated in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._core import (
    BOOL,
    FLOAT64,
    INT64,
    Arrays,
    Axes,
    Call,
    DType,
    GradientRule,
    Op,
    Shape,
    Step,
    Tensor,
    accumulator,
    apply,
    as_axes,
    as_tensor,
    is_float,
    is_static,
    kernel,
    no_gradient,
    pad_rank,
    register_op,
)
from .._elementwise import as_float, astype, exp, isfinite, log, require_number, sqrt, where
from ._slicing import flip
from ._views import broadcast_like, expand_dims, extent, reshape, stop_gradient

_Axes = tuple[int, ...] | None


def _reduced(x: Shape | None, *, axis: _Axes, keepdims: bool) -> Shape | None:
    if x is None:
        return () if axis is None and not keepdims else None
    axes = as_axes(axis, len(x))
    return tuple(1 if n in axes else size for n, size in enumerate(x) if keepdims or n not in axes)


def _reduced_nonempty(x: Shape | None, *, axis: _Axes, keepdims: bool) -> Shape | None:
    if x is not None and 0 in [x[each] for each in as_axes(axis, len(x))]:
        raise ValueError("an empty axis has no largest or smallest element")
    return _reduced(x, axis=axis, keepdims=keepdims)


def _reduction(name: str, ufunc: np.ufunc, gradient: GradientRule = no_gradient) -> Op:
    def reference(x: np.ndarray, *, axis: _Axes, keepdims: bool) -> np.ndarray:
        return ufunc.reduce(x, axis, accumulator(x.dtype), keepdims=keepdims)

    shape = _reduced_nonempty if ufunc.identity is None else _reduced
    op = register_op(Op(name, reference, shape, gradient=gradient, inputs=("x",), any_rank=True))

    @kernel(op, "cpu")
    def _bind(inputs: Arrays, outputs: Arrays, *, axis: _Axes, keepdims: bool) -> Step | None:
        (x,) = inputs
        if accumulator(x.dtype) != x.dtype:
            return None
        return partial(ufunc.reduce, x, axis, x.dtype, outputs[0], keepdims=keepdims)

    return op


def _reduce(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = None if axis is None else tuple(np.atleast_1d(axis).tolist())
    return apply(op, x, axis=axes, keepdims=bool(keepdims))


def _with_axes(call: Call, reduced: Tensor) -> Tensor:
    """`reduced`, in a shape that broadcasts against the op's input."""
    axis = call.attrs["axis"]
    return reduced if call.attrs["keepdims"] or axis is None else expand_dims(reduced, axis)


def _extreme_gradient(call: Call, upstream: Tensor) -> list[Tensor]:
    chosen = astype(call.inputs[0] == _with_axes(call, call.outputs[0]), upstream.dtype)
    return [chosen * (_with_axes(call, upstream) / sum(chosen, call.attrs["axis"], keepdims=True))]


def _prod_gradient(call: Call, upstream: Tensor) -> list[Tensor]:
    # The product of the other elements, with zeros set aside so that nothing is divided by one.
    (x,), axis = call.inputs, call.attrs["axis"]
    is_zero = x == 0
    nonzero, zeros = where(is_zero, 1, x), where(is_zero, x, 0)
    other_count = sum(is_zero, axis, keepdims=True) - is_zero
    other_zero = sum(zeros, axis, keepdims=True) - zeros  # 0, but it has a derivative
    factor = where(other_count == 0, 1, where(other_count == 1, other_zero, 0))
    return [_with_axes(call, upstream) * prod(nonzero, axis, keepdims=True) / nonzero * factor]


SUM = _reduction(
    "sum",
    np.add,
    lambda call, upstream: [broadcast_like(_with_axes(call, upstream), call.inputs[0])],
)
PROD = _reduction("prod", np.multiply, _prod_gradient)
MAX = _reduction("max", np.maximum, _extreme_gradient)
MIN = _reduction("min", np.minimum, _extreme_gradient)
ANY = _reduction("any", np.logical_or)
ALL = _reduction("all", np.logical_and)


def _summable(x: Any, dtype: Any) -> Tensor:
    x = as_tensor(x)
    if dtype is None:
        dtype = x.dtype if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else INT64
    return astype(x, dtype)


def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`; by default, over all."""
    return _reduce(SUM, _summable(x, dtype), axis, keepdims)


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product over `axis`."""
    return _reduce(PROD, _summable(x, dtype), axis, keepdims)


def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`. Ties share the gradient equally."""
    return _reduce(MAX, as_tensor(x), axis, keepdims)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`. Ties share the gradient equally."""
    return _reduce(MIN, as_tensor(x), axis, keepdims)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is true."""
    return _reduce(ANY, astype(x, BOOL), axis, keepdims)


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is true."""
    return _reduce(ALL, astype(x, BOOL), axis, keepdims)


def _widened(x: Any) -> tuple[Tensor, DType]:
    """`x` in the type for its statistics, and the type in which to return them."""
    x = as_tensor(x)
    dtype = x.dtype if is_float(x.dtype) else FLOAT64
    return astype(x, accumulator(dtype)), dtype


def _count(x: Tensor, axis: Axes) -> Any:
    count = extent(x, None if axis is None else as_axes(axis, x.ndim))
    return astype(count, x.dtype) if isinstance(count, Tensor) else count


def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The average over `axis`."""
    wide, dtype = _widened(x)
    return astype(sum(wide, axis, keepdims=keepdims) / _count(wide, axis), dtype)


def var(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`, dividing by the count less `ddof`."""
    wide, dtype = _widened(x)
    centred = wide - mean(wide, axis, keepdims=True)
    total = sum(centred * centred, axis, keepdims=keepdims)
    return astype(total / (_count(wide, axis) - ddof), dtype)


def std(x: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation over `axis`."""
    wide, dtype = _widened(x)
    return astype(sqrt(var(wide, axis, ddof=ddof, keepdims=keepdims)), dtype)


def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over `axis`, without overflow."""
    wide, dtype = _widened(as_float(x))
    peak = stop_gradient(max(wide, axis, keepdims=True))
    peak = where(isfinite(peak), peak, 0)
    total = sum(exp(wide - peak), axis, keepdims=keepdims)
    return astype(log(total) + (peak if keepdims else sum(peak, axis)), dtype)


def _position_op(name: str, function: Callable[..., Any]) -> Op:
    return register_op(
        Op(
            name,
            function,
            shape=lambda x, *, axis, keepdims: _reduced_nonempty(x, axis=axis, keepdims=keepdims),
            dtype=lambda _, **__: INT64,
            gradient=no_gradient,
            inputs=("x",),
        )
    )


ARGMAX = _position_op("argmax", np.argmax)
ARGMIN = _position_op("argmin", np.argmin)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along `axis`, or in the flattened tensor."""
    return apply(ARGMAX, x, axis=axis, keepdims=keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element along `axis`, or in the flattened tensor."""
    return apply(ARGMIN, x, axis=axis, keepdims=keepdims)


def _cumsum_gradient(call: Call, upstream: Tensor) -> list[Tensor]:
    axis = call.attrs["axis"]
    return [flip(cumsum(flip(upstream, axis), axis), axis)]


CUMSUM = register_op(
    Op(
        "cumsum",
        lambda x, *, axis: np.cumsum(x, axis, accumulator(x.dtype)),
        dtype=require_number,
        gradient=_cumsum_gradient,
        inputs=("x",),
    )
)


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Running totals along `axis`, or along the flattened tensor."""
    x = _summable(x, dtype)
    if axis is None:
        x, axis = reshape(x, -1), 0
    return apply(CUMSUM, x, axis=normalize_axis_index(axis, x.ndim))


def broadcast_axes(shape: Shape, original: Shape) -> tuple[int, ...]:
    padded = pad_rank(original, len(shape))
    return tuple(axis for axis, size in enumerate(shape) if size != 1 and padded[axis] == 1)


SUM_LIKE = register_op(
    Op(
        "sum_like",
        lambda x, like: np.sum(
            x, broadcast_axes(x.shape, like.shape), accumulator(x.dtype), keepdims=True
        ).reshape(like.shape),
        shape=lambda x, like: like,
        gradient=lambda call, upstream: [broadcast_like(upstream, call.inputs[0]), None],
        inputs=("x", "like"),
        any_rank=True,
    )
)


def sum_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` summed over the axes along which `like` was broadcast to make it."""
    if not is_static(like.spec.shape) or x.spec.shape is None:
        return apply(SUM_LIKE, x, like)
    if x.shape == like.shape:
        return x
    axes = broadcast_axes(x.shape, like.shape)
    return reshape(sum(x, axes, x.dtype, keepdims=True) if axes else x, like.shape)
