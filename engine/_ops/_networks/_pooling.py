"""Pooling, with channels first."""

import math
from typing import Any

import numpy as np

from ..._core import Shape, Tensor, apply, as_tensor, is_float
from .._arrays import argmax, mean, take_along_axis
from .._formulas import formula_op
from ._windows import FUSED_TYPES, Padding, Sizes, Widths, Window, geometry, patches, window_counts


def _largest(x: Tensor, *, window: Window, widths: Widths) -> Tensor:
    """The first of several equal values gets the gradient."""
    seen = patches(x, window, widths, -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min)
    return take_along_axis(seen, argmax(seen, 2, keepdims=True), 2)[:, :, 0]


def _average(x: Tensor, *, window: Window, widths: Widths) -> Tensor:
    return mean(patches(x, window, widths), 2)


def _shape(x: Shape, *, window: Window, widths: Widths) -> Shape:
    return (*x[:2], *window_counts(x, window, widths))


MAX_POOL = formula_op("max_pool", _largest, shape=_shape, fused_gradients=[0])
AVG_POOL = formula_op("avg_pool", _average, shape=_shape, fused_gradients=[0])


def max_pool(x: Any, window: Sizes, *, stride: Sizes | None = None, padding: Padding = 0) -> Tensor:
    """The largest value in each window of `x` [batch, channels, *lengths]."""
    x = as_tensor(x)
    attrs = geometry(x, window, window if stride is None else stride, 1, padding)
    return apply(MAX_POOL, x, **attrs) if x.dtype in FUSED_TYPES else _largest(x, **attrs)


def avg_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_padding: bool = True,
) -> Tensor:
    """The average of each window of `x` [batch, channels, *lengths]."""
    x, steps = as_tensor(x), window if stride is None else stride
    attrs = geometry(x, window, steps, 1, padding)
    averages = apply(AVG_POOL, x, **attrs) if x.dtype in FUSED_TYPES else _average(x, **attrs)
    if count_padding:
        return averages
    inside = np.ones((1, 1, *x.shape[2:]), averages.dtype)
    return averages / avg_pool(inside, window, stride=steps, padding=padding)
