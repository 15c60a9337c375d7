"""The exact names that a pickle may use, each with our own stand-in for what it would do."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._layout import Placeholder, checked_sizes, dtype_named
from ._opcodes import PERSISTENT

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.ShortStorage": "int16",
    "torch.storage.UntypedStorage": "uint8",
    # Quantized tensors stay placeholders, but a legacy file's layout needs their storages' sizes.
    "torch.QInt8Storage": "int8",
    "torch.QInt32Storage": "int32",
    "torch.QUInt8Storage": "uint8",
    "torch.QUInt4x2Storage": "uint8",
    "torch.QUInt2x4Storage": "uint8",
}
_TORCH_DTYPES = {
    f"torch.{name}": name
    for name in (
        *_STORAGE_DTYPES.values(),
        *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
}


class NotRebuiltError(Exception):
    """An allowed name was used in a form that has no stand-in, so it becomes a placeholder."""


@dataclass(frozen=True, slots=True, eq=False)
class Storage:
    key: str
    dtype: np.dtype
    count: int
    first: int  # of a legacy view into the storage


@dataclass(frozen=True, slots=True, eq=False)
class StoredTensor:
    storage: Storage
    dtype: np.dtype
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool
    negate: bool


def torch_dtype(value: Placeholder) -> np.dtype | None:
    return dtype_named(_TORCH_DTYPES[value.name]) if value.name in _TORCH_DTYPES else None


def _persistent(reference: tuple[Any, ...]) -> object:
    if reference[0] == "module":  # a legacy file's class, with its source text
        return reference[1]
    _, kind, key, _, count, *view = reference
    first = view[0][1] if view and view[0] else 0
    checked_sizes([count, first], what="a storage")
    if not isinstance(key, str):
        raise ValueError("a storage's key is not text")
    name = kind.name.replace("torch.cuda.", "torch.")
    return Storage(key, dtype_named(_STORAGE_DTYPES[name]), count, first)


def _tensor(
    storage: Storage, first: int, shape: Any, strides: Any, flags: Any = None, dtype: Any = None
) -> StoredTensor:
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    if (dtype := storage.dtype if dtype is None else torch_dtype(dtype)) is None:
        raise NotRebuiltError
    checked_sizes([first], what="a tensor")
    shape, strides = (checked_sizes(sizes, what="a tensor") for sizes in (shape, strides))
    conjugate, negate = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
    return StoredTensor(storage, dtype, first, shape, strides, conjugate, negate)


def _tensor_v3(*args: Any) -> StoredTensor:
    storage, first, shape, strides, _, _, dtype, *flags = args
    return _tensor(storage, first, shape, strides, flags[0] if flags else None, dtype)


def _subclass_tensor(rebuild: Placeholder, kind: object, args: Any, state: object) -> object:
    if rebuild.name not in _TENSORS:
        raise NotRebuiltError
    return _TENSORS[rebuild.name](*args)


def _first(value: object, *rest: object) -> object:
    return value


def _bytes(value: object = b"", encoding: object = "latin1") -> bytes:
    if isinstance(value, str) and encoding in ("latin1", "latin-1"):
        return value.encode("latin-1")
    if not isinstance(value, bytes):
        raise NotRebuiltError
    return value


def _complex(real: object, imaginary: object) -> complex:
    if not isinstance(real, float) or not isinstance(imaginary, float):
        raise NotRebuiltError
    return complex(real, imaginary)


def _numpy_dtype(state: Any, code: str, *flags: object) -> np.dtype:
    if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code) or state[1] not in ("<", ">", "|"):
        raise NotRebuiltError
    return np.dtype(state[1] + code)


def _numpy_array(data: object, dtype: object, shape: Any, order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise NotRebuiltError
    shape = checked_sizes(shape, what="an array")
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order)


def _numpy_reconstruct(state: Any, *args: object) -> np.ndarray:
    if len(state) != 5:  # a subclass, such as a masked array
        raise NotRebuiltError
    _, shape, dtype, fortran_order, data = state
    return _numpy_array(data, dtype, shape, "F" if fortran_order else "C")


def _device(kind: str, index: int | None = None) -> str:
    return kind if index is None else f"{kind:s}:{index:d}"


_TENSORS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": lambda *args: _tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *args: _tensor(*args[:4], *args[6:7]),
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
}
_NUMPY_CORES = ("numpy.core", "numpy._core")

# Called with the recipe's arguments.
FUNCTIONS: dict[str, Callable[..., object]] = {
    **_TENSORS,
    PERSISTENT: _persistent,
    "torch._tensor._rebuild_from_type_v2": _subclass_tensor,
    "torch.Size": tuple,
    "torch.device": _device,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": _complex,
    "pathlib.PosixPath": lambda *parts: posixpath.join("", *parts),
    "pathlib._local.PosixPath": lambda *parts: posixpath.join("", *parts),
    **{f"{core}.numeric._frombuffer": lambda *a: _numpy_array(*a[:4]) for core in _NUMPY_CORES},
    **{
        f"{core}.multiarray.scalar": lambda dtype, data: _numpy_array(data, dtype, ()).item()
        for core in _NUMPY_CORES
    },
}
# Called with the recipe's state, and then its arguments.
STATEFUL: dict[str, Callable[..., object]] = {
    "argparse.Namespace": lambda state: state or {},
    "types.SimpleNamespace": lambda state: state or {},
    "numpy.dtype": _numpy_dtype,
    **{f"{core}.multiarray._reconstruct": _numpy_reconstruct for core in _NUMPY_CORES},
}
MAPPINGS = frozenset(
    {"builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter"}
)
SETS = frozenset({"builtins.set", "builtins.frozenset"})
