"""Sequences on their way through a model: their cache, and the step that extends them."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from ... import _ops
from ..._compiler import function
from ..._core import CPU, Tensor, keep_freed_memory, tensor
from .._families._architecture import Architecture, Parameters, Tokens
from ._cache import Cache
from ._history import REWRITTEN_TOKENS, Bookmark, History

CHUNK_TOKENS = 512  # bounds the memory that a long prompt's activations take


class Decoder:
    """Has `slots` for sequences of up to `capacity` tokens each, which advance together.

    With one slot it can reuse what it holds, so that a prompt costs only its new tokens.
    """

    def __init__(
        self, architecture: Architecture, parameters: Parameters, capacity: int, slots: int = 1
    ) -> None:
        self.slots, self.short_context = slots, architecture.short_context
        self._architecture, self._parameters = architecture, parameters
        device = self._device = next(iter(parameters.tensors.values())).device
        dtype = np.dtype(np.float16 if parameters.reduced and device == CPU else np.float32)
        self._cache = Cache(architecture, capacity, slots, dtype, device)
        self._history = History(self._cache)
        self._reuses, self._longest = False, 0
        self._is_long = False  # whether the history has the positions of a text past short_context
        self._trace_afresh()

    @property
    def capacity(self) -> int:
        return self._cache.capacity

    def make_room(
        self, length: int, *, read_tokens: int, result_bytes: int = 0, reuse: bool = False
    ) -> None:
        """To be called before sequences start that will reach `length` tokens."""
        self._longest, self._reuses = max(self._longest, length), reuse and self.slots == 1
        cache = self._cache
        size = cache.bytes_at(self._longest)
        if self._reuses:
            size += cache.bytes_at(length, cache.overwriting(length))  # the bookmark, at most
        size += min(read_tokens, CHUNK_TOKENS) * 4 * self._architecture.token_values
        if self._parameters.make_room(self, size + 2 * result_bytes):
            self._trace_afresh()

    def grow(self, capacity: int, prompt: np.ndarray) -> None:
        """Keeps what that prompt can reuse."""
        self._rewind(prompt)
        self._trace_afresh()  # the plan holds on to the old cache
        self._cache.grow(capacity, len(self._history))

    def may_pad(self, length: int) -> bool:
        """Whether tokens after a sequence's end, up to this length, leave its cache as it was."""
        return not self._cache.overwriting(length)

    def start(self, prompts: Sequence[np.ndarray], first_slot: int, reach: int) -> np.ndarray:
        """The logits that follow each prompt. None of them will grow past `reach` tokens."""
        lengths = np.array([len(prompt) for prompt in prompts])
        ids = np.zeros((len(prompts), lengths.max()), np.int64)
        for row, prompt in zip(ids, prompts, strict=True):
            row[: len(prompt)] = prompt
        self._rewind(ids[0])
        known = len(self._history)
        if self._reuses:
            position = max(known, ids.shape[1] - REWRITTEN_TOKENS)
            self._history.bookmark = Bookmark(self._cache, position, reach)
        (hidden,) = collections.deque(self.read(ids, first_slot, lengths), maxlen=1)
        count, tokens, width = hidden.shape
        ends = np.arange(count) * tokens + lengths - 1 - (ids.shape[1] - tokens)
        return self.logits(_ops.take(hidden.reshape(-1, width), ends, axis=0))

    def read(
        self, ids: np.ndarray, first_slot: int = 0, lengths: np.ndarray | None = None
    ) -> Iterator[Tensor]:
        """Reads [sequences, tokens] into consecutive slots, and yields chunks of hidden states.

        Ops run one by one here, so each waits only for its own weights to arrive.
        """
        keep_freed_memory()
        (count, length), history = ids.shape, self._history
        lengths = np.full(count, length) if lengths is None else lengths
        if not history:
            self._cache.clear(first_slot, count)
        cache = self._cache.of_slots(first_slot, count)
        further, values = (
            max(length - len(history) - CHUNK_TOKENS, 0),
            self._architecture.token_values,
        )
        with self._parameters.reading_further(further, count * values) as granted:
            step = CHUNK_TOKENS + granted
            for start in range(len(history), length, step):
                part = ids[:, start : start + step]
                inputs = self._inputs(part, np.full(count, start), lengths)
                chunk, positions, starts = (tensor(each, self._device) for each in inputs)
                pause = history.bookmark and history.bookmark.pause(start, start + part.shape[1])
                history.begin(part.shape[1])
                tokens = Tokens(chunk, positions, cache, starts, pause)
                hidden = self._architecture.hidden_states(self._parameters, tokens)
                history.finish(part[0].tolist() if self._reuses else [])
                yield hidden

    def logits(self, hidden: Tensor) -> np.ndarray:
        return self._architecture.logits(self._parameters, hidden).numpy()

    def step(self, tokens: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        """The logits that follow one more token in each slot, from one native call."""
        ids = np.array(tokens, np.int64)[:, None]
        self._history.begin(1)
        logits = self._step(*self._inputs(ids, np.array(positions, np.int64))).numpy()[:, 0]
        self._history.finish([tokens[0]] if self._reuses else [])
        return logits

    def _rewind(self, prompt: np.ndarray) -> None:
        is_long = len(prompt) > (self.short_context or len(prompt))
        if self._reuses and is_long == self._is_long:
            self._history.rewind(prompt)
        else:
            self._history.forget()
            self._is_long = is_long

    def _inputs(
        self, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        positions = starts[:, None] + np.arange(ids.shape[1])
        encoded = self._architecture.encode_positions(positions, lengths)
        return np.ascontiguousarray(ids), encoded, starts

    def _trace_afresh(self) -> None:
        # The step must not refer to the decoder, whose memory should go when it does.
        architecture, parameters, cache = self._architecture, self._parameters, self._cache.layers
        device = self._device

        def step(ids: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
            ids, positions, starts = (each.to(device) for each in (ids, positions, starts))
            hidden = architecture.hidden_states(parameters, Tokens(ids, positions, cache, starts))
            return architecture.logits(parameters, hidden)

        self._step = function(step, optimize=False)
