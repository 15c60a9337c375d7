"""What the kernels for `out = scale * left @ right + bias + addend` share. Sums are float32.

`right` is read where it lies, at any alignment: as floats of three types, stored either as
[depth, columns] or, if `transposed`, as [columns, depth]; or transposed and quantized. A task is
one tile of `out`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._encodings import READERS
from .._threads._pool import SCRATCH_BYTES

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value, Variable

PRODUCT_SCRATCH_BYTES = SCRATCH_BYTES * 3 // 4  # a kernel that calls a product has the rest


class Types(NamedTuple):
    """What a product kernel is compiled for."""

    right: str  # a float type or an encoding
    transposed: bool
    bias: str = "float32"
    rounded: bool = False  # whether `left` is as `_rounding` leaves it


class Product(NamedTuple):
    """A product kernel's arguments. Strides count elements, or bytes of a quantized `right`."""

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
    bias: Any = 0  # [columns]
    addend: Any = 0  # laid out as `out`, which it may be
    scale: Any = 1.0

    def skip(self, types: Types, *, rows: Any = 0, columns: Any = 0) -> Product:
        """What is left of the product from this row and column on."""
        corner = rows * self.out_stride + columns
        return self._replace(
            left=self.left + rows * self.left_stride,
            right=self.right + (columns * self.right_stride if types.transposed else columns),
            out=self.out + corner,
            rows=self.rows - rows,
            columns=self.columns - columns,
            bias=self.bias.advance_unless_null(columns),
            addend=self.addend.advance_unless_null(corner),
        )


def for_each_tile(code: Code, types: Types, compute: Callable[[Product], None]) -> None:
    p = Product(
        code.pointer(),
        code.pointer("uint8" if types.right in READERS else types.right),
        code.pointer(),
        *code.integers(9),
        bias=code.pointer(types.bias),  # pyright: ignore[reportCallIssue]
        addend=code.pointer(),
        scale=code.real(),
    )
    across = (p.columns + p.tile_columns - 1) // p.tile_columns
    task = code.variable(code.start)
    with code.repeat(lambda: task.get() < code.stop):
        # Tasks that lie side by side are done as one tile.
        run = code.minimum(code.stop - task.get(), across - task.get() % across)
        top, first = task.get() // across * p.tile_rows, task.get() % across * p.tile_columns
        rest = p.skip(types, rows=top, columns=first)
        rows = code.minimum(p.tile_rows, rest.rows)
        compute(rest._replace(rows=rows, columns=code.minimum(run * p.tile_columns, rest.columns)))
        task.add(run)


def store_sums(code: Code, p: Product, sums: Sequence[Sequence[Value]]) -> None:
    """Finishes the top left corner of `out`, or as much of it as exists, from rows of vectors."""
    lanes = sums[0][0].lanes
    width = lanes * len(sums[0])

    def finish(totals: Sequence[tuple[Any, Any, Value]]) -> None:
        results: list[tuple[Any, Any, Variable]] = [
            (row * p.out_stride + column, column, code.variable(total * p.scale))
            for row, column, total in totals
        ]
        count = totals[0][2].lanes
        with code.when(p.addend.address.differs(0)):
            for at, _, result in results:
                result.add(p.addend.load(at, count))
        with code.when(p.bias.address.differs(0)):
            for _, column, result in results:
                result.add(p.bias.load(column, count))
        for at, _, result in results:
            p.out.store(at, result.get())

    cells = [(row, n * lanes, x) for row, line in enumerate(sums) for n, x in enumerate(line)]
    with code.either((p.rows >= len(sums)) & (p.columns >= width)) as (inside, at_edge):
        with inside:
            finish(cells)
        with at_edge:
            spilled = code.stack(len(sums) * width)
            for row, column, total in cells:
                spilled.store(row * width + column, total)
            with code.loop(0, code.minimum(p.rows, len(sums))) as row:
                code.sweep(
                    0,
                    code.minimum(p.columns, width),
                    lambda i, n: finish([(row, i, spilled.load(row * width + i, n))]),
                    lanes,
                )
