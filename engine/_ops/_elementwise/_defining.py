"""How elementwise ops are defined, and how their arguments are brought to one type."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ..._core import (
    BOOL,
    Arrays,
    DType,
    DTypeError,
    GradientRule,
    Op,
    Step,
    Tensor,
    apply,
    as_dtype,
    as_tensor,
    broadcast_shapes,
    is_float,
    kernel,
    no_gradient,
    promote,
    promote_with_scalar,
    register_op,
    require_same,
    widen,
)

_PYTHON_NUMBERS = (bool, int, float)

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]


def elementwise_op(
    name: str,
    reference: Callable[..., Any],
    gradient: GradientRule = no_gradient,
    *,
    dtype: Callable[..., DType] = require_same,
    inputs: tuple[str, ...] = ("x",),
) -> Op:
    """Register an op that broadcasts. A NumPy ufunc also serves as its CPU kernel."""
    op = Op(
        name,
        lambda *arrays: reference(*map(widen, arrays)),
        shape=broadcast_shapes,
        dtype=dtype,
        gradient=gradient,
        inputs=inputs,
        elementwise=True,
    )
    register_op(op)
    if isinstance(reference, np.ufunc):

        @kernel(op, "cpu")
        def _bind(inputs: Arrays, outputs: Arrays) -> Step | None:
            if is_float(inputs[0].dtype) and inputs[0].itemsize < 4:
                return None
            return partial(reference, *inputs, out=outputs[0])

    return op


def unary(op: Op, doc: str, convert: Unary = as_tensor) -> Unary:
    """The function that calls a one-input op."""

    def function(x: Any) -> Tensor:
        return apply(op, convert(x))

    function.__name__, function.__qualname__, function.__doc__ = op.name, op.name, doc
    return function


def binary(op: Op, doc: str, convert: Unary | None = None) -> Binary:
    """The function that calls a two-input op on promoted arguments."""

    def function(x: Any, y: Any) -> Tensor:
        operands = promoted(x, y)
        return apply(op, *(map(convert, operands) if convert else operands))

    function.__name__, function.__qualname__, function.__doc__ = op.name, op.name, doc
    return function


def require_number(*dtypes: DType, **_: Any) -> DType:
    if (dtype := require_same(*dtypes)) == BOOL:
        raise DTypeError("needs numbers, not booleans; cast them first")
    return dtype


def promoted(*values: Any) -> list[Tensor]:
    """The values as tensors of their common type, by NumPy's rules."""
    items = [v if type(v) in _PYTHON_NUMBERS else as_tensor(v) for v in values]
    dtypes = [item.spec.dtype for item in items if isinstance(item, Tensor)]
    dtype = reduce(promote, dtypes) if dtypes else np.result_type(*items)
    for item in items:
        if not isinstance(item, Tensor):
            dtype = promote_with_scalar(dtype, item)
    return [astype(as_tensor(item, dtype), dtype) for item in items]


def as_float(x: Any) -> Tensor:
    """`x`, with integers and booleans turned into the float type that NumPy would choose."""
    x = as_tensor(x)
    return x if is_float(x.dtype) else astype(x, np.promote_types(x.dtype, np.float16))


CAST = register_op(
    Op(
        "cast",
        lambda x, *, dtype: x.astype(dtype),
        dtype=lambda _, *, dtype: dtype,
        gradient=lambda call, upstream: [astype(upstream, call.inputs[0].dtype)],
        inputs=("x",),
        elementwise=True,
    )
)


@kernel(CAST, "cpu")
def _bind_cast(inputs: Arrays, outputs: Arrays, *, dtype: DType) -> Step:
    return partial(np.copyto, outputs[0], inputs[0], "unsafe")


def astype(x: Any, dtype: Any) -> Tensor:
    """`x` converted to `dtype`."""
    x = as_tensor(x)
    return x if x.spec.dtype == dtype else apply(CAST, x, dtype=as_dtype(dtype))
