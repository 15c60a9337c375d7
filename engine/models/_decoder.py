"""One sequence on its way through a model: its key-value cache, and the step that extends it."""

import math
import mmap
from collections.abc import Iterator

import numpy as np

from .._tensor import Tensor, tensor
from .._traced import function
from ._architecture import Architecture, Parameters, Tokens

_CHUNK_TOKENS = 512  # bounds the memory that a long prompt's activations take


def _untouched(shape: tuple[int, ...]) -> np.ndarray:
    """Zeros that take memory only where they are written. NumPy's would take huge pages."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return np.ndarray(shape, np.float32, memory)


class Decoder:
    """Serves one sequence at a time, of up to `capacity` tokens."""

    def __init__(self, architecture: Architecture, parameters: Parameters, capacity: int) -> None:
        self.capacity = capacity
        self._architecture, self._parameters = architecture, parameters
        shape = (2, 1, architecture.key_heads, capacity, architecture.head_size)
        cache = [tensor(_untouched(shape)) for _ in range(architecture.layers)]

        def hidden_states(ids: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
            return architecture.hidden_states(parameters, Tokens(ids, positions, cache, starts))

        self._hidden_states = hidden_states
        self._step = function(
            lambda *inputs: architecture.logits(parameters, hidden_states(*inputs)), optimize=False
        )

    def read(self, ids: np.ndarray) -> Iterator[Tensor]:
        """Starts a sequence, and yields the hidden states of its tokens, a chunk at a time.

        Ops run one by one here, so each waits only for its own weights to arrive.
        """
        for start in range(0, len(ids), _CHUNK_TOKENS):
            inputs = self._inputs(ids[start : start + _CHUNK_TOKENS], start)
            yield self._hidden_states(*map(tensor, inputs))[0]

    def logits(self, hidden: Tensor) -> np.ndarray:
        return self._architecture.logits(self._parameters, hidden).numpy()

    def step(self, token: int, position: int) -> np.ndarray:
        """The logits that follow one more token, from a plan that is one native call."""
        return self._step(*self._inputs(np.array([token], np.int64), position)).numpy()[0, 0]

    def _inputs(self, ids: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        positions = np.arange(start, start + len(ids))[None]
        return ids[None], self._architecture.encode_positions(positions), np.array([start])
