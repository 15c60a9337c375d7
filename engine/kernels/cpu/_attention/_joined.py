"""Attention within texts that are joined end to end. A task is a span of one head's queries."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from ...._ops import JOINED_ATTENTION
from .._products._blocked import BLOCK_ROWS, multiply_panel, panel_width
from .._threads._launch import launch
from ..jit._math import _ROUNDER, _polynomial
from ..jit._target import host
from ._blocks import _KEY_BLOCK, MAX_HEAD_SIZE, _Block
from ._heads import Heads, Matrix, Problem, head_arguments, problem_arguments

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

_SPAN = 256  # queries in a task
_COPY_WORDS = 2**16  # of the scratch, for a text's keys and again for its values
_POWER_SERIES = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
_LOG2_E = math.log2(math.e)


def _power_of_two(x: Value) -> Value:
    """For x up to 0, within 2e-7. Below -125 it is too small to count."""
    code = x.code
    x = code.maximum(-125.0, x)
    rounded = x + _ROUNDER
    series = _polynomial(x - (rounded - _ROUNDER), _POWER_SERIES)
    return series * code.from_bits((code.bits(rounded) + 127) << 23)


class _JoinedBlock(_Block):
    """Its scores are in bits, and it is compiled for one size of head."""

    def __init__(self, p: Problem, size: int) -> None:
        super().__init__(p)
        self._size = size
        self.copies = self.widened + (size + p.code.lanes) * p.code.lanes

    def _score(self, key: Matrix, count: Value, bias: Pointer | None) -> None:
        """It also brings each query's largest score up to date."""
        code, lanes = self.code, self.code.lanes
        with code.loop(0, count, BLOCK_ROWS) as top:
            rows = key.skip(top).start.rows(BLOCK_ROWS, key.stride, count - top)
            size, unrolled = code.value(self._size), math.gcd(self._size, 8)
            sums = multiply_panel(code, rows, 1, self.queries, size, unrolled=unrolled)
            for offset, column in zip(self.offsets, zip(*sums, strict=True), strict=True):
                largest = self.tops.load(offset, lanes)
                for row, total in enumerate(column):
                    if bias:  # rows past the last key repeat it, so they cannot be the largest
                        total += bias.load(offset - code.minimum(top + row, count - 1), lanes)
                    self.scores.store((top + row) * self.width + offset, total)
                    largest = code.maximum(total, largest)
                self.tops.store(offset, largest)

    def weigh(self, key: Matrix, count: Value, bias: Pointer | None) -> None:
        code, width = self.code, self.width
        self.shrinks.store(0, self.tops.load(0, width))
        self._score(key, count, bias)
        top, total = self.tops.load(0, width), code.variable(0.0, width)
        with code.loop(0, count * width, width) as at:
            weights = _power_of_two(self.scores.load(at, width) - top)
            self.scores.store(at, weights)
            total.add(weights)
        shrink = _power_of_two(self.shrinks.load(0, width) - top)
        self.shrinks.store(0, shrink)
        self.totals.store(0, self.totals.load(0, width) * shrink + total.get())

    def mix(self, value: Matrix, count: Value) -> None:
        """The last tiles are shorter, where that leaves no row idle."""
        code, size = self.code, self._size
        short = next((n for n in range(3) if 4 * n <= size and not (size - 4 * n) % BLOCK_ROWS), 0)
        spans = [(0, size - 4 * short, BLOCK_ROWS), (size - 4 * short, size, 4)]
        for start, stop, height in (span for span in spans if span[0] < span[1]):
            with code.loop(start, stop, height) as top:
                rows = [value.start + top + row for row in range(height)]
                if (stop - start) % height:
                    rows = rows[0].rows(height, 1, size - top)
                for row, sums in enumerate(
                    multiply_panel(code, rows, value.stride, self.scores, count)
                ):
                    line = self.results + (top + row) * self.width
                    for offset, total in zip(self.offsets, sums, strict=True):
                        shrink = self.shrinks.load(offset, code.lanes)
                        line.store(offset, line.load(offset, code.lanes) * shrink + total)

    def gathered(self, matrix: Matrix, length: Value, place: int) -> Matrix:
        """A head's rows lie so far apart that they crowd each other out of the cache."""
        code, size = self.code, self._size
        copy, fits = self.copies + place * _COPY_WORDS, length * size <= _COPY_WORDS
        with code.when(fits), code.loop(0, length) as row:
            source = matrix.skip(row).start
            for at in range(0, size, 16):
                source.prefetch(8 * matrix.stride + at)
            code.sweep(
                0, code.value(size), lambda i, n: copy.store(row * size + i, source.load(i, n))
            )
        start = code.at(code.select(fits, copy.address, matrix.start.address))
        return Matrix(start, code.select(fits, size, matrix.stride))


