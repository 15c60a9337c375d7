"""Seeded damage to each kind of document ends in a result or a refusal."""

import random
from contextlib import suppress

import pytest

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
