"""Ops that make new tensors."""

from functools import partial
from typing import Any

import numpy as np

from ..._core import (
    FLOAT64,
    Arrays,
    Op,
    Shape,
    Step,
    Tensor,
    apply,
    as_dtype,
    as_tensor,
    kernel,
    no_gradient,
    register_op,
)
from .._elementwise import astype, promoted, require_number, where
from ._views import broadcast_like, broadcast_to, expand_dims, extent

COPY = register_op(
    Op("copy", np.copy, gradient=lambda call, upstream: [upstream], inputs=("x",), any_rank=True)
)


@kernel(COPY, "cpu")
def _bind_copy(inputs: Arrays, outputs: Arrays) -> Step:
    return partial(np.copyto, outputs[0], inputs[0])


def copy(x: Any) -> Tensor:
    """`x` in memory of its own, in row-major order."""
    return apply(COPY, x)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """A tensor of one value."""
    value = as_tensor(fill_value, dtype)
    value = value if dtype is None else astype(value, dtype)
    return copy(broadcast_to(value if device is None else value.to(device), shape))


def zeros(shape: Any, dtype: Any = FLOAT64, *, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device=device)


def ones(shape: Any, dtype: Any = FLOAT64, *, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype, device=device)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """One value in the shape of `x`, and by default in its dtype."""
    x = as_tensor(x)
    dtype = x.dtype if dtype is None else dtype
    return copy(broadcast_like(astype(as_tensor(fill_value, dtype), dtype), x))


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros in the shape of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones in the shape of `x`."""
    return full_like(x, 1, dtype)


def _range_shape(*bounds: Shape) -> Shape:
    if any(bounds):
        raise ValueError("start, stop and step must be scalars")
    return (None,)


ARANGE = register_op(
    Op(
        "arange",
        lambda start, stop, step: np.arange(start[()], stop[()], step[()]),
        shape=_range_shape,
        dtype=require_number,
        gradient=no_gradient,
        inputs=("start", "stop", "step"),
    )
)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced values from `start` up to `stop`. In a graph the bounds may be tensors."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return as_tensor(np.arange(*bounds, dtype=dtype))
    values = apply(ARANGE, *promoted(*bounds))
    return values if dtype is None else astype(values, dtype)


def eye(rows: int, columns: int | None = None, k: int = 0, dtype: Any = FLOAT64) -> Tensor:
    """A matrix with ones on its k-th diagonal."""
    return as_tensor(np.eye(rows, columns, k, as_dtype(dtype)))


def _diagonal_numbers(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"a triangle needs a matrix, not {x.spec}")
    return arange(extent(x, [-1])) - expand_dims(arange(extent(x, [-2])), 1)


def tril(x: Any, k: int = 0) -> Tensor:
    """Each matrix with zeros above its k-th diagonal."""
    x = as_tensor(x)
    return where(_diagonal_numbers(x) <= k, x, False)


def triu(x: Any, k: int = 0) -> Tensor:
    """Each matrix with zeros below its k-th diagonal."""
    x = as_tensor(x)
    return where(_diagonal_numbers(x) >= k, x, False)
