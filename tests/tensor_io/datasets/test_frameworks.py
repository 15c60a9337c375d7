"""The real Accelerate, Lightning and Trainer, on two ranks, with a kill and a resume."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shards import flat

EXACT = [
    "accelerate-sampler",
    "accelerate-workers",
    "accelerate-singly",
    "accelerate-singly-sharded",
    "lightning-last",
    "lightning-last-stateful",
    "lightning-stateful-workers",
    "lightning-stateful-filter",
    "lightning-stateful-mix",
    "lightning-stateful-stated-workers",
    "lightning-stateful-sampler",
    "trainer",
    "trainer-sharded",
]
FROM_AN_EPOCHS_END = [
    "lightning-epochs-workers",
    "lightning-epochs-sampler",
    "lightning-epochs-stateful",
]
REFUSED = {
    "accelerate-sampler-divided": "Accelerate divides",
    "accelerate-own_states": "use_stateful_dataloader",
    "accelerate-own_states-sampler": "call set_epoch",
    "lightning": "StatefulDataLoader",
    "lightning-sampler-distributed": "use_distributed_sampler=False",
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    for name in ("accelerate", "lightning", "torchdata", "transformers"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")
    folder, program = (
        tmp_path_factory.mktemp("jobs"),
        Path(__file__).with_name("frameworks_program.py"),
    )
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MILLPOND_CACHE_DIR": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(program.parents[3])]),
    }
    command = [sys.executable, program, folder, *EXACT, *FROM_AN_EPOCHS_END, *REFUSED]
    command.append("trainer-filter")
    return json.loads(subprocess.check_output(command, env=os.environ | settings, cwd=folder))


def check_two_epochs(ranks):
    assert [len(batches) for batches in ranks] == [12, 12], ranks
    first, second = (flat(flat(it[start : start + 6] for it in ranks)) for start in (0, 6))
    assert sorted(first) == sorted(second) == list(range(48))
    assert first != second


@pytest.mark.parametrize("scenario", EXACT)
def test_each_sample_comes_once_in_each_epoch(logs, scenario):
    check_two_epochs(logs[scenario])


@pytest.mark.parametrize("scenario", FROM_AN_EPOCHS_END)
def test_lightning_does_not_replay_the_first_epoch(logs, scenario):
    for batches in logs[scenario]:
        assert batches[6:9] == batches[9:12]  # what was lost with the kill
    check_two_epochs([batches[:6] + batches[9:] for batches in logs[scenario]])


@pytest.mark.parametrize("scenario", REFUSED)
def test_what_cannot_be_right_is_refused(logs, scenario):
    for log in logs[scenario]:
        first_error = next(entry for entry in log if isinstance(entry, str))
        assert REFUSED[scenario] in first_error


def test_trainer_is_stopped_from_resuming_a_pipeline_in_a_later_epoch(logs):
    *batches, error = logs["trainer-filter"][0]
    assert len(batches) == 9 and "only in its first epoch" in error
