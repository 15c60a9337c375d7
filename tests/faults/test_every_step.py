"""A cold read, a load and an epoch survive each kind of fault at every step."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

# Each puts a flaw into a job, so that a sweep which passes is known to have looked.
LEAVES_A_LOCK = """
import fcntl
def run(self, run=jobs.Read.run, held=open(sys.argv[3], "w")):
    try:
        run(self)
    except KeyboardInterrupt:
        fcntl.lockf(held, fcntl.LOCK_EX)
        raise
jobs.Read.run, sweeps.LOCK_SECONDS = run, 0.1
"""
REPEATS_A_SAMPLE = """
def run(self, run=jobs.Epoch.run):
    try:
        run(self)
    except PermissionError:
        self.samples.append({"id": b"0"})
        raise
jobs.Epoch.run = run
"""


def sweep(*arguments, flaw=""):
    program = f"import sys\nfrom tests.faults import jobs, sweeps\n{flaw}\ndel sys.argv[3:]" * bool(
        flaw
    )
    start = ["-c", f"{program}\nsweeps.main()"] if flaw else ["-m", "tests.faults.sweeps"]
    root = Path(__file__).parents[2]
    command = [sys.executable, *start, *map(str, arguments)]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fault", "least"), [("interrupt", 100), ("kill", 10), ("cut", 2), ("deny", 2)]
)
@pytest.mark.timeout(600)
def test_every_job_survives(fault, least):
    jobs = ["read", "load", "epoch" if fault in ("interrupt", "kill") else "long-epoch"]
    done = sweep(fault, *jobs)
    assert not done.returncode, f"{done.stdout.splitlines()[-1:]}\n{done.stderr}"
    survived = dict(re.findall(r"(\S+) survived (\d+) faults", done.stdout))
    assert list(survived) == jobs
    assert all(int(count) >= least for count in survived.values()), survived
    if fault == "deny":
        assert len(set(re.findall(r"refused after (\d+) samples", done.stdout))) > 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's locks")
def test_a_sweep_finds_a_lock_left_behind(tmp_path):
    done = sweep("interrupt", "read", tmp_path / "lock", flaw=LEAVES_A_LOCK)
    assert done.returncode
    assert "is still held" in done.stderr


def test_a_sweep_finds_repeated_samples():
    done = sweep("deny", "epoch", flaw=REPEATS_A_SAMPLE)
    assert done.returncode
    assert "lost or repeated samples" in done.stderr
