"""Products with many rows: a cache-sized block of `right` is packed, and all rows run over it.

A block is made of panels, and a panel has a line of 32-bit words for each step along the depth,
with a word for each of its columns. A word is a float32, or else as narrow as the rounded `left`:
two bfloat16 values, or four levels. Each run of levels is followed by its scales and minimum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ...._ops import ENCODINGS
from .._encodings import READERS, RUN, EncodedRun, decode_row, for_each_run
from ..jit._compiler import Kernel
from . import _rounding
from ._rounding import LEVEL_WORDS
from ._tiles import Product, Types, for_each_tile, store_sums

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._target import Target
    from ..jit._values import Operand, Pointer, Value, Variable

BLOCK_ROWS = 6
BLOCK_COLUMNS = 192


def blocked_kernel(types: Types) -> Kernel:
    return (_emit_blocked, types)


def panel_width(target: Target) -> int:
    """The columns whose sums, for BLOCK_ROWS rows, fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def multiply_panel(
    code: Code,
    rows: Sequence[Pointer],
    step: Operand,
    panel: Pointer,
    lines: Value,
    add: Callable[[Value, Value, Value], Value] = lambda total, x, y: total + x * y,
) -> list[list[Value]]:
    """For each row, whose words are `step` apart, its product with a panel."""
    lanes, width = code.lanes, panel_width(code.target)
    sums = [[code.variable(0.0, lanes) for _ in range(width // lanes)] for _ in rows]
    with code.loop(0, lines) as k:
        weights = [panel.load(k * width + offset, lanes) for offset in range(0, width, lanes)]
        for row, totals in zip(rows, sums, strict=True):
            x = row.load(k * step).splat(lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.set(add(total.get(), x, weight))
    return [[total.get() for total in totals] for totals in sums]


def pack_transposed(
    code: Code,
    rows: Sequence[Pointer],
    count: Value,
    panel: Pointer,
    width: int,
    ahead: Operand = 0,
) -> None:
    """Makes a vector's worth of rows into columns of a panel, prefetching `ahead` of each."""
    lanes = len(rows)
    whole = count - count % lanes
    with code.loop(0, whole, lanes) as k:
        for row in () if isinstance(ahead, int) else rows:
            row.prefetch(k + ahead)
        for line, vector in enumerate(code.transpose([row.load(k, lanes) for row in rows])):
            panel.store((k + line) * width, vector)
    with code.loop(whole, count) as k:
        panel.store(k * width, code.join([row.load(k) for row in rows]))


class _Floats:
    """Panels of float32, from floats of any type."""

    unit, unit_lines = 16, 16  # blocks are cut at multiples of this depth, which take these lines

    def __init__(self, code: Code, types: Types) -> None:
        self.code, self.types, self.width = code, types, panel_width(code.target)

    def lines(self, depth: Value) -> Value:
        return depth

    def skip(self, p: Product, k: Value) -> Product:
        right = p.right + (k if self.types.transposed else k * p.right_stride)
        return p._replace(left=p.left + k * p.left_step, right=right)

    def pack(self, p: Product, panel: Pointer) -> None:
        """Columns past the last hold anything that is quick to multiply."""
        code, lanes, width = self.code, self.code.lanes, self.width
        if self.types.transposed:
            with code.loop(0, width, lanes) as column:
                first = code.minimum(column, p.columns - 1)
                rows = (p.right + first * p.right_stride).rows(
                    lanes, p.right_stride, p.columns - first
                )
                self.pack_rows(rows, p.depth, panel + column, lanes * p.right_stride)
            return
        with code.loop(0, p.depth) as k:
            row, line = p.right + k * p.right_stride, panel + k * width
            row.prefetch(2 * width)
            with code.either(p.columns >= width) as (inside, at_edge):
                with inside:
                    line.store(0, row.load(0, width))
                with at_edge:
                    line.store(0, code.value(0.0).splat(width))
                    code.sweep(0, p.columns, lambda i, n: line.store(i, row.load(i, n)))

    def pack_rows(self, rows: list[Pointer], depth: Value, panel: Pointer, ahead: Value) -> None:
        pack_transposed(self.code, rows, depth, panel, self.width, ahead)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        return multiply_panel(self.code, rows, p.left_step, panel, p.depth)


class _Pairs(_Floats):
    """Panels of bfloat16 as it is stored."""

    unit = 32

    def lines(self, depth: Value) -> Value:
        return depth // 2

    def skip(self, p: Product, k: Value) -> Product:
        return p._replace(left=p.left + k // 2, right=p.right + k)

    def pack_rows(self, rows: list[Pointer], depth: Value, panel: Pointer, ahead: Value) -> None:
        words = [row.view("float32") for row in rows]
        pack_transposed(self.code, words, depth // 2, panel, self.width, ahead // 2)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        return multiply_panel(self.code, rows, 1, panel, p.depth // 2, _rounding.add_pair_products)


class _Dequantized(_Floats):
    """Panels of float32, from quantized rows that are first decoded one by one."""

    def __init__(self, code: Code, types: Types) -> None:
        super().__init__(code, types)
        self.unit, self.unit_bytes = ENCODINGS[types.right]
        self.unit_lines = self.unit

    def skip(self, p: Product, k: Value) -> Product:
        return p._replace(left=p.left + k * p.left_step, right=self.skip_right(p, k))

    def skip_right(self, p: Product, k: Value) -> Pointer:
        return p.right + k // self.unit * self.unit_bytes

    def pack_rows(self, rows: list[Pointer], depth: Value, panel: Pointer, ahead: Value) -> None:
        code, lines = self.code, self.lines(depth)
        stride = _max_lines(code.target) + 16
        decoded, sources = code.scratch + BLOCK_COLUMNS * stride, code.pack(rows)
        with code.loop(0, len(rows)) as row:
            self.decode(code.at(sources.load(row), "uint8"), depth, decoded + row * stride, ahead)
        words = [decoded + row * stride for row in range(len(rows))]
        pack_transposed(code, words, lines, panel, self.width)

    def decode(self, row: Pointer, depth: Value, out: Pointer, ahead: Value) -> None:
        decode_row(self.code, self.types.right, row, depth, out, ahead)


class _Bytes(_Dequantized):
    """Panels of levels. They are half as wide, since each sum has an integer one beside it."""

    def __init__(self, code: Code, types: Types) -> None:
        super().__init__(code, types)
        self.width //= 2
        self.encoding = READERS[types.right]
        self.run_lines = LEVEL_WORDS + self.encoding.scales + self.encoding.has_minimum
        self.unit_lines = self.unit // RUN * self.run_lines
        self.record_words = _rounding.OFFSETS + self.encoding.scales

    def lines(self, depth: Value) -> Value:
        return depth // RUN * self.run_lines

    def skip(self, p: Product, k: Value) -> Product:
        return p._replace(left=p.left + k // RUN * self.record_words, right=self.skip_right(p, k))

    def decode(self, row: Pointer, depth: Value, out: Pointer, ahead: Value) -> None:
        def store(index: Value, _: int, run: EncodedRun) -> None:
            words = out + index * self.run_lines
            words.view("uint8").store(0, run.levels)
            factors = run.scales if run.minimum is None else [*run.scales, run.minimum]
            for at, factor in enumerate(factors, LEVEL_WORDS):
                words.store(at, factor)

        for_each_run(self.code, self.types.right, [row], depth, store, ahead=ahead)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        code = self.code
        sums = [
            [code.variable(0.0, code.lanes) for _ in range(self.width // code.lanes)] for _ in rows
        ]
        with code.loop(0, p.depth // RUN) as run:
            records = [row + run * self.record_words for row in rows]
            lines = panel + run * (self.run_lines * self.width)
            for part in range(self.encoding.scales):
                self._add_part(sums, records, lines, part)
            if self.encoding.has_minimum:
                minimums = self._line(lines, self.run_lines - 1)
                for totals, record in zip(sums, records, strict=True):
                    for total, minimum in zip(totals, minimums, strict=True):
                        total.add(minimum * record.load(_rounding.SUM))
        return [[total.get() for total in totals] for totals in sums]

    def _line(self, lines: Pointer, index: int) -> list[Value]:
        lanes = self.code.lanes
        return [lines.load(index * self.width + at, lanes) for at in range(0, self.width, lanes)]

    def _add_part(
        self, sums: list[list[Variable]], records: list[Pointer], lines: Pointer, part: int
    ) -> None:
        """Adds the products of the levels that share a scale."""
        code, words = self.code, LEVEL_WORDS // self.encoding.scales
        integers = [record.view("int32") for record in records]
        dots = [
            [record.load(_rounding.OFFSETS + part).splat(code.lanes)] * len(sums[0])
            for record in integers
        ]
        for word in range(part * words, (part + 1) * words):
            weights = self._line(lines.view("int32"), word)
            for row, record in zip(dots, integers, strict=True):
                levels = record.load(word).splat(code.lanes)
                row[:] = map(_rounding.add_byte_products, row, weights, [levels] * len(row))
        scales = self._line(lines, LEVEL_WORDS + part)
        for totals, row, record in zip(sums, dots, records, strict=True):
            for total, dot, scale in zip(totals, row, scales, strict=True):
                total.add(code.to_real(dot) * (scale * record.load(_rounding.SCALE)))


def _max_lines(target: Target) -> int:
    """So that a block stays in the level 2 cache, which is larger where there is AVX-512."""
    return 768 if target.lanes == 16 else 384


def _emit_blocked(code: Code, types: Types) -> None:
    if types.right in READERS:
        panels = (_Bytes if types.rounded else _Dequantized)(code, types)
    else:
        panels = (_Pairs if types.rounded else _Floats)(code, types)
    width, most_units = panels.width, _max_lines(code.target) // panels.unit_lines

    def multiply_block(p: Product, lines: Value) -> None:
        columns = code.minimum(p.columns, BLOCK_COLUMNS)
        with code.loop(0, columns, width) as column:
            panels.pack(p.skip(types, columns=column), code.scratch + column * lines)
        with code.loop(0, p.rows, BLOCK_ROWS) as row, code.loop(0, columns, width) as column:
            q = p.skip(types, rows=row, columns=column)
            with code.loop(0, BLOCK_ROWS) as index:
                for line in range(0, width, 16):
                    q.out.prefetch(index * q.out_stride + line)
            rows = q.left.rows(BLOCK_ROWS, q.left_stride, q.rows)
            store_sums(code, q, panels.multiply(rows, q, code.scratch + column * lines))

    def compute(p: Product) -> None:
        units = (p.depth + panels.unit - 1) // panels.unit
        blocks = code.maximum((units + most_units - 1) // most_units, 1)
        depth = (units + blocks - 1) // blocks * panels.unit
        with code.loop(0, p.columns, BLOCK_COLUMNS) as first, code.loop(0, p.depth, depth) as k:
            block = panels.skip(p.skip(types, columns=first), k)
            block = block._replace(  # all but the first add to what is there
                depth=code.minimum(p.depth - k, depth),
                addend=code.at(code.select(k > 0, block.out.address, block.addend.address)),
                bias=code.at(code.select(k > 0, 0, block.bias.address), types.bias),
            )
            multiply_block(block, panels.lines(depth))

    for_each_tile(code, types, compute)
