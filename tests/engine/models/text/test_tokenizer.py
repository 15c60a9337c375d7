"""Text goes in and out as in transformers, and a chat template can do nothing but make text."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType, SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from millpond.engine.models import load_model
from millpond.engine.models._text import _chat_template

CHAT = [
    {"role": "system", "content": "Be <brief> & clear."},
    {"role": "user", "content": " Why is the sky blue? 空 "},
]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_model(tiny()).tokenizer


@pytest.fixture
def with_template(edited):
    def save(template):
        folder = edited(file="tokenizer_config.json", chat_template=template)
        (folder / "chat_template.jinja").unlink()
        return folder

    return save


def test_plain_text_and_chats_are_encoded_as_transformers_does(tiny, tokenizer):
    reference = transformers.AutoTokenizer.from_pretrained(tiny())
    assert tokenizer.encode("the sky 空") == reference("the sky 空")["input_ids"]
    for opens_reply in (True, False):
        expected = reference.apply_chat_template(CHAT, add_generation_prompt=opens_reply)
        assert (
            tokenizer.encode_chat(CHAT, add_generation_prompt=opens_reply) == expected["input_ids"]
        )


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}",
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
        "{{ m.role }}{% endfor %}",
        "{% generation %}{{ messages[1].content + eos_token }}{% endgeneration %}",
        "{{ strftime_now('%Y') | length }}{{ tools is none }}{{ '-' * 3 }}{{ 2 ** 5 + 1 }}",
        [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}],
    ],
)
def test_templates_have_what_transformers_gives_them(with_template, template):
    folder = with_template(template)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert load_model(folder).tokenizer.encode_chat(CHAT) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__['sys'] }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10**12 }}", "too much memory"),
        ("{{ 'a' | center(10**10) }}", "too much memory"),
        ("{{ '%9999999999s' % 'a' }}", "too much memory"),
        ("{{ 'a ' * 10**6 }}", "wrote more than"),
        ("{{ 9 ** (9 ** 12) }}", "ran for"),
        ("{{ lipsum(10**9) }}", "ran for"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_misbehaves_is_an_error(with_template, monkeypatch, template, message):
    monkeypatch.setattr(_chat_template, "MAX_SECONDS", 0.3)
    with pytest.raises(ValueError, match=f"chat template in .* failed: .*{message}"):
        load_model(with_template(template)).tokenizer.encode_chat(CHAT)


def test_a_template_sees_messages_of_any_type_as_transformers_would(with_template):
    tokenizer = load_model(with_template("{{ messages[0].role ~ messages[1].content }}")).tokenizer
    messages = (MappingProxyType({"role": "sky"}), SimpleNamespace(content=" blue"))
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == "sky blue"


def test_a_long_chat_is_within_the_limits(tokenizer):
    chat = [{"role": "user", "content": "the sky " * 50}] * 1000
    assert tokenizer.decode(tokenizer.encode_chat(chat)).count("sky") == 50_000


def test_threads_forks_and_interrupts_never_get_each_others_text(tokenizer, monkeypatch):
    def echoes(number):
        chat = [{"role": "user", "content": str(number)}]
        return tokenizer.decode(tokenizer.encode_chat(chat)).strip() == str(number)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(echoes, range(40)))
    if not (child := os.fork()):
        os._exit(not all(map(echoes, range(100, 140))))
    assert all(map(echoes, range(200, 240)))
    assert not os.waitpid(child, 0)[1]

    def interrupted(process, request):
        process.stdin.write(request)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_chat_template, "_exchange", interrupted)
        echoes(1)
    assert echoes(2)


def test_templates_still_run_where_no_process_can_be_started(tokenizer, monkeypatch, caplog):
    expected = tokenizer.encode_chat(CHAT)
    monkeypatch.setattr(_chat_template, "_worker", _chat_template._Worker())
    monkeypatch.setattr(sys, "executable", "/absent/python")
    assert [tokenizer.encode_chat(CHAT), tokenizer.encode_chat(CHAT)] == [expected] * 2
    assert caplog.text.count("without limits") == 1


DOUBLING = {"type": "Replace", "pattern": {"String": "s"}, "content": "ss"}
UNDEFINED_TOKEN = [{"SpecialToken": {"id": "absent", "type_id": 0}}]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}}, "times as long"),
        ({"decoder": {"type": "Sequence", "decoders": [DOUBLING] * 40}}, "times as long"),
        ({"model": {"type": "WordLevel", "vocab": {}, "unk_token": "?"}}, "UNK"),
        (
            {
                "post_processor": {"type": "TemplateProcessing", "single": UNDEFINED_TOKEN}
                | {"pair": [], "special_tokens": {}}
            },
            "",
        ),
    ],
)
def test_a_tokenizer_that_would_explode_or_panic_is_an_error(edited, changes, cause):
    with pytest.raises(
        ValueError, match=rf"tokenizer\.json is not a tokenizer that works.*{cause}"
    ):
        load_model(edited(file="tokenizer.json", **changes)).tokenizer.encode("sky")


@given(st.lists(st.integers(0, 319), max_size=30))
def test_streamed_pieces_add_up_to_the_text(tokenizer, ids):
    assert "".join(tokenizer.decode_stream(ids)) == tokenizer.decode(ids)


def test_a_character_split_over_tokens_is_streamed_whole(tokenizer):
    assert list(tokenizer.decode_stream(tokenizer.encode("空🙂"))) == ["空", "🙂"]


def test_streaming_keeps_the_spaces_that_sentencepiece_puts_before_words(edited):
    from tokenizers import Tokenizer, decoders, models

    pieces = Tokenizer(models.WordLevel({"▁the": 0, "▁sky": 1, "!": 2}, unk_token="!"))
    pieces.decoder = decoders.Metaspace()
    folder = edited()
    pieces.save(str(folder / "tokenizer.json"))
    assert list(load_model(folder).tokenizer.decode_stream([0, 1, 2])) == ["the", " sky", "!"]


def test_a_missing_or_damaged_tokenizer_matters_only_when_it_is_used(edited):
    folder = edited()
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a tokenizer"):
        load_model(folder).tokenizer.encode("sky")
    (folder / "tokenizer.json").unlink()
    model = load_model(folder)
    assert len(list(model.generate([1], max_tokens=2, stop_tokens=()))) == 2
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json does not exist"):
        model.tokenizer.encode("sky")


def test_text_that_is_not_unicode_is_refused(tokenizer):
    with pytest.raises(ValueError, match="not valid Unicode at character 3"):
        tokenizer.encode("caf\udce9")