def _emit_joined(code: Code, size: int, has_bias: bool) -> None:
    p = Problem(code, sink_type="")
    p.size = code.value(size)
    operands = [Heads(code) for _ in range(4)]
    table, block = code.pointer("int64"), _JoinedBlock(p, size)
    biases, bias_stride = code.pointer(), code.integer()
    with code.loop(code.start, code.stop) as task:
        start, length, span = (table.load(task // p.heads * 3 + n) for n in range(3))
        head = task % p.heads
        query, key, value, out = (each.of(code.value(0), head).skip(start) for each in operands)
        key, value = block.gathered(key, length, 0), block.gathered(value, length, 1)
        with code.loop(span, code.minimum(span + _SPAN, length), block.width) as top:
            rows = code.minimum(length - top, block.width)
            block.start(query.skip(top), rows, head)
            with code.loop(0, block.width) as row:
                for at in range(0, size, 16):
                    query.skip(top + block.width + row).start.prefetch(at)
                    out.skip(top + row).start.prefetch(at)
            with code.loop(0, length, _KEY_BLOCK) as first:
                count = code.minimum(length - first, _KEY_BLOCK)
                bias = biases + (head * bias_stride + top - first) if has_bias else None
                block.weigh(key.skip(first), count, bias)
                block.mix(value.skip(first), count)
            block.finish(out.skip(top), rows)


@functools.lru_cache(maxsize=4)  # every layer asks for the same
def _spans_of(lengths: tuple[int, ...]) -> np.ndarray:
    """For each span: where its text starts, the text's length, and its own place in the text."""
    starts = itertools.accumulate(lengths, initial=0)
    texts = zip(starts, lengths, strict=False)
    return np.array([(at, n, top) for at, n in texts for top in range(0, n, _SPAN)], np.int64)


@kernel(JOINED_ATTENTION, "cpu")
def _bind_joined(
    inputs: Arrays, outputs: Arrays, *, lengths: tuple[int, ...], heads: int
) -> Step | None:
    operands, width = [each[None] for each in (*inputs[:3], *outputs)], panel_width(host())
    query, size = operands[0], inputs[0].shape[1] // heads
    arrays = head_arguments(size, *operands)
    if not arrays or size > MAX_HEAD_SIZE or any(each.dtype != FLOAT32 for each in inputs):
        return None
    attrs = {"heads": heads, "scale": size**-0.5 * _LOG2_E, "causal": False, "window": 0}
    spans = _spans_of(lengths)
    # The bias has a row for each head here, with room for the lanes past a text's end.
    rows = np.zeros((heads, 2 * max(lengths) - 1 + width), FLOAT32)
    bias = [rows[:, max(lengths) - 1 :], rows.shape[1]]
    attend = launch(
        (_emit_joined, size, len(inputs) > 3),
        [*problem_arguments(query, query, 0, None, **attrs), *arrays, spans, *bias],
        tasks=len(spans) * heads,
        work=query.size * max(lengths),
    )
    if not inputs[3:]:
        return attend

    def step() -> None:
        rows[:, :-width] = inputs[3].T * _LOG2_E
        attend()

    return step
