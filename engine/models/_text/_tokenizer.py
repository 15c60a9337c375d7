"""Text to token ids and back, from a model folder's tokenizer files or a GGUF file's keys."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .._files._folder import ModelFolder
from .._settings import Settings
from ._growth import GrowthError, require_bounded_growth

if TYPE_CHECKING:
    from ._chat_template import ChatTemplate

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
        self._settings, self._template_key = keys, "tokenizer.chat_template"
        self._backend, self._special_tokens = vocabulary.backend, vocabulary.special_tokens
        self._first, self._last = vocabulary.first, vocabulary.last

    def _read_files(self, folder: ModelFolder) -> None:
        import tokenizers

        self._settings = folder.settings("tokenizer_config.json")
        self._template_key = "chat_template"
        if (data := folder.read("tokenizer.json")) is None:
            raise FileNotFoundError(
                f"{folder.describe('tokenizer.json')} does not exist; write it with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        with self._blaming_the_file():
            self._backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
            require_bounded_growth(self._backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        named = {**folder.settings("special_tokens_map.json").values, **self._settings.values}
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        self._special_tokens = {
            name: text
            for name, text in spelled.items()
            if name.endswith("_token") and isinstance(text, str)
        }

    @property
    def eos_token_id(self) -> int | None:
        """The token that ends a text or a reply, if the tokenizer names one."""
        token = self._special_tokens.get("eos_token")
        with self._blaming_the_file():
            return None if token is None else self._backend.token_to_id(token)

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    def encode(self, text: str) -> list[int]:
        """Plain text, with whatever the tokenizer adds to it, such as a first token."""
        return [*self._first, *self._encode(text, add_special_tokens=True), *self._last]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True
    ) -> list[int]:
        """Messages, each with a "role" and a "content", as the chat template lays them out."""
        text = self._template.render(messages, add_generation_prompt=add_generation_prompt)
        return self._encode(text, add_special_tokens=False)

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
    def _template_source(self) -> tuple[str, str] | None:
        """The template's text, and where it is from."""
        if (data := self._folder.read("chat_template.jinja")) is not None:
            source = self._folder.describe("chat_template.jinja")
            try:
                return data.decode("utf-8-sig"), source
            except UnicodeDecodeError as cause:
                raise ValueError(f"{source} is not UTF-8 ({cause}); save it as UTF-8") from cause
        template = self._settings.get(self._template_key)
        if isinstance(template, list):
            named = [each for each in template if isinstance(each, dict)]
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        if template and not isinstance(template, str):
            raise self._settings.invalid(self._template_key, "text")
        return (template, self._settings.source) if template else None

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from ._chat_template import ChatTemplate

        if self._template_source is None:
            raise ValueError(f"{self._folder.url} has no chat template; give it plain text")
        text, source = self._template_source
        return ChatTemplate(text, source=source, special_tokens=self._special_tokens)
