"""An adapter's thin products. Its rank is far narrower than a panel, so here the vectors run along
the layer's inputs or outputs, and each takes one pass over the activations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core import Arrays, kernel
from ...._ops import ADAPTED_LINEAR, ADAPTER_GRADIENTS
from .._layouts import is_dense
from .._threads._launch import NativeStep, launch
from ..jit._target import Target, host
from ._linear import launch_linear

if TYPE_CHECKING:
    from ..jit._code import Code

_RANKS = 4  # in a tile
_ROWS_AHEAD = 8


def _tile_length(target: Target) -> int:
    """Rows, or vectors of columns: as many as leave registers for the operands."""
    return target.registers // 8


def _emit_dots(code: Code) -> None:
    """`scale * x @ matrix.T`. A task is a few rows."""
    (rows, depth, rank), scale, (x, matrix, out) = code.integers(3), code.real(), code.pointers(3)
    lanes, height = code.lanes, _tile_length(code.target)
    whole, spilled = depth - depth % lanes, code.stack(_RANKS)
    with (
        code.loop(code.start * height, code.stop * height, height) as top,
        code.loop(0, rank, _RANKS) as first,
    ):
        lefts = (x + top * depth).rows(height, depth, rows - top)
        rights = (matrix + first * depth).rows(_RANKS, depth, rank - first)
        sums = [[code.variable(0.0, lanes) for _ in rights] for _ in lefts]
        with code.loop(0, whole, lanes) as k:
            weights = [right.load(k, lanes) for right in rights]
            for left, totals in zip(lefts, sums, strict=True):
                left.prefetch(k + height * depth)
                for total, weight in zip(totals, weights, strict=True):
                    total.add(left.load(k, lanes) * weight)
        results = (out + top * rank + first).rows(height, rank, rows - top)
        for left, totals, result in zip(lefts, sums, results, strict=True):
            total = code.variable(code.fold_each([each.get() for each in totals]))
            with code.loop(whole, depth) as k:
                total.add(code.join([right.load(k) for right in rights]) * left.load(k))
            spilled.store(0, total.get() * scale)
            with code.loop(0, code.minimum(rank - first, _RANKS)) as at:
                result.store(at, spilled.load(at))


def _emit_sums(code: Code) -> None:
    """`narrow.T @ x`, stored with any strides. A task is a few vectors of columns."""
    rows, columns, rank, out_stride, out_step = code.integers(5)
    (narrow, x, out), vectors = code.pointers(3), _tile_length(code.target)
    width = vectors * code.lanes
    spilled = code.stack(2 * _RANKS * width)

    def add_up(left: Any, first: Any, lanes: int, count: int, ranks: int) -> None:
        factors = (narrow + first).rows(ranks, 1, rank - first)
        sums = [[code.variable(0.0, lanes) for _ in range(count)] for _ in factors]
        with code.loop(0, rows) as row:
            line = x + row * columns + left
            for at in range(0, lanes * count, 16):
                line.prefetch(_ROWS_AHEAD * columns + at)
            values = [line.load(n * lanes, lanes) for n in range(count)]
            for factor, totals in zip(factors, sums, strict=True):
                for total, value in zip(totals, values, strict=True):
                    total.add(value * factor.load(row * rank))
        for index, totals in enumerate(sums):
            spilled.store(index * width, code.join([each.get() for each in totals]))
        with code.loop(0, code.minimum(rank - first, ranks)) as j, code.loop(0, lanes * count) as i:
            out.store((first + j) * out_stride + (left + i) * out_step, spilled.load(j * width + i))

    with (
        code.loop(code.start * width, code.stop * width, width) as left,
        code.loop(0, rank, _RANKS) as first,
        code.either(left + width <= columns) as (inside, at_edge),
    ):
        with inside:
            add_up(left, first, code.lanes, vectors, _RANKS)
        with at_edge:
            code.sweep(left, columns, lambda at, lanes: add_up(at, first, lanes, 1, _RANKS))


def _emit_transposed(code: Code) -> None:
    (rows, columns), (x, out) = code.integers(2), code.pointers(2)
    with code.loop(code.start, code.stop) as column, code.loop(0, rows) as row:
        out.store(column * rows + row, x.load(row * columns + column))


def _launch_dots(x: np.ndarray, matrix: np.ndarray, scale: float, out: np.ndarray) -> NativeStep:
    rows, (rank, depth) = x.size // x.shape[-1], matrix.shape
    tasks = -(-rows // _tile_length(host()))
    arguments = [rows, depth, rank, scale, x, matrix, out]
    return launch((_emit_dots,), arguments, tasks=tasks, work=x.size * rank)


def _launch_sums(narrow: np.ndarray, x: np.ndarray, out: np.ndarray) -> NativeStep:
    (rank, columns), target = out.shape, host()
    strides = (each // out.itemsize for each in out.strides)
    arguments = [x.size // columns, columns, rank, *strides, narrow, x, out]
    tasks = -(-columns // (_tile_length(target) * target.lanes))
    return launch((_emit_sums,), arguments, tasks=tasks, work=x.size * rank)


@kernel(ADAPTED_LINEAR, "cpu")
def _bind_adapted_linear(
    inputs: Arrays, outputs: Arrays, *, factor: float, extras: tuple[str, ...], **attrs: Any
) -> NativeStep | None:
    (x, *others, down, up), (out, narrow) = inputs, outputs
    if is_dense(x, down):
        first = _launch_dots(x, down, factor, narrow)
    else:
        first = launch_linear([x, down], [narrow], transposed=True, extras=(), scale=factor)
    main = launch_linear([x, *others, narrow, up], [out], extras=(*extras, "narrow", "up"), **attrs)
    return first and main and first.then(main)


@kernel(ADAPTER_GRADIENTS, "cpu")
def _bind_adapter_gradients(inputs: Arrays, outputs: Arrays, *, factor: float) -> NativeStep | None:
    if not is_dense(*inputs):
        return None
    (x, upstream, narrow, up), (pull, of_down, of_up) = inputs, outputs
    turned = np.empty(up.shape[::-1], up.dtype)
    steps = [
        launch((_emit_transposed,), [*up.shape, up, turned], tasks=len(turned), work=up.size),
        _launch_dots(upstream, turned, factor, pull),
        _launch_sums(narrow, upstream, of_up.T),
        _launch_sums(pull, x, of_down),
    ]
    return NativeStep.merge(steps)
