"""The exact names that a pickle may use, each with our own stand-in for what it would do."""

import itertools
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...._validation import (
    DamageError,
    expect,
    require,
)
from ..._layout import Placeholder, checked_sizes, dtype_named, plain_spec, row_major_strides
from ._opcodes import PERSISTENT

Args = Sequence[Any]  # the file chose them, so a stand-in checks their number and types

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
_INLINE_KEYS = itertools.count()


class NotRebuiltError(Exception):
    """An allowed name was used in a form that has no stand-in, so it becomes a placeholder."""


@dataclass(frozen=True, slots=True, eq=False)
class Storage:
    key: str
    dtype: np.dtype
    count: int
    first: int  # of a legacy view into the storage
    data: bytes | None = None  # if it is in the pickle itself


@dataclass(frozen=True, slots=True, eq=False)
class StoredTensor:
    storage: Storage
    dtype: np.dtype
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool
    negate: bool
    attached: tuple[str, ...] = ()  # its attributes that are tensors too, and are not read


def torch_dtype(value: Placeholder) -> np.dtype | None:
    return dtype_named(_TORCH_DTYPES[value.name]) if value.name in _TORCH_DTYPES else None


def storage_dtype(kind: Placeholder) -> np.dtype:
    return dtype_named(require(_STORAGE_DTYPES, kind.name.replace("torch.cuda.", "torch.")))


def _wrong_arguments(what: str) -> DamageError:
    return DamageError(f"its pickle makes {what} from the wrong arguments")


def _persistent(args: Args) -> object:
    match args:
        case [[str("module"), kind, *_]]:  # a legacy file's class, with its source text
            return kind
        case [[_, Placeholder() as kind, str(key), _, count, *view]]:
            count, first = checked_sizes([count, _first_of_view(view)], what="a storage")
            return Storage(key, storage_dtype(kind), count, first)
    raise _wrong_arguments("a storage")


def _first_of_view(view: list[Any]) -> object:
    match view:
        case [] | [None, *_]:
            return 0
        case [[_, first, *_], *_]:
            return first
    raise _wrong_arguments("a view of a storage")


def _tensor(layout: Args, flags: Args = (), declared: object = None) -> StoredTensor:
    """`layout` starts with the storage, offset, shape and strides. `flags` may hold one dict."""
    if len(layout) < 4:
        raise _wrong_arguments("a tensor")
    storage, first, shape, strides = layout[:4]
    if not isinstance(storage, Storage):
        raise DamageError("a tensor has no storage")
    dtype = storage.dtype
    if declared is not None:
        dtype = torch_dtype(expect(declared, Placeholder, "a tensor's dtype"))
    if dtype is None:
        raise NotRebuiltError
    checked_sizes([first], what="a tensor")
    shape, strides = (checked_sizes(sizes, what="a tensor") for sizes in (shape, strides))
    marks = expect(flags[0] if flags else None, dict | None, "a tensor's metadata") or {}
    conjugate, negate = marks.get("conj") is True, marks.get("neg") is True
    return StoredTensor(storage, dtype, first, shape, strides, conjugate, negate)


def _tensor_v3(args: Args) -> StoredTensor:
    if len(args) < 7:
        raise _wrong_arguments("a tensor")
    return _tensor(args, args[7:8], args[6])


def _subclass_tensor(args: Args) -> object:
    match args:
        case [Placeholder() as rebuild, kind, inner, state]:
            inner = expect(inner, list | tuple, "a tensor's recipe")
            if isinstance(kind, Placeholder) and kind.name.endswith(".DTensor"):
                return _whole_dtensor(inner, _attributes(state))
            if rebuild.name not in _TENSORS:
                raise NotRebuiltError
            return _with_attributes(_TENSORS[rebuild.name](inner), state)
    raise _wrong_arguments("a tensor")


def _attributes(state: object) -> dict[Any, Any]:
    """An object's state is a dict, or a pair of them if its class has slots."""
    parts = state if isinstance(state, tuple) else [state]
    return {key: it for part in parts if isinstance(part, dict) for key, it in part.items()}


def _with_attributes(tensor: object, state: object) -> object:
    if not isinstance(tensor, StoredTensor):
        return tensor
    fields = _attributes(state).items()
    return replace(tensor, attached=tuple(str(k) for k, it in fields if type(it) is StoredTensor))


def _whole_dtensor(wrapper: Args, fields: dict[Any, Any]) -> StoredTensor:
    """The saving rank's piece, if that is all of the tensor and not a term of a sum."""
    match wrapper, fields:
        case [_, _, shape, *_], {
            "_local_tensor": StoredTensor() as local,
            "_spec": Placeholder() as spec,
        }:
            placements = _attributes(spec.state).get("placements")
            if local.shape == shape and isinstance(placements, tuple | list):
                kinds = [it.name if isinstance(it, Placeholder) else "" for it in placements]
                if all(kind.endswith(("Shard", "Replicate")) for kind in kinds):
                    return local
    raise NotRebuiltError


def _tensor_from_numpy(args: Args) -> StoredTensor:
    """How devices without storages, such as TPUs, saved up to PyTorch 2.4."""
    match args:
        case [np.ndarray() as array, Placeholder() as declared, *_]:
            dtype = torch_dtype(declared)
            if dtype is None or (array.dtype.kind == "c") != (dtype.kind == "c"):
                raise NotRebuiltError
            with np.errstate(all="ignore"):
                data = array.astype(dtype).tobytes()
            storage = Storage(f"<inline {next(_INLINE_KEYS)}>", dtype, array.size, 0, data)
            return _tensor([storage, 0, array.shape, row_major_strides(array.shape)])
    raise NotRebuiltError


