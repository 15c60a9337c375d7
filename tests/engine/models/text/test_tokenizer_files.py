"""What the files beside tokenizer.json say is obeyed as in transformers, or refused by name."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import normalizers

from millpond.engine.models import load_model
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import tiny_tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NEXT_ID = len(tiny_tokenizer())
TEXTS = ["the <|new|>  sky</s> blue<|user|> sky", " sky<pad>", "<s>a b</s>\nc é"]
CHAT = [{"role": "user", "content": "sky"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"a": None}}}]


def assert_encodes_as_transformers(folder):
    ours = load_model(folder).tokenizer
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == (ids := reference.encode(text))
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.eos_token_id == reference.eos_token_id


def listed(id_, content, **flags):
    return {"added_tokens_decoder": {str(id_): {"content": content, **flags}}}


@pytest.mark.parametrize(
    "changes",
    [
        listed(NEXT_ID, "<|new|>", special=True),
        listed(NEXT_ID, "<|new|>", special=False, lstrip=True, rstrip=True),
        listed(3, "<|user|>", special=False, rstrip=True),
        {"pad_token": "<pad>", "eos_token": {"content": "<|new|>", "__type": "AddedToken"}},
        {"extra_special_tokens": ["<|new|>", "<pad>"]},
        {"additional_special_tokens": ["<|new|>"]},
        {"extra_special_tokens": {"image_token": "<|new|>"}},
        {"split_special_tokens": True},
        {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True, "unk_token": "</s>"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False},
    ],
    ids=str,
)
def test_the_config_amends_the_tokenizer(edited, changes):
    assert_encodes_as_transformers(edited(file="tokenizer_config.json", **changes))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("added_tokens.json", {"<|new|>": NEXT_ID}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|new|>", "rstrip": True}}),
    ],
)
def test_so_do_the_older_files(edited, name, values):
    ((folder := edited()) / name).write_text(json.dumps(values))
    assert_encodes_as_transformers(folder)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "changes", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str
)
def test_spaces_after_special_tokens_follow_the_config(edited, family, changes):
    folder = edited(family, "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **changes)
    pieces = ["<unk>", "<s>", "</s>", SPACE, *"abc\n", f"{SPACE}a"]
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [(SPACE, "a")], unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    backend.add_special_tokens([tokenizers.AddedToken(it, normalized=True) for it in pieces[:3]])
    backend.save(str(folder / "tokenizer.json"))
    assert_encodes_as_transformers(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (listed(7, "<|new|>"), r"gives '<\|new\|>' the id 7"),
        ({"added_tokens_decoder": {"x": {"content": "a"}}}, "x in added_tokens_decoder"),
        (listed(NEXT_ID, "<|new|>", special="yes"), "special in .* true or false"),
        ({"sanitize_control_tokens": True}, "sanitize_control_tokens .* take </s> out"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(edited, changes, message):
    model = load_model(edited(file="tokenizer_config.json", **changes))
    with pytest.raises((ValueError, NotImplementedError), match=message):
        model.tokenizer.encode_chat([{"role": "user", "content": "a</s>"}])


SHOWING = "{{ messages | tojson }}{{ tools | tojson }}{{ enable_thinking is false }}"


def test_templates_get_tools_options_and_messages_as_in_transformers(edited):
    ((folder := edited()) / "chat_template.jinja").write_text(SHOWING)
    chat = [
        CHAT[0] | {"tool_calls": None},
        {"role": "assistant", "content": None, "reasoning": "a"},
    ]
    options = {"tools": TOOLS, "enable_thinking": False}
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(chat, **options)["input_ids"]
    assert load_model(folder).tokenizer.encode_chat(chat, **options) == expected


@pytest.mark.parametrize("place", ["files", "config", "processor", "gguf"])
def test_a_chat_with_tools_takes_the_template_for_them(edited, place):
    named = [{"name": "default", "template": "the"}, {"name": "tool_use", "template": "sky"}]
    url = edited(file="tokenizer_config.json", chat_template=named if place == "config" else None)
    (url / "chat_template.jinja").write_text("the")
    if place == "files":
        (url / "additional_chat_templates").mkdir()
        (url / "additional_chat_templates" / "tool_use.jinja").write_text("sky")
    elif place == "gguf":
        write_gguf(url / "a.gguf", url, "F32", keys={"tokenizer.chat_template.tool_use": "sky"})
        url /= "a.gguf"
    else:
        (url / "chat_template.jinja").unlink()
    if place == "processor":
        (url / "chat_template.json").write_text(json.dumps({"chat_template": named}))
    tokenizer = load_model(url).tokenizer
    texts = [tokenizer.decode(tokenizer.encode_chat(CHAT, tools=it)) for it in (None, TOOLS)]
    assert texts == ["the", "sky"]
