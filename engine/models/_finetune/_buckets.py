"""Small tensors joined into long vectors, since each op and each message has a fixed cost."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ... import _ops
from ..._core import CPU, EagerTensor, Tensor

_BUCKET_VALUES = 2**22  # a larger tensor has a bucket to itself


class Buckets:
    """Which tensors share a vector, and where in it each of them lies."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes, self.names = shapes, list[list[str]]()
        filled = 0
        for name, shape in shapes.items():
            if not self.names or filled + math.prod(shape) > _BUCKET_VALUES:
                self.names.append([])
                filled = 0
            self.names[-1].append(name)
            filled += math.prod(shape)

    def join(self, tensors: dict[str, Tensor], device: str) -> list[Tensor]:
        """It takes them out of `tensors`, so that none is held twice. A missing one is zero."""

        def flat(name: str) -> Tensor:
            size = math.prod(self.shapes[name])
            if name in tensors:
                return _view(tensors.pop(name), None, (size,))
            return _ops.zeros((size,), np.float32, device=device)

        rows = (list(map(flat, names)) for names in self.names)
        return [_ops.concatenate(parts) if parts[1:] else parts[0] for parts in rows]

    def split(self, vectors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Views of the vectors."""
        tensors = {}
        for names, vector in zip(self.names, vectors, strict=True):
            ends = list(itertools.accumulate(math.prod(self.shapes[name]) for name in names))
            spans = itertools.pairwise([0, *ends])
            for name, (start, stop) in zip(names, spans, strict=True):
                tensors[name] = _view(vector, slice(start, stop), self.shapes[name])
        return tensors


def _view(whole: Tensor, span: slice | None, shape: tuple[int, ...]) -> Tensor:
    if whole.device == CPU:  # as ops, these thousand views would take a twentieth of a step
        return EagerTensor(whole.numpy()[span or ...].reshape(shape))
    return (whole[span] if span else whole).reshape(shape)
