"""Convolution and its gradients, as products whose left side is read in place through tables.

A vector holds neighbouring filters. For the result, a row of the product is a position and a step
along its depth is an element of the window. For the weight's gradient it is the other way round.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...._core import FLOAT32, Arrays, kernel
from ...._ops import Widths, Window
from .._products._blocked import BLOCK_ROWS, pack_transposed, panel_width
from .._threads._launch import NativeStep, launch
from ..jit._target import host
from ._moving import offsets, on_dense_arrays, padded, scatter, spaced, to_planes

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

_BLOCK = 96  # positions in a task of the result: whole tiles, and whole vectors
_DEEP_BLOCK = 256  # positions that the weight's gradient takes at once
_GRADIENT_TASKS = 32  # at least. It is fixed, so that sums do not depend on the number of threads
_UNROLLED = 4


def _width(filters: int) -> int:
    target = host()
    return min(panel_width(target), filters + -filters % target.lanes)


def _multiply(
    code: Code,
    source: Pointer,
    rows: Pointer,
    existing: Value,
    steps: Pointer,
    depth: Value,
    panel: Pointer,
    width: int,
) -> Iterator[tuple[int, Value]]:
    """The sums of `source[rows[n] + steps[k]] * panel[k]`, each with its place in a tile."""
    lanes = code.lanes
    starts = [source + each.load() for each in rows.rows(BLOCK_ROWS, 1, existing)]
    sums = [[code.variable(0.0, lanes) for _ in range(width // lanes)] for _ in starts]

    def step(k: Value, line: int) -> None:
        offset, lines = (steps + k).load(line), panel + k * width
        weights = [lines.load(line * width + at, lanes) for at in range(0, width, lanes)]
        for start, totals in zip(starts, sums, strict=True):
            x = start.load(offset).splat(lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.add(x * weight)

    whole = depth - depth % _UNROLLED
    with code.loop(0, whole, _UNROLLED) as k:
        for line in range(_UNROLLED):
            step(k, line)
    with code.loop(whole, depth) as k:
        step(k, 0)
    return ((n * lanes, it.get()) for n, it in enumerate(itertools.chain.from_iterable(sums)))


def _emit_packing(code: Code, width: int) -> None:
    """A task is a panel. Its lanes past the last filter repeat that one."""
    panels, filters, depth, group_stride, filter_stride = code.integers(5)
    elements, (weight, out) = code.pointer("int64"), code.pointers(2)
    with code.loop(code.start, code.stop) as task, code.loop(0, width) as lane:
        chosen = code.minimum(task % panels * width + lane, filters - 1)
        source = weight + task // panels * group_stride + chosen * filter_stride
        with code.loop(0, depth) as k:
            out.store((task * depth + k) * width + lane, source.load(elements.load(k)))


def _emit_result(code: Code, width: int, is_scattered: bool) -> None:
    """A task is one panel for a block of one image's positions in one group."""
    groups, panels, filters, positions, depth, source_size, plane_size = code.integers(7)
    rows, steps, places = (code.pointer("int64") for _ in range(3))
    (sources, packed, bias, out), lanes = code.pointers(4), code.lanes
    blocks, tile, added = (positions + _BLOCK - 1) // _BLOCK, code.scratch, code.stack(lanes)
    with code.loop(code.start, code.stop) as task:
        image, panel = task // panels // blocks, task % panels  # `image` counts groups too
        top, group = task // panels % blocks * _BLOCK, image % groups
        count = code.minimum(positions - top, _BLOCK)
        source, lines = (
            sources + image * source_size,
            packed + (group * panels + panel) * depth * width,
        )
        with code.loop(0, count, BLOCK_ROWS) as row:
            sums = _multiply(
                code, source, rows + top + row, count - row, steps, depth, lines, width
            )
            for at, total in sums:
                tile.store(row * width + at, total)
        with code.loop(0, code.minimum(filters - panel * width, width), lanes) as lane:
            first = panel * width + lane
            planes = (out + (image * filters + first) * plane_size).rows(
                lanes, plane_size, filters - first
            )
            if is_scattered:
                with code.loop(0, count) as row:
                    scatter(tile.load(row * width + lane, lanes), planes, places.load(top + row))
            else:
                added.store(0, code.value(0.0).splat(lanes))
                with code.when(bias.address.differs(0)):
                    own = (bias + group * filters + first).rows(lanes, 1, filters - first)
                    added.store(0, code.join([each.load() for each in own]))
                shift = added.load(0, lanes)
                to_planes(
                    code, tile + lane, width, count, [it + top for it in planes], shift.__add__
                )


