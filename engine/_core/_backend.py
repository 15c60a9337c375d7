"""The memory of one physical device, as the rest of the engine sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ._dtypes import DType

if TYPE_CHECKING:
    from ._op import Op

Array = Any  # a backend's own: the engine reads only its dtype, shape, size and nbytes
Step = Callable[[], object]

_ALIGNMENT = 64


class Backend:
    """One physical device's memory: how to allocate arrays there, copy them and share them.

    This class is the host's, whose arrays are NumPy's. An accelerator's overrides every member.
    """

    dlpack_device: tuple[int, int] = (1, 0)
    max_copied_bytes = 256 * 1024  # above this, a plan binds again rather than copy in or out

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A row-major array."""
        return np.empty(shape, dtype)

    def allocate(self, nbytes: int) -> Any:
        """Memory for `carve`."""
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + nbytes]

    def require_room(self, nbytes: int) -> None:
        """Raises MemoryError if weights of this size would not fit. The host only maps them."""

    def carve(self, memory: Any, shape: tuple[int, ...], dtype: DType) -> Array:
        """A row-major array at the start of `memory`."""
        return np.ndarray(shape, dtype, memory)

    def bind_copy(self, target: Array, source: Array) -> Step:
        """A step that copies, whatever the strides. Either array may be another device's."""
        return partial(np.copyto, target, source)

    def overlaps(self, first: Array, second: Array) -> bool:
        return np.may_share_memory(first, second)

    def evaluate(self, op: Op, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Any]:
        """The results of a view, of an op whose shapes depend on data, or of one with no kernel."""
        result = op.reference(*inputs, **attrs)
        if op.multiple:
            return () if result is None else result
        return (result,)

    def can_fuse(self, op_name: str, operand_dtype: str, result_dtype: str) -> bool:
        """Whether the kernel for fused ops takes this one, given its last operand's dtype."""
        raise NotImplementedError  # the host's is bound in kernels/__init__.py

    def export_dlpack(self, array: Array, **options: Any) -> Any:
        from ._capsules import export_capsule

        return export_capsule(array, self.dlpack_device, **options)

    def import_dlpack(self, producer: Any) -> Array:
        """An array that shares the memory of a producer or a capsule."""
        from ._capsules import import_capsule

        return import_capsule(producer)


HOST = Backend()


def keep_freed_memory() -> None:
    """Otherwise each layer's activations go back to the system and are faulted in again, which
    takes a quarter of a pass's time. glibc keeps twice the largest block that was freed,
    if that is below 32 MiB. This one is never touched."""
    np.empty(30 * 2**20, np.uint8)
