"""Attention for many queries. A task is a block of one head's queries, one in each lane.

Queries, scores and results are held transposed, as panels. So keys and values need no packing,
and softmax, which is brought up to date block by block, needs no sums across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._products._blocked import BLOCK_ROWS, multiply_panel, pack_transposed, panel_width
from .._threads._launch import Argument, NativeStep, launch
from ..jit._math import exp_of_negative
from ..jit._target import host
from ._heads import Heads, Matrix, Problem

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

MAX_HEAD_SIZE = 512  # for which the panels fit the scratch
_KEY_BLOCK = 16 * BLOCK_ROWS


class _Block:
    def __init__(self, p: Problem) -> None:
        code = self.code = p.code
        self.p, self.width = p, panel_width(code.target)
        self.offsets = range(0, self.width, code.lanes)
        self.tops, self.totals, self.shrinks = (code.scratch + n * self.width for n in range(3))
        self.scores = code.scratch + 3 * self.width
        self.queries = self.scores + _KEY_BLOCK * self.width
        self.results = self.queries + p.size * self.width
        self.widened = self.results + (p.size + BLOCK_ROWS) * self.width

    def start(self, query: Matrix, rows: Value, head: Value) -> None:
        code, p = self.code, self.p
        with code.loop(0, self.width, code.lanes) as column:
            first = code.minimum(column, rows - 1)
            sources = query.skip(first).start.rows(code.lanes, query.stride, rows - first)
            pack_transposed(code, sources, p.size, self.queries + column, self.width)
        p.rescale(self.queries, p.size * self.width, p.scale)
        p.fill(self.results, 0, (p.size + BLOCK_ROWS) * self.width)
        top, total = p.sinks.start(head)
        self.tops.store(0, top.splat(self.width))
        self.totals.store(0, total.splat(self.width))

    def _as_float32(self, matrix: Matrix, count: Value) -> Matrix:
        if matrix.start.dtype == "float32":
            return matrix
        widened = Matrix(self.widened, self.p.size)
        with self.code.loop(0, count) as row:
            source, target = matrix.skip(row).start, widened.skip(row).start
            self.code.sweep(0, self.p.size, lambda i, n: target.store(i, source.load(i, n)))
        return widened

    def score(self, key: Matrix, count: Value) -> None:
        key = self._as_float32(key, count)
        with self.code.loop(0, count, BLOCK_ROWS) as top:
            rows = key.skip(top).start.rows(BLOCK_ROWS, key.stride, count - top)
            for row, sums in enumerate(
                multiply_panel(self.code, rows, 1, self.queries, self.p.size)
            ):
                for offset, total in zip(self.offsets, sums, strict=True):
                    self.scores.store((top + row) * self.width + offset, total)

    def mask(self, position: Value, first: Value, count: Value, keys: Value) -> None:
        """The queries start at `position`, and the scores at the key `first`."""
        code, p = self.code, self.p
        low, high = p.visible(position + self.width - 1, keys)[0], p.visible(position, keys)[1]
        with (
            code.when((first < low) | (first + count > high)),
            code.loop(0, self.width, code.lanes) as column,
        ):
            lanes = code.vector(range(code.lanes)).convert("sext", position.element)
            bounds = p.visible(position + column + lanes, keys)
            # Relative to the block, so that they fit 32 bits.
            low, high = (
                code.minimum(code.maximum(x - first, 0), count).truncate(32) for x in bounds
            )
            with code.loop(0, count) as row:
                line, key = self.scores + row * self.width + column, row.truncate(32)
                line.store(
                    0, code.select((low <= key) & (high > key), line.load(0, code.lanes), -math.inf)
                )

    def exponentiate(self, count: Value) -> None:
        code, width = self.code, self.width
        before = self.tops.load(0, width)
        top, total = code.variable(before), code.variable(0.0, width)
        with code.loop(0, count * width, width) as at:
            top.set(code.maximum(self.scores.load(at, width), top.get()))
        with code.loop(0, count * width, width) as at:
            weights = exp_of_negative(self.scores.load(at, width) - top.get())
            self.scores.store(at, weights)
            total.add(weights)
        shrink = exp_of_negative(before - top.get())
        self.tops.store(0, top.get())
        self.shrinks.store(0, shrink)
        self.totals.store(0, self.totals.load(0, width) * shrink + total.get())

    def mix(self, value: Matrix, count: Value) -> None:
        code, size, value = self.code, self.p.size, self._as_float32(value, count)
        with code.loop(0, size, BLOCK_ROWS) as top:
            rows = (value.start + top).rows(BLOCK_ROWS, 1, size - top)
            for row, sums in enumerate(
                multiply_panel(code, rows, value.stride, self.scores, count)
            ):
                line = self.results + (top + row) * self.width
                for offset, total in zip(self.offsets, sums, strict=True):
                    shrink = self.shrinks.load(offset, code.lanes)
                    line.store(offset, line.load(offset, code.lanes) * shrink + total)

    def finish(self, out: Matrix, rows: Value) -> None:
        code, lanes, size = self.code, self.code.lanes, self.p.size
        with code.loop(0, rows, lanes) as column:
            factors = 1.0 / self.totals.load(column, lanes)
            upright = Matrix(self.widened, size + lanes)
            with code.loop(0, size, lanes) as k:
                lines: list[Pointer] = (self.results + k * self.width).rows(
                    lanes, self.width, size - k
                )
                vectors = [line.load(column, lanes) * factors for line in lines]
                for row, vector in enumerate(code.transpose(vectors)):
                    upright.skip(row).start.store(k, vector)
            with code.loop(0, code.minimum(rows - column, lanes)) as row:
                source, target = upright.skip(row).start, out.skip(column + row).start
                code.sweep(0, size, lambda i, n: target.store(i, source.load(i, n)))


def _emit_blocks(code: Code, dtype: str, sink_type: str = "") -> None:
    p = Problem(code, sink_type)
    operands = [Heads(code, each) for each in ("float32", dtype, dtype, "float32")]
    starts, block = code.pointer("int64"), _Block(p)
    blocks = (p.queries + block.width - 1) // block.width
    with code.loop(code.start, code.stop) as task:
        batch, head = task // blocks // p.heads, task // blocks % p.heads
        top_row = task % blocks * block.width
        rows, keys = code.minimum(p.queries - top_row, block.width), p.known_keys(starts, batch)
        query, out = (operands[i].of(batch, head).skip(top_row) for i in (0, 3))
        key, value = (operands[i].of(batch, head // p.group) for i in (1, 2))
        position = keys - p.queries + top_row
        last = p.visible(position + rows - 1, keys)[1]
        block.start(query, rows, head)
        with code.loop(p.visible(position, keys)[0], last, _KEY_BLOCK) as first:
            count = code.minimum(last - first, _KEY_BLOCK)
            block.score(key.skip(first), count)
            block.mask(position, first, count, keys)
            block.exponentiate(count)
            block.mix(value.skip(first), count)
        block.finish(out, rows)


def launch_blocks(
    arguments: Sequence[Argument], types: Sequence[str], heads: int, queries: int, work: int
) -> NativeStep:
    """`types` are the keys' and the sinks'. `heads` counts those of the whole batch."""
    tasks = heads * math.ceil(queries / panel_width(host()))
    return launch((_emit_blocks, *types), arguments, tasks=tasks, work=work)
