"""Convolution and pooling, as strided copies around cuBLAS's products and our elementwise ops."""

import math
from typing import Any

from ..._core import BOOL, INT64
from ..._ops import Widths, Window, inside_key, offset_keys, padded_shape
from ._array import DeviceArray
from ._products import _matmul
from ._reductions import _bind_position, reduce
from ._steps import Arrays, Steps, binds


def _padded(steps: Steps, x: DeviceArray, widths: Widths, fill: float = 0) -> DeviceArray:
    if not any(map(any, widths)):
        return x
    padded = steps.fill(steps.scratch(padded_shape(x.shape, widths), x.dtype), fill)
    steps.copy(padded[inside_key(widths)], x)
    return padded


def _views(padded: DeviceArray, window: Window) -> list[DeviceArray]:
    return [padded[key] for key in offset_keys(padded.shape, window)]


def _patches(
    steps: Steps, x: DeviceArray, window: Window, widths: Widths, fill: float = 0
) -> DeviceArray:
    views = _views(_padded(steps, x, widths, fill), window)
    patches = steps.scratch((*x.shape[:2], len(views), *views[0].shape[2:]), x.dtype)
    for offset, view in enumerate(views):
        steps.copy(patches[:, :, offset], view)
    return patches


def _add_up(steps: Steps, parts: Arrays, out: DeviceArray, window: Window, widths: Widths) -> None:
    """`parts` has what each offset within the window adds to the input's gradient."""
    total = steps.fill(steps.scratch(padded_shape(out.shape, widths), parts[0].dtype), 0)
    for view, part in zip(_views(total, window), parts, strict=True):
        steps.map("add", view, view, part)
    steps.copy(out, total[inside_key(widths)])


def _by_groups(steps: Steps, x: DeviceArray, groups: int, result: DeviceArray) -> DeviceArray:
    """[batch, groups, all else, the result's positions]."""
    columns = math.prod(result.shape[2:])
    return steps.reshaped(
        x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups // columns, columns)
    )


def _matrices(steps: Steps, weight: DeviceArray, groups: int) -> DeviceArray:
    return steps.reshaped(weight, (groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))


@binds("convolution")
def _convolution(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, groups: int, **attrs: Any
) -> None:
    (x, weight, *bias), (out,) = inputs, outputs
    seen = _by_groups(steps, _patches(steps, x, **attrs), groups, out)
    _matmul(steps, [_matrices(steps, weight, groups), seen], [_by_groups(steps, out, groups, out)])
    if bias:
        steps.map("add", out, out, steps.reshaped(bias[0], (out.shape[1], *[1] * (out.ndim - 2))))


@binds("convolution_input")
def _convolution_input(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, groups: int, lengths: Any, **attrs: Any
) -> None:
    (weight, upstream), (out,) = inputs, outputs
    offsets = math.prod(weight.shape[2:])
    seen = steps.scratch((*out.shape[:2], offsets, *upstream.shape[2:]), out.dtype)
    factors = (
        _matrices(steps, weight, groups).swapaxes(1, 2),
        _by_groups(steps, upstream, groups, upstream),
    )
    _matmul(steps, factors, [_by_groups(steps, seen, groups, upstream)])
    _add_up(steps, [seen[:, :, offset] for offset in range(offsets)], out, **attrs)


@binds("convolution_weight")
def _convolution_weight(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, groups: int, **attrs: Any
) -> None:
    (x, upstream), (out,) = inputs, outputs
    total = _matrices(steps, out, groups)
    if not upstream.size:
        steps.fill(out, 0)
        return
    seen = _by_groups(steps, _patches(steps, x, **attrs), groups, upstream).swapaxes(2, 3)
    products = steps.scratch((x.shape[0], *total.shape), out.dtype)
    _matmul(steps, [_by_groups(steps, upstream, groups, upstream), seen], [products])
    reduce(steps, "sum", products, (0,), total)


@binds("max_pool")
def _max_pool(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    x = steps.dense(inputs[0], outputs[0].dtype)
    reduce(steps, "max", _patches(steps, x, **attrs, fill=-math.inf), (2,), outputs[0])


@binds("avg_pool")
def _avg_pool(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    patches = _patches(steps, steps.dense(inputs[0], outputs[0].dtype), **attrs)
    reduce(steps, "sum", patches, (2,), outputs[0])
    steps.map("divide", outputs[0], outputs[0], patches.shape[2])


@binds("max_pool_backward")
def _max_pool_backward(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, of: Any, **attrs: Any
) -> None:
    (x, upstream), (out,) = inputs, outputs
    patches = _patches(steps, x, **attrs, fill=-math.inf)
    winners, has_won = steps.scratch(upstream.shape, INT64), steps.scratch(upstream.shape, BOOL)
    _bind_position("max", steps, [patches], [winners], axis=2)
    parts = [steps.scratch(upstream.shape, upstream.dtype) for _ in range(patches.shape[2])]
    zero = steps.fill(steps.scratch((), upstream.dtype), 0)
    for offset, part in enumerate(parts):
        steps.map("where", part, steps.map("equal", has_won, winners, offset), upstream, zero)
    _add_up(steps, parts, out, **attrs)


@binds("avg_pool_backward")
def _avg_pool_backward(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, of: Any, **attrs: Any
) -> None:
    upstream, offsets = inputs[1], math.prod(size for size, _, _ in attrs["window"])
    share = steps.map("divide", steps.scratch(upstream.shape, upstream.dtype), upstream, offsets)
    _add_up(steps, [share] * offsets, outputs[0], **attrs)
