"""Pooling and its gradients. A task is a few planes, held in the scratch with one in each lane.

After the planes' positions comes one more, which stands for all the padding.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core import Arrays, kernel
from ...._ops import Widths, Window
from .._products._blocked import pack_transposed
from .._threads._launch import NativeStep, launch
from .._threads._pool import SCRATCH_BYTES
from ..jit._target import host
from ._moving import offsets, on_dense_arrays, spaced, to_planes

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value

_MAX_TABLE = 2**22
_MAX_UNROLLED = 9


@functools.lru_cache(maxsize=32)
def _table(
    lengths: tuple[int, ...], counts: tuple[int, ...], window: Window, widths: Widths
) -> np.ndarray:
    """[windows, elements of a window]: each one's position in the plane."""
    size = math.prod(lengths)
    numbers = np.pad(np.arange(size, dtype=np.int64).reshape(lengths), widths, constant_values=size)
    starts = (spaced(count, stride) for count, (_, stride, _) in zip(counts, window, strict=True))
    within = offsets(numbers.shape, (spaced(size, gap) for size, _, gap in window))
    return numbers.ravel()[offsets(numbers.shape, starts)[:, None] + within]


def _emit_pooling(code: Code, is_max: bool, is_backward: bool, lanes: int, unrolled: int) -> None:
    planes, size, windows, elements = code.integers(4)
    table, (x, upstream, out) = code.pointer("int64"), code.pointers(3)
    values, pooled = code.scratch, code.scratch + (size + 1) * lanes
    gradients, share = pooled + windows * lanes, 1.0 / code.to_real(elements)

    def each_element(window: Value, visit: Any, first: int = 0) -> None:
        row = table + window * elements
        for element in range(first, unrolled):
            visit(row.load(element) * lanes)
        if not unrolled:
            with code.loop(first, elements) as element:
                visit(row.load(element) * lanes)

    def add(at: Value, gradient: Value) -> None:
        gradients.store(at, gradients.load(at, lanes) + gradient)

    def pool_largest(window: Value) -> None:
        start = table.load(window * elements) * lanes
        best = code.variable(values.load(start, lanes))
        winner = code.variable(start.truncate(32), lanes)

        def compare(at: Value) -> None:  # the first NaN wins, or else the first of the largest
            value, held = values.load(at, lanes), best.get()
            stays = (value <= held) | held.differs(held)
            best.set(code.select(stays, held, value))
            winner.set(code.select(stays, winner.get(), at.truncate(32)))

        each_element(window, compare, first=1)
        if not is_backward:
            pooled.store(window * lanes, best.get())
            return
        pull = pooled.load(window * lanes, lanes)
        each_element(
            window, lambda at: add(at, code.select(winner.get().equals(at.truncate(32)), pull, 0.0))
        )

    def pool_average(window: Value) -> None:
        if is_backward:
            pull = pooled.load(window * lanes, lanes) * share
            each_element(window, lambda at: add(at, pull))
            return
        total = code.variable(0.0, lanes)
        each_element(window, lambda at: total.add(values.load(at, lanes)))
        pooled.store(window * lanes, total.get() / code.to_real(elements))

    with code.loop(code.start * lanes, code.stop * lanes, lanes) as first:

        def rows(array: Any, length: Value) -> list[Any]:
            return (array + first * length).rows(lanes, length, planes - first)

        if is_max or not is_backward:
            pack_transposed(code, rows(x, size), size, values, lanes)
            values.store(size * lanes, code.value(-math.inf if is_max else 0.0).splat(lanes))
        if is_backward:
            pack_transposed(code, rows(upstream, windows), windows, pooled, lanes)
            with code.loop(0, size + 1) as position:
                gradients.store(position * lanes, code.value(0.0).splat(lanes))
        with code.loop(0, windows) as window:
            (pool_largest if is_max else pool_average)(window)
        results, count = (gradients, size) if is_backward else (pooled, windows)
        to_planes(code, results, lanes, count, rows(out, count))


def _bind(
    is_max: bool, inputs: Arrays, outputs: Arrays, *, window: Window, widths: Widths, **_: Any
) -> NativeStep | None:
    (x, *upstream), (out,) = inputs, outputs
    lengths, counts = x.shape[2:], (upstream[0] if upstream else out).shape[2:]
    size, windows, elements = map(math.prod, (lengths, counts, (it[0] for it in window)))
    lanes, needed = host().lanes, 4 * ((size + 1) * len(inputs) + windows)
    while lanes * needed > SCRATCH_BYTES:
        lanes //= 2
    padded_size = math.prod(
        length + sum(pair) for length, pair in zip(lengths, widths, strict=True)
    )
    if not lanes or max(windows * elements, padded_size) > _MAX_TABLE:
        return None
    planes, table = x.size // size, _table(lengths, counts, window, widths)
    return launch(
        (_emit_pooling, is_max, bool(upstream), lanes, elements * (elements <= _MAX_UNROLLED)),
        [planes, size, windows, elements, table, x, upstream[0] if upstream else None, out],
        tasks=-(-planes // lanes),
        work=planes * table.size,
    )


for _name in ("max_pool", "max_pool_backward", "avg_pool", "avg_pool_backward"):
    kernel(_name, "cpu")(on_dense_arrays(functools.partial(_bind, _name.startswith("max"))))
