"""Several prompts share each pass over the weights, and each gets what it would get alone."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from millpond.cli._app import build_app
from millpond.engine.models import load_model
from millpond.engine.models._generation._decoder import Decoder
from tests.support.tiny_models import VOCABULARY

_random = np.random.default_rng(0)
PROMPTS = [_random.integers(VOCABULARY, size=n).tolist() for n in (5, 600, 1, 30, 5, 19, 512)]


def by_prompt(pairs, count):
    replies = [[] for _ in range(count)]
    for index, token in pairs:
        replies[index].append(token)
    return replies


@pytest.mark.parametrize("batch_size", [1, 3, 16])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_each_prompt_gets_what_it_would_alone(tiny, family, batch_size):
    model, stops = load_model(tiny(family)), range(0, VOCABULARY, 7)
    alone = [list(model.generate(each, 12, stop_tokens=stops)) for each in PROMPTS]
    assert len(set(map(len, alone))) > 1, "replies should end at different times"
    pairs = model.generate_batch(PROMPTS, 12, stop_tokens=stops, batch_size=batch_size)
    assert by_prompt(pairs, len(PROMPTS)) == alone


def test_a_seeded_sample_does_not_depend_on_its_neighbours(tiny):
    model, options = load_model(tiny()), {"temperature": 1.0, "seed": 3, "stop_tokens": ()}
    alone = [list(model.generate(each, 8, **options)) for each in PROMPTS]
    assert by_prompt(model.generate_batch(PROMPTS, 8, **options), len(PROMPTS)) == alone


def test_one_step_serves_every_prompt(tiny, monkeypatch):
    steps, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda *given: steps.append(1) or step(*given))
    pairs = list(load_model(tiny()).generate_batch(PROMPTS, 10, stop_tokens=()))
    assert (len(pairs), len(steps)) == (10 * len(PROMPTS), 9)


def test_a_prompt_that_fills_the_context_ends_only_its_own_reply(tiny):
    model = load_model(tiny("gpt2"))
    pairs = model.generate_batch([[9] * model.context_length, [9]], 5, stop_tokens=())
    assert list(map(len, by_prompt(pairs, 2))) == [1, 5]


def test_bad_batches_are_refused_at_the_call(tiny):
    model = load_model(tiny())
    assert list(model.generate_batch([])) == []
    with pytest.raises(ValueError, match="no tokens"):
        model.generate_batch([[1], []])
    with pytest.raises(ValueError, match="batch_size is 0"):
        model.generate_batch([[1]], batch_size=0)


def test_the_command_answers_its_prompts_in_order(tiny, command):
    texts, run = ["sky", "Why is the sky blue?", "red light"], ["run", tiny(), "--max-tokens", 6]
    alone = [command(*run, "--prompt", text) for text in texts]
    run += [word for text in texts for word in ("--prompt", text)]
    expected = "\n".join(f"==> prompt {n} <==\n{text}" for n, text in enumerate(alone, 1))
    assert command(*run) == command(*run, "--batch-size", 2) == expected
    lines = CliRunner().invoke(build_app(), [*map(str, run), "--json"]).stdout.splitlines()
    assert [json.loads(line)["text"] + "\n" for line in lines] == alone
