"""Sequences on their way through a model: their key-value cache, and the step that extends them."""

import math
import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from ... import _ops
from ..._compiler import function
from ..._core import CPU, Tensor, tensor
from .._families._architecture import Architecture, Parameters, Tokens

CHUNK_TOKENS = 512  # bounds the memory that a long prompt's activations take


def _empty_cache(shape: tuple[int, ...], dtype: np.dtype, device: str) -> Tensor:
    if device != CPU:
        return _ops.zeros(shape, dtype, device=device)
    # These zeros take memory only where they are written. NumPy's would take huge pages.
    memory = mmap.mmap(-1, dtype.itemsize * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return tensor(np.ndarray(shape, dtype, memory))


def _keep_freed_memory() -> None:
    """Otherwise each layer's activations go back to the system and are faulted in again, which
    takes a quarter of a long prompt's time. glibc keeps twice the largest block that was freed,
    if that is below 32 MiB. This one is never touched."""
    np.empty(30 * 2**20, np.uint8)


class Decoder:
    """Has `slots` for sequences of up to `capacity` tokens each, which advance together."""

    def __init__(
        self, architecture: Architecture, parameters: Parameters, capacity: int, slots: int = 1
    ) -> None:
        self.capacity, self.slots = capacity, slots
        self._architecture, self._parameters = architecture, parameters
        device = self._device = next(iter(parameters.tensors.values())).device
        dtype = np.dtype(np.float16 if parameters.reduced and device == CPU else np.float32)
        shape = (2, slots, architecture.key_heads, capacity, architecture.head_size)
        self._cache = [_empty_cache(shape, dtype, device) for _ in range(architecture.layers)]
        self._position_bytes = architecture.layers * math.prod(shape) // capacity * dtype.itemsize
        self._longest = 0
        self._trace_afresh()

    def make_room(self, length: int, *, read_tokens: int, result_bytes: int = 0) -> None:
        """To be called before sequences start that will reach `length` tokens."""
        self._longest = max(self._longest, length)
        architecture = self._architecture
        token_bytes = 4 * (6 * architecture.width + 3 * architecture.inner_width)
        size = self._longest * self._position_bytes + min(read_tokens, CHUNK_TOKENS) * token_bytes
        if self._parameters.make_room(self, size + 2 * result_bytes):
            self._trace_afresh()

    def read(self, ids: np.ndarray, first_slot: int = 0) -> Iterator[Tensor]:
        """Starts [sequences, tokens] in consecutive slots, and yields chunks of hidden states.

        Ops run one by one here, so each waits only for its own weights to arrive.
        """
        _keep_freed_memory()
        count, cache = len(ids), self._cache
        if count < self.slots:
            cache = [layer[:, first_slot : first_slot + count] for layer in cache]
        for start in range(0, ids.shape[1], CHUNK_TOKENS):
            inputs = self._inputs(ids[:, start : start + CHUNK_TOKENS], np.full(count, start))
            chunk, positions, starts = (tensor(each, self._device) for each in inputs)
            tokens = Tokens(chunk, positions, cache, starts)
            yield self._architecture.hidden_states(self._parameters, tokens)

    def logits(self, hidden: Tensor) -> np.ndarray:
        return self._architecture.logits(self._parameters, hidden).numpy()

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        """The logits that follow one more token in each slot, from one native call."""
        ids = np.array(tokens, np.int64)[:, None]
        return self._step(*self._inputs(ids, np.array(positions, np.int64))).numpy()[:, 0]

    def _inputs(self, ids: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
        positions = starts[:, None] + np.arange(ids.shape[1])
        return np.ascontiguousarray(ids), self._architecture.encode_positions(positions), starts

    def _trace_afresh(self) -> None:
        # The step must not refer to the decoder, whose memory should go when it does.
        architecture, parameters, cache = self._architecture, self._parameters, self._cache
        device = self._device

        def step(ids: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
            ids, positions, starts = (each.to(device) for each in (ids, positions, starts))
            hidden = architecture.hidden_states(parameters, Tokens(ids, positions, cache, starts))
            return architecture.logits(parameters, hidden)

        self._step = function(step, optimize=False)
