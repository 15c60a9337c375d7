"""What a model's generation_config.json does to the logits, before a token is chosen from them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._settings import Settings

_OBEYED = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_last_n",
    "repetition_penalty",
    "sequence_bias",
    "suppress_tokens",
)
_REFUSED = {  # each with the value that does nothing
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "num_beams": 1,
    "penalty_alpha": 0,
    "stop_strings": None,
    "token_healing": False,
    "watermarking_config": None,
}


class Overridden(Settings):
    """A file's settings under the caller's, which are blamed for their own faults."""

    def __init__(self, file: Settings, overrides: Mapping[str, Any]) -> None:
        super().__init__({**file.values, **overrides}, file.source)
        self._file, self._own = file, Settings(overrides, "`generation_config`")

    def invalid(self, name: str, expected: str) -> ValueError:
        return (self._own if name in self._own.values else self._file).invalid(name, expected)

    def unsupported(self, name: str, advice: str) -> NotImplementedError:
        return (self._own if name in self._own.values else self._file).unsupported(name, advice)


def checked_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in overrides or ():
        if name not in _OBEYED and name not in _REFUSED:
            raise ValueError(f"`generation_config` has {name!r}; it takes {', '.join(_OBEYED)}")
    return dict(overrides or {})


class Rules:
    """As transformers applies them. How to sample, and for how long, is for the caller to say."""

    def __init__(self, settings: Settings, vocabulary_size: int, ends: Collection[int]) -> None:
        for name, idle in _REFUSED.items():
            if settings.get(name) not in (None, idle, []):
                advice = f"set it to null with `generation_config` to go without {name}"
                raise settings.unsupported(name, advice)
        self._settings, self._size = settings, vocabulary_size
        self._penalty = np.float32(settings.positive("repetition_penalty", 1))
        self._penalized = settings.count("penalty_last_n", -1, least=-1)  # GGUF's; -1 is all
        self._ngram = settings.count("no_repeat_ngram_size", 0, least=0)
        self._min_length = settings.count("min_length", 0, least=0)
        self._min_new = settings.count("min_new_tokens", 0, least=0)
        self._ends, self._never, self._not_first = (
            [each for each in ids if 0 <= each < vocabulary_size]
            for ids in (
                ends,
                *map(settings.token_ids, ("suppress_tokens", "begin_suppress_tokens")),
            )
        )
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}  # by the tokens that go before
        for pair in settings.sequence("sequence_bias", list, []):
            if len(pair) != 2 or type(pair[1]) not in (int, float) or not abs(pair[1]) < 1e38:
                raise settings.invalid("sequence_bias", "pairs of token ids and a number")
            self._add_bias("sequence_bias", *pair)
        for ids in settings.sequence("bad_words_ids", list, []):
            if not (len(ids) == 1 and ids[0] in self._ends):
                self._add_bias("bad_words_ids", ids, -math.inf)
        self._prefix_lengths = sorted(set(map(len, self._biases)))

    def apply(self, logits: np.ndarray, ids: list[int], prompt_length: int) -> np.ndarray:
        """`ids` are the prompt and what has been generated."""
        made, banned = len(ids) - prompt_length, list(self._never)
        if not made:
            banned += self._not_first
        if made < self._min_new or (not self._min_new and len(ids) < self._min_length):
            banned += self._ends
        if 0 < self._ngram <= len(ids):
            grams = np.lib.stride_tricks.sliding_window_view(np.array(ids), self._ngram)
            banned += grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1].tolist()
        if not banned and not self._biases and self._penalty == 1:
            return logits
        logits = logits.copy()
        for length in (each for each in self._prefix_lengths if each <= len(ids)):
            for token, bias in self._biases.get(tuple(ids[len(ids) - length :]), {}).items():
                logits[token] += bias
        if self._penalty != 1 and self._penalized:
            seen = np.array(ids if self._penalized < 0 else ids[-self._penalized :])
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        logits[banned] = -np.inf
        if logits.max() == -np.inf:
            raise ValueError(
                f"{self._settings.source} forbids every token; relax it with `generation_config`"
            )
        return logits

    def _add_bias(self, name: str, ids: Any, bias: float) -> None:
        is_list = isinstance(ids, list) and ids
        if not is_list or not all(type(each) is int and 0 <= each < self._size for each in ids):
            raise self._settings.invalid(name, f"made of lists of token ids below {self._size}")
        self._biases.setdefault(tuple(ids[:-1]), {})[ids[-1]] = bias
