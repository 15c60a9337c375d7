"""Normalizing by rows, as transformers do, or by channels."""

from typing import Any

from ..._core import Shape, Tensor, apply, as_tensor, is_compatible
from .._arrays import expand_dims, mean, var
from .._elementwise import rsqrt, sqrt
from .._formulas import formula_op, given_inputs


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, centered: bool, epsilon: float
) -> Tensor:
    if centered:
        x = x - x.mean(-1, keepdims=True)
    scaled = x / sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight
    return scaled if bias is None else scaled + bias


def _normalize_shape(x: Shape, *parameters: Shape, **_: Any) -> Shape:
    if not 1 <= len(parameters) <= 2:
        raise ValueError("it takes a weight, and a bias or none")
    if not x or not all(is_compatible(each, x[-1:]) for each in parameters):
        raise ValueError("the weight and bias must be vectors as long as the input's last axis")
    return x


NORMALIZE = formula_op("normalize", _normalize, shape=_normalize_shape, fused_gradients=[0])


def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """Divides the last axis by its root mean square, and multiplies it by `weight`."""
    return apply(NORMALIZE, x, weight, centered=False, epsilon=float(epsilon))


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    """Gives the last axis mean 0 and variance 1, then applies `weight` and `bias`."""
    return apply(NORMALIZE, *given_inputs(x, weight, bias), centered=True, epsilon=float(epsilon))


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
