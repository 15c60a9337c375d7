"""Variables: values that a session keeps from one run to the next."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from .._core import (
    CPU,
    Array,
    DType,
    DTypeError,
    Op,
    Shape,
    Tensor,
    TensorSpec,
    apply,
    as_dtype,
    as_shape,
    as_tensor,
    copy_array,
    no_gradient,
    register_op,
    sharpen,
)
from ._node import Symbol

HANDLE = TensorSpec(np.dtype(object), ())


class _Cell:
    def __init__(self, name: str) -> None:
        self.name = name
        self.value: tuple[Array, str] | None = None  # with its device


def new_handle(name: str) -> np.ndarray:
    """What a session feeds for a variable's handle."""
    return np.array(_Cell(name), object)


def _outside_a_session(**_: Any) -> NoReturn:
    raise ValueError("a variable has a value only in a Session")


def _read(handle: np.ndarray, *, device: str = CPU, **_: Any) -> Array:
    cell = handle.item()
    if cell.value is None:
        raise RuntimeError(f"variable {cell.name} has no value in this session; assign it first")
    array, origin = cell.value
    return copy_array(array, origin, device)


def _assign(handle: np.ndarray, value: Array, *, device: str = CPU, **_: Any) -> Array:
    handle.item().value = copy_array(value, device, device), device
    return value


def _assigned_dtype(_: DType, value: DType, *, dtype: DType, shape: Shape | None) -> DType:
    if value != dtype:
        raise DTypeError(f"the variable holds {dtype}, not {value}")
    return dtype


VARIABLE = register_op(
    Op("variable", _outside_a_session, lambda **_: (), lambda **_: HANDLE.dtype, no_gradient, ())
)
READ = register_op(
    Op(
        "read_variable",
        _read,
        shape=lambda _, *, dtype, shape: shape,
        dtype=lambda _, *, dtype, shape: dtype,
        gradient=no_gradient,
        inputs=("handle",),
        stateful=True,
        any_device=True,
    )
)
ASSIGN = register_op(
    Op(
        "assign_variable",
        _assign,
        shape=lambda _, value, *, dtype, shape: sharpen(value, shape),
        dtype=_assigned_dtype,
        gradient=lambda call, upstream: [None, upstream],
        inputs=("handle", "value"),
        stateful=True,
        any_rank=True,
        any_device=True,
    )
)


class Variable:
    """A variable's handle, with the dtype and shape of its value.

    Make one with `Graph.variable`, or wrap the handle of a loaded graph: `Variable(graph["v:0"])`.
    """

    def __init__(self, handle: Symbol) -> None:
        if handle.node.op is not VARIABLE:
            raise ValueError(f"{handle.name} is not a variable's handle")
        self.handle = handle

    @property
    def dtype(self) -> DType:
        return self.handle.node.attrs["dtype"]

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if self.handle.consumers and as_dtype(dtype) != self.dtype:
            raise ValueError(f"{self.handle.node.name} is already used as {self.dtype}")
        self.handle.node.attrs = {**self.handle.node.attrs, "dtype": as_dtype(dtype)}

    @property
    def shape(self) -> Shape | None:
        """None if even the rank is unknown. Setting it can only add to what is known."""
        return self.handle.node.attrs["shape"]

    @shape.setter
    def shape(self, shape: Sequence[int | None] | None) -> None:
        given = None if shape is None else as_shape(shape, open_sizes=True)
        self.handle.node.attrs = {**self.handle.node.attrs, "shape": sharpen(self.shape, given)}

    def read(self) -> Tensor:
        """The value at the time this op runs. Gradients can be taken with respect to it."""
        return apply(READ, self.handle, **self.handle.node.attrs)

    def assign(self, value: Any) -> Tensor:
        """An op that stores `value`, and gives it. It runs only if a fetch depends on it."""
        return apply(ASSIGN, self.handle, as_tensor(value, self.dtype), **self.handle.node.attrs)

    def __repr__(self) -> str:
        return f"<Variable {self.handle.node.name} {TensorSpec(self.dtype, self.shape)}>"
