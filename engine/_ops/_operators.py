"""Binds the operators and methods that `Tensor` declares to the ops behind them."""

from collections.abc import Callable
from typing import Any

from .._core import CPU, Tensor, bind_methods, resolve_device
from . import _arrays, _elementwise


def _operator(function: Callable[[Any, Any], Tensor], *, reflected: bool = False) -> Any:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _method(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return function(self, *arguments, **options)

    method.__doc__ = f"`mp.{function.__name__}` of this tensor."
    return method


def _to(self: Tensor, device: str) -> Tensor:
    device = resolve_device(device)
    return self if device == self.device else _arrays.move(self, device)


def _beside(self: Tensor, value: Tensor) -> Tensor:
    if value.device != CPU or self.device == CPU:
        return value
    return _arrays.move(value, self.device, beside=self)


def _transpose(self: Tensor, *axes: Any) -> Tensor:
    return _arrays.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)


bind_methods(
    Tensor,
    to=_to,
    _beside=_beside,
    _stack=lambda items: _arrays.stack(items),
    T=lambda self: _arrays.transpose(self),
    mT=lambda self: _arrays.swapaxes(self, -1, -2),
    astype=lambda self, dtype: _elementwise.astype(self, dtype),
    reshape=lambda self, *shape: _arrays.reshape(self, shape[0] if len(shape) == 1 else shape),
    transpose=_transpose,
    sum=_method(_arrays.sum),
    prod=_method(_arrays.prod),
    cumsum=_method(_arrays.cumsum),
    mean=_method(_arrays.mean),
    var=_method(_arrays.var),
    std=_method(_arrays.std),
    max=_method(_arrays.max),
    min=_method(_arrays.min),
    clip=_method(_elementwise.clip),
    any=_method(_arrays.any),
    all=_method(_arrays.all),
    dot=_method(_arrays.dot),
    argmax=_method(_arrays.argmax),
    argmin=_method(_arrays.argmin),
    squeeze=_method(_arrays.squeeze),
    swapaxes=_method(_arrays.swapaxes),
    __contains__=lambda self, value: bool(_arrays.any(self == value)),
    __getitem__=lambda self, key: _arrays.getitem(self, key),
    __neg__=lambda self: _elementwise.negative(self),
    __abs__=lambda self: _elementwise.abs(self),
    __invert__=lambda self: _elementwise.invert(self),
    __add__=_operator(_elementwise.add),
    __radd__=_operator(_elementwise.add, reflected=True),
    __sub__=_operator(_elementwise.subtract),
    __rsub__=_operator(_elementwise.subtract, reflected=True),
    __mul__=_operator(_elementwise.multiply),
    __rmul__=_operator(_elementwise.multiply, reflected=True),
    __truediv__=_operator(_elementwise.divide),
    __rtruediv__=_operator(_elementwise.divide, reflected=True),
    __floordiv__=_operator(_elementwise.floor_divide),
    __rfloordiv__=_operator(_elementwise.floor_divide, reflected=True),
    __mod__=_operator(_elementwise.remainder),
    __rmod__=_operator(_elementwise.remainder, reflected=True),
    __pow__=_operator(_elementwise.power),
    __rpow__=_operator(_elementwise.power, reflected=True),
    __matmul__=_operator(_arrays.matmul),
    __rmatmul__=_operator(_arrays.matmul, reflected=True),
    __and__=_operator(_elementwise.bitwise_and),
    __rand__=_operator(_elementwise.bitwise_and),
    __or__=_operator(_elementwise.bitwise_or),
    __ror__=_operator(_elementwise.bitwise_or),
    __xor__=_operator(_elementwise.bitwise_xor),
    __rxor__=_operator(_elementwise.bitwise_xor),
    __lt__=_operator(_elementwise.less),
    __le__=_operator(_elementwise.less_equal),
    __gt__=_operator(_elementwise.greater),
    __ge__=_operator(_elementwise.greater_equal),
    __eq__=_operator(_elementwise.equal),
    __ne__=_operator(_elementwise.not_equal),
)
