"""What each layer keeps of the tokens that it has seen, for a number of sequences."""

import math
import mmap
from collections.abc import Iterable, Sequence

import numpy as np

from ... import _ops
from ..._core import CPU, FLOAT32, Tensor, backend_of, tensor
from .._families._architecture import Architecture
from .._families._parts._tokens import KeysAndValues, States


class Cache:
    """Keys and values have a place for each token, or go round in a ring as long as the window."""

    def __init__(
        self, architecture: Architecture, capacity: int, slots: int, dtype: np.dtype, device: str
    ) -> None:
        self.kinds = [architecture.cache(layer) for layer in range(architecture.layers)]
        self.capacity, self._slots, self._dtype, self._device = capacity, slots, dtype, device
        self.layers = [self._new_layer(kind, capacity) for kind in self.kinds]

    def bytes_at(self, length: int, layers: Iterable[int] | None = None) -> int:
        """The memory that it takes, or some layers do, once every sequence has this length."""
        kinds = self.kinds if layers is None else (self.kinds[layer] for layer in layers)
        return sum(self._layer_bytes(kind, length) for kind in kinds)

    def overwriting(self, length: int) -> frozenset[int]:
        """The layers that will have lost something of an earlier token by this length."""
        return frozenset(
            layer
            for layer, kind in enumerate(self.kinds)
            if isinstance(kind, States) or (kind.window and length > kind.window)
        )

    def of_slots(self, first: int, count: int) -> Sequence[Sequence[Tensor]]:
        if count == self._slots:
            return self.layers
        chosen = slice(first, first + count)
        return [
            [each[chosen] if isinstance(kind, States) else each[:, chosen] for each in arrays]
            for kind, arrays in zip(self.kinds, self.layers, strict=True)
        ]

    def clear(self, first: int, count: int) -> None:
        """For new sequences. Old keys and values can stay, as no token looks beyond itself."""
        for kind, arrays in zip(self.kinds, self.layers, strict=True):
            for state in arrays if isinstance(kind, States) else ():
                part = state[first : first + count]
                overwrite(part, _ops.zeros(part.shape, FLOAT32, device=self._device))

    def grow(self, capacity: int, length: int) -> None:
        """Keeps the first `length` tokens. Only one layer is held twice at a time."""
        for layer, kind in enumerate(self.kinds):
            if isinstance(kind, States) or _places(kind, capacity) == _places(kind, self.capacity):
                continue
            (old,), (new,) = self.layers[layer], self._new_layer(kind, capacity)
            if length:
                overwrite(new[:, :, :, :length], old[:, :, :, :length])
            self.layers[layer] = (new,)
        self.capacity = capacity

    def _shapes(self, kind: KeysAndValues | States, length: int) -> list[tuple[int, ...]]:
        if isinstance(kind, States):
            return [(self._slots, *shape) for shape in kind.shapes]
        return [(2, self._slots, kind.heads, _places(kind, length), kind.head_size)]

    def _layer_dtype(self, kind: KeysAndValues | States) -> np.dtype:
        return FLOAT32 if isinstance(kind, States) else self._dtype

    def _layer_bytes(self, kind: KeysAndValues | States, length: int) -> int:
        return self._layer_dtype(kind).itemsize * sum(map(math.prod, self._shapes(kind, length)))

    def _new_layer(self, kind: KeysAndValues | States, capacity: int) -> tuple[Tensor, ...]:
        dtype = self._layer_dtype(kind)
        return tuple(_zeros(shape, dtype, self._device) for shape in self._shapes(kind, capacity))


def overwrite(target: Tensor, source: Tensor) -> None:
    backend_of(target.device).bind_copy(target._storage(), source._storage())()


def _places(kind: KeysAndValues, length: int) -> int:
    return min(length, kind.window or length)


def _zeros(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Tensor:
    if device != CPU:
        return _ops.zeros(shape, dtype, device=device)
    # These zeros take memory only where they are written. NumPy's would take huge pages.
    memory = mmap.mmap(-1, dtype.itemsize * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return tensor(np.ndarray(shape, dtype, memory))
