"""Kernels, in one package per type of device, imported when that device is first used."""

from collections.abc import Sequence

from .._core import CPU, Backend, bind_methods, register_device_type

__all__: list[str] = []


def _import_cpu() -> None:
    from . import cpu  # noqa: F401


def _cpu_can_fuse(self: Backend, op_name: str, operand_dtype: str, result_dtype: str) -> bool:
    from .cpu._fused import can_emit

    return can_emit(op_name, operand_dtype, result_dtype)


def _import_cuda() -> None:
    from . import cuda  # noqa: F401


def _find_gpus() -> Sequence[Backend]:
    from .cuda import backends

    return backends()


register_device_type(CPU, _import_cpu)
bind_methods(Backend, can_fuse=_cpu_can_fuse)
register_device_type("cuda", _import_cuda, _find_gpus)
