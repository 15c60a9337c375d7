"""Convolution and pooling, over any number of spatial axes, with channels first."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core import Op, Shape, Tensor, accumulator, apply, as_tensor, is_float, register_op
from .._arrays import argmax, filled_like, mean, pad, reshape, take_along_axis
from .._elementwise import promoted

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
_Window = tuple[tuple[int, int, int], ...]  # per spatial axis: size, stride, dilation


def _patch_shape(x: Shape, *, window: _Window) -> Shape:
    counts = []
    for length, (size, stride, dilation) in zip(x[2:], window, strict=True):
        if length < (span := (size - 1) * dilation + 1):
            raise ValueError(f"a window that spans {span} does not fit in a length of {length}")
        counts.append((length - span) // stride + 1)
    return (*x[:2], math.prod(size for size, _, _ in window), *counts)


def offset_keys(shape: Shape, window: _Window) -> Iterator[tuple[Any, ...]]:
    """For each offset within the window, the slice of the input that all windows see there."""
    counts = _patch_shape(shape, window=window)[3:]
    per_axis = [
        [slice(n * dilation, n * dilation + (count - 1) * stride + 1, stride) for n in range(size)]
        for count, (size, stride, dilation) in zip(counts, window, strict=True)
    ]
    return ((..., *key) for key in itertools.product(*per_axis))


def _add_patches(base: np.ndarray, patches: np.ndarray, *, window: _Window) -> np.ndarray:
    result = base.astype(accumulator(base.dtype))
    for offset, key in enumerate(offset_keys(base.shape, window)):
        result[key] += patches[:, :, offset]
    return result


# [batch, channels, *lengths] -> [batch, channels, offsets in the window, *window counts]
PATCHES = register_op(
    Op(
        "patches",
        lambda x, *, window: np.stack([x[key] for key in offset_keys(x.shape, window)], 2),
        shape=_patch_shape,
        gradient=lambda call, g: [apply(ADD_PATCHES, filled_like(call.inputs[0]), g, **call.attrs)],
        inputs=("x",),
    )
)
ADD_PATCHES = register_op(
    Op(
        "add_patches",
        _add_patches,
        gradient=lambda call, upstream: [upstream, apply(PATCHES, upstream, **call.attrs)],
        inputs=("base", "patches"),
    )
)


def _per_axis(name: str, value: Sizes, rank: int) -> list[int]:
    values = [value] * rank if isinstance(value, int) else list(value)
    if len(values) != rank or min(values) < 1:
        raise ValueError(f"{name} is {value}; give one positive size, or {rank} of them")
    return [int(each) for each in values]


def _pad_widths(padding: Padding, lengths: Shape, window: _Window) -> list[Any]:
    if padding == "same":
        totals = [
            max(0, (-(-length // stride) - 1) * stride + (size - 1) * dilation + 1 - length)
            for length, (size, stride, dilation) in zip(lengths, window, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if padding == "valid" or isinstance(padding, int):
        padding = [padding if isinstance(padding, int) else 0] * len(lengths)
    if isinstance(padding, str) or len(padding) != len(lengths):
        raise ValueError(f"padding is {padding!r}; give 'same', 'valid', a width, or one per axis")
    return [(width, width) if isinstance(width, int) else width for width in padding]


def _patches(
    x: Tensor, size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding, fill: float = 0
) -> Tensor:
    if x.ndim < 3 or None in x.shape[1:]:
        raise ValueError(f"{x.spec} is not [batch, channels, *lengths] with only the batch open")
    options = {"the window": size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (_per_axis(*option, x.ndim - 2) for option in options.items())
    window = tuple(zip(sizes, strides, dilations, strict=True))
    widths = [(0, 0), (0, 0), *_pad_widths(padding, x.shape[2:], window)]
    return apply(PATCHES, pad(x, widths, constant_values=fill), window=window)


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
    patches = _patches(x, size, stride, dilation, padding)
    depth, counts = channels * math.prod(size), patches.shape[3:]
    columns = reshape(patches, (None, groups, depth, math.prod(counts)))
    product = reshape(weight, (groups, filters // groups, depth)) @ columns
    result = reshape(product, (None, filters, *counts))
    return result if bias is None else result + reshape(bias, (filters, *[1] * len(counts)))


def max_pool(x: Any, window: Sizes, *, stride: Sizes | None = None, padding: Padding = 0) -> Tensor:
    """The largest value in each window of `x` [batch, channels, *lengths]."""
    x = as_tensor(x)
    lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    patches = _patches(x, window, window if stride is None else stride, 1, padding, lowest)
    return take_along_axis(patches, argmax(patches, 2, keepdims=True), 2)[:, :, 0]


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
    averages = mean(_patches(x, window, steps, 1, padding), 2)
    if count_padding:
        return averages
    inside = np.ones((1, 1, *x.shape[2:]), averages.dtype)
    return averages / avg_pool(inside, window, stride=steps, padding=padding)
