"""Activation functions."""

import math
from typing import Any

from ..._core import Shape, Tensor, apply, as_tensor, sharpen
from .._elementwise import clip, erf, expm1, minimum, sigmoid, where
from .._formulas import attrs_if_set, formula_op, given_inputs

GELU_CUBIC = 0.044715
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_SIGMOID_SCALE = 1.702


_GATES = {  # an activation is x times its gate
    "silu": sigmoid,
    "gelu": lambda x: (1 + erf(x * math.sqrt(0.5))) * 0.5,
    "gelu_tanh": lambda x: sigmoid((x + x * x * x * GELU_CUBIC) * (2 * GELU_SCALE)),
    "gelu_sigmoid": lambda x: sigmoid(x * GELU_SIGMOID_SCALE),
    "relu": lambda x: (x > 0).astype(x.dtype),
}


def _activate(x: Tensor, factor: Tensor | None = None, *, kind: str) -> Tensor:
    activated = x * _GATES[kind](x)
    return activated if factor is None else activated * factor


def _activate_shape(x: Shape, factor: Shape | None = None, *, kind: str) -> Shape:
    if kind not in _GATES:
        raise ValueError(f"the activation is {kind!r}; use one of {', '.join(_GATES)}")
    return sharpen(x, factor)


ACTIVATE = formula_op("activate", _activate, shape=_activate_shape, fused_gradients=[0, 1])


def activate(x: Tensor, kind: str, *, times: Tensor | None = None) -> Tensor:
    """An activation function, multiplied by `times` in a gated layer."""
    return apply(ACTIVATE, *given_inputs(x, times), kind=kind)


def _gated(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    kind: str,
    interleaved: bool = False,
    limit: float = 0.0,
) -> Tensor:
    if up is None:
        x, half = gate, gate.shape[-1] // 2
        gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    if limit:
        gate, up = minimum(gate, limit), clip(up, -limit, limit) + 1
    return _activate(gate, up, kind=kind)


def _gated_shape(x: Shape, up: Shape | None = None, *, kind: str, **_: Any) -> Shape:
    if x and up is not None:
        return _activate_shape(x, up, kind=kind)
    if not x or x[-1] is None or x[-1] % 2:
        raise ValueError("the last axis must hold as many gates as other values")
    return _activate_shape((*x[:-1], x[-1] // 2), kind=kind)


GATED = formula_op("gated", _gated, shape=_gated_shape)


def gated(
    x: Tensor,
    kind: str,
    *,
    up: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
) -> Tensor:
    """The activation of the last axis's first half, times its second half; or of `x`, times `up`.

    If `interleaved` the halves alternate. With a `limit`, as in gpt_oss, the first is kept below
    it, and the second is kept within it and then raised by 1.
    """
    attrs = attrs_if_set(interleaved=interleaved, limit=float(limit or 0))
    return apply(GATED, *given_inputs(x, up), kind=kind, **attrs)


def silu(x: Tensor) -> Tensor:
    """x times its sigmoid."""
    return activate(x, "silu")


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution's CDF at x, or GPT-2's tanh approximation of that."""
    return activate(x, "gelu_tanh" if approximate else "gelu")


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_tensor(x)
    return where(x > 0, x, x * negative_slope)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_tensor(x)
    positive = x > 0
    return where(positive, x, expm1(where(positive, 0, x)) * alpha)
