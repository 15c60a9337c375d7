"""A turn costs only its new tokens, and gives what reading everything afresh would."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.engine.models import _model, load_model
from millpond.engine.models._generation._history import REWRITTEN_TOKENS
from millpond.engine.models._generation._sampling import Sampler
from tests.support.tiny_models import VOCABULARY

TEXT = np.random.default_rng(0).integers(VOCABULARY, size=1000).tolist()
KINDS = ["llama", "gemma3", "qwen3_5"]  # of cache: whole, a ring, and states


class Watched:
    """A model whose replies are checked against the logits of the whole text."""

    def __init__(self, folder, monkeypatch):
        self.model, self.reader = load_model(folder), load_model(folder)
        self.read, self.seen, self.strike = 0, [], None
        architecture, sample = self.model._architecture, Sampler.__call__
        block = architecture.block

        def counted(parameters, tokens, layer, x):
            self.read += tokens.ids.shape[1] if layer == 0 and tokens.ids.shape[1] > 1 else 0
            if layer == self.strike:
                raise KeyboardInterrupt
            return block(parameters, tokens, layer, x)

        monkeypatch.setattr(architecture, "block", counted)
        monkeypatch.setattr(Sampler, "__call__", lambda *a: self.seen.append(a[1]) or sample(*a))

    def reply(self, prompt, count=20, **options):
        self.read, self.seen = 0, []
        tokens = list(self.model.generate(prompt, count, stop_tokens=(), **options))
        for at in {0, count - 1}:
            expected = self.reader.logits(prompt + tokens[:at])[-1]
            assert abs(self.seen[at] - expected).max() < 1e-4 * abs(expected).max()
        return tokens


@pytest.mark.parametrize("family", KINDS)
def test_a_turn_reads_only_its_new_tokens_even_as_the_cache_grows(tiny, monkeypatch, family):
    chat, prompt = Watched(tiny(family), monkeypatch), TEXT[:100]
    for turn in range(1, 5):  # the first cache has 512 places
        prompt = prompt + chat.reply(prompt) + TEXT[turn * 150 :][:150]
        assert chat.read == (100 if turn == 1 else 151)  # the last reply's last token is new too


@pytest.mark.parametrize("family", KINDS)
def test_a_template_may_rewrite_the_last_turn(tiny, monkeypatch, family):
    chat, prompt = Watched(tiny(family), monkeypatch), TEXT[:100]
    chat.reply(prompt)
    for turn in range(1, 4):
        prompt = prompt[:-4] + TEXT[turn * 150 :][:30]
        chat.reply(prompt)
        assert chat.read <= 30 + REWRITTEN_TOKENS
    chat.reply(prompt, reuse=False)
    assert chat.read == len(prompt)


@pytest.mark.parametrize("family", KINDS)
def test_an_interrupted_turn_leaves_nothing_wrong(tiny, monkeypatch, family):
    chat = Watched(tiny(family), monkeypatch)
    prompt = TEXT[:40] + chat.reply(TEXT[:40])
    for added in (5, 30):
        chat.strike = 1
        with pytest.raises(KeyboardInterrupt):
            chat.reply(prompt + TEXT[100:][:added])
        chat.strike = None
        prompt += TEXT[200:205] + chat.reply(prompt + TEXT[200:205])


@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "phi3"])
def test_any_series_of_prompts(tiny, monkeypatch, family):
    monkeypatch.setattr(_model, "_SMALLEST_CAPACITY", 4)
    chat = Watched(tiny(family), monkeypatch)
    turn = st.tuples(st.integers(0, 40), st.integers(0, 30), st.integers(1, 30))

    @settings(max_examples=15)
    @given(st.lists(turn, min_size=2, max_size=5))
    def check(turns):
        chat.model._idle.clear()
        text = []
        for number, (dropped, added, count) in enumerate(turns):
            text = text[: max(len(text) - dropped, 0)] + TEXT[40 * number :][:added] or [1]
            text = text + chat.reply(text, count)

    check()


def test_a_sliding_layer_keeps_only_its_window(tiny):
    model = load_model(tiny("gemma3"))
    list(model.generate(TEXT[:600], 2))
    (sliding,), (full,) = model._idle[0]._cache.layers
    assert sliding.shape[3] == 12
    assert full.shape[3] > 600
