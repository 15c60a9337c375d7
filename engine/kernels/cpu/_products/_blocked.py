"""Products with many rows: a cache-sized block of `right` is packed, and all rows run over it.

A block is made of panels, and a panel has a line of 32-bit words for each step along the depth,
with a word for each of its columns. A word is a float32, or else as narrow as the rounded `left`:
two bfloat16 values, two int16 levels, or four int8 levels. Levels are followed by their scales.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._encodings import BLOCKS, READERS, RUN, EncodedRun, StoredRow, decode_row, for_each_run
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
_MAX_LINES = 768
# Words of the scratch, which starts with the block.
_DECODED = BLOCK_COLUMNS * _MAX_LINES  # rows on their way into a panel
_UNROUNDED = BLOCK_COLUMNS * (_rounding.MAX_SHORTS // 2 + 1)  # a panel on its way to int16
_LOW_RANK = _DECODED + 16 * (_MAX_LINES + 16)  # the panels of `up`
MAX_RANK = 128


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
    unrolled: int = 1,
) -> list[list[Value]]:
    """For each row, whose words are `step` apart, its product with a panel.

    `lines` is a multiple of `unrolled`.
    """
    lanes, width = code.lanes, panel_width(code.target)
    zero = code.vector([0] * lanes) if panel.dtype == "int32" else 0.0
    sums = [[code.variable(zero, lanes) for _ in range(width // lanes)] for _ in rows]
    with code.loop(0, lines, unrolled) as first:
        for k in (first + index for index in range(unrolled)):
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

    @property
    def most_depth(self) -> int:
        return _max_lines(self.code.target) // self.unit_lines * self.unit

    def lines(self, depth: Value) -> Value:
        return depth

    def left_words(self, p: Product, k: Value, blocks: Value) -> Value:
        """How much of a row of `left` so much depth takes, which is so many blocks."""
        return k * p.left_step

    def pack(self, p: Product, panel: Pointer) -> None:
        """Columns past the last hold anything that is quick to multiply."""
        code, lanes, width = self.code, self.code.lanes, self.width
        if self.types.transposed:
            with code.loop(0, width, lanes) as column:
                rest = p.skip(self.types, columns=code.minimum(column, p.columns - 1))
                self.pack_rows(rest, panel + column, lanes * p.right_stride)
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

    def pack_rows(self, p: Product, panel: Pointer, ahead: Value) -> None:
        rows = p.right.rows(self.code.lanes, p.right_stride, p.columns)
        pack_transposed(self.code, rows, p.depth, panel, self.width, ahead)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        return multiply_panel(self.code, rows, p.left_step, panel, p.depth)


class _Pairs(_Floats):
    """Panels of bfloat16 as it is stored."""

    unit = 32

    def lines(self, depth: Value) -> Value:
        return depth // 2

    def left_words(self, p: Product, k: Value, blocks: Value) -> Value:
        return k // 2

    def pack(self, p: Product, panel: Pointer) -> None:
        if self.types.transposed:
            super().pack(p, panel)
            return
        code, width = self.code, self.width
        with code.loop(0, p.depth // 2) as k:
            rows = [p.right + (2 * k + half) * p.right_stride for half in (0, 1)]
            line = panel.view("int32") + k * width

            def join(at: Operand, count: int) -> None:
                low, high = (code.bits(row.load(at, count)) for row in rows)
                line.store(at, low >> 16 & 0xFFFF | high)

            with code.either(p.columns >= width) as (inside, at_edge):
                with inside:
                    for row in rows:
                        row.prefetch_stream(16 * p.right_stride, width)
                    join(0, width)
                with at_edge:
                    line.store(0, code.vector([0] * width))
                    code.sweep(0, p.columns, join)

    def pack_rows(self, p: Product, panel: Pointer, ahead: Value) -> None:
        rows = p.right.rows(self.code.lanes, p.right_stride, p.columns)
        words = [row.view("float32") for row in rows]
        pack_transposed(self.code, words, p.depth // 2, panel, self.width, ahead // 2)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        return multiply_panel(self.code, rows, 1, panel, p.depth // 2, _rounding.add_pair_products)


class _Dequantized(_Floats):
    """Panels of float32, from quantized rows that are first decoded one by one."""

    def __init__(self, code: Code, types: Types) -> None:
        super().__init__(code, types)
        self.unit = self.unit_lines = BLOCKS[types.right][0]

    def pack_rows(self, p: Product, panel: Pointer, ahead: Value) -> None:
        code, lanes = self.code, self.code.lanes
        decoded, stride = code.scratch + _DECODED, _MAX_LINES + 16
        with code.loop(0, lanes) as row:
            self.decode(p.right_at(row), p.depth, decoded + row * stride, ahead)
        words = [decoded + row * stride for row in range(lanes)]
        pack_transposed(code, words, self.lines(p.depth), panel, self.width)

    def decode(self, row: StoredRow, depth: Value, out: Pointer, ahead: Value) -> None:
        decode_row(self.code, self.types.right, row, depth, out, ahead)


class _Bytes(_Dequantized):
    """Panels of levels. They are half as wide, since each sum has an integer one beside it."""

    def __init__(self, code: Code, types: Types) -> None:
        super().__init__(code, types)
        self.width //= 2
        self.encoding = READERS[types.right]
        self.run_lines = LEVEL_WORDS + self.encoding.scales * (1 + self.encoding.has_minimum)
        self.unit_lines = self.unit // RUN * self.run_lines
        self.record_words = _rounding.OFFSETS + self.encoding.scales

    def lines(self, depth: Value) -> Value:
        return depth // RUN * self.run_lines

    def left_words(self, p: Product, k: Value, blocks: Value) -> Value:
        return k // RUN * self.record_words

    def decode(self, row: StoredRow, depth: Value, out: Pointer, ahead: Value) -> None:
        def store(index: Value, _: int, run: EncodedRun) -> None:
            words = out + index * self.run_lines
            words.view("uint8").store(0, run.levels)
            for at, factor in enumerate([*run.scales, *run.minimums], LEVEL_WORDS):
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
            for part in range(self.encoding.scales * self.encoding.has_minimum):
                minimums = self._line(lines, LEVEL_WORDS + self.encoding.scales + part)
                for totals, record in zip(sums, records, strict=True):
                    for total, minimum in zip(totals, minimums, strict=True):
                        total.add(minimum * record.load(_rounding.SUMS + part))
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


class _Shorts(_Floats):
    """Panels of int16, rounded from those of float32."""

    def __init__(self, code: Code, types: Types) -> None:
        super().__init__(code, types)
        self.floats = (_Dequantized if types.right in READERS else _Floats)(code, types)
        self.unit = _rounding.unit_depth(types.right)

    @property
    def most_depth(self) -> int:
        return _rounding.MAX_SHORTS

    def lines(self, depth: Value) -> Value:
        return depth // 2 + 1

    def left_words(self, p: Product, k: Value, blocks: Value) -> Value:
        return k // 2 + blocks

    def pack(self, p: Product, panel: Pointer) -> None:
        code, width, floats = self.code, self.width, self.code.scratch + _UNROUNDED
        self.floats.pack(p, floats)
        squares = [code.variable(0.0, width) for _ in range(4)]
        with code.loop(0, p.depth * width, 4 * width) as at:
            for index, total in enumerate(squares):
                line = floats.load(at + index * width, width)
                total.add(line * line)
        scales = _rounding.short_scale(sum((each.get() for each in squares[1:]), squares[0].get()))
        panel.store(0, scales)
        factors = 1.0 / scales
        with code.loop(0, p.depth // 2 * width, width) as at:
            low, high = (
                code.nearest_integer(floats.load(2 * at + first, width) * factors)
                for first in (0, width)
            )
            panel.view("int32").store(width + at, low & 0xFFFF | high << 16)

    def multiply(self, rows: list[Pointer], p: Product, panel: Pointer) -> list[list[Value]]:
        code, lanes = self.code, self.code.lanes
        words, lines = [(row + 1).view("int32") for row in rows], (panel + self.width).view("int32")
        dots = multiply_panel(code, words, 1, lines, p.depth // 2, _rounding.add_short_products, 4)
        scales = [panel.load(at, lanes) for at in range(0, self.width, lanes)]
        return [
            [
                code.to_real(dot) * (scale * row.load())
                for dot, scale in zip(line, scales, strict=True)
            ]
            for row, line in zip(rows, dots, strict=True)
        ]


_ROUNDED_PANELS = {_rounding.PAIRS: _Pairs, _rounding.BYTES: _Bytes, _rounding.SHORTS: _Shorts}


def _max_lines(target: Target) -> int:
    """So that a block stays in the level 2 cache, which is larger where there is AVX-512."""
    return _MAX_LINES if target.lanes == 16 else _MAX_LINES // 2


def _pack_up(code: Code, p: Product, panel: Pointer, width: int) -> None:
    with code.loop(0, p.rank) as line, code.loop(0, width) as column:
        at = line * p.up_stride + code.minimum(column, p.columns - 1) * p.up_step
        panel.store(line * width + column, p.up.load(at))


def _with_low_rank(
    code: Code, p: Product, sums: list[list[Value]], panel: Pointer
) -> list[list[Value]]:
    """The scaled sums, and an adapter's part of them, which stays in float32."""
    lanes, width = code.lanes, len(sums[0]) * code.lanes
    rows = p.narrow.rows(len(sums), p.rank, p.rows)
    totals = [[code.variable(each * p.scale) for each in line] for line in sums]
    with code.loop(0, p.rank) as k:
        weights = [panel.load(k * width + at, lanes) for at in range(0, width, lanes)]
        for row, line in zip(rows, totals, strict=True):
            x = row.load(k).splat(lanes)
            for total, weight in zip(line, weights, strict=True):
                total.add(x * weight)
    return [[total.get() for total in line] for line in totals]


