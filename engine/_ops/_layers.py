"""The layers of a transformer. Weights may be 16-bit floats; results are float32 or better."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _ops
from .._dispatch import apply
from .._dtypes import DType, widen
from .._op import Call, Op, register_op
from .._shapes import Shape, is_compatible, sharpen
from .._tensor import Tensor
from ._layers_fusing import fused_op, widest_float
from ._layers_quantized import decoded_shape, dequantize, encoding_of, quantized_rows, require_bytes

GELU_CUBIC = 0.044715
GELU_SCALE = math.sqrt(2 / math.pi)


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [each for each in tensors if each is not None]


def _if_set(**attrs: Any) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if value}


def _product_shape(x: Shape, weight: Shape, transposed: bool) -> Shape:
    if not x or len(weight) != 2:
        raise ValueError("needs an input with a feature axis, and a matrix")
    depth, columns = reversed(weight) if transposed else weight
    sharpen(x[-1:], (depth,))
    return (*x[:-1], columns)


def _linear_shape(
    x: Shape,
    weight: Shape,
    *others: Shape,
    transposed: bool,
    extras: Sequence[str],
    encoding: str | None = None,
    **_: Any,
) -> Shape:
    if encoding:
        if not transposed:
            raise ValueError("a quantized matrix must be [outputs, inputs]")
        weight = decoded_shape(weight, encoding)
    shape, named = _product_shape(x, weight, transposed), dict(zip(extras, others, strict=True))
    sharpen(named.get("bias"), shape[-1:])
    sharpen(named.get("addend"), shape)
    if "narrow" in named:
        sharpen(_product_shape(named["narrow"], named["up"], True), shape)
    return shape


def _linear_dtype(*dtypes: DType, encoding: str | None = None, **_: Any) -> DType:
    if encoding:
        require_bytes(dtypes[1])
    return widest_float(*dtypes)


def _linear_reference(
    x: np.ndarray,
    weight: np.ndarray,
    *others: np.ndarray,
    transposed: bool,
    extras: Sequence[str],
    scale: float,
    encoding: str | None = None,
    reduced: bool = False,
) -> np.ndarray:
    if encoding:
        weight = dequantize(weight, encoding)
    named = dict(zip(extras, map(widen, others), strict=True))
    if "narrow" in named:
        named["narrow"] = named["narrow"] @ named.pop("up").T
    return sum(named.values(), widen(x) @ widen(weight.T if transposed else weight) * scale)


def _product_gradients(
    x: Tensor,
    weight: Tensor,
    upstream: Tensor,
    needs: Sequence[bool],
    transposed: bool,
    scale: float,
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None, None]
    if needs[0]:
        gradients[0] = linear(upstream, weight, transposed=not transposed, scale=scale)
    if needs[1]:
        rows = -1 if None in x.shape else math.prod(x.shape[:-1])
        given, returned = (each.reshape(rows, each.shape[-1]) for each in (x, upstream))
        left, right = (returned, given) if transposed else (given, returned)
        gradients[1] = linear(left.T, right, transposed=False, scale=scale)
    return gradients


def _linear_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    inputs, needs, attrs = call.inputs, call.needs, call.attrs
    x, weight = inputs[:2]
    if needs[0] and (encoding := attrs.get("encoding")):
        weight = quantized_rows(weight, np.arange(len(weight)), encoding)
    gradients = _product_gradients(x, weight, upstream, needs, attrs["transposed"], attrs["scale"])
    for index, name in enumerate(attrs["extras"], 2):
        if name == "bias":
            gradients.append(
                upstream.sum(tuple(range(upstream.ndim - 1))) if needs[index] else None
            )
        elif name == "addend":
            gradients.append(upstream)
        elif name == "narrow":
            narrow, up = inputs[index:]
            gradients += _product_gradients(narrow, up, upstream, needs[index:], True, 1.0)
    return gradients


LINEAR = register_op(
    Op("linear", _linear_reference, _linear_shape, _linear_dtype, gradient=_linear_gradient)
)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = True,
    addend: Tensor | None = None,
    scale: float = 1.0,
    low_rank: tuple[Tensor, Tensor] | None = None,
    reduced: bool = False,
) -> Tensor:
    """`scale * x @ weight.T + bias + addend`, or with `weight` itself if not `transposed`.

    `low_rank=(narrow, up)` adds `narrow @ up.T`, which as an addend the tape would have to keep.
    `reduced` lets a kernel round `x` to bfloat16 or int8, if the weight is stored that narrowly.
    """
    narrow, up = low_rank or (None, None)
    named = {"bias": bias, "addend": addend, "narrow": narrow, "up": up}
    extras = {name: each for name, each in named.items() if each is not None}
    attrs = {"transposed": transposed, "extras": tuple(extras), "scale": float(scale)}
    attrs |= _if_set(encoding=encoding_of(weight), reduced=reduced)
    return apply(LINEAR, x, weight, *extras.values(), **attrs)


def _embedding(table: Tensor, ids: Tensor, addend: Tensor | None = None) -> Tensor:
    rows = _ops.take(table, ids, axis=0)
    return rows if addend is None else rows + addend


def _embedding_shape(table: Shape, ids: Shape, addend: Shape | None = None) -> Shape:
    if len(table) != 2:
        raise ValueError("the table must be a matrix")
    return sharpen((*ids, table[1]), addend)


EMBEDDING = fused_op("embedding", _embedding, shape=_embedding_shape)


def embedding(table: Tensor, ids: Tensor, *, addend: Tensor | None = None) -> Tensor:
    """The table's rows. The caller checks the ids: a kernel answers a bad one with NaN."""
    if encoding := encoding_of(table):
        rows = quantized_rows(table, ids, encoding)
        return rows if addend is None else rows + addend
    return apply(EMBEDDING, *_given(table, ids, addend))


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, centered: bool, epsilon: float
) -> Tensor:
    if centered:
        x = x - x.mean(-1, keepdims=True)
    scaled = x / _ops.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight
    return scaled if bias is None else scaled + bias


