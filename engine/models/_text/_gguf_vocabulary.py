"""The tokenizer that a GGUF file's keys describe: byte-level BPE, or SentencePiece's BPE."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from .._settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# A file only names the rule that cuts text into words. These are the publishers' patterns.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_SPLITS = {
    "gpt-2": [_GPT2],
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    "tekken": [_TEKKEN],
}


class GGUFVocabulary:
    def __init__(self, keys: Settings) -> None:
        self._keys = keys
        is_sentencepiece = keys.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "llama"
        self._tokens = list(map(_valid_text, keys.sequence("tokenizer.ggml.tokens", str)))
        kinds = self._per_token("tokenizer.ggml.token_type", int, _NORMAL)
        ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if is_sentencepiece:
            self.backend, has_first = self._sentencepiece(ids), True
        else:
            self.backend, has_first = self._byte_level(ids)
        self.backend.add_tokens(
            [
                AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
                for token, kind in zip(self._tokens, kinds, strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        named = {role: self._named(name) for role, name in roles.items()}
        self.special_tokens = {
            f"{role}_token": self._tokens[found[0]] for role, found in named.items() if found
        }
        # What plain text is put between.
        self.first = named["bos"] if keys.switch("tokenizer.ggml.add_bos_token", has_first) else []
        self.last = named["eos"] if keys.switch("tokenizer.ggml.add_eos_token") else []

    def _named(self, role: str) -> list[int]:
        ids = self._keys.token_ids(name := f"tokenizer.ggml.{role}_token_id")[:1]
        if ids and ids[0] in (-1, 2**32 - 1):  # how some converters spell "none"
            return []
        if ids and not 0 <= ids[0] < len(self._tokens):
            raise self._keys.invalid(name, f"one of the {len(self._tokens):,} tokens' ids")
        return ids

    def _per_token(self, name: str, kind: type, default: object) -> list[Any]:
        values = self._keys.sequence(name, kind, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise self._keys.invalid(name, f"a value for each of {len(self._tokens):,} tokens")
        return values

    def _byte_level(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        """The tokenizer, and whether its family starts a text with a token."""
        splits = _SPLITS[self._keys.choice("tokenizer.ggml.pre", _SPLITS)]
        from_tiktoken = splits[0] in (_LLAMA3, _TEKKEN)  # which takes a known word whole
        merges = self._keys.sequence("tokenizer.ggml.merges", str)
        pairs = [merge.partition(" ")[::2] for merge in merges]
        if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
            raise self._keys.invalid("tokenizer.ggml.merges", "pairs of tokens that make a token")
        backend: Any = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=from_tiktoken))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        return backend, from_tiktoken

    def _sentencepiece(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        merges = _merges(ids, self._per_token("tokenizer.ggml.scores", float, 0.0))
        unknown = next((self._tokens[index] for index in self._named("unknown")), None)
        backend: Any = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        writing = [normalizers.Replace(" ", _SPACE)]
        reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.switch("tokenizer.ggml.add_space_prefix", True):
            writing.append(normalizers.Prepend(_SPACE))  # pyright: ignore[reportArgumentType]
            reading.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(writing)
        backend.decoder = decoders.Sequence(reading)
        return backend


def _merges(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the highest score."""
    ranked = sorted(ids, key=lambda token: (-scores[ids[token]], len(token)))
    return [
        (token[:cut], token[cut:])
        for token in ranked
        if len(token) <= 256  # longer than any that SentencePiece trains, and slow to cut up
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _valid_text(token: str) -> str:
    """A token may be part of a UTF-8 sequence, which the library does not take."""
    return token if token.isascii() else token.encode(errors="backslashreplace").decode()
