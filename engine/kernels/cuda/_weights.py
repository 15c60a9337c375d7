"""A matrix of weights as kernels are told of it, whether it holds floats or is quantized."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._ops import decoded_shape, scale_block
from ._arguments import flat
from ._array import DeviceArray
from ._sources import enum
from ._steps import Steps

PIECE_BYTES = 16  # of floats, which a thread of a product loads at once


class Matrix(NamedTuple):
    stored: DeviceArray  # [rows, width], or [rows, bytes] with an `encoding`
    encoding: str | None = None
    scales: DeviceArray | None = None
    block: Sequence[int] = (1, 1)

    @classmethod
    def dense(
        cls,
        steps: Steps,
        stored: DeviceArray,
        scales: DeviceArray | None = None,
        *,
        encoding: str | None,
        block: Sequence[int] | None,
    ) -> "Matrix":
        """With its arrays row-major, and aligned for their decoder. They may be stacks."""
        stored = steps.dense(stored, align=2)
        if scales is None or encoding is None:
            return cls(stored, encoding)
        return cls(stored, encoding, steps.dense(scales), scale_block(encoding, block))

    @property
    def width(self) -> int:
        shape = self.stored.shape
        return (decoded_shape(shape, self.encoding) if self.encoding else shape)[-1]

    @property
    def has_whole_pieces(self) -> bool:
        """Whether a thread can load any piece of a row at once."""
        if self.encoding:
            return not self.width % 8
        stored, item_bytes = self.stored, self.stored.dtype.itemsize
        numbers = stored.pointer, *stored.strides[:-1], stored.shape[-1] * item_bytes
        return stored.strides[-1] == item_bytes and not any(n % PIECE_BYTES for n in numbers)

    def transposed(self) -> "Matrix":
        return Matrix(self.stored.swapaxes(0, 1))

    def struct(self) -> tuple[Any, ...]:
        code = self.encoding and enum("quantized.cuh", "Encoding")[self.encoding.lower()]
        scale_row_bytes = 0 if self.scales is None else self.scales.strides[-2]
        rows = self.stored, self.stored.strides[-2], code, self.width
        return *rows, flat(self.scales), scale_row_bytes, *(min(n, 2**31) for n in self.block)
