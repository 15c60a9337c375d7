"""DLPack capsules. NumPy owns them and calls their deleters; we check them and add bfloat16."""

import ctypes
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ._dtypes import DType, bfloat16
from ._errors import DTypeError

_INT, _UINT, _FLOAT, _BFLOAT, _BOOL = 0, 1, 2, 4, 6
_DTYPES: dict[tuple[int, int], DType] = {  # by (code, bits)
    **{(_INT, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(_UINT, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(_FLOAT, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (_BFLOAT, 16): bfloat16,
    (_BOOL, 8): np.dtype(np.bool_),
}
_MAX_RANK = 64  # NumPy's


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_header(capsule: Any) -> _DLTensor:
    if _is_named(capsule, b"dltensor"):
        return _DLTensor.from_address(_address(capsule, b"dltensor"))
    if not _is_named(capsule, b"dltensor_versioned"):
        raise ValueError(f"{type(capsule).__name__} has no __dlpack__, and is no unused capsule")
    managed = _Versioned.from_address(_address(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise ValueError(f"DLPack version {managed.major} is not supported; version 1 is")
    return managed.tensor


def export_capsule(
    array: np.ndarray,
    device: tuple[int, int],
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    carrier = carrier_dtype(array.dtype)
    if dl_device is not None and tuple(dl_device) != device:
        raise ValueError(f"a tensor on the CPU cannot go to DLPack device {dl_device}")
    # torch ignores the read-only flag, and a write to a read-only mapping would kill the process.
    if copy or not (array.flags.c_contiguous and array.flags.writeable and array.flags.aligned):
        if copy is False:
            raise BufferError("only a writable, aligned, row-major tensor is shared without a copy")
        array = array.copy()
    array = array.reshape(-1).reshape(array.shape)  # row-major strides on axes of size 1 too
    versions = {} if max_version is None else {"max_version": max_version}
    capsule = array.view(carrier).__dlpack__(stream=stream, **versions)  # pyright: ignore
    return labelled(capsule, array.dtype)


def carrier_dtype(dtype: DType) -> DType:
    """What to call the dtype before a library that makes capsules, which may lack bfloat16."""
    if dtype not in _DTYPES.values():
        raise DTypeError(f"{dtype} cannot be exchanged by DLPack; cast it first")
    return np.dtype(np.uint16) if dtype == bfloat16 else dtype


def labelled(capsule: Any, dtype: DType) -> Any:
    """A capsule of the carrier dtype, given its true one."""
    if dtype == bfloat16:
        read_header(capsule).code = _BFLOAT
    return capsule


def _check_layout(header: _DLTensor, dtype: DType) -> tuple[int, ...]:
    if not 0 <= header.ndim <= _MAX_RANK or (header.ndim and not header.shape):
        raise ValueError(f"the DLPack tensor has {header.ndim} axes, or no shape")
    shape = tuple(header.shape[: header.ndim]) if header.ndim else ()
    if any(size < 0 for size in shape):
        raise ValueError(f"the DLPack shape {list(shape)} has a negative size")
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise ValueError(f"the size of the DLPack shape {list(shape)} overflows")
    if header.strides and 0 not in shape:
        strides = header.strides[: header.ndim]
        if any(n != 1 and strides[a] != math.prod(shape[a + 1 :]) for a, n in enumerate(shape)):
            raise ValueError(
                f"shape {list(shape)} with strides {strides} is not row-major; "
                "make it contiguous first"
            )
    return shape


class _Capsule:
    """A capsule, in the form in which NumPy takes one."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class _Writable:
    """An array without the read-only flag that NumPy gives every unversioned capsule."""

    def __init__(self, array: np.ndarray) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def unlabel(capsule: Any) -> tuple[DType, tuple[int, ...]]:
    """Checks a capsule, leaves it with the carrier dtype, and gives its true dtype and shape."""
    header = read_header(capsule)
    if header.lanes != 1 or (dtype := _DTYPES.get((header.code, header.bits))) is None:
        raise DTypeError(
            f"the DLPack dtype (code {header.code}, {header.bits} bits, {header.lanes} lanes) "
            "is not supported"
        )
    shape = _check_layout(header, dtype)
    if dtype == bfloat16:
        header.code = _UINT
    return dtype, shape


def import_capsule(x: Any) -> np.ndarray:
    capsule = request_capsule(x) if hasattr(x, "__dlpack__") else x
    (dtype, shape), unversioned = unlabel(capsule), _is_named(capsule, b"dltensor")
    array = np.from_dlpack(_Capsule(capsule))  # pyright: ignore[reportArgumentType]
    if unversioned and array.size:
        array = np.asarray(_Writable(array))
    return array.reshape(-1).view(dtype).reshape(shape)


def request_capsule(x: Any) -> Any:
    if isinstance(x, np.ndarray) and x.dtype == bfloat16:  # which NumPy itself cannot export
        return labelled(request_capsule(x.view(np.uint16)), bfloat16)
    return negotiate(x, x.__dlpack__)


def negotiate(x: Any, ask: Callable[..., Any]) -> Any:
    """The capsule that `ask`, which stands for `x.__dlpack__`, gives in its newest version."""
    try:
        try:
            return ask(max_version=(1, 0))
        except TypeError:  # the protocol's way to find a producer from before versions
            return ask()
    except BufferError as cause:
        raise ValueError(f"this {type(x).__name__} cannot be shared by DLPack: {cause}") from cause
