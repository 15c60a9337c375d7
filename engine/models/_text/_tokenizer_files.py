"""The tokenizer that a folder describes: tokenizer.json, as the files beside it amend it.

Where the files disagree, the outcome is transformers'.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from .._files._folder import ModelFolder
from .._settings import Settings
from ._growth import require_bounded_growth
from ._word_rules import TEKKEN

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_CLASS_TOKENS = {  # what a class assumes where the files name nothing
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_DEFAULT_CLASSES = {  # by model_type
    "gpt2": "GPT2",
    "bert": "Bert",
    "distilbert": "DistilBert",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
# Their folders name a class, but only tokenizer.json is right about them.
_FAMILIES_WITHOUT_CLASS = ("mistral", "mixtral", "phi3", "granite", "granitemoe")


class TokenizerFiles:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.settings = folder.settings("tokenizer_config.json")
        if (data := folder.read("tokenizer.json")) is None:
            raise FileNotFoundError(
                f"{folder.describe('tokenizer.json')} does not exist; write it with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        self.backend: Any = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        require_bounded_growth(self.backend)
        self.truncation_side = (self.backend.truncation or {}).get("direction", "right")
        self.backend.no_truncation()
        self.backend.no_padding()
        self._class = self._class_name()
        self._amend_steps()
        named = self._named_tokens()
        self.special_tokens = {
            name: text for name, token in named.items() if (text := _text_of(token))
        }
        self._add_listed_tokens()
        self._add_special_tokens([*named.values(), *self._extra_tokens()])
        self.backend.encode_special_tokens = self.settings.switch("split_special_tokens")

    def _class_name(self) -> str:
        config = self._folder.settings("config.json")
        if (family := config.get("model_type")) in _FAMILIES_WITHOUT_CLASS:
            return ""
        default = _DEFAULT_CLASSES.get(str(family), "")
        name = self.settings.get("tokenizer_class", config.get("tokenizer_class", default))
        return str(name).removesuffix("Fast").removesuffix("Tokenizer")

    def _amend_steps(self) -> None:
        backend, settings = self.backend, self.settings
        steps = _steps(backend.pre_tokenizer)
        byte_levels = [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]
        if self._class in ("GPT2", "Qwen2", "Qwen3_5", "Roberta"):
            for step in byte_levels:
                step.add_prefix_space = settings.switch("add_prefix_space")
        elif self._class == "Llama" and not byte_levels:
            self._use_llama_spaces()
        elif self._class in ("Bert", "DistilBert", "MPNet"):
            strips = settings.get("strip_accents")
            backend.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=settings.switch("tokenize_chinese_chars", True),
                strip_accents=None if strips is None else settings.switch("strip_accents"),
                lowercase=settings.switch("do_lower_case", True),
            )
        elif self._class == "XLMRoberta":
            scheme = "always" if settings.switch("add_prefix_space", True) else "never"
            words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
            backend.pre_tokenizer = pre_tokenizers.Sequence(words)
        if settings.switch("fix_mistral_regex") and byte_levels and len(steps) > 1:
            split = pre_tokenizers.Split(Regex(TEKKEN), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([split, *steps[1:]])

    def _use_llama_spaces(self) -> None:
        """Only a `legacy` tokenizer puts a space after every special token."""
        backend, has_prefix = self.backend, self.settings.switch("add_prefix_space", True)
        scheme = "always" if self.settings.switch("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            _SPACE, scheme if has_prefix else "never", split=False
        )
        reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(reading + [decoders.Strip(" ", left=1)] * has_prefix)
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.byte_fallback = backend.model.fuse_unk = True
            backend.model.unk_token = None
        # They are searched for as the old normalizer wrote them, until they are added again.
        backend.add_tokens(list(backend.get_added_tokens_decoder().values()))

    def _named_tokens(self) -> dict[str, Any]:
        """By role, such as "eos_token"."""
        defaults = _CLASS_TOKENS.get(self._class, {}).items()
        named = {
            role: text for role, text in defaults if self.backend.token_to_id(text) is not None
        }
        for settings in self._sources():
            extra = settings.get("extra_special_tokens")
            values = {**settings.values, **(extra if isinstance(extra, dict) else {})}
            named |= {name: it for name, it in values.items() if name.endswith("_token")}
        order = [*filter(named.__contains__, _ROLES), *named]  # in which new ones get their ids
        return {name: named[name] for name in order}

    def _extra_tokens(self) -> Iterator[Any]:
        for settings in self._sources():
            for name in ("extra_special_tokens", "additional_special_tokens"):
                if isinstance(tokens := settings.get(name), list):
                    yield from tokens

    def _sources(self) -> list[Settings]:
        """A config that lists the added tokens has replaced the older files."""
        if "added_tokens_decoder" in self.settings.values:
            return [self.settings]
        return [self.settings, self._folder.settings("special_tokens_map.json")]

    def _add_listed_tokens(self) -> None:
        listed, source = self._listed_tokens()
        present = self.backend.get_added_tokens_decoder()
        changed = {id_: it for id_, it in sorted(listed.items()) if present.get(id_) != it}
        new = {id_: it for id_, it in changed.items() if self._id_of(it) is None}
        self.backend.add_tokens(list(changed.values()))
        for wanted, token in new.items():
            if (found := self._id_of(token)) != wanted:
                raise ValueError(
                    f"{source} gives {token.content!r:.80} the id {wanted}, but the next free id "
                    f"of tokenizer.json is {found}; copy both files from the same model"
                )

    def _listed_tokens(self) -> tuple[dict[int, AddedToken], str]:
        """By id, and where they are from."""
        if "added_tokens_decoder" in self.settings.values:
            table = self.settings.table("added_tokens_decoder")
            for key, token in table.values.items():
                if not (key.isdecimal() and isinstance(token, dict) and _text_of(token)):
                    raise table.invalid(key, 'an id, and an object with a "content"')
            return {int(k): _token(v, table) for k, v in table.values.items()}, table.source
        table, listed = self._folder.settings("added_tokens.json"), {}
        special = {*self.special_tokens.values(), *map(_text_of, self._extra_tokens())}
        present = {it.content for it in self.backend.get_added_tokens_decoder().values()}
        for text in table.values.keys() - present:
            flags = {"special": text in special, "normalized": text not in special}
            listed[table.count(text, least=0)] = AddedToken(text, **flags)
        return listed, table.source

    def _add_special_tokens(self, tokens: list[Any]) -> None:
        present = {it.content for it in self.backend.get_added_tokens_decoder().values()}
        missing = [it for it in tokens if (text := _text_of(it)) and text not in present]
        spelled = (it if isinstance(it, dict) else {"content": it} for it in missing)
        self.backend.add_tokens([_token(it | {"special": True}, self.settings) for it in spelled])

    def _id_of(self, token: AddedToken) -> int | None:
        return self.backend.token_to_id(token.content)


def _steps(pre_tokenizer: Any) -> list[Any]:
    if not isinstance(pre_tokenizer, pre_tokenizers.Sequence):
        return [pre_tokenizer]
    count = len(json.loads(pre_tokenizer.__getstate__())["pretokenizers"])
    return [pre_tokenizer[index] for index in range(count)]


def _text_of(token: Any) -> str:
    """Empty for what is no token, such as the true of "add_bos_token"."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _token(fields: Mapping[str, Any], source: Settings) -> AddedToken:
    flags = Settings(fields, source.source)
    given = {name: flags.switch(name) for name in _FLAGS if flags.get(name) is not None}
    return AddedToken(fields["content"], **given)