def _normalize_shape(x: Shape, *parameters: Shape, **_: Any) -> Shape:
    if not x or not all(is_compatible(each, x[-1:]) for each in parameters):
        raise ValueError("the weight and bias must be vectors as long as the input's last axis")
    return x


NORMALIZE = fused_op("normalize", _normalize, shape=_normalize_shape, fused_gradients=[0])


def rms_norm(x: Tensor, weight: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """Divides the last axis by its root mean square, and multiplies it by `weight`."""
    return apply(NORMALIZE, x, weight, centered=False, epsilon=float(epsilon))


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> Tensor:
    """Gives the last axis mean 0 and variance 1, then applies `weight` and `bias`."""
    return apply(NORMALIZE, *_given(x, weight, bias), centered=True, epsilon=float(epsilon))


_GATES = {  # an activation is x times its gate
    "silu": lambda x: _ops.sigmoid(x),
    "gelu": lambda x: (1 + _ops.erf(x * math.sqrt(0.5))) * 0.5,
    "gelu_tanh": lambda x: _ops.sigmoid((x + x * x * x * GELU_CUBIC) * (2 * GELU_SCALE)),
    "relu": lambda x: (x > 0).astype(x.dtype),
}


def _activate(x: Tensor, factor: Tensor | None = None, *, kind: str) -> Tensor:
    activated = x * _GATES[kind](x)
    return activated if factor is None else activated * factor


def _activate_shape(x: Shape, factor: Shape | None = None, *, kind: str) -> Shape:
    if kind not in _GATES:
        raise ValueError(f"the activation is {kind!r}; use one of {', '.join(_GATES)}")
    return sharpen(x, factor)


ACTIVATE = fused_op("activate", _activate, shape=_activate_shape, fused_gradients=[0, 1])


def activate(x: Tensor, kind: str, *, times: Tensor | None = None) -> Tensor:
    """An activation function, multiplied by `times` in a gated layer."""
    return apply(ACTIVATE, *_given(x, times), kind=kind)


def silu(x: Tensor) -> Tensor:
    """x times its sigmoid."""
    return activate(x, "silu")


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """x times the normal distribution's CDF at x, or GPT-2's tanh approximation of that."""
    return activate(x, "gelu_tanh" if approximate else "gelu")


def _rope(x: Tensor, rotation: Tensor, *, interleaved: bool = False) -> Tensor:
    *leading, size = rotation.shape
    heads = x.reshape(*leading, x.shape[-1] // size, size)
    turn = rotation.reshape(*leading, 1, size)
    (a, b), (cos, sin) = ((t[..., : size // 2], t[..., size // 2 :]) for t in (heads, turn))
    if interleaved:
        a, b = heads[..., 0::2], heads[..., 1::2]
    join = _ops.stack if interleaved else _ops.concatenate
    return join([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)


def _rope_shape(x: Shape, rotation: Shape, **_: Any) -> Shape:
    if not x or not rotation or not rotation[-1] or rotation[-1] % 2 or x[-1] % rotation[-1]:
        raise ValueError("the features must be whole heads, of the rotation's even size")
    return (*sharpen(x[:-1], rotation[:-1]), x[-1])


ROPE = fused_op("rope", _rope, shape=_rope_shape, fused_gradients=[0])


def rope(x: Tensor, rotation: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns feature i of each head with feature i + size/2, or 2i with 2i + 1 if `interleaved`.

    `rotation` is cosines, then sines.
    """
    return apply(ROPE, x, rotation, **_if_set(interleaved=interleaved))


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    shifted = logits - _ops.stop_gradient(logits.max(-1, keepdims=True))
    chosen = _ops.take_along_axis(shifted, labels[..., None], axis=-1)[..., 0]
    return _ops.log(_ops.exp(shifted).sum(-1)) - chosen


TOKEN_LOSSES = fused_op(
    "token_losses",
    _token_losses,
    shape=lambda logits, labels: sharpen(logits[:-1], labels),
    fused_gradients=[0],
)


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy that keeps no probabilities, which are as large as the logits.

    The caller checks the labels: a kernel answers a bad one with NaN.
    """
    return apply(TOKEN_LOSSES, logits, labels)
