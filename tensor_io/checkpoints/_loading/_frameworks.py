"""Arrays to and from PyTorch and JAX, sharing memory where they can."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from .._layout import dtype_named, is_floating


def gpu_number(framework: str, device: object) -> int | None:
    """The GPU that a name, or a device of PyTorch or JAX, stands for; None for the CPU."""
    if framework not in ("numpy", "torch", "jax"):
        raise ValueError(f'framework is {framework!r}; use "numpy", "torch" or "jax"')
    module, name = _import(framework), "cpu" if device is None else str(device).lower()
    if getattr(device, "platform", name.partition(":")[0]) == "cpu":
        return None
    if not (match := re.fullmatch(r"(?:cuda|gpu)(?::(\d{1,9}))?", name)):
        raise NotImplementedError(
            f'loading to the device {device!s} is not supported; use "cuda:N", '
            "or load to the CPU and move the tensors with the framework"
        )
    if match[1] is None and framework == "torch" and module.cuda.is_available():
        return module.cuda.current_device()  # as PyTorch reads that name
    return int(match[1] or 0)


def exporter(framework: str, gpu: int | None) -> Callable[[np.ndarray, str], Any]:
    """A function from an array and its name to the framework's own tensor.

    Only JAX, which has pinned buffers of its own, is given a GPU this way.
    """
    if framework != "jax":
        return _to_torch if framework == "torch" else _to_numpy
    try:
        devices = _import("jax").local_devices(backend="cpu" if gpu is None else "cuda")
        return partial(_to_jax, devices[gpu or 0])
    except (IndexError, RuntimeError) as cause:
        raise ValueError(
            f"JAX has no device {'cpu' if gpu is None else f'cuda:{gpu}'} ({cause}); "
            "choose one of jax.devices()"
        ) from cause


def floating_dtype(dtype: Any) -> np.dtype:
    """A name, or the dtype of any of the frameworks, as NumPy's."""
    is_named = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    try:
        found = dtype_named(str(dtype).removeprefix("torch.")) if is_named else np.dtype(dtype)
    except (SyntaxError, TypeError):
        found = None
    if found is None or not is_floating(found):
        raise ValueError(f'dtype is {dtype!r}; use a floating-point type such as "bfloat16"')
    return found


def describe_tensor(value: Any) -> tuple[np.dtype, tuple[int, ...]]:
    """The dtype and shape of `as_array(value)`, without moving a tensor from its device."""
    if _is_torch(value):
        return dtype_named(str(value.dtype).removeprefix("torch.")), tuple(value.shape)
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_array(value)
    return value.dtype, tuple(value.shape)


def as_array(value: Any) -> np.ndarray:
    if not _is_torch(value):
        return np.asarray(value)
    dtype, _ = describe_tensor(value)
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(getattr(_import("torch"), f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


@cache
def _import(framework: str) -> ModuleType:
    try:
        return importlib.import_module(framework)
    except ModuleNotFoundError as cause:
        raise ImportError(
            f'framework="{framework}" needs {framework}, which is not installed; '
            'install it, or use framework="numpy"'
        ) from cause


def _to_numpy(array: np.ndarray, name: str) -> np.ndarray:
    return read_only(array)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def torch_dtype(dtype: np.dtype, name: str) -> Any:
    torch = _import("torch")
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise TypeError(f'PyTorch has no dtype for {name!r} ({dtype}); use framework="numpy"')
    return found


def torch_for_gpus() -> ModuleType:
    if not (torch := _import("torch")).cuda.is_available():
        raise ValueError(
            f"PyTorch {torch.__version__} can use no GPU; install a build of it for CUDA, "
            "or load to the CPU"
        )
    return torch


def _to_torch(array: np.ndarray, name: str) -> Any:
    torch, dtype = _import("torch"), torch_dtype(array.dtype, name)
    if not array.size:  # NumPy gives it strides of 0
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    # Kernels load real numbers from any address, but may assume that complex ones are aligned.
    if array.dtype.kind == "c" and array.ctypes.data % array.itemsize:
        array = array.copy()
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _to_jax(device: Any, array: np.ndarray, name: str) -> Any:
    jax = _import("jax")
    target = jax.dtypes.canonicalize_dtype(array.dtype)
    if target != array.dtype and target.kind in "iu" and (array.astype(target) != array).any():
        raise ValueError(
            f"{name!r} has {array.dtype} values that JAX would wrap to {target}; "
            "turn on jax_enable_x64, or leave the tensor out of `names`"
        )
    return jax.device_put(array, device, may_alias=True)
