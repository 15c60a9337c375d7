"""Tensors that share another library's memory."""

from typing import Any

from ._backend import HOST
from ._capsules import read_header, request_capsule
from ._devices import CPU, backend_of, list_devices
from ._tensor import EagerTensor, Tensor


def from_dlpack(x: Any) -> Tensor:
    """A tensor that shares the memory of `x`: any row-major array, or a DLPack capsule."""
    if hasattr(x, "__dlpack_device__"):
        code = tuple(map(int, x.__dlpack_device__()))
    else:
        x = request_capsule(x) if hasattr(x, "__dlpack__") else x
        code = (read_header(x).device_type, read_header(x).device_id)
    if isinstance(x, Tensor):
        device = x.device  # which DLPack's numbers could not tell from a virtual one
    elif code == HOST.dlpack_device:
        device = CPU
    elif not (
        device := next((d for d in list_devices() if backend_of(d).dlpack_device == code), "")
    ):
        raise ValueError(f"DLPack device {code} is not available; move the array to the CPU")
    return EagerTensor(backend_of(device).import_dlpack(x), device)
