"""Text to token ids and back, from a model folder's tokenizer files or a GGUF file's keys."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._files._folder import ModelFolder
from .._settings import Settings
from ._growth import GrowthError
from ._template_files import TemplateText, find_template

_BAD_CONTENTS = (UnicodeError, GrowthError)
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """A model's tokenizer and chat template. Get one from `Model.tokenizer`."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._first: list[int] = []  # around plain text, where the backend does not add them
        self._last: list[int] = []
        if folder.is_gguf:
            self._read_keys(Settings(folder.checkpoint.metadata, folder.url))
        else:
            self._read_files(folder)

    def _read_keys(self, keys: Settings) -> None:
        from ._gguf_vocabulary import GGUFVocabulary

        with self._blaming_the_file():
            vocabulary = GGUFVocabulary(keys)
        self._settings = keys
        self._backend, self._special_tokens = vocabulary.backend, vocabulary.special_tokens
        self._first, self._last = vocabulary.first, vocabulary.last

    def _read_files(self, folder: ModelFolder) -> None:
        from ._tokenizer_files import TokenizerFiles

        with self._blaming_the_file():
            files = TokenizerFiles(folder)
        self._settings, self._backend = files.settings, files.backend
        self._special_tokens, self._truncation_side = files.special_tokens, files.truncation_side

    @property
    def eos_token_id(self) -> int | None:
        """The token that ends a text or a reply, if the tokenizer names one."""
        token = self._special_tokens.get("eos_token")
        with self._blaming_the_file():
            return None if token is None else self._backend.token_to_id(token)

    @property
    def has_chat_template(self) -> bool:
        return self._default_template is not None

    def encode(self, text: str) -> list[int]:
        """Plain text, with whatever the tokenizer adds to it, such as a first token."""
        return [*self._first, *self._encode(text, add_special_tokens=True), *self._last]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> list[int]:
        """Messages, each with a "role" and a "content", as the chat template lays them out.

        `tools` are JSON schemas. `options` are the template's own, such as `enable_thinking`.
        """
        variables = {**options, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return self._encode(self._render(messages, variables), add_special_tokens=False)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        ids = list(token_ids)
        with self._blaming_the_file():
            return self._backend.decode(ids, skip_special_tokens=True)

    def decode_stream(self, token_ids: Iterable[int]) -> Iterator[str]:
        """Pieces of the text as the tokens arrive. A character split over tokens comes whole."""
        # A token's text can depend on the one before it, so the last piece is decoded again.
        context: list[int] = []
        pending: list[int] = []
        for token in token_ids:
            pending.append(token)
            piece = self.decode(context + pending)[len(self.decode(context)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                context, pending = pending, []
        if piece := self.decode(context + pending)[len(self.decode(context)) :]:
            yield piece

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            str.encode(text)
        except UnicodeEncodeError as cause:
            raise ValueError(
                f"the text is not valid Unicode at character {cause.start}; give it as UTF-8"
            ) from cause
        with self._blaming_the_file():
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        """The library raises a bare Exception for a file that makes no sense, or else panics."""
        try:
            yield
        except BaseException as cause:
            is_panic = type(cause).__name__ == "PanicException"
            if not (is_panic or type(cause) is Exception or isinstance(cause, _BAD_CONTENTS)):
                raise
            folder = self._folder
            source = folder.url if folder.is_gguf else folder.describe("tokenizer.json")
            raise ValueError(
                f"{source} is not a tokenizer that works ({cause!s:.300}); copy it again"
            ) from cause

    @functools.cached_property
    def _default_template(self) -> TemplateText | None:
        return find_template(self._folder, self._settings, "default")

    @functools.cached_property
    def _tool_template(self) -> TemplateText | None:
        return find_template(self._folder, self._settings, "tool_use")

    def _template(self, *, has_tools: bool) -> TemplateText:
        if not (template := (has_tools and self._tool_template) or self._default_template):
            raise ValueError(f"{self._folder.url} has no chat template; give it plain text")
        return template

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        from ._chat_template import render

        template = self._template(has_tools=variables.get("tools") is not None)
        if self._settings.get(name := "sanitize_control_tokens"):
            given = repr((messages, variables))
            for token in self._backend.get_added_tokens_decoder().values():
                if token.content in given and (token.special or token.content in template.text):
                    raise self._settings.unsupported(name, f"take {token} out of the messages")
        return render(template, messages, {**self._special_tokens, **variables})
