"""Loading to a GPU. Each piece is sent as soon as it has arrived, and the host then lets it go."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._cuda import Gpu, open_gpu, upload
from ._entries import box_shape
from ._frameworks import torch_dtype, torch_from_bytes
from ._loading import Part, Reading, read_all

_PIECE_BYTES = 32 * 2**20


class GpuLoader:
    """Gives PyTorch's tensors, or else CuPy's arrays, which stand for NumPy's on a GPU."""

    def __init__(self, number: int, framework: str, reading: Reading) -> None:
        self._gpu, self._reading = open_gpu(number), reading
        self._is_torch = framework == "torch"

    def load(self, parts: Mapping[str, Part], *, window_bytes: int) -> dict[str, Any]:
        dtypes = {name: self._dtype(name, part) for name, part in parts.items()}
        # All at once, so that a GPU that is too small says so before anything is fetched. PyTorch
        # could not reuse memory that it gave back to CuPy's pool.
        targets = {
            name: _Target(self._gpu, part, dtypes[name], pooled=not self._is_torch)
            for name, part in parts.items()
        }
        pieces, places = {}, {}
        for name, part in parts.items():
            for piece, first_element in _pieces(part):
                key = f"{first_element}:{name}"
                pieces[key], places[key] = piece, (targets[name], first_element)

        def send(key: str, array: np.ndarray) -> None:
            target, first_element = places[key]
            pointer = target.memory.ptr + first_element * target.dtype.itemsize
            upload(self._gpu, array.astype(target.dtype, copy=False), pointer, owner=target)

        read_all(pieces, self._reading, window_bytes=window_bytes, finish=send)
        self._gpu.synchronize()  # so that they can be read on any stream
        return {name: self._export(name, target) for name, target in targets.items()}

    def _dtype(self, name: str, part: Part) -> np.dtype:
        dtype = np.dtype(
            self._reading.floats if self._reading.casts(part[0]) else part[0].spec.dtype
        )
        if self._is_torch:
            torch_dtype(dtype, name)
        elif dtype.name != "bfloat16" and not (dtype.isbuiltin == 1 and dtype.kind in "biufc"):
            raise TypeError(
                f'CuPy has no dtype for {name!r} ({dtype}); pass `dtype`, or use framework="torch"'
            )
        return dtype

    def _export(self, name: str, target: "_Target") -> Any:
        shape, dtype, memory = target.shape, target.dtype, target.memory
        if not self._is_torch:
            return self._gpu.as_cupy(memory.ptr, shape, dtype, owner=memory)
        stored = self._gpu.as_cupy(memory.ptr, (target.nbytes,), np.dtype(np.uint8), owner=memory)
        return torch_from_bytes(self._gpu.capsule_of(stored), torch_dtype(dtype, name), shape)


class _Target:
    def __init__(self, gpu: Gpu, part: Part, dtype: np.dtype, *, pooled: bool) -> None:
        self.shape, self.dtype = box_shape(part[1]), dtype
        self.nbytes = math.prod(self.shape) * dtype.itemsize
        self.memory = gpu.allocate(max(self.nbytes, 1), pooled=pooled)


def _pieces(part: Part) -> Iterator[tuple[Part, int]]:
    """Runs of a large tensor's rows, each with the number of elements before it.

    A tensor stays whole if a run would read most of its bytes, as when it is compressed.
    """
    entry, box = part
    row_elements = math.prod(box_shape(box[1:]))
    rows = max(1, _PIECE_BYTES // max(1, row_elements * entry.spec.dtype.itemsize))
    if not box or len(box[0]) <= 2 * rows:
        yield part, 0
        return
    runs = [(box[0][start : start + rows], *box[1:]) for start in range(0, len(box[0]), rows)]
    whole_bytes, run_bytes = (
        sum(span.stop - span.start for span in entry.spans(each)) for each in (box, runs[-1])
    )
    if run_bytes > 0.6 * whole_bytes:
        yield part, 0
        return
    for number, run in enumerate(runs):
        yield (entry, run), number * rows * row_elements
