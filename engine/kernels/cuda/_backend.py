"""One GPU, as the engine sees it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ....tensor_io._cuda import Gpu, find_gpus
from ... import _core
from ..._core import HOST, Array, Backend, DType, Op, Step
from ._arranging import arange, broadcast_to_sizes, reshape_to
from ._array import DeviceArray
from ._copies import bind_copy
from ._elementwise import can_fuse
from ._indexing import nonzero

SIZED_BY_VALUES: dict[str, Callable[..., DeviceArray]] = {
    each.__name__: each for each in (arange, broadcast_to_sizes, nonzero, reshape_to)
}
# The references of these are formulas in other ops, which run wherever their inputs are.
_FORMULAS = ("attention", "attention_backward")
_DLPACK_CUDA = 2
_DLPACK_DEFAULT_STREAM = 1


class CudaBackend(Backend):
    max_copied_bytes = 16 * 2**20  # microseconds here, where binding again would break a graph

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.dlpack_device = _DLPACK_CUDA, gpu.number

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return DeviceArray.empty(self._gpu, shape, dtype)

    def allocate(self, nbytes: int) -> Any:
        return self._gpu.allocate(nbytes)

    def require_room(self, nbytes: int) -> None:
        self._gpu.require_room(nbytes)

    def carve(self, memory: Any, shape: tuple[int, ...], dtype: DType) -> Array:
        return DeviceArray(self._gpu, memory, memory.ptr, dtype, shape, None)

    def bind_copy(self, target: Array, source: Array) -> Step:
        return bind_copy(target, source)

    def overlaps(self, first: Array, second: Array) -> bool:
        return isinstance(second, DeviceArray) and first.overlaps(second)

    def evaluate(self, op: Op, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Any]:
        if op.name in SIZED_BY_VALUES:
            return [SIZED_BY_VALUES[op.name](*inputs)]
        if op.view:
            return super().evaluate(op, inputs, attrs)
        if op.name in _FORMULAS:
            return [result.copy() for result in super().evaluate(op, inputs, attrs)]
        raise NotImplementedError(
            f"{op.name} has no cuda kernel; register one, or move its inputs to the CPU"
        )

    def can_fuse(self, op_name: str, operand_dtype: str, result_dtype: str) -> bool:
        return can_fuse(op_name, operand_dtype, result_dtype)

    def export_dlpack(self, array: Array, **options: Any) -> Any:
        copy, wanted = options.pop("copy", None), options.pop("dl_device", None)
        carrier = _core.carrier_dtype(array.dtype)
        is_elsewhere = wanted is not None and tuple(wanted) != self.dlpack_device
        if copy is False and (is_elsewhere or not array.is_row_major):
            raise BufferError("only a row-major tensor, on its own GPU, is shared without a copy")
        if is_elsewhere:
            return HOST.export_dlpack(array.to_host(), dl_device=wanted, **options)
        if copy or not array.is_row_major:
            array = array.copy()
        shared = self._gpu.as_cupy(array.pointer, array.shape, carrier, owner=array.owner)
        return _core.labelled(self._gpu.capsule_of(shared, **options), array.dtype)

    def import_dlpack(self, producer: Any) -> Array:
        capsule = producer
        if hasattr(producer, "__dlpack__"):
            ask = partial(self._gpu.capsule_of, producer, stream=_DLPACK_DEFAULT_STREAM)
            capsule = _core.negotiate(producer, ask)
        dtype, shape = _core.unlabel(capsule)
        pointer, owner = self._gpu.open_capsule(capsule)
        return DeviceArray(self._gpu, owner, pointer, dtype, shape, None)


def backends() -> list[Backend]:
    return [CudaBackend(gpu) for gpu in find_gpus()]
