"""Quantized matrices, and stacks of them. As arrays they are uint8 [..., rows, bytes in a row].

GGML's blocks hold their own scales. FP8 and gpt_oss's MXFP4 keep theirs in a second array.
"""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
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
    is_float,
    no_gradient,
    register_op,
    require_indices,
    sharpen,
)
from .._formulas import attrs_if_set, given_inputs

ENCODINGS = {  # GGML's, by name: the values and the bytes in a block
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "IQ4_NL": (32, 18),
    "IQ4_XS": (256, 136),
    "MXFP4": (32, 17),
}
SCALED_ENCODINGS = {  # those whose scales lie apart
    "FP8": (1, 1),  # E4M3, times a float for each block of rows and columns
    "MXFP4_SPLIT": (32, 16),  # neighbours share a byte, and each 32 have a byte of exponent
}
_BLOCKS = ENCODINGS | SCALED_ENCODINGS

Block = Sequence[int] | None  # the rows and columns that share one of FP8's scales


class QuantizedWeight(Weight):
    """A weight's stored bytes, which the products and `embedding` take in place of its values."""

    __slots__ = ("block", "encoding", "scales")

    def __init__(
        self,
        load: Callable[[], np.ndarray],
        *,
        encoding: str,
        shape: Sequence[int],
        scales: Tensor | None = None,
        block: Block = None,
        **options: Any,
    ) -> None:
        super().__init__(load, dtype=np.uint8, shape=shape, **options)
        self.encoding, self.scales, self.block = encoding, scales, block and tuple(block)


def encoding_of(weight: object) -> str | None:
    return weight.encoding if isinstance(weight, QuantizedWeight) else None


def scales_of(weight: object) -> Tensor | None:
    return weight.scales if isinstance(weight, QuantizedWeight) else None


def storage_attrs(weight: object) -> dict[str, Any]:
    """The attributes that tell an op how the weight is stored."""
    if not isinstance(weight, QuantizedWeight):
        return {}
    return attrs_if_set(encoding=weight.encoding, block=weight.block)


def decoded_shape(stored: Shape, encoding: str) -> Shape:
    if encoding not in _BLOCKS:
        raise ValueError(f"the encoding is {encoding!r}; use one of {', '.join(_BLOCKS)}")
    values, size = _BLOCKS[encoding]
    if len(stored) < 2 or not stored[-1] or stored[-1] % size:
        raise ValueError(f"a {encoding} matrix must have rows of whole blocks of {size} bytes")
    return *stored[:-1], stored[-1] // size * values


def scale_block(encoding: str, block: Block) -> Sequence[int]:
    """The rows and columns that share a scale, where the scales lie apart."""
    if encoding != "FP8":
        return 1, _BLOCKS[encoding][0]
    if not block or len(block) != 2 or min(block) < 1:
        raise ValueError(f"the block is {block}; give the rows and columns that share a scale")
    return block


def values_shape(stored: Shape, scales: Shape | None, encoding: str | None, block: Block) -> Shape:
    """A shape rule for any weight. Kernels trust it to have checked the scales."""
    if (scales is not None) != (encoding in SCALED_ENCODINGS):
        raise ValueError(f"scales go with {' and '.join(SCALED_ENCODINGS)}, and with no other")
    if not encoding:
        return stored
    shape = decoded_shape(stored, encoding)
    if scales is not None:
        sizes = zip(shape[-2:], scale_block(encoding, block), strict=True)
        sharpen(scales, (*shape[:-2], *(size and -(-size // unit) for size, unit in sizes)))
    return shape


def require_storage(encoding: str | None, stored: DType, scales: DType | None = None) -> None:
    if encoding and stored != np.uint8:
        raise DTypeError(f"a quantized matrix must be uint8, not {stored}")
    if scales is not None and not (is_float(scales) if encoding == "FP8" else scales == np.uint8):
        raise DTypeError(f"the scales of a {encoding} matrix cannot be {scales}")


def dequantize(
    stored: np.ndarray,
    encoding: str,
    scales: np.ndarray | None = None,
    block: Block = None,
    *,
    ids: np.ndarray | None = None,
) -> np.ndarray:
    """A matrix, or the rows of it that `ids` name, in float32."""
    from ....tensor_io.checkpoints._layout import block_decoders

    (values, size), count = _BLOCKS[encoding], len(stored)
    stored = np.ascontiguousarray(stored if ids is None else stored[ids], np.uint8)
    shape = (*stored.shape[:-1], stored.shape[-1] // size * values)
    if not stored.size:
        return np.empty(shape, np.float32)
    if scales is None:
        return block_decoders()[encoding](stored.reshape(-1, size)).reshape(shape)
    rows, columns = scale_block(encoding, block)
    factors = scales[(np.arange(count) if ids is None else ids % count) // rows]
    if encoding == "FP8":
        levels, factors = stored.view(ml_dtypes.float8_e4m3fn), factors.astype(np.float32)
    else:
        levels = np.stack([stored & 15, stored >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        factors = np.ldexp(np.float32(1), factors.astype(np.int32) - 127)
    return levels.astype(np.float32).reshape(shape) * factors[..., np.arange(shape[-1]) // columns]


def _rows_reference(
    table: np.ndarray,
    ids: np.ndarray,
    scales: np.ndarray | None = None,
    *,
    encoding: str,
    block: Block = None,
) -> np.ndarray:
    return dequantize(table, encoding, scales, block, ids=ids)


def _rows_shape(
    table: Shape, ids: Shape, scales: Shape | None = None, *, encoding: str, block: Block = None
) -> Shape:
    if len(table) != 2:
        raise ValueError("the table must be a matrix")
    return *ids, values_shape(table, scales, encoding, block)[1]


def _rows_dtype(table: DType, ids: DType, *scales: DType, encoding: str, **_: Any) -> DType:
    require_storage(encoding, table, *scales)
    require_indices(ids)
    return FLOAT32


QUANTIZED_ROWS = register_op(
    Op(
        "quantized_rows",
        _rows_reference,
        _rows_shape,
        _rows_dtype,
        gradient=no_gradient,
        inputs=("table", "ids", "*scales"),
    )
)


def quantized_rows(
    table: Tensor,
    ids: Tensor | np.ndarray,
    encoding: str,
    *,
    scales: Tensor | None = None,
    block: Block = None,
) -> Tensor:
    """Rows of the matrix in float32. The caller checks the ids: a bad one gives NaN."""
    attrs = attrs_if_set(encoding=encoding, block=block)
    return apply(QUANTIZED_ROWS, table, ids, *given_inputs(scales), **attrs)
