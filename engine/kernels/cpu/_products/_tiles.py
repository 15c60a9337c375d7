"""What the kernels for `out = scale * left @ right + bias + addend` share. Sums are float32.

`right` is read where it lies, at any alignment: as floats of three types, stored either as
[depth, columns] or, if `transposed`, as [columns, depth]; or transposed and quantized. A task is
one tile of `out`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._encodings import BLOCKS, READERS, StoredRow
from .._threads._pool import SCRATCH_BYTES

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Operand, Pointer, Value, Variable

PRODUCT_SCRATCH_BYTES = SCRATCH_BYTES * 3 // 4  # a kernel that calls a product has the rest


class Types(NamedTuple):
    """What a product kernel is compiled for."""

    right: str  # a float type or an encoding
    transposed: bool
    bias: str = "float32"
    rounding: str = ""  # how `_rounding` has left `left`, if it has
    scales: str = ""  # their type, where they lie apart from `right`
    indexed: bool = False  # whether `picks` names the rows
    low_rank: bool = False  # whether `narrow @ up` is added; only the blocked kernel can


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
    picks: Any = 0  # for each row in turn: which of `left` it reads, and which of `out` it fills
    scales: Any = 0  # this and the next three are as in `ScaleLayout`
    scale_stride: Any = 0
    scale_rows: Any = 1
    scale_shift: Any = 0
    right_row: Any = 0  # how far `right` has moved, as it is stored, from where `scales` starts
    right_column: Any = 0
    narrow: Any = 0  # [rows, rank], contiguous
    up: Any = 0  # [rank, columns], with the next two as its strides
    up_stride: Any = 0
    up_step: Any = 0
    rank: Any = 0

    def skip(self, types: Types, *, rows: Any = 0, columns: Any = 0) -> Product:
        """What is left of the product from this row and column on."""
        down = 0 if self.picks else rows
        corner = down * self.out_stride + columns
        moved = self.skip_right(types, *((columns, 0) if types.transposed else (0, columns)))
        if types.low_rank:
            narrow, up = self.narrow + rows * self.rank, self.up + columns * self.up_step
            moved = moved._replace(narrow=narrow, up=up)
        return moved._replace(
            left=self.left + down * self.left_stride,
            out=self.out + corner,
            picks=self.picks and self.picks + 2 * rows,
            rows=self.rows - rows,
            columns=self.columns - columns,
            bias=self.bias.advance_unless_null(columns),
            addend=self.addend.advance_unless_null(corner),
        )

    def skip_right(self, types: Types, rows: Any, columns: Any) -> Product:
        """Moves only `right`, by rows and columns as it is stored."""
        values, size = BLOCKS.get(types.right, (1, 1))
        return self._replace(
            right=self.right + (rows * self.right_stride + columns // values * size),
            right_row=self.right_row + rows,
            right_column=self.right_column + columns,
        )

    def left_row(self, row: Operand) -> Pointer:
        return self.left + (self.picks.load(2 * row) if self.picks else row) * self.left_stride

    def left_rows(self, count: int) -> list[Pointer]:
        """The last of those that exist stands in for any that do not."""
        last = self.rows - 1
        return [
            self.left_row(row and last.code.minimum(row, last)).pinned() for row in range(count)
        ]

    def out_offset(self, row: Operand) -> Value:
        return (self.picks.load(2 * row + 1) if self.picks else row) * self.out_stride

    def right_at(self, column: Operand) -> StoredRow:
        """For a transposed `right`. The last column stands in for any beyond it."""
        row = self.columns.code.minimum(column, self.columns - 1)
        start = (self.right + row * self.right_stride).pinned()
        if not self.scales:
            return StoredRow(start)
        scales = self.scales + (self.right_row + row) // self.scale_rows * self.scale_stride
        return StoredRow(start, scales.pinned(), self.right_column, self.scale_shift)


def for_each_tile(code: Code, types: Types, compute: Callable[[Product], None]) -> None:
    words = Product(*code.integers(len(Product._fields)))
    p = words._replace(
        left=code.at(words.left),
        right=code.at(words.right, "uint8" if types.right in READERS else types.right),
        out=code.at(words.out),
        bias=code.at(words.bias, types.bias),
        addend=code.at(words.addend),
        scale=code.as_real(words.scale),
        picks=code.at(words.picks, "int64") if types.indexed else None,
        scales=code.at(words.scales, types.scales) if types.scales else None,
        narrow=code.at(words.narrow),
        up=code.at(words.up),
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
            (p.out_offset(row) + column, column, code.variable(total * p.scale))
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
