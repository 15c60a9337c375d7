"""Convolution, with channels first.

It is a product of the input and the weight. Each one's gradient is a product of the other and the
result's gradient, so three ops give gradients of every order.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from ..._core import (
    Call,
    DType,
    DTypeError,
    Op,
    Shape,
    Tensor,
    apply,
    as_tensor,
    is_static,
    register_op,
    require_same,
    sharpen,
)
from .._arrays import reshape, zeros
from .._elementwise import promoted
from .._formulas import evaluate_formula
from ._windows import (
    ADD_PATCHES,
    FUSED_TYPES,
    Padding,
    Sizes,
    Widths,
    Window,
    geometry,
    inside_key,
    padded_shape,
    patches,
    window_counts,
)


def _by_groups(x: Tensor, groups: int, columns: int) -> Tensor:
    """[batch, groups, all else, columns]."""
    return reshape(x, (None, groups, math.prod(x.shape[1:]) // (groups * columns), columns))


def _convolve(
    x: Tensor, weight: Tensor, *bias: Tensor, window: Window, widths: Widths, groups: int
) -> list[Tensor]:
    seen, filters = patches(x, window, widths), weight.shape[0]
    counts = seen.shape[3:]
    matrices = reshape(weight, (groups, filters // groups, math.prod(weight.shape[1:])))
    result = reshape(
        matrices @ _by_groups(seen, groups, math.prod(counts)), (None, filters, *counts)
    )
    return [_add_bias(result, *bias) if bias else result]


def _add_bias(result: Tensor, bias: Any) -> Tensor:
    return result + reshape(bias, (result.shape[1], *[1] * (result.ndim - 2)))


def _spread(
    weight: Tensor, upstream: Tensor, *, lengths: Shape, window: Window, widths: Widths, groups: int
) -> list[Tensor]:
    (batch, filters, *counts), channels = upstream.shape, weight.shape[1] * groups
    matrices = reshape(weight, (groups, filters // groups, math.prod(weight.shape[1:])))
    seen = matrices.mT @ _by_groups(upstream, groups, math.prod(counts))
    seen = reshape(seen, (batch, channels, math.prod(weight.shape[2:]), *counts))
    base = zeros(padded_shape((batch, channels, *lengths), widths), weight.dtype)
    return [apply(ADD_PATCHES, base, seen, window=window)[inside_key(widths)]]


def _correlate(x: Tensor, upstream: Tensor, **attrs: Any) -> list[Tensor]:
    cut = partial(_by_groups, groups=attrs["groups"], columns=math.prod(upstream.shape[2:]))
    products = cut(upstream) @ cut(patches(x, attrs["window"], attrs["widths"])).mT
    return [reshape(products.sum(0), _weight_shape(x.shape, upstream.shape, **attrs))]


def _result_shape(
    x: Shape, weight: Shape, *bias: Shape, window: Window, widths: Widths, groups: int
) -> Shape:
    counts = window_counts(x, window, widths)
    if not (is_static(weight) and weight and type(groups) is int and groups > 0) or len(bias) > 1:
        raise ValueError("it takes a weight of known shape, a bias or none, and 1 or more groups")
    if weight[0] % groups or x[1] % groups:
        raise ValueError(f"the filters and the channels do not make {groups} groups")
    sharpen(weight[1:], (x[1] // groups, *(size for size, _, _ in window)))
    sharpen(weight[:1], bias[0] if bias else None)
    return (x[0], weight[0], *counts)


def _input_shape(weight: Shape, upstream: Shape, *, lengths: Shape, **attrs: Any) -> Shape:
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise ValueError(f"{lengths} are not the lengths of an input")
    x = (upstream[0], weight[1] * attrs["groups"], *lengths)
    sharpen(_result_shape(x, weight, **attrs), upstream)
    return x


def _weight_shape(x: Shape, upstream: Shape, **attrs: Any) -> Shape:
    weight = (upstream[1], x[1] // max(attrs["groups"], 1), *(it[0] for it in attrs["window"]))
    sharpen(_result_shape(x, weight, **attrs), upstream)
    return weight


def _dtype(*dtypes: DType, **_: Any) -> DType:
    if (dtype := require_same(*dtypes)) not in FUSED_TYPES:
        raise DTypeError(f"needs float32 or float64, not {dtype}; cast it first")
    return dtype


def _third(missing: int, call: Call, gradient: Tensor) -> list[Tensor | None]:
    """Of the input, the weight and the result, an op is given two and makes the `missing` one."""
    attrs = {name: value for name, value in call.attrs.items() if name != "lengths"}
    x, weight, result = *call.inputs[:missing], gradient, *call.inputs[missing:2]
    makers = [
        lambda: apply(CONVOLUTION_INPUT, weight, result, lengths=x.shape[2:], **attrs),
        lambda: apply(CONVOLUTION_WEIGHT, x, result, **attrs),
        lambda: apply(CONVOLUTION, x, weight, **attrs),
    ]
    makers[missing:] = [*makers[missing + 1 :], lambda: result.sum((0, *range(2, result.ndim)))]
    return [make() if needed else None for make, needed in zip(makers, call.needs, strict=False)]


def _register(name: str, formula: Any, shape: Any, missing: int) -> Op:
    def reference(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        return evaluate_formula(formula, *arrays, **attrs)[0]

    return register_op(Op(name, reference, shape, _dtype, gradient=partial(_third, missing)))


CONVOLUTION_INPUT = _register("convolution_input", _spread, _input_shape, 0)
CONVOLUTION_WEIGHT = _register("convolution_weight", _correlate, _weight_shape, 1)
CONVOLUTION = _register("convolution", _convolve, _result_shape, 2)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate `x` [batch, in, *lengths] with `weight` [out, in / groups, *window].

    `padding` is "same", "valid", one width, or a width or (before, after) pair per axis.
    """
    x, weight = promoted(as_tensor(x), as_tensor(weight))
    if x.ndim < 3 or weight.ndim != x.ndim:
        raise ValueError(f"conv needs one rank, of 3 or more, for {x.spec} and {weight.spec}")
    filters, channels, *size = weight.shape
    if groups < 1 or filters % groups or channels * groups != x.shape[1]:
        raise ValueError(f"filters {weight.spec} in {groups} groups do not fit the input {x.spec}")
    attrs = geometry(x, size, stride, dilation, padding)
    attrs["groups"] = int(groups)
    bias = None if bias is None else reshape(bias, (filters,))
    if x.dtype not in FUSED_TYPES:
        (result,) = _convolve(x, weight, **attrs)
    elif bias is not None and bias.dtype == x.dtype:
        return apply(CONVOLUTION, x, weight, bias, **attrs)
    else:
        result = apply(CONVOLUTION, x, weight, **attrs)
    return result if bias is None else _add_bias(result, bias)
