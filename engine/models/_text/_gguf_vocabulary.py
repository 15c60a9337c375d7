"""The tokenizer that a GGUF file's keys describe: byte-level BPE, or SentencePiece's BPE."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from .._settings import Settings
from ._end_tokens import end_tokens
from ._word_rules import WORD_RULES

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file names none
_UNSUPPORTED_KEYS = ("precompiled_charsmap", "remove_extra_whitespaces")

_log = logging.getLogger("millpond.engine")


class GGUFVocabulary:
    def __init__(self, keys: Settings) -> None:
        self._keys = keys
        self._is_sentencepiece = keys.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "llama"
        for name in _UNSUPPORTED_KEYS:
            keys.refuse(f"tokenizer.ggml.{name}", "run the model from its safetensors folder")
        self._tokens = list(map(_valid_text, keys.sequence("tokenizer.ggml.tokens", str)))
        ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if self._is_sentencepiece:
            self.backend, has_first = self._sentencepiece(ids), True
        else:
            self.backend, has_first = self._byte_level(ids)
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        named = {role: self._named(name) for role, name in roles.items()}
        self.special_tokens = {
            f"{role}_token": self._tokens[found[0]] for role, found in named.items() if found
        }
        self.backend.add_tokens(self._whole_tokens())
        # What plain text is put between.
        self.first = named["bos"] if keys.switch("tokenizer.ggml.add_bos_token", has_first) else []
        self.last = named["eos"] if keys.switch("tokenizer.ggml.add_eos_token") else []

    def _whole_tokens(self) -> list[AddedToken]:
        """Those that are found in a text before it is cut into words."""
        kinds = self._per_token("tokenizer.ggml.token_type", int, _NORMAL)
        for token in end_tokens(self._keys):  # which some converters left as normal ones
            if 0 <= token < len(kinds) and kinds[token] == _NORMAL:
                kinds[token] = _CONTROL
        # Phi-3's markers swallow the white space after them. No key says so, only the name.
        name = str(self._keys.get("general.name"))
        strips = self._is_sentencepiece and bool(re.search(r"(?i)\bphi[- ]?3", name))
        return [
            AddedToken(
                token,
                normalized=False,
                special=kind != _USER_DEFINED,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def _named(self, role: str) -> list[int]:
        ids = self._keys.token_ids(name := f"tokenizer.ggml.{role}_token_id")[:1]
        if not ids and self._is_sentencepiece and role in _SENTENCEPIECE_IDS:
            return [_SENTENCEPIECE_IDS[role]] if len(self._tokens) > 2 else []
        if ids and ids[0] in (-1, 2**32 - 1):  # how some converters spell "none"
            return []
        if ids and not 0 <= ids[0] < len(self._tokens):
            raise self._keys.invalid(name, f"one of the {len(self._tokens):,} tokens' ids")
        return ids

    def _per_token(self, name: str, kind: type, default: object) -> list[Any]:
        values = self._keys.sequence(name, kind, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise self._keys.invalid(name, f"a value for each of {len(self._tokens):,} tokens")
        return list(values)

    def _byte_level(self, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
        """The tokenizer, and whether its family starts a text with a token."""
        if not (name := self._keys.get(key := "tokenizer.ggml.pre")):
            _log.warning(
                "%s has no %s, so text may not be cut as in training; convert the model again",
                *(self._keys.source, key),
            )
        rule = WORD_RULES[self._keys.choice(key, WORD_RULES) if name else "default"]
        merges = self._keys.sequence("tokenizer.ggml.merges", str)
        pairs = [merge.partition(" ")[::2] for merge in merges]
        if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
            raise self._keys.invalid("tokenizer.ggml.merges", "pairs of tokens that make a token")
        backend: Any = tokenizers.Tokenizer(
            models.BPE(ids, pairs, ignore_merges=rule.takes_known_words)
        )
        backend.normalizer = normalizers.Sequence(self._normalizers())
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        return backend, rule.starts_with_token

    def _sentencepiece(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        scores = self._keys.get(key := "tokenizer.ggml.scores")
        is_whole = isinstance(scores, list) and scores and type(scores[0]) is int
        merges = _merges(ids, self._per_token(key, int if is_whole else float, 0.0))
        unknown = next((self._tokens[index] for index in self._named("unknown")), None)
        backend: Any = tokenizers.Tokenizer(
            models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        writing = [*self._normalizers(), normalizers.Replace(" ", _SPACE)]
        reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        # Whether a space goes before every stretch between special tokens, the first, or none.
        schemes = ("always", "first", "never")
        scheme = self._keys.choice("tokenizer.ggml.metaspace.prepend_scheme", schemes, "always")
        if self._keys.switch("tokenizer.ggml.add_space_prefix", True) and scheme != "never":
            if scheme == "first":
                backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            else:
                writing.append(normalizers.Prepend(_SPACE))
            reading.append(decoders.Strip(" ", left=1))
        backend.normalizer = normalizers.Sequence(writing)
        backend.decoder = decoders.Sequence(reading)
        return backend

    def _normalizers(self) -> list[Any]:
        steps = {
            "nfc": [normalizers.NFC()],
            "strip_accents": [normalizers.NFD(), normalizers.StripAccents()],
            "lowercase": [normalizers.Lowercase()],
        }
        chosen = (name for name in steps if self._keys.switch(f"tokenizer.ggml.normalizer.{name}"))
        return [step for name in chosen for step in steps[name]]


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
