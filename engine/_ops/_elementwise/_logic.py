"""Comparisons, boolean and bitwise ops, and selection."""

from typing import Any

import numpy as np

from ..._core import BOOL, Call, DType, DTypeError, Tensor, apply, require_same
from ._defining import Binary, astype, binary, elementwise_op, promoted, unary


def _to_bool(*dtypes: DType) -> DType:
    require_same(*dtypes)
    return BOOL


def _require_bits(*dtypes: DType) -> DType:
    if (dtype := require_same(*dtypes)).kind not in "biu":
        raise DTypeError(f"needs booleans or integers, not {dtype}")
    return dtype


def _predicate(ufunc: np.ufunc, doc: str) -> Binary:
    return binary(elementwise_op(ufunc.__name__, ufunc, dtype=_to_bool, inputs=("x", "y")), doc)


def _bitwise(ufunc: np.ufunc, doc: str) -> Binary:
    op = elementwise_op(ufunc.__name__, ufunc, dtype=_require_bits, inputs=("x", "y"))
    return binary(op, doc)


equal = _predicate(np.equal, "x == y.")
not_equal = _predicate(np.not_equal, "x != y.")
less = _predicate(np.less, "x < y.")
less_equal = _predicate(np.less_equal, "x <= y.")
greater = _predicate(np.greater, "x > y.")
greater_equal = _predicate(np.greater_equal, "x >= y.")
logical_and = _predicate(np.logical_and, "Whether both are true.")
logical_or = _predicate(np.logical_or, "Whether either is true.")
logical_xor = _predicate(np.logical_xor, "Whether exactly one is true.")
logical_not = unary(elementwise_op("logical_not", np.logical_not, dtype=_to_bool), "not x.")
isnan = unary(elementwise_op("isnan", np.isnan, dtype=_to_bool), "Whether x is NaN.")
isinf = unary(elementwise_op("isinf", np.isinf, dtype=_to_bool), "Whether x is infinite.")
isfinite = unary(elementwise_op("isfinite", np.isfinite, dtype=_to_bool), "Whether x is finite.")
bitwise_and = _bitwise(np.bitwise_and, "x & y.")
bitwise_or = _bitwise(np.bitwise_or, "x | y.")
bitwise_xor = _bitwise(np.bitwise_xor, "x ^ y.")
invert = unary(elementwise_op("invert", np.invert, dtype=_require_bits), "~x.")


def _where_dtype(condition: DType, x: DType, y: DType) -> DType:
    if condition != BOOL:
        raise DTypeError(f"the condition must be boolean, not {condition}")
    return require_same(x, y)


def _where_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    condition = call.inputs[0]
    return [
        None,
        where(condition, upstream, 0) if call.needs[1] else None,
        where(condition, 0, upstream) if call.needs[2] else None,
    ]


WHERE = elementwise_op(
    "where", np.where, _where_gradient, dtype=_where_dtype, inputs=("condition", "x", "y")
)


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    return apply(WHERE, astype(condition, BOOL), *promoted(x, y))
