"""Reductions, running totals and sorting. None uses atomics, so each run gives the same bits."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._core import BOOL, INT64, accumulator, as_axes
from ..._ops import broadcast_axes
from ._arguments import c_type, flat, strided
from ._array import DeviceArray, Ramp
from ._sources import enum
from ._steps import Arrays, Steps, binds, ceil_div

_OPS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "maximum",
    "all": "minimum",
}
_IF_EMPTY = {"sum": 0, "prod": 1, "any": False, "all": True}
_TERMS_PER_THREAD = 64  # at least, before a line is split further
_THREADS_PER_MULTIPROCESSOR = 2048
_SCAN_CHUNK = 1024


def reduce(steps: Steps, name: str, x: DeviceArray, axes: Sequence[int], out: DeviceArray) -> None:
    """`out` is row-major, with the other axes of `x`."""
    if not x.size:
        steps.fill(out, _IF_EMPTY[name])
        return
    # The axes with the shortest strides go innermost, where they are likeliest to merge.
    axes = sorted(axes, key=lambda axis: -abs(x.strides[axis]))
    kept, along = (
        x.restrided([x.shape[n] for n in chosen], [x.strides[n] for n in chosen])
        for chosen in ([n for n in range(x.ndim) if n not in axes], axes)
    )
    # A warp's threads take neighbours in memory, be they in one line or in neighbouring lines.
    lanes = 32 if along.size >= 16 and _shortest_stride(along) <= _shortest_stride(kept) else 1
    room = steps.gpu.multiprocessors * _THREADS_PER_MULTIPROCESSOR // (kept.size * lanes)
    parts = max(1, min(along.size // (lanes * _TERMS_PER_THREAD), room))
    target = out if parts == 1 else steps.scratch([parts, kept.size], accumulator(x.dtype))
    steps.spread(
        f"reduce<{c_type(x.dtype)}>",
        parts * kept.size * lanes,
        enum("scalar.cuh", "Op")[_OPS[name]],
        *strided(kept),
        *strided(along),
        *(lanes, parts, flat(target)),
    )
    if parts > 1:
        reduce(steps, name, target, [0], out)


def _shortest_stride(x: DeviceArray) -> float:
    pairs = zip(x.shape, x.strides, strict=True)
    return min((abs(stride) for size, stride in pairs if size > 1), default=float("inf"))


def _bind_reduce(name: str, steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    reduce(steps, name, inputs[0], as_axes(attrs["axis"], inputs[0].ndim), outputs[0])


def _bind_position(name: str, steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    """The lowest position that holds the extreme, or a NaN."""
    (x,), axis = inputs, attrs["axis"]
    axes = as_axes(axis, x.ndim)
    extreme = steps.scratch([1 if n in axes else size for n, size in enumerate(x.shape)], x.dtype)
    reduce(steps, name, x, axes, extreme)
    is_extreme = steps.map("equal", steps.scratch(x.shape, BOOL), x, extreme)
    is_nan = steps.map("isnan", steps.scratch(x.shape, BOOL), x)
    steps.map("logical_or", is_extreme, is_extreme, is_nan)
    moves = None if axis is None else tuple(int(n in axes) for n in range(x.ndim))
    positions = Ramp.of(steps.gpu, 0, x.shape, moves)
    found = steps.map("where", steps.scratch(x.shape, INT64), is_extreme, positions, x.size)
    reduce(steps, "min", found, axes, outputs[0])


for _name in _OPS:
    binds(_name)(partial(_bind_reduce, _name))
for _name in ("max", "min"):
    binds(f"arg{_name}")(partial(_bind_position, _name))


@binds("sum_like")
def _sum_like(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    x, like = inputs
    reduce(steps, "sum", x, broadcast_axes(x.shape, like.shape), outputs[0])


def scan(steps: Steps, x: DeviceArray, out: DeviceArray) -> None:
    """Running totals along the last axis of row-major arrays, in the type of `out`."""
    length = x.shape[-1]
    lines, chunks = x.size // length, ceil_div(length, _SCAN_CHUNK)
    name, totals = f"scan<{c_type(out.dtype)}>", None
    sizes = lines, length, _SCAN_CHUNK
    if chunks > 1:
        wide = accumulator(out.dtype) if c_type(out.dtype) in ("float", "double") else INT64
        totals = steps.scratch([lines, chunks], wide)
        steps.spread(name, lines * chunks * 32, flat(x), flat(None), totals, *sizes)
        scan(steps, totals, totals)
    steps.spread(name, lines * chunks * 32, flat(x), flat(out), totals, *sizes)


@binds("cumsum")
def _cumsum(steps: Steps, inputs: Arrays, outputs: Arrays, *, axis: int) -> None:
    with steps.output(outputs[0].swapaxes(axis, -1)) as out:
        scan(steps, steps.dense(inputs[0].swapaxes(axis, -1)), out)


def sorting_order(steps: Steps, keys: DeviceArray) -> DeviceArray:
    """The positions that sort each line of a row-major array."""
    length = keys.shape[-1]
    order, spare = (steps.scratch(keys.shape, INT64) for _ in range(2))
    steps.copy(order, Ramp.of(steps.gpu, 0, (length,)))
    for doublings in range((length - 1).bit_length()):
        sizes = keys.size // length, length, 2**doublings
        steps.spread(
            f"merge_runs<{c_type(keys.dtype)}>", keys.size, flat(keys), order, spare, *sizes
        )
        order, spare = spare, order
    return order


@binds("argsort")
def _argsort(steps: Steps, inputs: Arrays, outputs: Arrays, *, axis: int) -> None:
    order = sorting_order(steps, steps.dense(inputs[0].swapaxes(axis, -1)))
    steps.copy(outputs[0].swapaxes(axis, -1), order)
