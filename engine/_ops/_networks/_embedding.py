"""Looking up rows of a table."""

from ..._core import Shape, Tensor, apply, sharpen
from .._arrays import take
from .._formulas import formula_op, given_inputs
from ._quantized import quantized_rows, scales_of, storage_attrs


def _embedding(table: Tensor, ids: Tensor, addend: Tensor | None = None) -> Tensor:
    rows = take(table, ids, axis=0)
    return rows if addend is None else rows + addend


def _embedding_shape(table: Shape, ids: Shape, addend: Shape | None = None) -> Shape:
    if len(table) != 2:
        raise ValueError("the table must be a matrix")
    return sharpen((*ids, table[1]), addend)


EMBEDDING = formula_op("embedding", _embedding, shape=_embedding_shape)


def embedding(table: Tensor, ids: Tensor, *, addend: Tensor | None = None) -> Tensor:
    """The table's rows. The caller checks the ids: a kernel answers a bad one with NaN."""
    if storage := storage_attrs(table):
        rows = quantized_rows(table, ids, scales=scales_of(table), **storage)
        return rows if addend is None else rows + addend
    return apply(EMBEDDING, *given_inputs(table, ids, addend))
