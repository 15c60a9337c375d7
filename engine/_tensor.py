"""Tensors: arrays on a device, reloadable weights, and the operators that all tensors share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _ops
from ._backend import Array
from ._devices import CPU, backend_of, from_host, resolve_device, to_host
from ._dtypes import DType, as_dtype
from ._shapes import Shape, TensorSpec, as_shape, is_static


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    # Looked up on use, because the ops are themselves written in terms of Tensor.
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented
        function = getattr(_ops, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return getattr(_ops, name)(self, *arguments, **options)

    method.__name__, method.__doc__ = name, f"`mp.{name}` of this tensor."
    return method


class Tensor:
    """An n-dimensional value with NumPy's operators. Make one with `tensor`."""

    __slots__ = ("__weakref__", "device", "spec")
    __array_ufunc__ = None  # so that `array + tensor` comes to our reflected operator

    spec: TensorSpec
    device: str

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        if self.spec.shape is None:
            raise ValueError(f"the rank of {self!r} is unknown; give it one with set_shape")
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        if not is_static(self.spec.shape):
            raise ValueError(f"the size of {self!r} is unknown until the graph runs")
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        return _ops.transpose(self)

    @property
    def mT(self) -> Tensor:
        return _ops.swapaxes(self, -1, -2)

    def numpy(self) -> np.ndarray:
        """The values: this tensor's own memory or, from an accelerator, a copy."""
        raise NotImplementedError

    def _storage(self) -> Array:
        """The values as the device's backend holds them."""
        return self.numpy()

    def _beside(self, value: Tensor) -> Tensor:
        """`value`, brought to this tensor's device if it is on the CPU."""
        if value.device != CPU or self.device == CPU:
            return value
        from ._dispatch import move

        return move(value, self.device, beside=self)

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to(self, device: str) -> Tensor:
        """This tensor if it is on `device`, or else a copy there. Gradients flow back."""
        from ._dispatch import move

        device = resolve_device(device)
        return self if device == self.device else move(self, device)

    def astype(self, dtype: Any) -> Tensor:
        return _ops.astype(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return _ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _ops.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    flatten = ravel
    sum, prod, cumsum = _method("sum"), _method("prod"), _method("cumsum")
    mean, var, std = _method("mean"), _method("var"), _method("std")
    max, min, clip = _method("max"), _method("min"), _method("clip")
    any, all, dot = _method("any"), _method("all"), _method("dot")
    argmax, argmin = _method("argmax"), _method("argmin")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        array = self._storage()
        return backend_of(self.device).export_dlpack(array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return backend_of(self.device).dlpack_device

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __index__(self) -> int:
        return self.numpy().__index__()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else str(self)

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"a tensor of {self.spec} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(_ops.any(self == value))

    def __getitem__(self, key: Any) -> Tensor:
        return _ops.getitem(self, key)

    def __neg__(self) -> Tensor:
        return _ops.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return _ops.abs(self)

    def __invert__(self) -> Tensor:
        return _ops.invert(self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")  # Any, since object's own give a bool
    __ne__: Any = _operator("not_equal")
    __hash__ = object.__hash__


class EagerTensor(Tensor):
    """A tensor whose values exist now."""

    __slots__ = ("array",)

    def __init__(self, array: Array, device: str = "") -> None:
        self.array = array
        self.spec = tuple.__new__(TensorSpec, (array.dtype, array.shape))  # at half the cost
        self.device = device or getattr(array, "device", CPU)  # NumPy's arrays say "cpu" too

    def numpy(self) -> np.ndarray:
        return to_host(self.array, self.device)

    def _storage(self) -> Array:
        return self.array

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="tensor(")
        place = "" if self.device == CPU else f", device={self.device!r}"
        return f"tensor({values}, dtype={self.dtype}{place})"


class Literal(EagerTensor):
    """A number or array written straight into an expression: in a graph, a constant."""

    __slots__ = ()


class Weight(Tensor):
    """A tensor whose array is fetched by `load` when an op is about to read it.

    The engine never copies or keeps the array, except that a plan stays bound to the array of a
    `resident` weight. Any other is loaded again for each op and let go afterwards. For an
    accelerator, a NumPy array is sent there: once if `resident`, and else at each load.
    """

    __slots__ = ("_load", "_uploaded", "name", "resident")

    def __init__(
        self,
        load: Callable[[], Array],
        *,
        dtype: Any,
        shape: Sequence[int],
        name: str = "weight",
        resident: bool = True,
        device: str = CPU,
    ) -> None:
        self._load = load
        self._uploaded: Array | None = None
        self.spec = TensorSpec(np.dtype(dtype), as_shape(shape))
        self.device = resolve_device(device)
        self.name = name
        self.resident = resident

    def numpy(self) -> np.ndarray:
        array = self._loaded()
        return array if isinstance(array, np.ndarray) else to_host(array, self.device)

    def _storage(self) -> Array:
        if self._uploaded is not None:
            return self._uploaded
        array = self._loaded()
        if not isinstance(array, np.ndarray) or (sent := from_host(array, self.device)) is array:
            return array
        if self.resident:
            self._uploaded = sent
        return sent

    def _loaded(self) -> Array:
        array = self._load()
        if (found := TensorSpec(array.dtype, array.shape)) != self.spec:
            raise ValueError(f"{self.name} was declared as {self.spec} but loaded as {found}")
        return array

    def __repr__(self) -> str:
        return f"<Weight {self.name} {self.spec}>"


def as_array(value: Any, dtype: Any = None) -> np.ndarray:
    array = np.asarray(value, dtype)
    return array.astype(as_dtype(array.dtype), copy=False)


def tensor(array: Any, device: str | None = None, *, dtype: Any = None) -> Tensor:
    """A tensor of `array`'s values. On a CPU, a NumPy array of the right dtype is shared.

    By default a tensor stays on its device, and anything else goes to the CPU.
    """
    if isinstance(array, Tensor) and not isinstance(array, Literal):
        converted = array if dtype is None else array.astype(dtype)
        return converted if device is None else converted.to(device)
    if _holds_tensors(array):
        return tensor(_ops.stack(array), device, dtype=dtype)
    device = CPU if device is None else resolve_device(device)
    return EagerTensor(from_host(as_array(array, dtype), device), device)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """An op's argument as a tensor. `dtype` applies only to what is not a tensor yet."""
    if isinstance(value, Tensor):
        return value
    if _holds_tensors(value):
        return _ops.stack(value)  # np.asarray would cut them off from their gradients
    return Literal(as_array(value, dtype))


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(
        isinstance(item, Tensor) or _holds_tensors(item) for item in value
    )
