"""Matrix products, `out = scale * left @ right + bias + addend`, accumulated in float32.

`right` is read where it lies: in any of three float types, at any alignment, stored either as
[depth, columns] or, if `transposed`, as [columns, depth]. A task is one tile of `out`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ._compiler import Kernel
from ._pool import SCRATCH_BYTES

if TYPE_CHECKING:
    from ._code import Code
    from ._target import Target
    from ._values import Pointer, Value

PRODUCT_SCRATCH_BYTES = SCRATCH_BYTES // 2  # a kernel that calls a product has the rest
FEW_ROWS = 3  # up to here, packing `right` costs more than it saves
BLOCK_ROWS = 6
BLOCK_DEPTH = 384
BLOCK_COLUMNS = 192  # with BLOCK_DEPTH, a packed block that stays in the level 2 cache
_STREAMS = 4  # rows of `right` that the streaming kernels read at once
_PREFETCH_BYTES = 512


class Product(NamedTuple):
    """A product kernel's arguments. Strides count elements."""

    left: Any
    right: Any
    out: Any
    rows: Any
    columns: Any
    depth: Any
    left_stride: Any
    right_stride: Any
    out_stride: Any
    tile_rows: Any
    tile_columns: Any
    left_step: Any = 1  # along the depth; only the blocked kernel takes another
    bias: Any = 0  # [columns], in the dtype of `right`
    addend: Any = 0  # laid out as `out`, which it may be
    scale: Any = 1.0


def product_kernel(dtype: str, *, transposed: bool, streaming: bool) -> Kernel:
    """Streaming suits a few rows, for which speed is that of reading `right` once."""
    if not streaming:
        return (_emit_blocked, dtype, transposed)
    return (_emit_dots if transposed else _emit_weighted_rows, dtype)


def panel_width(target: Target) -> int:
    """The columns whose sums, for BLOCK_ROWS rows, fill three quarters of the registers."""
    return target.lanes * target.registers // 8


def _for_each_tile(
    code: Code, dtype: str, transposed: bool, accumulate: Callable[[Product], None]
) -> None:
    """Fills each tile with its bias and addend, and has `accumulate` add the product to it."""
    p = Product(
        code.pointer(),
        code.pointer(dtype),
        code.pointer(),
        *code.integers(9),
        bias=code.pointer(dtype),  # pyright: ignore[reportCallIssue]
        addend=code.pointer(),
        scale=code.real(),
    )
    across = (p.columns + p.tile_columns - 1) // p.tile_columns
    task = code.variable(code.start)
    with code.repeat(lambda: task.get() < code.stop):
        # Tasks that lie side by side are done as one tile.
        run = code.minimum(code.stop - task.get(), across - task.get() % across)
        top, first = task.get() // across * p.tile_rows, task.get() % across * p.tile_columns
        corner = top * p.out_stride + first
        tile = p._replace(
            left=p.left + top * p.left_stride,
            right=p.right + (first * p.right_stride if transposed else first),
            out=p.out + corner,
            rows=code.minimum(p.tile_rows, p.rows - top),
            columns=code.minimum(run * p.tile_columns, p.columns - first),
        )
        with code.loop(0, tile.rows) as row:
            out, addend = tile.out + row * p.out_stride, p.addend + corner + row * p.out_stride

            def fill(column: Value, lanes: int) -> None:
                total = code.variable(0.0, lanes)
                with code.when(p.addend.address.differs(0)):
                    total.set(addend.load(column, lanes))
                with code.when(p.bias.address.differs(0)):
                    total.add(p.bias.load(first + column, lanes))
                out.store(column, total.get())

            code.sweep(0, tile.columns, fill)
        accumulate(tile)
        task.add(run)


def _add_to(out: Pointer, offset: Value | int, value: Value) -> None:
    out.store(offset, out.load(offset, value.lanes) + value)


