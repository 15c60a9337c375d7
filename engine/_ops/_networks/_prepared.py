"""Products with a matrix that was laid out for them once, which suits a small model's many rows."""

from typing import Any, NamedTuple

import numpy as np

from ..._core import FLOAT32, Op, Shape, Tensor, apply, sharpen
from .._formulas import given_inputs
from ._activations import ACTIVATE


class PreparedMatrix(NamedTuple):
    """The weight is cut into panels of a few outputs, each stored one input after another.

    If it is rounded, a panel's elements are words of four int8 levels, and each output has a
    scale. The sum of its levels then makes up for the input's zero.
    """

    panels: np.ndarray  # [panels, inputs or words, outputs in a panel]
    bias: np.ndarray  # this and the next two have an element for each output of each panel
    scales: np.ndarray | None
    sums: np.ndarray | None
    inputs: int
    outputs: int


def _shape(x: Shape, addend: Shape | None = None, *, matrix: PreparedMatrix, **_: Any) -> Shape:
    rows, _inputs = sharpen(x, (None, matrix.inputs))
    return sharpen((rows, matrix.outputs), addend)


def _reference(
    x: np.ndarray, *addend: np.ndarray, matrix: PreparedMatrix, activation: str | None
) -> np.ndarray:
    """It leaves `x` unrounded."""
    weight = np.concatenate(matrix.panels, axis=1).T
    if matrix.scales is not None:
        weight = np.ascontiguousarray(weight).view(np.int8) * matrix.scales[:, None]
    result = sum(addend, (x @ weight[:, : matrix.inputs].T + matrix.bias)[:, : matrix.outputs])
    return ACTIVATE.reference(result, kind=activation) if activation else result


# Not registered, since a graph that holds the matrix could not be saved.
PREPARED_LINEAR = Op("prepared_linear", _reference, _shape, lambda *_, **__: FLOAT32)


def prepared_linear(
    x: Tensor, matrix: PreparedMatrix, *, addend: Tensor | None, activation: str | None
) -> Tensor:
    """`activation(x @ weight.T + bias + addend)` on the CPU. Each row's result is its own."""
    return apply(PREPARED_LINEAR, *given_inputs(x, addend), matrix=matrix, activation=activation)
