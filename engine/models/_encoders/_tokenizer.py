"""Texts to the token ids that an encoder reads, cut to its length."""

from collections.abc import Sequence

from .._files._folder import ModelFolder
from .._text._tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 12  # more than nearly any text has
_UNSETTLED_TOKENS = 16  # at the end of a part of a text, these may differ from the whole text's


class EncoderTokenizer(Tokenizer):
    def __init__(
        self, folder: ModelFolder, *, lower_case: bool, max_tokens: int | None, positions: int
    ) -> None:
        """Without `max_tokens`, the tokenizer's own limit holds. Neither can exceed `positions`."""
        super().__init__(folder)
        settings = self._settings
        if lower_case:
            self._lower_first()
        limit = max_tokens or settings.positive("model_max_length", positions)
        self.max_tokens = int(min(limit, positions))
        side = settings.choice("truncation_side", ["right", "left"], self._truncation_side)
        self._keeps_end = side == "left"
        with self._blaming_the_file():
            sample = self._backend.encode("a")
        inside = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        if not inside or len(inside) == len(sample.ids) or any(sample.type_ids):
            raise NotImplementedError(
                f"{folder.describe('tokenizer.json')} does not put special tokens of type 0 around "
                "a text, which is not supported; use the tokenizer that came with the model"
            )
        self._before, self._after = sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]
        self._room = self.max_tokens - len(self._before) - len(self._after)
        if self._room < 1:
            raise ValueError(
                f"{folder.url} reads at most {self.max_tokens} tokens, which leaves none for the "
                "text; raise max_seq_length in sentence_bert_config.json"
            )

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Of a long text, only as much is tokenized as the encoder will read."""
        found, waiting = {}, range(len(texts))
        characters = (self._room + _UNSETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        while waiting:
            parts = [self._part(texts[index], characters) for index in waiting]
            with self._blaming_the_file():
                encodings = self._backend.encode_batch_fast(parts, add_special_tokens=False)
            for index, part, encoding in zip(waiting, parts, encodings, strict=True):
                if len(part) == len(texts[index]) or len(encoding) > self._room + _UNSETTLED_TOKENS:
                    ids = encoding.ids
                    found[index] = ids[-self._room :] if self._keeps_end else ids[: self._room]
            waiting, characters = [it for it in waiting if it not in found], 8 * characters
        return [[*self._before, *found[index], *self._after] for index in range(len(texts))]

    def count_prompt(self, prompt: str) -> int:
        """The tokens that come before a text's own."""
        return len(self.encode_all([prompt])[0]) - len(self._after) if prompt else 0

    def _part(self, text: str, characters: int) -> str:
        """At least so much of the side that is kept, cut between words."""
        if len(text) <= characters or self._backend.pre_tokenizer is None:
            return text
        if self._keeps_end:
            return text[max(text.rfind(" ", 0, -characters), 0) :]
        return text if (stop := text.find(" ", characters)) < 0 else text[:stop]

    def _lower_first(self) -> None:
        from tokenizers import normalizers

        present = [] if self._backend.normalizer is None else [self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *present])
