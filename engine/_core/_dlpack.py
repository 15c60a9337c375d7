"""Tensors that share another library's memory."""

from typing import Any

from ._capsules import read_header, request_capsule
from ._devices import CPU, backend_of, list_devices
from ._tensor import EagerTensor, Tensor

_HOST_TYPES = (1, 3, 11)  # plain memory, and what CUDA or ROCm has pinned
_CUDA, _CUDA_MANAGED = 2, 13


def from_dlpack(x: Any) -> Tensor:
    """A tensor that shares the memory of `x`: any row-major array, or a DLPack capsule."""
    if hasattr(x, "__dlpack_device__"):
        code = tuple(map(int, x.__dlpack_device__()))
    else:
        x = request_capsule(x) if hasattr(x, "__dlpack__") else x
        code = (read_header(x).device_type, read_header(x).device_id)
    # DLPack's numbers could not tell a tensor's device from a virtual one.
    device = x.device if isinstance(x, Tensor) else _device_for(*code)
    return EagerTensor(backend_of(device).import_dlpack(x), device)


def _device_for(kind: int, number: int) -> str:
    if kind in _HOST_TYPES:
        return CPU
    code = (_CUDA if kind == _CUDA_MANAGED else kind, number)
    if device := next((d for d in list_devices() if backend_of(d).dlpack_device == code), None):
        return device
    if kind == _CUDA_MANAGED:  # which the host can read too
        return CPU
    raise ValueError(f"DLPack device {code} is not available; move the array to the CPU")
