"""Elementwise arithmetic on two or more tensors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..._core import (
    FLOAT64,
    Call,
    DType,
    Op,
    Tensor,
    apply,
    is_float,
    register_op,
    require_float,
    require_same,
    sharpen,
    widen,
)
from ._defining import astype, binary, elementwise_op, promoted, require_number
from ._logic import where
from ._math import exp, log

_Partial = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (upstream, x, y, result)


def _op(
    name: str,
    ufunc: np.ufunc,
    by_x: _Partial,
    by_y: _Partial,
    dtype: Callable[..., DType] = require_same,
) -> Op:
    def gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
        x, y = call.inputs
        return [
            rule(upstream, x, y, call.outputs[0]) if needed else None
            for rule, needed in zip((by_x, by_y), call.needs, strict=True)
        ]

    return elementwise_op(name, ufunc, gradient, dtype=dtype, inputs=("x", "y"))


def _as_quotient(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else astype(x, FLOAT64)


def _winner_share(upstream: Tensor, wins: Tensor, ties: Tensor) -> Tensor:
    return where(ties, upstream * 0.5, where(wins, upstream, 0))


def _power_by_base(upstream: Tensor, x: Tensor, y: Tensor, _: Tensor) -> Tensor:
    # 0 ** 0 is constant in x, but the general formula would give 0 * inf there.
    return upstream * y * where((x == 0) & (y == 0), 1, x) ** (y - 1)


def _power_by_exponent(upstream: Tensor, x: Tensor, _: Tensor, result: Tensor) -> Tensor:
    return upstream * result * log(where(x == 0, 1, x))


add = binary(_op("add", np.add, lambda g, x, y, z: g, lambda g, x, y, z: g), "x + y.")
subtract = binary(
    _op("subtract", np.subtract, lambda g, x, y, z: g, lambda g, x, y, z: -g, require_number),
    "x - y.",
)
multiply = binary(
    _op("multiply", np.multiply, lambda g, x, y, z: g * y, lambda g, x, y, z: g * x), "x * y."
)
divide = binary(
    _op(
        "divide", np.divide, lambda g, x, y, z: g / y, lambda g, x, y, z: -g * z / y, require_float
    ),
    "x / y.",
    _as_quotient,
)
floor_divide = binary(
    _op(
        "floor_divide",
        np.floor_divide,
        lambda g, x, y, z: g * 0,
        lambda g, x, y, z: g * 0,
        require_number,
    ),
    "x // y.",
)
remainder = binary(
    _op(
        "remainder",
        np.remainder,
        lambda g, x, y, z: g,
        lambda g, x, y, z: -g * (x // y),
        require_number,
    ),
    "x % y, with the sign of y.",
)
_power = binary(_op("power", np.power, _power_by_base, _power_by_exponent, require_number), "")
maximum = binary(
    _op(
        "maximum",
        np.maximum,
        lambda g, x, y, z: _winner_share(g, x > y, x == y),
        lambda g, x, y, z: _winner_share(g, y > x, x == y),
    ),
    "The larger of x and y. At a tie each gets half of the gradient.",
)
minimum = binary(
    _op(
        "minimum",
        np.minimum,
        lambda g, x, y, z: _winner_share(g, x < y, x == y),
        lambda g, x, y, z: _winner_share(g, y < x, x == y),
    ),
    "The smaller of x and y. At a tie each gets half of the gradient.",
)
logaddexp = binary(
    _op(
        "logaddexp",
        np.logaddexp,
        lambda g, x, y, z: g * exp(x - z),
        lambda g, x, y, z: g * exp(y - z),
        require_float,
    ),
    "log(exp(x) + exp(y)), without overflow.",
    _as_quotient,
)
arctan2 = binary(
    _op(
        "arctan2",
        np.arctan2,
        lambda g, x, y, z: g * y / (x * x + y * y),
        lambda g, x, y, z: -g * x / (x * x + y * y),
        require_float,
    ),
    "The angle whose tangent is the first argument over the second.",
    _as_quotient,
)


def power(x: Any, y: Any) -> Tensor:
    """x ** y."""
    if type(y) in (int, float) and y == 2:
        x = promoted(x, y)[0]
        return x * x
    return _power(x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x` limited to [min, max]. The gradient passes on the bounds themselves."""
    (x,) = promoted(x)
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


ADD_N = register_op(
    Op(
        "add_n",
        lambda *terms: reduce(np.add, map(widen, terms)),
        shape=lambda *shapes: reduce(sharpen, shapes),
        dtype=require_number,
        gradient=lambda call, upstream: [upstream] * len(call.inputs),
        outputs=("sum",),
        any_rank=True,
    )
)


def add_n(*terms: Any | Sequence[Tensor]) -> Tensor:
    """The sum of tensors of one shape, given as arguments or as one list."""
    if len(terms) == 1 and isinstance(terms[0], list | tuple):
        terms = tuple(terms[0])
    if not terms:
        raise ValueError("add_n needs at least one tensor")
    return apply(ADD_N, *promoted(*terms))
