"""Tensors: what all kinds share, arrays on a device, and weights that are loaded on use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ._backend import Array
from ._devices import CPU, backend_of, from_host, resolve_device, to_host
from ._dtypes import DType, as_dtype
from ._shapes import Shape, TensorSpec, as_shape, is_static


class Tensor:
    """An n-dimensional value on a device, with NumPy's operators. Make one with `tensor`.

    Every tensor knows its dtype and shape. Its values may exist already, be loaded when an op
    reads them (a `Weight`), or exist only while a graph runs (a `Symbol`).
    """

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

    def numpy(self) -> np.ndarray:
        """The values: this tensor's own memory or, from an accelerator, a copy."""
        raise NotImplementedError

    def _storage(self) -> Array:
        """The values as the device's backend holds them."""
        return self.numpy()

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    flatten = ravel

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

    def __pos__(self) -> Tensor:
        return self

    # The rest are ops, which are written in terms of Tensor. `_ops/_operators.py` binds them.

    def to(self, device: str) -> Tensor:
        """This tensor if it is on `device`, or else a copy there. Gradients flow back."""
        raise NotImplementedError

    def _beside(self, value: Tensor) -> Tensor:
        """`value`, brought to this tensor's device if it is on the CPU."""
        raise NotImplementedError

    @staticmethod
    def _stack(items: Any) -> Tensor: ...
    @property
    def T(self) -> Tensor: ...
    @property
    def mT(self) -> Tensor: ...
    def astype(self, dtype: Any) -> Tensor: ...
    def reshape(self, *shape: Any) -> Tensor: ...
    def transpose(self, *axes: Any) -> Tensor: ...
    def sum(self, *arguments: Any, **options: Any) -> Tensor: ...
    def prod(self, *arguments: Any, **options: Any) -> Tensor: ...
    def cumsum(self, *arguments: Any, **options: Any) -> Tensor: ...
    def mean(self, *arguments: Any, **options: Any) -> Tensor: ...
    def var(self, *arguments: Any, **options: Any) -> Tensor: ...
    def std(self, *arguments: Any, **options: Any) -> Tensor: ...
    def max(self, *arguments: Any, **options: Any) -> Tensor: ...
    def min(self, *arguments: Any, **options: Any) -> Tensor: ...
    def clip(self, *arguments: Any, **options: Any) -> Tensor: ...
    def any(self, *arguments: Any, **options: Any) -> Tensor: ...
    def all(self, *arguments: Any, **options: Any) -> Tensor: ...
    def dot(self, *arguments: Any, **options: Any) -> Tensor: ...
    def argmax(self, *arguments: Any, **options: Any) -> Tensor: ...
    def argmin(self, *arguments: Any, **options: Any) -> Tensor: ...
    def squeeze(self, *arguments: Any, **options: Any) -> Tensor: ...
    def swapaxes(self, *arguments: Any, **options: Any) -> Tensor: ...
    def __contains__(self, value: Any) -> bool: ...
    def __getitem__(self, key: Any) -> Tensor: ...
    def __neg__(self) -> Tensor: ...
    def __abs__(self) -> Tensor: ...
    def __invert__(self) -> Tensor: ...
    def __add__(self, other: Any) -> Tensor: ...
    def __radd__(self, other: Any) -> Tensor: ...
    def __sub__(self, other: Any) -> Tensor: ...
    def __rsub__(self, other: Any) -> Tensor: ...
    def __mul__(self, other: Any) -> Tensor: ...
    def __rmul__(self, other: Any) -> Tensor: ...
    def __truediv__(self, other: Any) -> Tensor: ...
    def __rtruediv__(self, other: Any) -> Tensor: ...
    def __floordiv__(self, other: Any) -> Tensor: ...
    def __rfloordiv__(self, other: Any) -> Tensor: ...
    def __mod__(self, other: Any) -> Tensor: ...
    def __rmod__(self, other: Any) -> Tensor: ...
    def __pow__(self, other: Any) -> Tensor: ...
    def __rpow__(self, other: Any) -> Tensor: ...
    def __matmul__(self, other: Any) -> Tensor: ...
    def __rmatmul__(self, other: Any) -> Tensor: ...
    def __and__(self, other: Any) -> Tensor: ...
    def __rand__(self, other: Any) -> Tensor: ...
    def __or__(self, other: Any) -> Tensor: ...
    def __ror__(self, other: Any) -> Tensor: ...
    def __xor__(self, other: Any) -> Tensor: ...
    def __rxor__(self, other: Any) -> Tensor: ...
    def __lt__(self, other: Any) -> Tensor: ...
    def __le__(self, other: Any) -> Tensor: ...
    def __gt__(self, other: Any) -> Tensor: ...
    def __ge__(self, other: Any) -> Tensor: ...
    def __eq__(self, other: Any) -> Any: ...  # Any, since object's own give a bool
    def __ne__(self, other: Any) -> Any: ...

    __hash__ = object.__hash__


class GraphTensor(Tensor):
    """What marks a `Symbol`, for the modules that graphs are built on."""

    __slots__ = ()

    @property
    def graph(self) -> Any:
        raise NotImplementedError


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
        return tensor(Tensor._stack(array), device, dtype=dtype)
    device = CPU if device is None else resolve_device(device)
    return EagerTensor(from_host(as_array(array, dtype), device), device)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """An op's argument as a tensor. `dtype` applies only to what is not a tensor yet."""
    if isinstance(value, Tensor):
        return value
    if _holds_tensors(value):
        return Tensor._stack(value)  # np.asarray would cut them off from their gradients
    return Literal(as_array(value, dtype))


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(
        isinstance(item, Tensor) or _holds_tensors(item) for item in value
    )
