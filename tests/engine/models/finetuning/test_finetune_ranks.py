"""Under mpiexec, fine-tuning takes the steps of one process, and a failing rank ends the job."""

import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.mpi import run_ranks

COMMAND = "-m", "millpond.cli"
# The command, with something done to rank 1 in its second step.
MISHAP = """
import os, signal
from millpond.cli import main
from millpond.engine.models._finetune._trainer import Trainer
take_step = Trainer.step

def step(trainer, batch):
    if trainer.steps_taken == 1:
        {}
    return take_step(trainer, batch)

Trainer.step = step
main()
"""
# mpiexec forwards an abort ahead of any text that it has not read by then, and exits on it.
SLOW_LAUNCHER = """
import subprocess, time
from mpi4py import MPI
from millpond.cli import _launcher

def delay_launcher():
    global resumes_at
    resumes_at = time.monotonic() + 1
    os.kill(os.getppid(), signal.SIGSTOP)
    subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"])

class World(MPI.Intracomm):
    def Abort(self, status):
        is_too_early = time.monotonic() < resumes_at
        super().Abort(99 if is_too_early else status)

_launcher._start_mpi = lambda: World(MPI.COMM_WORLD)
_launcher._PATIENCE_SECONDS = 0.1
"""


@pytest.fixture
def arguments(tiny, origin, tmp_path):
    """Records differ in length, some have nothing to learn, and an epoch ends in a short batch."""
    shutil.copytree(tiny(), origin.bucket / "model")
    texts = ["the sky is blue " * (n % 5) for n in range(14)]
    origin.put("data.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    places = origin.http("model"), "--data", origin.http("data.jsonl")

    def finetune(output, *options):
        common = "--output", tmp_path / output, "--batch-size", 6, "--learning-rate", 3e-3
        return "finetune", *places, *common, "--json", *options

    return finetune


@pytest.fixture
def launch(new_folder):
    """Runs a job whose ranks each have an empty cache folder of their own."""
    return lambda *commands: run_ranks(commands, caches=[new_folder("rank") for _ in commands])


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("count", "options", "result"),
    [
        (2, ["--full"], "model.safetensors"),
        (4, ["--memory-budget", "100kB", "--hold-out", 3], "adapter_model.safetensors"),
    ],
    ids=["2 full", "4 streamed lora"],
)
def test_ranks_match_one_process_from_one_copy(
    arguments, launch, command, origin, tmp_path, count, options, result
):
    report = report_of(launch(*[(*COMMAND, *arguments("many", "--steps", 10, *options))] * count))
    stored_bytes = sum(it.stat().st_size for it in origin.bucket.rglob("*") if it.is_file())
    assert origin.stats()["bytes"] <= 1.1 * stored_bytes
    single = command(*arguments("one", "--steps", 10, *options))
    assert report["validation_losses"] == pytest.approx(single["validation_losses"], abs=1e-4)
    expected = single["losses"]
    assert expected[-1] < expected[0] - 0.1, "too little was learned to tell"
    np.testing.assert_allclose(report["losses"], expected, rtol=0, atol=1e-4)
    found, alone = (load_file(tmp_path / name / result) for name in ("many", "one"))
    for name in alone:
        np.testing.assert_allclose(found[name], alone[name], atol=1e-3, err_msg=name)


def test_a_killed_rank_ends_the_job_and_the_run_resumes_on_other_ranks(arguments, launch, command):
    options = arguments("out", "--steps", 6, "--save-every", 1)
    killed = "-c", MISHAP.format("os.kill(os.getpid(), signal.SIGKILL)")
    assert launch((*COMMAND, *options), (*killed, *options)).returncode != 0
    report = report_of(launch(*[(*COMMAND, *options)] * 3))
    assert report["resumed_from"] == 1
    expected = command(*arguments("one", "--steps", 6))["losses"]
    np.testing.assert_allclose(report["losses"], expected[1:], rtol=0, atol=1e-4)


def test_a_failing_rank_ends_the_job_with_its_error(arguments, launch):
    options = arguments("out", "--steps", 1000)
    failing = "-c", MISHAP.format("raise MemoryError('there is no room')")
    done = launch((*COMMAND, *options), (*failing, *options))
    warning, error = done.stderr.splitlines()
    assert "learned as plain text" in warning
    assert (done.returncode, error) == (1, "millpond: rank 1: there is no room")


@pytest.mark.parametrize(
    ("switch", "error", "last_line"),
    [
        (["--traceback"], "OSError('gone')", "millpond: rank 1: gone\n"),
        ([], "ZeroDivisionError('oops')", "(ZeroDivisionError: rank 1: oops). This is a bug"),
    ],
    ids=["asked for", "a bug"],
)
def test_the_failing_rank_shows_its_own_traceback(arguments, launch, switch, error, last_line):
    options = *switch, *arguments("out", "--steps", 1000)
    done = launch((*COMMAND, *options), ("-c", MISHAP.format(f"raise {error}"), *options))
    assert done.returncode == 1
    assert 'File "<string>"' in done.stderr  # only rank 1 runs such code
    assert done.stderr.count(last_line) == 1


def test_a_failing_rank_is_heard_past_a_stuck_one_and_a_slow_launcher(arguments, launch):
    options = arguments("out", "--steps", 1000)
    stuck = "-c", MISHAP.format("signal.pause()")
    mishap = MISHAP.format("delay_launcher(); raise OSError('the disk is gone')")
    done = launch((*stuck, *options), ("-c", SLOW_LAUNCHER + mishap, *options))
    assert done.returncode == 1
    assert "millpond: rank 1: the disk is gone\n" in done.stderr


def test_a_rank_that_cannot_start_ends_the_job_with_its_error(arguments, launch):
    options = arguments("out")
    done = launch((*COMMAND, *options), (*COMMAND, *options, "--step", 1))
    assert done.returncode != 0
    assert "millpond: rank 1: No such option" in done.stderr
    bare = "import sys; sys.modules['mpi4py'] = None; from millpond.cli import main; main()"
    done = launch((*COMMAND, *options), ("-c", bare, *options))
    assert done.returncode != 0
    assert re.search(r"millpond: rank 1: .*\[mpi\] extra", done.stderr)


def test_ranks_that_cannot_see_each_other_do_not_each_train_alone(arguments, command, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(
        sys.modules, "mpi4py.MPI", SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1))
    )
    with pytest.raises(ValueError, match="sees no others"):
        command(*arguments("out"))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match=r"\[mpi\] extra"):
        command(*arguments("out"))
