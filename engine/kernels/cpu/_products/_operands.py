"""A product's two operands, as its kernels are told of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._encodings import RUN
from .._layouts import WEIGHT_TYPES, ScaleLayout, element_strides, is_dense, scale_layout
from .._threads._launch import NativeStep
from ..jit._target import host
from ._rounding import SHORTS, choose_rounding, launch_rounding
from ._tiles import Types

_COLUMNS_WORTH_ROUNDING_FOR = 32


class Right(NamedTuple):
    """A matrix of weights that the kernels can read in place."""

    array: np.ndarray
    scales: np.ndarray | None
    kind: str
    transposed: bool
    stride: int
    layout: ScaleLayout

    @property
    def streamed_rows(self) -> int:
        """Up to so many rows, packing the weights costs more than it saves."""
        return 16 if self.transposed else 3

    @property
    def strides(self) -> dict[str, int]:
        """Its fields of a `Product`."""
        names = "right_stride", "scale_stride", "scale_rows", "scale_shift"
        return dict(zip(names, (self.stride, *self.layout[1:]), strict=True))

    def types(self, **others: Any) -> Types:
        return Types(self.kind, self.transposed, scales=self.layout.dtype, **others)


def describe_right(
    weight: np.ndarray,
    transposed: bool = True,
    encoding: str | None = None,
    scales: np.ndarray | None = None,
    block: Sequence[int] | None = None,
) -> Right | None:
    if not encoding and weight.strides[0] == weight.itemsize != weight.strides[1]:
        weight, transposed = weight.T, not transposed
    kind, strides = encoding or WEIGHT_TYPES.get(weight.dtype), element_strides(weight)
    layout = scale_layout(weight, scales, encoding, block)
    if not (kind and layout and strides and (strides[1] == 1 or weight.shape[1] == 1)):
        return None
    return Right(weight, scales, kind, transposed, strides[0], layout)


class Left(NamedTuple):
    array: np.ndarray
    rounding: str = ""
    step: NativeStep | None = None  # which fills the array with the rounded rows

    @property
    def stride(self) -> int:
        return self.array.strides[0] // self.array.itemsize


def round_left(
    x: np.ndarray, right: Right, columns: int, *, streamed_rows: int, reduced: bool
) -> Left:
    """The rows as they are, unless another form is faster, and as precise as is asked."""
    rounding = choose_rounding(
        right.kind,
        host(),
        transposed=right.transposed,
        streamed_rows=streamed_rows,
        reduced=reduced,
    )
    is_narrow = rounding == SHORTS and columns < _COLUMNS_WORTH_ROUNDING_FOR
    if not rounding or is_narrow or not is_dense(x) or x.shape[1] % RUN:
        return Left(x)
    step, rounded = launch_rounding(x, rounding, right.kind)
    return Left(rounded, rounding, step)
