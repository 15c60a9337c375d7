"""One AdamW step on one tensor as a single op, so that a GPU passes over its memory once."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from .. import _ops
from .._dispatch import apply
from .._dtypes import DType, accumulator, require_float
from .._errors import DTypeError
from .._op import Op, register_op
from .._shapes import Shape, sharpen
from .._tensor import Tensor
from ._layers_fusing import _evaluate, _pull_back


def _formula(
    parameter: Tensor,
    gradient: Tensor,
    mean: Tensor,
    variance: Tensor,
    factors: Tensor,
    *,
    betas: Sequence[float],
    eps: float,
) -> list[Tensor]:
    (first, second), (decay, step_size, correction) = betas, factors
    mean = mean * first + gradient * (1 - first)
    variance = variance * second + gradient * gradient * (1 - second)
    change = mean * step_size / (_ops.sqrt(variance) * correction + eps)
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
        partial(_evaluate, _formula),
        _shapes,
        _dtypes,
        partial(_pull_back, _formula),
        inputs=("parameter", "gradient", "mean", "variance", "factors"),
        outputs=("parameter", "mean", "variance"),
        multiple=True,
    )
)


def adamw_step(*operands: Tensor, betas: Sequence[float], eps: float) -> list[Tensor]:
    """The new parameter, mean and variance. `factors` is [decay, step size, correction]."""
    return apply(ADAMW_STEP, *operands, betas=tuple(map(float, betas)), eps=float(eps))
