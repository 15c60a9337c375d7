"""A layer's matrix product. Weights may be 16-bit or quantized; results are float32 or better."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._core import Call, DType, Op, Shape, Tensor, apply, as_tensor, register_op, sharpen, widen
from .._formulas import attrs_if_set, widest_float
from ._quantized import (
    Block,
    dequantize,
    quantized_rows,
    require_storage,
    scales_of,
    storage_attrs,
    values_shape,
)

_POSSIBLE_EXTRAS = {
    scales + bias + addend + low_rank
    for scales in ((), ("scales",))
    for bias in ((), ("bias",))
    for addend in ((), ("addend",))
    for low_rank in ((), ("narrow", "up"))
}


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
    block: Block = None,
    **_: Any,
) -> Shape:
    if tuple(extras) not in _POSSIBLE_EXTRAS:
        raise ValueError(f"{extras} are not its optional inputs, in their order")
    if encoding and not transposed:
        raise ValueError("a quantized matrix must be [outputs, inputs]")
    named = dict(zip(extras, others, strict=True))
    shape = _product_shape(
        x, values_shape(weight, named.get("scales"), encoding, block), transposed
    )
    sharpen(named.get("bias"), shape[-1:])
    sharpen(named.get("addend"), shape)
    if "narrow" in named:
        sharpen(_product_shape(named["narrow"], named["up"], True), shape)
    return shape


def _linear_dtype(
    *dtypes: DType, extras: Sequence[str], encoding: str | None = None, **_: Any
) -> DType:
    require_storage(encoding, *dtypes[1 : 3 if "scales" in extras else 2])
    return widest_float(*dtypes)


def _linear_reference(
    x: np.ndarray,
    weight: np.ndarray,
    *others: np.ndarray,
    transposed: bool,
    extras: Sequence[str],
    scale: float,
    encoding: str | None = None,
    block: Block = None,
    reduced: bool = False,
) -> np.ndarray:
    named = dict(zip(extras, map(widen, others), strict=True))
    if encoding:
        weight = dequantize(weight, encoding, named.pop("scales", None), block)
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
    reduced: bool = False,
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None, None]
    if needs[0]:
        gradients[0] = linear(
            upstream, weight, transposed=not transposed, scale=scale, reduced=reduced
        )
    if needs[1]:
        rows = -1 if None in x.shape else math.prod(x.shape[:-1])
        given, returned = (each.reshape(rows, each.shape[-1]) for each in (x, upstream))
        left, right = (returned, given) if transposed else (given, returned)
        gradients[1] = linear(left.T, right, transposed=False, scale=scale)
    return gradients


def plain_weight(inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> Tensor:
    """A call's weight, decoded if it is quantized."""
    if not (encoding := attrs.get("encoding")):
        return inputs[1]
    weight, scales = inputs[1], inputs[2] if "scales" in attrs["extras"] else None
    rows = np.arange(len(weight))
    return quantized_rows(weight, rows, encoding, scales=scales, block=attrs.get("block"))


def _linear_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    inputs, needs, attrs = call.inputs, call.needs, call.attrs
    x, weight = inputs[0], plain_weight(inputs, attrs) if needs[0] else inputs[1]
    options = attrs["transposed"], attrs["scale"], attrs.get("reduced", False)
    gradients = _product_gradients(x, weight, upstream, needs, *options)
    for index, name in enumerate(attrs["extras"], 2):
        if name == "scales":
            gradients.append(None)
        elif name == "bias":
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
    `reduced` lets a kernel round the operands to 16 bits, or `x` to 8 for a quantized weight.
    """
    options = {"addend": addend, "scale": scale, "low_rank": low_rank, "reduced": reduced}
    inputs, attrs = linear_call(x, weight, bias, transposed=transposed, **options)
    return apply(LINEAR, *inputs, **attrs)


def linear_call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    transposed: bool,
    addend: Tensor | None,
    scale: float,
    reduced: bool,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> tuple[list[Tensor], dict[str, Any]]:
    """The op's inputs and attributes."""
    narrow, up = low_rank or (None, None)
    named = {
        "scales": scales_of(weight),
        "bias": bias,
        "addend": addend,
        "narrow": narrow,
        "up": up,
    }
    extras = {name: each for name, each in named.items() if each is not None}
    attrs = {"transposed": transposed, "extras": tuple(extras), "scale": float(scale)}
    attrs |= storage_attrs(weight) | attrs_if_set(reduced=reduced)
    return [x, weight, *extras.values()], attrs


def bias_add(x: Any, bias: Any) -> Tensor:
    """`x` plus a vector along its last axis."""
    x, bias = as_tensor(x), as_tensor(bias)
    if not x.ndim or bias.ndim != 1 or len({x.shape[-1], bias.shape[0]} - {None}) > 1:
        raise ValueError(f"the bias {bias.spec} is not a vector as long as the rows of {x.spec}")
    return x + bias
