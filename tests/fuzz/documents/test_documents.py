"""Seeded damage to each kind of document ends in a result or a refusal."""

import json
import random
from contextlib import suppress

import pytest

from millpond.cache._tuning.analysis._replay import Replay
from tests.fuzz.documents import cache_files
from tests.fuzz.documents.damage import damaged
from tests.fuzz.documents.targets import TARGETS

TRIALS = {"graph": 400, "graph_def": 300, "tokenizer": 200, "config": 200, "model": 60}


@pytest.mark.parametrize("name", TARGETS)
def test_sound_documents_are_read_and_damaged_ones_are_read_or_refused(name):
    target, dice = TARGETS[name], random.Random(0)
    for seed in (seeds := target.seeds()):
        target.use(seed)
    for _ in range(TRIALS.get(name, 15)):
        data = damaged(dice.choice(seeds), dice)
        print(data)
        with suppress(*target.refusals):
            target.use(data)


def test_a_trace_whose_prefetches_fill_the_cache_is_sampled_down(monkeypatch):
    """Each eviction passes over every awaited block, so the work would grow with their square."""
    trace, visits, remove = json.loads(cache_files.trace_seeds()[1]), [0], Replay._remove
    trace["notes"][0][1]["block_size"] = 7

    def counted(self, row):
        visits[0] += 1
        assert visits[0] < 1_000_000
        return remove(self, row)

    monkeypatch.setattr(Replay, "_remove", counted)
    assert "come from a sample" in " ".join(
        cache_files.tune(cache_files.trace_bytes(**trace)).split()
    )
