"""From a dataset's records to token ids, each marked as learned or not, and batches of them."""

import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._model import Model
from .._text import require_options, stop_tokens_of
from .._text._chat_template import TemplateError
from ._recipe import Recipe
from ._records import Chat, Message, RecordReader, Text, TokenIds
from ._replies import Replies, Turn

IGNORED = -100  # as a label
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
OPENING, CLOSING = (
    "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}",
    "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}",
)

_log = logging.getLogger("millpond.engine")


class Batch(NamedTuple):
    ids: np.ndarray  # [sequences, tokens], padded on the right
    labels: np.ndarray  # for each position, the token that should follow it, or IGNORED


class Example(NamedTuple):
    """What one record gives. A chat whose turns have different prompts is several sequences."""

    sequences: list[TokenIds]  # each ends with a learned token
    is_cut: bool

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self.sequences)


def batch_of(examples: Iterable[Example]) -> Batch:
    sequences = [each for example in examples for each in example.sequences]
    ids = np.zeros((len(sequences), max((len(it.ids) for it in sequences), default=2)), np.int64)
    learned = np.zeros(ids.shape, bool)
    for row, each in enumerate(sequences):
        ids[row, : len(each.ids)], learned[row, : len(each.ids)] = each
    return Batch(ids[:, :-1].copy(), np.where(learned, ids, IGNORED)[:, 1:])


