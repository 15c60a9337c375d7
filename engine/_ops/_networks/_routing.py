"""Choosing each token's experts, and adding up their answers."""

from typing import Any

import numpy as np

from ..._core import (
    INT64,
    DType,
    Op,
    Shape,
    Tensor,
    apply,
    no_gradient,
    register_op,
    require_float,
    sharpen,
    widen,
)
from .._arrays import expand_dims, take_along_axis
from .._formulas import formula_op, given_inputs
from ._softmax import softmax


def _top_k(x: np.ndarray, *, k: int) -> np.ndarray:
    """Ties go to the lower index. NaN counts as infinity, so that it reaches the result."""
    return np.argsort(np.where(np.isnan(x), -np.inf, -widen(x)), kind="stable")[..., :k]


def _top_k_shape(x: Shape, *, k: int) -> Shape:
    if not x or not 1 <= k <= (x[-1] or 0):
        raise ValueError(f"it cannot choose {k} along the last axis")
    return *x[:-1], k


def _top_k_dtype(x: DType, **_: Any) -> DType:
    require_float(x)
    return INT64


TOP_K = register_op(Op("top_k", _top_k, _top_k_shape, _top_k_dtype, no_gradient, ("x",)))


def _shares(logits: Tensor, choices: Tensor, *, normalize: bool) -> Tensor:
    if normalize:
        return softmax(take_along_axis(logits, choices))
    return take_along_axis(softmax(logits), choices)


def _shares_shape(logits: Shape, choices: Shape, **_: Any) -> Shape:
    if not logits or not choices:
        raise ValueError("the logits and the choices need an axis of experts")
    return *sharpen(logits[:-1], choices[:-1]), choices[-1]


ROUTE_SHARES = formula_op("route_shares", _shares, shape=_shares_shape)


def route(logits: Tensor, k: int, *, normalize: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` experts with the largest logits, best first, and their shares of the result.

    The shares are a softmax over those experts if `normalize`, and otherwise over all.
    """
    choices = apply(TOP_K, logits, k=int(k))
    return choices, apply(ROUTE_SHARES, logits, choices, normalize=bool(normalize))


def _mix(answers: Tensor, shares: Tensor, addend: Tensor | None = None, *, scale: float) -> Tensor:
    mixed = (answers * expand_dims(shares, -1)).sum(-2) * scale
    return mixed if addend is None else mixed + addend


def _mix_shape(answers: Shape, shares: Shape, addend: Shape | None = None, **_: Any) -> Shape:
    if not shares:
        raise ValueError("the shares need an axis of experts")
    return sharpen((*sharpen(answers[:-1], shares)[:-1], answers[-1]), addend)


MIX_EXPERTS = formula_op("mix_experts", _mix, shape=_mix_shape)


def mix_experts(
    answers: Tensor, shares: Tensor, *, addend: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """`addend` plus `scale` times the sum of [..., k, width], weighted by [..., k]."""
    return apply(MIX_EXPERTS, *given_inputs(answers, shares, addend), scale=float(scale))
