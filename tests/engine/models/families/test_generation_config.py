"""What generation_config.json asks for is obeyed as transformers does, or refused by name."""

import pytest

from millpond.engine.models import load_model
from tests.support.tiny_models import assert_agrees, reference_model

PROMPT = [5, 6, 7, 8]
FILE = "generation_config.json"


@pytest.fixture(scope="module")
def plain(tiny):
    return list(load_model(tiny("qwen2")).generate(PROMPT, 24))


RULES = {
    "repetition_penalty": lambda t: {"repetition_penalty": 3.0},
    "no_repeat_ngram_size": lambda t: {"no_repeat_ngram_size": 2, "sequence_bias": [[[9], 50.0]]},
    "suppress_tokens": lambda t: {"suppress_tokens": [t[2]]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": [t[0]]},
    "bad_words_ids": lambda t: {"bad_words_ids": [t[1:4], [1]]},
    "sequence_bias": lambda t: {"sequence_bias": [[[t[1], 17], 50.0]]},
    "min_new_tokens": lambda t: {"eos_token_id": t[1], "min_new_tokens": 2},
    "min_length": lambda t: {"eos_token_id": t[1], "min_length": 6},
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule(edited, plain, rule):
    folder = edited("qwen2", FILE, _from_model_config=False, **RULES[rule](plain))
    model = load_model(folder)
    assert_agrees(model, reference_model(folder), PROMPT, tokens=24)
    found = list(model.generate(PROMPT, 24))
    assert found != plain[: len(found)]


def test_what_is_not_built_is_refused_until_the_caller_replaces_it(edited, plain, command):
    folder = edited("qwen2", FILE, num_beams=4, repetition_penalty=3.0)
    with pytest.raises(NotImplementedError, match=r"num_beams in .*generation_config.json is 4"):
        load_model(folder).generate(PROMPT)
    model = load_model(folder, generation_config={"num_beams": None, "repetition_penalty": 1})
    assert list(model.generate(PROMPT, 24)) == plain
    with pytest.raises(NotImplementedError, match="with --generation-config"):
        command("run", folder, "--prompt", "sky")
    assert command("run", folder, "--prompt", "sky", "--generation-config", "num_beams=null")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 1}, "has 'temperature'; it takes"),
        ({"repetition_penalty": "high"}, "repetition_penalty in `generation_config` is 'high'"),
        ({"bad_words_ids": [[9999]]}, "bad_words_ids .* below 320"),
        ({"suppress_tokens": list(range(320))}, "forbids every token"),
    ],
)
def test_a_bad_setting_is_named(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        list(load_model(tiny(), generation_config=settings).generate(PROMPT))