class ExampleMaker:
    """Gives a record the tokens that the model would see, and marks those that it should say."""

    def __init__(self, model: Model, recipe: Recipe, *, prefers_text: bool = False) -> None:
        self._model, self._tokenizer = model, (tokenizer := model.tokenizer)
        self._reader = RecordReader(
            recipe.field, tokenizer.has_chat_template, recipe.chat, prefers_text
        )
        self._options, self._warned = dict(recipe.template_options), set[str]()
        self._has_odd_role = False
        self.max_length = min(recipe.max_length, model.context_length)
        end = tokenizer.eos_token_id
        self._end = list(model.stop_tokens[:1]) if end is None else [end]
        known = (it for it in stop_tokens_of(model) if 0 <= it < model.vocabulary_size)
        self._stops = tuple(filter(None, (self._spelled([it]) for it in known)))
        if self._options:
            require_options(model, self._options)
            self._warn(
                "`template_options` change how a prompt is laid out; give the same when you run "
                "the model"
            )

    def __call__(self, record: Mapping[str, Any]) -> Example:
        match found := self._reader.read(record):
            case Text():
                sequences, is_cut = [self._text(found)], False
            case Chat():
                sequences, is_cut = self._chat(found)
            case TokenIds():
                sequences, is_cut = [found], False
        kept = []
        for ids, learned in sequences:
            is_cut |= any(learned[self.max_length :])
            places = np.flatnonzero(learned[1 : self.max_length])
            if places.size:
                kept.append(TokenIds(ids[: (end := places[-1] + 2)], [False, *learned[1:end]]))
        if any(not 0 <= min(ids) <= max(ids) < self._model.vocabulary_size for ids, _ in kept):
            raise ValueError(
                "a record holds a token that the model does not have; check its tokenizer, "
                "and the `dtype` of a token file"
            )
        return Example(kept, is_cut)

    def marked(self, sequence: TokenIds) -> str:
        """The text, with brackets around what is learned."""
        text, end = "", 0
        for is_learned, run in itertools.groupby(sequence.learned):
            # A token's text can depend on those before it.
            done = len(self._spelled(sequence.ids[:end]))
            piece = self._spelled(sequence.ids[: (end := end + len(list(run)))])[done:]
            text += f"{OPENING}{piece}{CLOSING}" if is_learned else piece
        return text

    def _text(self, record: Text) -> TokenIds:
        if record.prompt is None and not record.text.strip():
            return TokenIds([], [])
        self._compare_with_run(text := (record.prompt or "") + record.text)
        ids = self._plain(text)
        if not text.rstrip().endswith(self._stops) and ids[-1:] != self._end:
            ids += self._end
        start = 0 if record.prompt is None else _shared_length(self._plain(record.prompt), ids)
        return TokenIds(ids, [index >= start for index in range(len(ids))])

    def _plain(self, text: str) -> list[int]:
        """Without a second first or last token, where the text has its own."""
        ids, own = self._tokenizer.encode(text), self._encode(text)
        added = self._tokenizer.encode("")
        if len(ids) > len(own) > 0:
            ids = ids[1:] if ids[0] == ids[1] == own[0] and ids[0] in added else ids
            ids = ids[:-1] if ids[-2:] == self._end * 2 != own[-2:] else ids
        return ids

    def _compare_with_run(self, text: str) -> None:
        if self._tokenizer.has_chat_template and self._turn_mark not in text:
            self._warn(
                "the records are learned as plain text, but `millpond run` puts a prompt into this "
                "model's chat template; run it with --raw, or train on messages, or on prompts "
                "and completions with chat=True"
            )

    @functools.cached_property
    def _turn_mark(self) -> str:
        """What the template puts after a question. A text that has it is laid out already."""
        question = [{"role": "user", "content": "Zq7"}]
        try:
            after = self._tokenizer._render(question, {"add_generation_prompt": True})
        except TemplateError:
            return "\0"
        return next(iter(after.rpartition("Zq7")[2].split()), "\0")

    def _chat(self, chat: Chat) -> tuple[list[TokenIds], bool]:
        """The sequences, and whether a turn begins past the length."""
        if not self._has_odd_role and (odd := _odd_role(chat)):
            self._has_odd_role = True
            self._warn(
                f"a record has a message of the role {odd!r:.40}, which is not learned; if that "
                'or another unusual role is the assistant\'s, rename it to "assistant"'
            )
        if not chat.learned:
            return [], False
        options = self._options | chat.options
        if "tools" in options and not self._tokenizer._template(has_tools=True).mentions("tools"):
            self._warn("the chat template makes no use of the records' tools, so prompts lack them")

        def render(messages: Sequence[Message], opens_reply: bool) -> str:
            variables = options | {"add_generation_prompt": opens_reply}
            return self._tokenizer._render(messages, variables)

        turns: list[tuple[Turn, list[int]]] = []
        try:
            replies = Replies(render, chat.messages, stops=self._stops, warn=self._warn)
            for place in chat.learned:
                prompt = self._encode((turn := replies.turn(place)).prompt)
                if len(prompt) >= self.max_length:
                    break
                turns.append((turn, prompt))
        except TemplateError as cause:
            raise ValueError(f"{cause.reason}; change the record's messages") from cause
        return self._joined(turns, replies), len(turns) < len(chat.learned)

    def _joined(self, turns: list[tuple[Turn, list[int]]], replies: Replies) -> list[TokenIds]:
        """A turn shares a later turn's sequence, if that begins with its very prompt."""
        sequences: list[tuple[str, TokenIds]] = []
        for turn, prompt in reversed(turns):
            for text, (ids, learned) in sequences:
                if ids[: len(prompt)] == prompt and (reply := replies.laid_out(turn, text)):
                    stop = _shared_length(self._encode(turn.prompt + reply), ids)
                    if stop >= len(self._encode(turn.prompt + reply.rstrip())):
                        learned[len(prompt) : stop] = [True] * (stop - len(prompt))
                        break
            else:
                ids = self._continued(turn, prompt)
                learned = [index >= len(prompt) for index in range(len(ids))]
                sequences.insert(0, (turn.prompt + turn.reply, TokenIds(ids, learned)))
        return [sequence for _, sequence in sequences]

    def _continued(self, turn: Turn, prompt: list[int]) -> list[int]:
        """A model is given the prompt's own tokens, even where the reply would merge with them."""
        ids = self._encode(turn.prompt + turn.reply)
        if ids[: len(prompt)] == prompt:
            return ids
        for anchor in ("\0", "\n", "0"):  # alone, a reply may be given a space before it
            lead, both = self._encode(anchor), self._encode(anchor + turn.reply)
            if both[: len(lead)] == lead != self._encode(""):
                return prompt + both[len(lead) :]
        return prompt + self._encode(turn.reply)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer._encode(text, add_special_tokens=False)

    def _spelled(self, ids: Sequence[int]) -> str:
        return self._tokenizer._backend.decode(ids, skip_special_tokens=False)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def _odd_role(chat: Chat) -> str | None:
    return next((it["role"] for it in chat.messages if it["role"] not in _USUAL_ROLES), None)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
