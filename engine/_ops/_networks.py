"""Small layers that are written wholly in other ops."""

from typing import Any

from .._tensor import Tensor, as_tensor
from ._logic import where
from ._math import expm1, rsqrt
from ._reductions import mean, var
from ._views import expand_dims


def bias_add(x: Any, bias: Any) -> Tensor:
    """`x` plus a vector along its last axis."""
    x, bias = as_tensor(x), as_tensor(bias)
    if not x.ndim or bias.ndim != 1 or len({x.shape[-1], bias.shape[0]} - {None}) > 1:
        raise ValueError(f"the bias {bias.spec} is not a vector as long as the rows of {x.spec}")
    return x + bias


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_tensor(x)
    return where(x > 0, x, x * negative_slope)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_tensor(x)
    positive = x > 0
    return where(positive, x, expm1(where(positive, 0, x)) * alpha)


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    statistics: tuple[Any, Any] | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of `x` [batch, channels, ...].

    It uses the batch's own mean and variance, or the (mean, variance) given as `statistics`.
    """
    x = as_tensor(x)
    others = [0, *range(2, x.ndim)]
    centre, variance = statistics or (mean(x, others), var(x, others))
    result = (x - expand_dims(centre, others)) * rsqrt(expand_dims(variance, others) + eps)
    if weight is not None:
        result = result * expand_dims(weight, others)
    return result if bias is None else result + expand_dims(bias, others)