def _emit_dots(code: Code, dtype: str) -> None:
    """Streams a transposed `right`: each of its rows gives one dot product."""
    lanes, span = code.lanes, 2 * code.lanes
    # Two bfloat16 values share a word, and a shift and a mask widen the even and the odd ones.
    # That takes half the instructions of widening them in order, once `left` is split likewise.
    is_paired = dtype == "bfloat16"

    def load_span(weights: Pointer) -> tuple[Value, Value]:
        if not is_paired:
            return weights.load(0, lanes), weights.load(lanes, lanes)
        words = weights.view("int32").load(0, lanes)
        return code.from_bits(words << 16), code.from_bits(words & -(2**16))

    def accumulate(p: Product) -> None:
        whole = p.depth - p.depth % span
        if is_paired:
            with code.loop(0, p.rows) as row, code.loop(0, whole, span) as k:
                low, high = (p.left.load(row * p.left_stride + k + at, lanes) for at in (0, lanes))
                for parity in (0, 1):
                    split = low.shuffle(high, range(parity, span, 2))
                    code.scratch.store(row * whole + k + parity * lanes, split)
        # Each stream runs through a part of the tile, so that all are long and sequential.
        part = (p.columns + _STREAMS - 1) // _STREAMS
        with code.loop(0, part) as index, code.loop(0, p.rows) as row:
            columns = [index + part * stream for stream in range(_STREAMS)]
            streams = [p.right + code.minimum(c, p.columns - 1) * p.right_stride for c in columns]
            left = p.left + row * p.left_stride
            arranged = code.scratch + row * whole if is_paired else left
            sums = [[code.variable(0.0, lanes) for _ in range(2)] for _ in streams]
            with code.loop(0, whole, span) as k:
                inputs = arranged.load(k, lanes), arranged.load(k + lanes, lanes)
                for stream, pair in zip(streams, sums, strict=True):
                    stream.prefetch(k + _PREFETCH_BYTES // stream.itemsize)
                    for total, x, weight in zip(pair, inputs, load_span(stream + k), strict=True):
                        total.add(x * weight)
            totals = [code.variable(code.fold(even.get() + odd.get())) for even, odd in sums]
            with code.loop(whole, p.depth) as k:
                for stream, total in zip(streams, totals, strict=True):
                    total.add(left.load(k) * stream.load(k))
            for column, total in zip(columns, totals, strict=True):
                with code.when(column < p.columns):
                    _add_to(p.out, row * p.out_stride + column, total.get() * p.scale)

    _for_each_tile(code, dtype, True, accumulate)


def _emit_weighted_rows(code: Code, dtype: str) -> None:
    """Streams `right` in its plain layout: `out` is a weighted sum of its rows."""

    def add_rows(p: Product, k: Value, count: int) -> None:
        streams = [p.right + (k + index) * p.right_stride for index in range(count)]
        with code.loop(0, p.rows) as row:
            left, out = p.left + row * p.left_stride + k, p.out + row * p.out_stride
            factors = [left.load(index) * p.scale for index in range(count)]

            def add(column: Value, lanes: int) -> None:
                total = out.load(column, lanes)
                for factor, stream in zip(factors, streams, strict=True):
                    if lanes > 1:
                        stream.prefetch(column + count * p.right_stride)
                    total = total + factor * stream.load(column, lanes)
                out.store(column, total)

            code.sweep(0, p.columns, add, 2 * code.lanes)

    def accumulate(p: Product) -> None:
        whole = p.depth - p.depth % _STREAMS
        with code.loop(0, whole, _STREAMS) as k:
            add_rows(p, k, _STREAMS)
        with code.loop(whole, p.depth) as k:
            add_rows(p, k, 1)

    _for_each_tile(code, dtype, False, accumulate)


def _transpose(vectors: list[Value]) -> list[Value]:
    """Four vectors, each made of groups of four lanes, with every 4 x 4 square transposed."""
    lanes = vectors[0].lanes

    def mix(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        groups = range(0, lanes, 4)
        return a.shuffle(b, [g + pick % 4 + pick // 4 * lanes for g in groups for pick in picks])

    a, b, c, d = vectors
    halves = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, picks) for pair in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _pack_panel(code: Code, p: Product, panel: Pointer, width: int, transposed: bool) -> None:
    """Copies `right` to a float32 [depth, width] panel, with zeros past its last column."""
    packed = code.variable(0)  # how much of the depth is done
    with code.when(p.columns >= width):
        if transposed:
            packed.set(p.depth - p.depth % 8)
            with code.loop(0, width, 4) as column, code.loop(0, packed.get(), 8) as k:
                rows = [p.right + (column + index) * p.right_stride + k for index in range(4)]
                for row in rows:
                    row.prefetch(8 * p.right_stride)
                for index, mixed in enumerate(_transpose([row.load(0, 8) for row in rows])):
                    for half in (0, 4):
                        quad = mixed.shuffle(mixed, range(half, half + 4))
                        panel.store((k + half + index) * width + column, quad)
        else:
            packed.set(p.depth)
            with code.loop(0, p.depth) as k:
                p.right.prefetch(k * p.right_stride + 2 * width)
                for column in range(0, width, code.lanes):
                    values = p.right.load(k * p.right_stride + column, code.lanes)
                    panel.store(k * width + column, values)
    with code.loop(packed.get(), p.depth) as k:
        panel.store(k * width, code.value(0.0).splat(width))
        with code.loop(0, code.minimum(p.columns, width)) as column:
            at = column * p.right_stride + k if transposed else k * p.right_stride + column
            panel.store(k * width + column, p.right.load(at))


def _multiply_panel(code: Code, p: Product, panel: Pointer, width: int) -> None:
    """Adds BLOCK_ROWS rows of `left`, times a panel, to `out`. The sums stay in registers."""
    lanes, offsets = code.lanes, range(0, width, code.lanes)
    rows = [p.left + code.minimum(row, p.rows - 1) * p.left_stride for row in range(BLOCK_ROWS)]
    sums = [[code.variable(0.0, lanes) for _ in offsets] for _ in rows]
    for row in range(BLOCK_ROWS):
        p.out.prefetch(row * p.out_stride + width - 1)

    def add_step(k: Value) -> None:
        weights = [panel.load(k * width + offset, lanes) for offset in offsets]
        for row, totals in zip(rows, sums, strict=True):
            x = row.load(k * p.left_step).splat(lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.add(x * weight)

    with code.loop(0, p.depth) as k:
        add_step(k)
    with code.either((p.rows >= BLOCK_ROWS) & (p.columns >= width)) as (inside, at_edge):
        with inside:
            for row, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    _add_to(p.out + row * p.out_stride, offset, total.get() * p.scale)
        with at_edge:
            spilled = code.stack(BLOCK_ROWS * width)
            for row, totals in enumerate(sums):
                for offset, total in zip(offsets, totals, strict=True):
                    spilled.store(row * width + offset, total.get())
            with code.loop(0, code.minimum(p.rows, BLOCK_ROWS)) as row:

                def add(column: Value, lanes: int) -> None:
                    total = spilled.load(row * width + column, lanes)
                    _add_to(p.out + row * p.out_stride, column, total * p.scale)

                code.sweep(0, code.minimum(p.columns, width), add)


def _emit_blocked(code: Code, dtype: str, transposed: bool) -> None:
    """Widens a cache-sized block of `right` at a time, and runs all the rows over it."""
    width = panel_width(code.target)

    def part(p: Product, *, row: Any = 0, column: Any = 0, k: Any = 0) -> Product:
        """What is left of the product from this row, column and depth on."""
        along_right = column * p.right_stride + k if transposed else k * p.right_stride + column
        return p._replace(
            left=p.left + row * p.left_stride + k * p.left_step,
            right=p.right + along_right,
            out=p.out + row * p.out_stride + column,
            rows=p.rows - row,
            columns=p.columns - column,
            depth=p.depth - k,
        )

    def accumulate(p: Product) -> None:
        blocks = code.maximum((p.depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH, 1)
        depth = ((p.depth + blocks - 1) // blocks + 7) & -8
        with code.loop(0, p.columns, BLOCK_COLUMNS) as first, code.loop(0, p.depth, depth) as k:
            block = part(p, column=first, k=k)
            block = block._replace(depth=code.minimum(block.depth, depth))
            columns = code.minimum(block.columns, BLOCK_COLUMNS)
            with code.loop(0, columns, width) as column:
                panel = code.scratch + column * depth
                _pack_panel(code, part(block, column=column), panel, width, transposed)
            with code.loop(0, p.rows, BLOCK_ROWS) as row, code.loop(0, columns, width) as column:
                panel = code.scratch + column * depth
                _multiply_panel(code, part(block, row=row, column=column), panel, width)

    _for_each_tile(code, dtype, transposed, accumulate)
