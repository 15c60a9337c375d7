"""Tensors that are compressed or otherwise encoded as a whole."""

from collections.abc import Callable, Iterator

import numpy as np

from ._access import SHARED, Access, Span
from ._byte_sources import ByteSource
from ._contents import parsing
from ._entries import Box, TensorEntry, box_shape
from ._values import TensorSpec


class Decoded(TensorEntry):
    """`decode` makes a new array that holds the tensor from all of the source's bytes."""

    def __init__(
        self,
        source: ByteSource,
        spec: TensorSpec,
        decode: Callable[[memoryview], np.ndarray],
        *,
        name: str,
    ) -> None:
        self._source, self.spec, self._decode, self._name = source, spec, decode, name

    def spans(self, box: Box) -> Iterator[Span]:
        if all(box):
            yield self._source.locate(0, self._source.size)

    def read(self, box: Box, access: Access) -> np.ndarray:
        if not all(box):
            return np.empty(box_shape(box), self.spec.dtype)
        with parsing(f"{self._name!r} in {self._source.url}", "tensor"):
            array = self._decode(self._source.map(0, self._source.size, SHARED))
        if array.shape == box_shape(box):
            return array
        return array[tuple(slice(part.start, part.stop, part.step) for part in box)].copy()
