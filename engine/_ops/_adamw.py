"""One AdamW step on one tensor as a single op, so that a GPU passes over its memory once."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

from .._core import (
    DType,
    DTypeError,
    Op,
    Shape,
    Tensor,
    accumulator,
    apply,
    register_op,
    require_float,
    sharpen,
)
from ._elementwise import sqrt
from ._formulas import evaluate_formula, formula_gradient


def adamw_formula(
    parameter: Tensor,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    factors: Iterable[Tensor],
    *,
    betas: Sequence[float],
    eps: float,
) -> list[Tensor]:
    """The same step as `adamw_step`, in elementwise ops."""
    (first, second), (decay, step_size, correction) = betas, factors
    mean = mean * first + gradient * (1 - first)
    variance = variance * second + gradient * gradient * (1 - second)
    change = mean * step_size / (sqrt(variance) * correction + eps)
    return [parameter * decay - change, mean, variance]


def _shapes(*shapes: Shape, **_: Any) -> list[Any]:
    sharpen(shapes[4], (3,))
    return [reduce(sharpen, shapes[:4])] * 3


def _dtypes(*dtypes: DType, **_: Any) -> list[DType]:
    if accumulator(dtype := require_float(*dtypes)) != dtype:
        raise DTypeError(f"needs float32 or float64, not {dtype}; cast it first")
    return [dtype] * 3


ADAMW_STEP = register_op(
    Op(
        "adamw_step",
        partial(evaluate_formula, adamw_formula),
        _shapes,
        _dtypes,
        partial(formula_gradient, adamw_formula),
        inputs=("parameter", "gradient", "mean", "variance", "factors"),
        outputs=("parameter", "mean", "variance"),
        multiple=True,
    )
)


def adamw_step(*operands: Tensor, betas: Sequence[float], eps: float) -> list[Tensor]:
    """The new parameter, mean and variance. `factors` is [decay, step size, correction]."""
    return apply(ADAMW_STEP, *operands, betas=tuple(map(float, betas)), eps=float(eps))
