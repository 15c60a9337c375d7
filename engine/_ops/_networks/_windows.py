"""Windows that slide over any number of spatial axes, as convolution and pooling use them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core import FLOAT32, FLOAT64, Op, Shape, Tensor, accumulator, apply, register_op
from .._arrays import filled_like, pad

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Window = tuple[tuple[int, int, int], ...]  # per spatial axis: size, stride, dilation
Widths = tuple[tuple[int, int], ...]  # per spatial axis: the padding before and after

# Other types are computed from `patches`, which keeps their type and their rounding.
FUSED_TYPES = (FLOAT32, FLOAT64)


def _patch_shape(x: Shape, *, window: Window) -> Shape:
    counts = []
    for length, (size, stride, dilation) in zip(x[2:], window, strict=True):
        if length < (span := (size - 1) * dilation + 1):
            raise ValueError(f"a window that spans {span} does not fit in a length of {length}")
        counts.append((length - span) // stride + 1)
    return (*x[:2], math.prod(size for size, _, _ in window), *counts)


def offset_keys(shape: Shape, window: Window) -> Iterator[tuple[Any, ...]]:
    """For each offset within the window, the slice of the input that all windows see there."""
    counts = _patch_shape(shape, window=window)[3:]
    per_axis = [
        [slice(n * dilation, n * dilation + (count - 1) * stride + 1, stride) for n in range(size)]
        for count, (size, stride, dilation) in zip(counts, window, strict=True)
    ]
    return ((..., *key) for key in itertools.product(*per_axis))


def _add_patches(base: np.ndarray, patches: np.ndarray, *, window: Window) -> np.ndarray:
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


def _pad_widths(padding: Padding, lengths: Shape, window: Window) -> list[Any]:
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


def geometry(
    x: Tensor, size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding
) -> dict[str, Any]:
    """A user's arguments, as the attributes `window` and `widths`."""
    if x.ndim < 3 or None in x.shape[1:]:
        raise ValueError(f"{x.spec} is not [batch, channels, *lengths] with only the batch open")
    options = {"the window": size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (_per_axis(*option, x.ndim - 2) for option in options.items())
    window = tuple(zip(sizes, strides, dilations, strict=True))
    pairs = np.broadcast_to(
        np.array(_pad_widths(padding, x.shape[2:], window), np.int64), (len(window), 2)
    )
    return {"window": window, "widths": tuple(map(tuple, pairs.tolist()))}


def padded_shape(x: Shape, widths: Widths) -> Shape:
    return (*x[:2], *(length + sum(pair) for length, pair in zip(x[2:], widths, strict=True)))


def inside_key(widths: Widths) -> tuple[Any, ...]:
    """Where an array lies in its padded copy."""
    return (..., *(slice(before, -after or None) for before, after in widths))


def window_counts(x: Shape, window: Window, widths: Widths) -> Shape:
    """How many windows fit along each axis. It checks all that a kernel relies on."""
    if len(x) < 3 or None in x[1:]:
        raise ValueError("the input must be [batch, channels, *lengths] with only the batch open")
    if not all(type(n) is int and n > 0 for axis in window for n in axis):
        raise ValueError(f"a window's sizes, strides and dilations must be positive, not {window}")
    if not all(type(n) is int and n >= 0 for before, after in widths for n in (before, after)):
        raise ValueError(f"pad widths cannot be negative: {widths}")
    return _patch_shape(padded_shape(x, widths), window=window)[3:]


def patches(x: Tensor, window: Window, widths: Widths, fill: float = 0) -> Tensor:
    return apply(PATCHES, pad(x, [(0, 0), (0, 0), *widths], constant_values=fill), window=window)
