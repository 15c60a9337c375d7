"""The product's tasks. One is a band of rows, which stays in the cache while some panels pass it.

A row's sums are made in the same order wherever it stands, so its neighbours do not matter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._core import Arrays, Step, kernel
from ...._ops import PREPARED_LINEAR, PreparedMatrix
from .._layouts import is_dense
from .._threads._launch import launch
from .._threads._pool import thread_count
from ._activations import activated
from ._tiles import ByteTile, FloatTile

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value

BAND_ROWS = 48
_LEAST_SHARES = 4  # of a band's panels, so that the threads finish together
_FACT_WORDS = 2 * BAND_ROWS


def _emit_product(code: Code, rounded: bool, has_addend: bool, activation: str | None) -> None:
    rows, depth, columns, lines, shares, share_columns = code.integers(6)
    x, panels, bias, scales, level_sums, addend, out = code.pointers(7)
    tile = ByteTile(code) if rounded else FloatTile(code)
    lanes, width, facts = tile.lanes, tile.width, code.scratch
    spilled = code.stack(tile.rows * width)

    def finish(total: Value, top: Value, row: Value, column: Value) -> None:
        count = total.lanes
        if rounded:
            total = total * facts.load(2 * row) + level_sums.load(column, count) * facts.load(
                2 * row + 1
            )
            total = total * scales.load(column, count)
        total = total + bias.load(column, count)
        at = (top + row) * columns + column
        if has_addend:
            total = total + addend.load(at, count)
        out.store(at, total)

    with code.loop(code.start, code.stop) as task:
        top, first = task // shares * BAND_ROWS, task % shares * share_columns
        height, band = code.minimum(rows - top, BAND_ROWS), x + top * depth
        if isinstance(tile, ByteTile):
            source, band = band, code.scratch + _FACT_WORDS
            with code.when(task.equals(code.start) | first.equals(0)), code.loop(0, height) as row:
                levels = (band + row * lines).view("uint8")
                tile.round_row(source + row * depth, depth, levels, facts + 2 * row)
        with code.loop(first, code.minimum(first + share_columns, columns), width) as column:
            panel = panels + column * lines
            with code.loop(0, height, tile.rows) as row:
                for index in range(tile.rows * has_addend):
                    for at in range(0, width, 16):
                        addend.prefetch((top + row + index) * columns + column + at)
                        out.prefetch((top + row + index) * columns + column + at)
                ahead = panel + lines * width + row // tile.rows % 8 * lines * (width // 8)
                sources = (band + row * lines).rows(tile.rows, lines, height - row)
                sums = tile.multiply(sources, panel, lines, ahead)
                cells = [
                    (n, m * lanes, it) for n, line in enumerate(sums) for m, it in enumerate(line)
                ]
                is_whole = (height - row >= tile.rows) & (columns - column >= width)
                with code.either(is_whole) as (inside, at_edge):
                    with inside:
                        for n, at, total in cells:
                            finish(total, top, row + n, column + at)
                    with at_edge:
                        for n, at, total in cells:
                            spilled.store(n * width + at, total)
                        with code.loop(0, code.minimum(height - row, tile.rows)) as n:
                            code.sweep(
                                0,
                                code.minimum(columns - column, width),
                                lambda i, count: finish(
                                    spilled.load(n * width + i, count), top, row + n, column + i
                                ),
                                lanes,
                            )
        if activation:  # apart from the products, whose sums would leave it no registers
            with code.loop(0, height) as row:
                line = out + (top + row) * columns
                code.sweep(
                    first,
                    code.minimum(first + share_columns, columns),
                    lambda i, n: line.store(i, activated(line.load(i, n), activation, rounded)),
                    4 * code.lanes,
                )


@kernel(PREPARED_LINEAR, "cpu")
def _bind(
    inputs: Arrays, outputs: Arrays, *, matrix: PreparedMatrix, activation: str | None
) -> Step | None:
    (x, *addend), (out,) = inputs, outputs
    if not is_dense(*inputs, out):
        return None
    (count, lines, width), bands = matrix.panels.shape, -(-len(x) // BAND_ROWS)
    share = -(-count // max(-(-2 * thread_count() // bands), _LEAST_SHARES))
    shares = -(-count // share)
    sizes = [len(x), matrix.inputs, matrix.outputs, lines, shares, share * width]
    arrays = [x, matrix.panels, matrix.bias, matrix.scales, matrix.sums]
    return launch(
        (_emit_product, matrix.scales is not None, bool(addend), activation),
        [*sizes, *arrays, addend[0] if addend else None, out],
        tasks=bands * shares,
        work=x.size * matrix.outputs,
    )
