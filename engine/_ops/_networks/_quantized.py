"""Matrices stored as GGML's quantized blocks. As arrays they are uint8 [rows, bytes in a row]."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._core import (
    FLOAT32,
    DType,
    DTypeError,
    Op,
    Shape,
    Tensor,
    Weight,
    apply,
    no_gradient,
    register_op,
    require_indices,
)

ENCODINGS = {  # name: the values and the bytes in a block
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}


class QuantizedWeight(Weight):
    """A weight's stored bytes, which `linear` and `embedding` take in place of its values."""

    __slots__ = ("encoding",)

    def __init__(
        self, load: Callable[[], np.ndarray], *, encoding: str, shape: Sequence[int], **options: Any
    ) -> None:
        super().__init__(load, dtype=np.uint8, shape=shape, **options)
        self.encoding = encoding


def encoding_of(weight: object) -> str | None:
    return weight.encoding if isinstance(weight, QuantizedWeight) else None


def decoded_shape(stored: Shape, encoding: str) -> Shape:
    if encoding not in ENCODINGS:
        raise ValueError(f"the encoding is {encoding!r}; use one of {', '.join(ENCODINGS)}")
    values, size = ENCODINGS[encoding]
    if len(stored) != 2 or not stored[1] or stored[1] % size:
        raise ValueError(f"a {encoding} matrix must have rows of whole blocks of {size} bytes")
    return stored[0], stored[1] // size * values


def dequantize(stored: np.ndarray, encoding: str) -> np.ndarray:
    from ....tensor_io.checkpoints._layout import block_decoders

    values, size = ENCODINGS[encoding]
    shape = (*stored.shape[:-1], stored.shape[-1] // size * values)
    if not stored.size:
        return np.empty(shape, np.float32)
    return block_decoders()[encoding](
        np.ascontiguousarray(stored, np.uint8).reshape(-1, size)
    ).reshape(shape)


def require_bytes(dtype: DType) -> None:
    if dtype != np.uint8:
        raise DTypeError(f"a quantized matrix must be uint8, not {dtype}")


def _rows_dtype(table: DType, ids: DType, **_: Any) -> DType:
    require_bytes(table)
    require_indices(ids)
    return FLOAT32


QUANTIZED_ROWS = register_op(
    Op(
        "quantized_rows",
        lambda table, ids, *, encoding: dequantize(table[ids], encoding),
        lambda table, ids, *, encoding: (*ids, decoded_shape(table, encoding)[1]),
        _rows_dtype,
        gradient=no_gradient,
        inputs=("table", "ids"),
    )
)


def quantized_rows(table: Tensor, ids: Tensor | np.ndarray, encoding: str) -> Tensor:
    """Rows of the matrix in float32. The caller checks the ids: a bad one gives NaN."""
    return apply(QUANTIZED_ROWS, table, ids, encoding=encoding)
