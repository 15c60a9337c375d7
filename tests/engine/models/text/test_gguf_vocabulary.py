"""A GGUF file's vocabulary cuts text, and ends a reply, as in llama.cpp."""

import pytest
import tokenizers

from millpond.engine.models._settings import Settings
from millpond.engine.models._text._end_tokens import end_tokens
from millpond.engine.models._text._gguf_vocabulary import GGUFVocabulary
from millpond.engine.models._text._word_rules import WORD_RULES

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def keys(name="tiny", **values):
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return Settings({"general.name": name, **prefixed}, "model.gguf")


def byte_level(**values):
    return GGUFVocabulary(keys(model="gpt2", tokens=BYTES, merges=[], **values)).backend


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (None, "It|'|s| HighTide|.|123|45"),
        ("phi-2", "It|'s| HighTide|.|12345"),
        ("refact", "It|'s| HighTide|.|1|2|3|4|5"),
        ("smaug-bpe", "It|'s| HighTide|.|123|45"),
        ("qwen35", "It|'s| HighTide|.|1|2|3|4|5"),
        ("gpt-4o", "It's| High|Tide|.|123|45"),
        ("pixtral", "It|'s| High|Tide|.|1|2|3|4|5"),
        ("deepseek-coder", "It|'|s| HighTide|.|1|2|3|4|5"),
        ("deepseek-llm", "It|'|s| HighTide|.|12345"),
    ],
)
def test_each_rule_cuts_words_in_its_own_way(name, words, caplog):
    text = words.replace("|", "")
    pieces = byte_level(pre=name).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:stop] for _, (start, stop) in pieces) == words
    assert ("convert the model again" in caplog.text) == (name is None)


@pytest.mark.parametrize("name", WORD_RULES)
def test_no_rule_loses_text(name):
    backend, text = byte_level(pre=name), " a\r\n\n  É's 1234 空。\t🙂 "
    assert backend.decode(backend.encode(text).ids) == text


def test_normalizers_are_obeyed_and_other_steps_refused():
    backend = byte_level(pre="qwen2", **{"normalizer.nfc": True, "normalizer.lowercase": True})
    assert backend.decode(backend.encode("E\u0301").ids) == "é"
    with pytest.raises(NotImplementedError, match=r"tokenizer\.ggml\.remove_extra_whitespaces"):
        byte_level(pre="qwen2", remove_extra_whitespaces=True)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "_ a <|end|> _ \n a"),
        ({"name": "Phi-3 Mini"}, "_ a <|end|> _ a"),
        ({"add_space_prefix": False}, "a <|end|> \n a"),
        ({"metaspace.prepend_scheme": "first"}, "_ a <|end|> \n a"),
    ],
)
def test_sentencepiece_puts_spaces_where_the_file_says(values, expected):
    tokens = ["<unk>", "<s>", "</s>", "<|end|>", SPACE, "a", "\n"]
    kinds, scores = [2, 3, 3, 1, 1, 1, 1], [0] * 7
    found = GGUFVocabulary(
        keys(model="llama", tokens=tokens, token_type=kinds, scores=scores, **values)
    )
    ids = found.backend.encode("a<|end|>\na").ids
    assert " ".join(tokens[it] for it in ids).replace(SPACE, "_") == expected
    assert found.first == [1]


@pytest.mark.parametrize(
    ("tokens", "others"),
    [
        (["<|im_end|>", "<|endoftext|>"], ["<|im_start|>", "</s>"]),
        (["<eos>", "<end_of_turn>"], ["<start_of_turn>"]),
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
    ],
    ids=["qwen", "gemma", "phi", "gpt-oss"],
)
def test_a_reply_ends_at_every_end_token_though_the_file_names_one(tokens, others):
    kinds = [1 if it == "</s>" else 3 for it in tokens + others]
    assert end_tokens(keys(tokens=tokens + others, token_type=kinds, eos_token_id=0)) == [0, 1]
