"""From a dataset's records to batches of token ids and labels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._model import Model

IGNORED = -100  # as a label
_TEXT_FIELDS = ("messages", "text", "txt")


class Batch(NamedTuple):
    ids: np.ndarray  # [batch, tokens], padded on the right
    labels: np.ndarray  # for each position, the token that should follow it, or IGNORED


class Example(NamedTuple):
    ids: list[int]
    learned: list[bool]  # whether predicting each token counts in the loss


class ExampleMaker:
    def __init__(self, model: Model, *, field: str | None, max_length: int, source: str) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._field, self._source = field, source
        self.max_length = min(max_length, model.context_length)
        end = self._tokenizer.eos_token_id
        self._end = list(model.stop_tokens[:1]) if end is None else [end]
        self.truncated = 0  # records so far that were cut to the length

    def batch(self, records: Sequence[Mapping[str, Any]]) -> Batch:
        examples = [self._example(record) for record in records]
        self.truncated += sum(len(each.ids) > self.max_length for each in examples)
        length = min(max(len(each.ids) for each in examples), self.max_length)
        ids = np.zeros((len(examples), max(length, 2)), np.int64)
        learned = np.zeros(ids.shape, bool)
        for row, example in enumerate(examples):
            ids[row, : len(example.ids)] = example.ids[:length]
            learned[row, : len(example.ids)] = example.learned[:length]
        if ids.min() < 0 or ids.max() >= self._model.vocabulary_size:
            raise self._error("holds a token that the model does not have; check its tokenizer")
        return Batch(ids[:, :-1].copy(), np.where(learned, ids, IGNORED)[:, 1:])

    def _example(self, record: Mapping[str, Any]) -> Example:
        if self._field is None and record.get("completion") is not None and "prompt" in record:
            return self._completion(record["prompt"], record["completion"])
        wanted = [self._field] if self._field else _TEXT_FIELDS
        if not (present := [name for name in wanted if name in record]):
            raise self._error(
                f"has no {' or '.join(wanted)} field, only {', '.join(map(str, record)):.200}; "
                "name the one to learn from with --field"
            )
        value = next((record[name] for name in present if record[name] is not None), "")
        if isinstance(value, list):
            return self._chat(value)
        text = self._text(value)
        ids = self._tokenizer.encode(text) + self._end if text.strip() else []
        return Example(ids, [True] * len(ids))

    def _completion(self, prompt: Any, completion: Any) -> Example:
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._chat(prompt + completion, first_learned=len(prompt))
        prompt = self._text(prompt)
        ids = self._tokenizer.encode(prompt + self._text(completion)) + self._end
        start = _shared_length(self._tokenizer.encode(prompt), ids)
        return Example(ids, [index >= start for index in range(len(ids))])

    def _chat(self, messages: list[Any], first_learned: int = 0) -> Example:
        """Only the assistant's turns are learned, each with whatever closes it."""
        for message in messages:
            parts = (
                [message.get("role"), message.get("content")] if isinstance(message, dict) else []
            )
            if not parts or not all(isinstance(part, str) for part in parts):
                raise self._error(
                    f'has {message!r:.80} as a message; give each a "role" and "content"'
                )
        encode = self._tokenizer.encode_chat
        ids = encode(messages, add_generation_prompt=False) if messages else []
        learned = [False] * len(ids)
        for turn in range(max(first_learned, 1), len(messages)):
            if messages[turn]["role"].lower() != "assistant":
                continue
            start = _shared_length(encode(messages[:turn], add_generation_prompt=True), ids)
            if start >= self.max_length:
                break
            stop = _shared_length(encode(messages[: turn + 1], add_generation_prompt=False), ids)
            learned[start:stop] = [True] * (stop - start)
        return Example(ids, learned)

    def _text(self, value: Any) -> str:
        if isinstance(value, bytes):
            try:
                return value.decode("utf-8-sig")
            except UnicodeDecodeError as cause:
                raise self._error(f"is not UTF-8 ({cause}); convert it") from cause
        if not isinstance(value, str):
            raise self._error(f"has {value!r:.80} where text belongs; choose a field with --field")
        return value

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"a record of {self._source} {problem}")


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