class _Tables(NamedTuple):
    """Offsets in elements, within one group of one image or of the weight."""

    rows: np.ndarray  # of each position's window in the source
    steps: np.ndarray  # from there to each element of the window, channel by channel
    elements: np.ndarray  # of the weights that those meet
    places: np.ndarray | None = None  # of each position in its plane, unless they are all of it


@functools.lru_cache(maxsize=64)
def _forward_tables(source: tuple[int, ...], counts: tuple[int, ...], window: Window) -> _Tables:
    """`source` is [channels in a group, *padded lengths]."""
    starts = (spaced(count, stride) for count, (_, stride, _) in zip(counts, window, strict=True))
    steps = offsets(source, [range(source[0]), *(spaced(size, gap) for size, _, gap in window)])
    return _Tables(offsets(source[1:], starts), steps, np.arange(len(steps)))


def _launch_result(
    source: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    out: np.ndarray,
    tables: _Tables,
    groups: int,
    filter_stride: int,
) -> list[NativeStep]:
    filters, depth = out.shape[1] // groups, len(tables.steps)
    width = _width(filters)
    panels, images = -(-filters // width), len(out) * groups
    packed = np.empty((groups * panels, depth, width), FLOAT32)
    strides = [weight.size // groups, filter_stride]
    packing = [panels, filters, depth, *strides, tables.elements, weight, packed]
    sizes = [
        groups,
        panels,
        filters,
        len(tables.rows),
        depth,
        source.size // images,
        out[0, 0].size,
    ]
    return [
        launch((_emit_packing, width), packing, tasks=len(packed), work=packed.size),
        launch(
            (_emit_result, width, tables.places is not None),
            [*sizes, tables.rows, tables.steps, tables.places, source, packed, bias, out],
            tasks=images * -(-len(tables.rows) // _BLOCK) * panels,
            work=len(out) * len(tables.rows) * packed.size,
        ),
    ]


@kernel("convolution", "cpu")
@on_dense_arrays
def _bind_convolution(
    inputs: Arrays, outputs: Arrays, *, window: Window, widths: Widths, groups: int
) -> NativeStep:
    (x, weight, *bias), (out,) = inputs, outputs
    source, padding = padded(x, widths)
    tables = _forward_tables((weight.shape[1], *source.shape[2:]), out.shape[2:], window)
    steps = _launch_result(
        source, weight, bias[0] if bias else None, out, tables, groups, weight[0].size
    )
    return NativeStep.merge(padding + steps)


@functools.lru_cache(maxsize=64)
def _input_tables(
    weight: tuple[int, ...],
    lengths: tuple[int, ...],
    counts: tuple[int, ...],
    window: Window,
    widths: Widths,
) -> tuple[Widths, list[_Tables]]:
    """How to pad the result's gradient, and a product for each remainder of the strides.

    `weight` is one group's shape. Position p meets the window's element t in the window numbered
    (p + before - t * dilation) / stride, if that is whole.
    """
    axes, margins = [], []
    for length, count, (size, stride, gap), (before, _) in zip(
        lengths, counts, window, widths, strict=True
    ):
        margin = max(-((before - (size - 1) * gap) // stride), 0)
        margins.append((margin, max((length - 1 + before) // stride + 1 - count, 0)))
        axes.append([])
        for first in range(min(stride, length)):
            taps = [t for t in range(size) if (first + before - t * gap) % stride == 0]
            shifts = [margin + (first + before - t * gap) // stride for t in taps]
            axes[-1].append((range(first, length, stride), taps, shifts))
    source = [weight[0], *(count + sum(pair) for count, pair in zip(counts, margins, strict=True))]
    phases, tables = list(itertools.product(*axes)), []
    for places, taps, shifts in (zip(*phase, strict=True) for phase in phases):
        tables.append(
            _Tables(
                offsets(source[1:], (range(len(each)) for each in places)),
                offsets(source, [range(weight[0]), *shifts]),
                offsets(weight, [range(weight[0]), [0], *taps]),
                offsets(lengths, places) if len(phases) > 1 else None,
            )
        )
    return tuple(margins), tables


@kernel("convolution_input", "cpu")
@on_dense_arrays
def _bind_input_gradient(
    inputs: Arrays, outputs: Arrays, *, window: Window, widths: Widths, groups: int, **_: Any
) -> NativeStep:
    (weight, upstream), (out,) = inputs, outputs
    shapes = (len(weight) // groups, *weight.shape[1:]), out.shape[2:], upstream.shape[2:]
    margins, phases = _input_tables(*shapes, window, widths)
    source, steps = padded(upstream, margins)
    for tables in phases:
        steps += _launch_result(source, weight, None, out, tables, groups, weight[0, 0].size)
    return NativeStep.merge(steps)


def _emit_partial_sums(code: Code, width: int) -> None:
    """A task is one panel of one group, for a share of the images' blocks."""
    batch, groups, panels, filters, positions, depth, source_size, shares = code.integers(8)
    rows, steps = code.pointer("int64"), code.pointer("int64")
    (sources, upstream, partials), lanes = code.pointers(3), code.lanes
    blocks, size = (positions + _DEEP_BLOCK - 1) // _DEEP_BLOCK, (depth + BLOCK_ROWS) * width
    with code.loop(code.start, code.stop) as task:
        share, group, panel = task // panels // groups, task // panels % groups, task % panels
        sums, (start, stop) = (
            partials + task * size,
            ((share + n) * batch * blocks // shares for n in (0, 1)),
        )
        with code.loop(0, size, lanes) as at:
            sums.store(at, code.value(0.0).splat(lanes))
        with code.loop(start, stop) as block:
            image, top = block // blocks * groups + group, block % blocks * _DEEP_BLOCK
            count, source = (
                code.minimum(positions - top, _DEEP_BLOCK),
                sources + image * source_size,
            )
            with code.loop(0, width, lanes) as lane:
                first = code.minimum(panel * width + lane, filters - 1)
                plane = upstream + (image * filters + first) * positions + top
                planes = plane.rows(lanes, positions, filters - first)
                pack_transposed(code, planes, count, code.scratch + lane, width)
            with code.loop(0, depth, BLOCK_ROWS) as k:
                tile = sums + k * width
                for at, total in _multiply(
                    code, source, steps + k, depth - k, rows + top, count, code.scratch, width
                ):
                    tile.store(at, tile.load(at, lanes) + total)


def _emit_total(code: Code, width: int) -> None:
    """Adds the shares to the first, and writes that out. A task is one panel of one group."""
    groups, panels, filters, depth, shares = code.integers(5)
    (partials, out), lanes, size = code.pointers(2), code.lanes, (depth + BLOCK_ROWS) * width
    with code.loop(code.start, code.stop) as task:
        sums, top = partials + task * size, task % panels * width
        with code.loop(1, shares) as share, code.loop(0, size, lanes) as at:
            other = sums + share * groups * panels * size
            sums.store(at, sums.load(at, lanes) + other.load(at, lanes))
        with code.loop(top, code.minimum(top + width, filters), lanes) as first:
            planes = (out + (task // panels * filters + first) * depth).rows(
                lanes, depth, filters - first
            )
            to_planes(code, sums + (first - top), width, depth, planes)


@kernel("convolution_weight", "cpu")
@on_dense_arrays
def _bind_weight_gradient(
    inputs: Arrays, outputs: Arrays, *, window: Window, widths: Widths, groups: int
) -> NativeStep:
    (x, upstream), (out,) = inputs, outputs
    source, steps = padded(x, widths)
    tables = _forward_tables((out.shape[1], *source.shape[2:]), upstream.shape[2:], window)
    filters, positions, depth = len(out) // groups, len(tables.rows), len(tables.steps)
    width = _width(filters)
    panels = -(-filters // width)
    shares = min(-(-_GRADIENT_TASKS // (groups * panels)), len(x) * -(-positions // _DEEP_BLOCK))
    partials = np.empty((shares * groups * panels, depth + BLOCK_ROWS, width), FLOAT32)
    sizes = [len(x), groups, panels, filters, positions, depth, source[0].size // groups, shares]
    arguments = [*sizes, tables.rows, tables.steps, source, upstream, partials]
    totals = [groups, panels, filters, depth, shares, partials, out]
    steps += [
        launch(
            (_emit_partial_sums, width), arguments, tasks=len(partials), work=upstream.size * depth
        ),
        launch((_emit_total, width), totals, tasks=groups * panels, work=partials.size),
    ]
    return NativeStep.merge(steps)
