"""Loading to a GPU. Each piece is sent as soon as it has arrived, and the host then lets it go."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._cuda import open_gpu, upload
from .._layout import box_shape
from ._batches import Part, Reading, read_all
from ._frameworks import torch_dtype, torch_for_gpus

_PIECE_BYTES = 32 * 2**20


class _Target(NamedTuple):
    result: Any
    pointer: int
    dtype: np.dtype


class GpuLoader:
    """Gives PyTorch's tensors, or else CuPy's arrays, which stand for NumPy's on a GPU."""

    def __init__(self, number: int, framework: str, reading: Reading) -> None:
        self._gpu, self._reading = open_gpu(number), reading
        self._torch = torch_for_gpus() if framework == "torch" else None

    def load(self, parts: Mapping[str, Part], *, window_bytes: int) -> dict[str, Any]:
        # All at once, so that a GPU that is too small says so before anything is fetched.
        targets = {name: self._allocate(name, part) for name, part in parts.items()}
        if self._torch:  # its allocator hands out memory that its own stream may still be using
            self._torch.cuda.current_stream(self._gpu.name).synchronize()
        pieces, places = {}, {}
        for name, part in parts.items():
            for piece, first_element in _pieces(part):
                key = f"{first_element}:{name}"
                pieces[key], places[key] = piece, (targets[name], first_element)

        def send(key: str, array: np.ndarray) -> None:
            target, first_element = places[key]
            pointer = target.pointer + first_element * target.dtype.itemsize
            upload(self._gpu, array.astype(target.dtype, copy=False), pointer, owner=target)

        try:
            read_all(pieces, self._reading, window_bytes=window_bytes, finish=send)
        finally:
            self._gpu.synchronize()  # so that any stream may read them, or reuse their memory
        return {name: target.result for name, target in targets.items()}

    def _allocate(self, name: str, part: Part) -> _Target:
        (entry, box), gpu = part, self._gpu
        dtype = np.dtype(self._reading.floats if self._reading.casts(entry) else entry.spec.dtype)
        shape = box_shape(box)
        nbytes = math.prod(shape) * dtype.itemsize
        if torch := self._torch:
            with gpu.allocating(nbytes, torch.cuda.OutOfMemoryError):
                tensor = torch.empty(shape, dtype=torch_dtype(dtype, name), device=gpu.name)
            return _Target(tensor, tensor.data_ptr(), dtype)
        if dtype.name != "bfloat16" and not (dtype.isbuiltin == 1 and dtype.kind in "biufc"):
            raise TypeError(
                f'CuPy has no dtype for {name!r} ({dtype}); pass `dtype`, or use framework="torch"'
            )
        memory = gpu.allocate(nbytes)
        return _Target(gpu.as_cupy(memory.ptr, shape, dtype, owner=memory), memory.ptr, dtype)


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
