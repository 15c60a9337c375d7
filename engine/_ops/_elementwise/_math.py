"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import Tensor, require_float
from ._defining import Unary, as_float, elementwise_op, require_number, unary
from ._logic import where

_Derivative = Callable[[Tensor, Tensor, Tensor], Tensor]  # (upstream, x, result)


def _function(
    name: str,
    reference: Callable[..., Any],
    derivative: _Derivative,
    doc: str,
    *,
    ints: bool = False,
) -> Unary:
    """Unless it keeps `ints`, the function turns them into floats, as NumPy's does."""
    op = elementwise_op(
        name,
        reference,
        lambda call, upstream: [derivative(upstream, call.inputs[0], call.outputs[0])],
        dtype=require_number if ints else require_float,
    )
    return unary(op, doc) if ints else unary(op, doc, as_float)


def _flat(upstream: Tensor, x: Tensor, result: Tensor) -> Tensor:
    return upstream * 0


def _sigmoid(x: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _round(x: np.ndarray) -> np.ndarray:
    return np.round(x)


_erf = np.vectorize(math.erf, otypes=[np.float64])

negative = _function("negative", np.negative, lambda g, x, y: -g, "-x.", ints=True)
abs = _function("abs", np.abs, lambda g, x, y: g * sign(x), "|x|.", ints=True)
square = _function("square", np.square, lambda g, x, y: g * x * 2, "x * x.", ints=True)
sign = _function("sign", np.sign, _flat, "-1, 0 or 1.", ints=True)
floor = _function("floor", np.floor, _flat, "x rounded down.", ints=True)
ceil = _function("ceil", np.ceil, _flat, "x rounded up.", ints=True)
round = _function("round", _round, _flat, "x rounded to the nearest, ties to even.", ints=True)
reciprocal = _function("reciprocal", np.reciprocal, lambda g, x, y: -g * y * y, "1 / x.")
sqrt = _function("sqrt", np.sqrt, lambda g, x, y: g / (y * 2), "The square root.")
rsqrt = _function(
    "rsqrt", lambda x: 1 / np.sqrt(x), lambda g, x, y: g * y * y * y * -0.5, "1 / sqrt(x)."
)
exp = _function("exp", np.exp, lambda g, x, y: g * y, "e ** x.")
expm1 = _function("expm1", np.expm1, lambda g, x, y: g * exp(x), "exp(x) - 1, exact near 0.")
log = _function("log", np.log, lambda g, x, y: g / x, "The natural logarithm.")
log1p = _function("log1p", np.log1p, lambda g, x, y: g / (x + 1), "log(1 + x), exact near 0.")
log2 = _function("log2", np.log2, lambda g, x, y: g / (x * math.log(2)), "The base-2 logarithm.")
log10 = _function(
    "log10", np.log10, lambda g, x, y: g / (x * math.log(10)), "The base-10 logarithm."
)
sin = _function("sin", np.sin, lambda g, x, y: g * cos(x), "The sine.")
cos = _function("cos", np.cos, lambda g, x, y: -g * sin(x), "The cosine.")
tan = _function("tan", np.tan, lambda g, x, y: g * (1 + y * y), "The tangent.")
arcsin = _function("arcsin", np.arcsin, lambda g, x, y: g * rsqrt(1 - x * x), "The inverse sine.")
arccos = _function(
    "arccos", np.arccos, lambda g, x, y: -g * rsqrt(1 - x * x), "The inverse cosine."
)
arctan = _function("arctan", np.arctan, lambda g, x, y: g / (1 + x * x), "The inverse tangent.")
sinh = _function("sinh", np.sinh, lambda g, x, y: g * cosh(x), "The hyperbolic sine.")
cosh = _function("cosh", np.cosh, lambda g, x, y: g * sinh(x), "The hyperbolic cosine.")
tanh = _function("tanh", np.tanh, lambda g, x, y: g * (1 - y * y), "The hyperbolic tangent.")
erf = _function(
    "erf", _erf, lambda g, x, y: g * exp(-x * x) * (2 / math.sqrt(math.pi)), "The error function."
)
sigmoid = _function("sigmoid", _sigmoid, lambda g, x, y: g * y * (1 - y), "1 / (1 + exp(-x)).")
softplus = _function(
    "softplus", lambda x: np.logaddexp(x, 0), lambda g, x, y: g * sigmoid(x), "log(1 + exp(x))."
)
relu = _function(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, x, y: where(y > 0, g, 0),
    "max(x, 0). Its gradient at 0 is 0.",
    ints=True,
)