def _old_parameter(state: object, args: Args) -> object:
    """Up to PyTorch 0.4, the tensor came first in the object's arguments or in its state."""
    for parts in (state, args):
        if isinstance(parts, list | tuple) and parts and isinstance(parts[0], StoredTensor):
            return parts[0]
    raise NotRebuiltError


def _wrapped_tensor(args: Args) -> object:
    if not args:
        raise _wrong_arguments("a parameter")
    return args[0]


def _size(args: Args) -> tuple[Any, ...]:
    match args:
        case []:
            return ()
        case [[*sizes]]:
            return tuple(sizes)
    raise _wrong_arguments("a size")


def _bytes(args: Args) -> bytes:
    match args:
        case []:
            return b""
        case [bytes(data)] | [bytes(data), _]:
            return data
        case [str(text)] | [str(text), str("latin1" | "latin-1")]:
            try:
                return text.encode("latin-1")
            except UnicodeEncodeError as cause:
                raise _wrong_arguments("bytes") from cause
        case [_] | [_, _]:
            raise NotRebuiltError
    raise _wrong_arguments("bytes")


def _complex(args: Args) -> complex:
    match args:
        case [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case [_, _]:
            raise NotRebuiltError
    raise _wrong_arguments("a complex number")


def _device(args: Args) -> str:
    match args:
        case [str(kind)] | [str(kind), None]:
            return kind
        case [str(kind), int(index)] if index.bit_length() < 64:
            return f"{kind}:{index:d}"
    raise _wrong_arguments("a device")


def _path(args: Args) -> str:
    return posixpath.join("", *(expect(part, str, "a part of a path") for part in args))


def _namespace(state: object, args: Args) -> object:
    if args:
        raise _wrong_arguments("a namespace")
    return {} if state is None else state


def _numpy_dtype(state: object, args: Args) -> np.dtype:
    match args, state:
        case [str(code), *_], _ if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
            raise NotRebuiltError
        case [str(code), *_], [_, str("<" | ">" | "|" as order), *_]:
            return np.dtype(order + code)
        case [str(), *_], [_, _, *_]:
            raise NotRebuiltError
    raise _wrong_arguments("a NumPy dtype")


def _numpy_array(data: object, dtype: object, shape: Any, order: Any = "C") -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise NotRebuiltError
    spec, buffer = plain_spec(dtype, shape, name="a NumPy array"), _bytes([data])
    if len(buffer) != spec.nbytes or expect(order, str, "an array's order") not in ("C", "F"):
        raise _wrong_arguments("a NumPy array")
    return np.frombuffer(buffer, dtype).reshape(spec.shape, order=order)


def _numpy_from_buffer(args: Args) -> np.ndarray:
    if len(args) < 3:
        raise _wrong_arguments("a NumPy array")
    return _numpy_array(*args[:4])


def _numpy_scalar(args: Args) -> object:
    if len(args) != 2:
        raise _wrong_arguments("a NumPy scalar")
    dtype, data = args
    return _numpy_array(data, dtype, ()).item()


def _numpy_reconstruct(state: object, args: Args) -> np.ndarray:
    match state:
        case [_, shape, dtype, int(fortran_order), data]:
            return _numpy_array(data, dtype, shape, "F" if fortran_order else "C")
        case [*_] | {}:  # a subclass, such as a masked array
            raise NotRebuiltError
    raise _wrong_arguments("a NumPy array")


_TENSORS: dict[str, Callable[[Args], object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": lambda args: _tensor(args, args[6:7]),
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _wrapped_tensor,
    "torch._utils._rebuild_parameter_with_state": lambda args: _with_attributes(
        _wrapped_tensor(args), args[-1]
    ),
    "torch._utils._rebuild_device_tensor_from_numpy": _tensor_from_numpy,
    "torch._utils._rebuild_xla_tensor": _tensor_from_numpy,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped_tensor,
}
_NUMPY_CORES = ("numpy.core", "numpy._core")

# Given the recipe's arguments.
FUNCTIONS: dict[str, Callable[[Args], object]] = {
    **_TENSORS,
    PERSISTENT: _persistent,
    "torch._tensor._rebuild_from_type_v2": _subclass_tensor,
    "torch.Size": _size,
    "torch.device": _device,
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": _complex,
    "pathlib.PosixPath": _path,
    "pathlib._local.PosixPath": _path,
    **{f"{core}.numeric._frombuffer": _numpy_from_buffer for core in _NUMPY_CORES},
    **{f"{core}.multiarray.scalar": _numpy_scalar for core in _NUMPY_CORES},
}
# Given the recipe's state and its arguments.
STATEFUL: dict[str, Callable[[object, Args], object]] = {
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    "numpy.dtype": _numpy_dtype,
    "torch.nn.parameter.Parameter": _old_parameter,
    "torch.autograd.variable.Variable": _old_parameter,
    **{f"{core}.multiarray._reconstruct": _numpy_reconstruct for core in _NUMPY_CORES},
}
MAPPINGS = frozenset(
    {"builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter"}
)
SETS = frozenset({"builtins.set", "builtins.frozenset"})
