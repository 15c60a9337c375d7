"""Decoding: where it stops, how it samples, and who may do it at once."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from millpond.engine.models import load_model
from millpond.engine.models._generation._sampling import Sampler

PROMPT = [0, 50, 60, 70]


def test_generation_ends_with_the_first_stop_token(tiny, edited):
    free = list(load_model(tiny()).generate(PROMPT, max_tokens=20, stop_tokens=()))
    model = load_model(edited(file="generation_config.json", eos_token_id=[1, free[5]]))
    assert model.stop_tokens == (1, free[5])
    assert list(model.generate(PROMPT, max_tokens=20)) == free[: free.index(free[5]) + 1]


def test_stop_tokens_come_from_the_config_if_there_is_no_generation_config(edited):
    folder = edited(eos_token_id=7)
    (folder / "generation_config.json").unlink()
    assert load_model(folder).stop_tokens == (7,)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_ends_when_the_context_is_full(tiny, family):
    model = load_model(tiny(family))
    prompt = [9] * (model.context_length - 3)
    assert len(list(model.generate(prompt, max_tokens=10**12, stop_tokens=()))) == 4
    assert list(model.generate(prompt, max_tokens=0)) == []


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decode_step_is_one_native_call(tiny, family):
    model = load_model(tiny(family))
    list(model.generate(PROMPT, max_tokens=3, stop_tokens=()))
    (decoder,) = model._idle
    inputs = decoder._inputs(np.array([[0]]), np.array([0]))
    assert decoder._step.plan(*inputs).step_count == 1


def test_generations_do_not_disturb_each_other(tiny):
    model, prompts = load_model(tiny()), [[0, n] * n for n in range(10, 16)]
    alone = [list(load_model(tiny()).generate(prompt, stop_tokens=())) for prompt in prompts]

    def generate(prompt):
        return model.generate(prompt, stop_tokens=())

    assert [list(generate(prompt)) for prompt in reversed(prompts)] == alone[::-1]
    assert np.transpose(list(zip(*map(generate, prompts), strict=True))).tolist() == alone
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda prompt: list(generate(prompt)), prompts)) == alone


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_generates_without_touching_its_parent(tiny):
    model = load_model(tiny())
    expected, other = (list(model.generate(p, stop_tokens=())) for p in (PROMPT, [5] * 300))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(list(model.generate([5] * 300, stop_tokens=())) != other)
    )
    child.start()
    assert list(model.generate(PROMPT, stop_tokens=())) == expected
    child.join(60)
    assert child.exitcode == 0


def test_a_seed_repeats_a_sample(tiny):
    model = load_model(tiny())

    def sample(**options):
        return list(model.generate(PROMPT, temperature=1.0, stop_tokens=(), **options))

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    greedy = list(model.generate(PROMPT, stop_tokens=()))
    assert sample(top_k=1) == sample(top_p=1e-9) == greedy


@pytest.mark.parametrize("top_p", [None, 0.3, 0.95, 1.0])
@pytest.mark.parametrize("top_k", [None, 5, 5000])
@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_tokens_have_the_chances_that_transformers_gives_them(temperature, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal(1000).astype(np.float32) * 3
    scores = torch.tensor(logits[None]).double() / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    ids, weights = Sampler(temperature=temperature, top_k=top_k, top_p=top_p).candidates(logits)
    chances = np.bincount(ids, weights / weights.sum(), minlength=1000)
    np.testing.assert_allclose(chances, scores.softmax(-1)[0], atol=1e-12)


def test_draws_follow_the_chances():
    sampler, logits = Sampler(temperature=1, seed=0), np.log([0.2, 1e-30, 0.5, 0.3])
    counts = np.bincount([sampler(logits) for _ in range(5000)])
    np.testing.assert_allclose(counts / 5000, [0.2, 0, 0.5, 0.3], atol=0.02)


def test_a_nan_logit_is_an_error_not_a_token():
    with pytest.raises(ValueError, match="logit of nan"):
        Sampler()(np.array([1.0, np.nan]))


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "no tokens"),
        ("text", {}, "one sequence of integers"),
        ([[1, 2]], {}, "one sequence of integers"),
        ([1.5], {}, "one sequence of integers"),
        ([1, -1], {}, "token id -1 is outside"),
        ([320], {}, "token id 320 is outside"),
        ([1] * 1101, {}, "1,101 tokens, but the context of .* holds 1,100"),
        ([1], {"max_tokens": -1}, "max_tokens is -1"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_k": 0}, "top_k is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"seed": -2}, "seed is -2"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tiny, ids, options, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny()).generate(ids, **options)