def _emit_blocked(code: Code, types: Types) -> None:
    unrounded = _Dequantized if types.right in READERS else _Floats
    panels = _ROUNDED_PANELS.get(types.rounding, unrounded)(code, types)
    width = panels.width

    def multiply_block(p: Product, lines: Value) -> None:
        columns = code.minimum(p.columns, BLOCK_COLUMNS)
        with code.loop(0, columns, width) as column:
            panels.pack(rest := p.skip(types, columns=column), code.scratch + column * lines)
            if types.low_rank:
                _pack_up(code, rest, code.scratch + _LOW_RANK + column * p.rank, width)
        with code.loop(0, p.rows, BLOCK_ROWS) as row, code.loop(0, columns, width) as column:
            q = p.skip(types, rows=row, columns=column)
            with code.loop(0, code.minimum(q.rows, BLOCK_ROWS)) as index:
                for line in range(0, width, 16):
                    q.out.prefetch(q.out_offset(index) + line)
            sums = panels.multiply(q.left_rows(BLOCK_ROWS), q, code.scratch + column * lines)
            if types.low_rank:
                sums = _with_low_rank(code, q, sums, code.scratch + _LOW_RANK + column * p.rank)
                q = q._replace(scale=1.0)
            store_sums(code, q, sums)

    def compute(p: Product) -> None:
        depth = _rounding.block_depth(code.maximum(p.depth, 1), panels.unit, panels.most_depth)
        with code.loop(0, p.columns, BLOCK_COLUMNS) as first, code.loop(0, p.depth, depth) as k:
            block = p.skip(types, columns=first)
            block = block.skip_right(types, *((0, k) if types.transposed else (k, 0)))
            block = block._replace(  # all but the first add to what is there
                left=block.left + panels.left_words(p, k, k // depth),
                depth=code.minimum(p.depth - k, depth),
                addend=code.at(code.select(k > 0, block.out.address, block.addend.address)),
                bias=code.at(code.select(k > 0, 0, block.bias.address), types.bias),
                rank=code.select(k > 0, 0, block.rank),
            )
            multiply_block(block, panels.lines(depth))

    for_each_tile(code, types, compute)
