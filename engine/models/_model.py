"""A loaded language model."""

import contextlib
import functools
import operator
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from .._core import tensor
from ._families._architecture import Architecture, Parameters
from ._files._folder import ModelFolder
from ._generation import _batching
from ._generation._batching import Request
from ._generation._decoder import Decoder
from ._generation._rules import Overridden, Rules
from ._generation._sampling import Sampler
from ._text._tokenizer import Tokenizer

_SMALLEST_CAPACITY = 512


class Model:
    """A language model, made by `load_model`. Any number of threads may use it at once."""

    def __init__(
        self,
        folder: ModelFolder,
        architecture: Architecture,
        parameters: Parameters,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._generation_config = generation_config or {}
        self._folder, self._architecture, self._parameters = folder, architecture, parameters
        self._idle: list[Decoder] = []  # the last one used, for its plan and its cache

    @property
    def context_length(self) -> int:
        """The most tokens that the model can attend to."""
        return self._architecture.context_length

    @property
    def vocabulary_size(self) -> int:
        return self._architecture.vocabulary_size

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end a generation, from generation_config.json or else config.json."""
        generation, config = map(self._folder.settings, ("generation_config.json", "config.json"))
        files = generation, config, config.table("text_config")
        return tuple(next(filter(None, (file.token_ids("eos_token_id") for file in files)), ()))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Loaded on first use, so a folder without one can still be run on token ids."""
        return Tokenizer(self._folder)

    def logits(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Float32 [tokens, vocabulary]: row i scores the token that follows the first i + 1."""
        ids = self._checked(token_ids)
        decoder = Decoder(self._architecture, self._parameters, len(ids))
        result_bytes = 4 * len(ids) * self.vocabulary_size
        decoder.make_room(len(ids), read_tokens=len(ids), result_bytes=result_bytes)
        hidden = np.concatenate([chunk.numpy()[0] for chunk in decoder.read(ids[None])])
        return decoder.logits(tensor(hidden))

    def generate(
        self,
        token_ids: Sequence[int] | np.ndarray,
        max_tokens: int = 32,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        reuse: bool = True,
    ) -> Generator[int, None, None]:
        """Yields new token ids, greedily unless there is a `temperature`.

        It ends after `max_tokens`, when the context is full, or once it has yielded one of
        `stop_tokens`, which default to the model's. With `reuse`, what the prompt shares with the
        start of the last prompt and its reply is not read again.
        """
        sampling = {"top_k": top_k, "top_p": top_p, "seed": seed, "stop_tokens": stop_tokens}
        pairs = self.generate_batch([token_ids], max_tokens, temperature, reuse=reuse, **sampling)
        return (token for _, token in pairs)

    def generate_batch(
        self,
        prompts: Iterable[Sequence[int] | np.ndarray],
        max_tokens: int = 32,
        temperature: float = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        batch_size: int = 16,
        reuse: bool = True,
    ) -> Generator[tuple[int, int], None, None]:
        """Yields (prompt's index, new token id), treating each prompt as `generate` would.

        One pass over the weights gives a token for each of up to `batch_size` prompts. When one
        of them ends, another takes its place. `reuse` applies to one prompt at a time.
        """
        checked = [self._checked(each) for each in prompts]
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens is {max_tokens}; set it to 0 or more")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size is {batch_size}; set it to 1 or more")
        requests = [
            Request(
                index,
                ids.tolist(),
                # The last token is never read back, so it needs no place in the context.
                min(max_tokens, self.context_length - len(ids) + 1),
                Sampler(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed),
                self._rules,
                len(ids),
            )
            for index, ids in enumerate(checked)
        ]
        stops = frozenset(self.stop_tokens if stop_tokens is None else stop_tokens)
        return self._generate(requests if max_tokens else [], batch_size, stops, reuse)

    def close(self) -> None:
        """Stop fetching weights that have not arrived."""
        self._folder.checkpoint.close()
        self._idle.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model at {self._folder.url}>"

    @functools.cached_property
    def _rules(self) -> Rules:
        # Older folders have these settings in config.json, and a GGUF file in its header.
        file = self._folder.settings("generation_config.json")
        file = file if file.values else self._folder.settings("config.json")
        settings = Overridden(file, self._generation_config)
        return Rules(settings, self.vocabulary_size, self.stop_tokens)

    def _generate(
        self, requests: Sequence[Request], batch_size: int, stops: frozenset[int], reuse: bool
    ) -> Generator[tuple[int, int], None, None]:
        if not requests:
            return
        slots, length = min(batch_size, len(requests)), max(each.length for each in requests)
        capacity = min(max(2 * length, _SMALLEST_CAPACITY), self.context_length)
        decoder = self._take_decoder(slots) or Decoder(
            self._architecture, self._parameters, capacity, slots
        )
        decoder.make_room(
            length,
            read_tokens=slots * max(len(each.ids) for each in requests),
            result_bytes=4 * slots * self.vocabulary_size,
            reuse=reuse,
        )
        if decoder.capacity < length:
            decoder.grow(capacity, np.array(requests[0].ids))
        try:
            yield from _batching.generate(decoder, requests, stops)
        finally:
            self._idle[:] = [decoder]

    def _take_decoder(self, slots: int) -> Decoder | None:
        with contextlib.suppress(IndexError):
            if (decoder := self._idle.pop()).slots == slots:
                return decoder
        return None

    def _checked(self, token_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        ids = np.asarray(token_ids)
        if not ids.size:
            raise ValueError("the prompt has no tokens; give at least one")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(
                f"token_ids must be one sequence of integers, not {ids.dtype} of shape "
                f"{ids.shape}; model.tokenizer.encode(text) makes one"
            )
        if len(ids) > self.context_length:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, but the context of {self._folder.url} holds "
                f"{self.context_length:,}; shorten it"
            )
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary_size)]).size:
            raise ValueError(
                f"token id {outside[0]} is outside the {self.vocabulary_size:,} that "
                f"{self._folder.url} has; use the model's own tokenizer"
            )
        return ids.astype(np.int64)
