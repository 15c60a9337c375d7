"""Tensors whose last axis is stored as blocks of several values."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._validation import DamageError
from ._access import SHARED, Access, Span
from ._byte_sources import ByteSource
from ._entries import Box, Strided, TensorEntry, box_shape, plain_spec

_BATCH_VALUES = 2**17  # decoded at once, so that the temporaries stay in the CPU cache


class Quantization(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


def block_decoders() -> Mapping[str, Callable[[np.ndarray], np.ndarray]]:
    """By quantization's name, a function from rows of stored blocks to their float32 values."""
    from ._ggml_blocks import DECODERS

    return DECODERS


class Quantized(TensorEntry):
    def __init__(
        self,
        source: ByteSource,
        offset: int,
        scheme: Quantization,
        shape: Sequence[int],
        *,
        name: str,
    ) -> None:
        spec = plain_spec(np.dtype(np.float32), shape, name=name)
        if not shape or shape[-1] % scheme.block_values:
            raise DamageError(
                f"{name!r} has the shape {spec.shape}, not whole {scheme.name} blocks"
            )
        packed_shape = (*shape[:-1], shape[-1] // scheme.block_values * scheme.block_bytes)
        self._packed = Strided(source, offset, np.dtype(np.uint8), packed_shape, name=name)
        self._scheme, self._label = scheme, f"{name!r} in {source.url}"
        self.spec = dataclasses.replace(
            spec, stored_bytes=self._packed.spec.nbytes, quantization=scheme.name
        )

    def packed(self) -> TensorEntry:
        return self._packed

    def spans(self, box: Box) -> Iterator[Span]:
        return self._packed.spans(self._packed_box(box)) if all(box) else iter(())

    def read(self, box: Box, access: Access) -> np.ndarray:
        kind, block_values, block_bytes = self._scheme
        if not (decode := block_decoders().get(kind)):
            raise NotImplementedError(
                f"{self._label} is quantized as {kind}, which millpond cannot dequantize; "
                "load(dequantize=False) gives its stored bytes"
            )
        if not all(box):
            return np.empty(box_shape(box), np.float32)
        blocks = self._packed.read(self._packed_box(box), SHARED).reshape(-1, block_bytes)
        values = np.empty((len(blocks), block_values), np.float32)
        batch = _BATCH_VALUES // block_values
        with np.errstate(all="ignore"):  # a scale may be infinite or NaN
            for first in range(0, len(blocks), batch):
                decoded = decode(blocks[first : first + batch])
                values[first : first + batch] = decoded.reshape(-1, block_values)
        rows, columns = values.reshape(*box_shape(box)[:-1], -1), box[-1]
        skipped = columns[0] - columns[0] % block_values
        wanted = slice(columns[0] - skipped, columns[-1] - skipped + 1, columns.step)
        return np.ascontiguousarray(rows[..., wanted])

    def _packed_box(self, box: Box) -> Box:
        _, block_values, block_bytes = self._scheme
        first, last = box[-1][0] // block_values, box[-1][-1] // block_values
        return (*box[:-1], range(first * block_bytes, (last + 1) * block_bytes))
