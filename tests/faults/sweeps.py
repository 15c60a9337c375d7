"""Strikes a job at each of its steps in turn, and checks what is left every time.

    python -m tests.faults.sweeps {interrupt,kill,cut,deny} {read,load,epoch,long-epoch}...

Every trial is cold, and all share one process and one small cache folder, so what one fault leaves
behind also meets the later trials. After each fault the job must finish with the right bytes, be
stored, and leave no lock held. The first failure ends the sweep, below the name of its step.

A step is an instruction. Jobs that are swept together strike the steps that they share only once.
For a longer search, name one job, raise --depth, and change --seed.
"""

import argparse
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import fsspec

from tests.faults.jobs import BLOCK_SIZE, JOBS
from tests.faults.steps import Aim, describe, is_signal_check, is_system_call
from tests.support.caches import MIB, allocated_bytes
from tests.support.store import serve

DISK_BYTES = 4 * MIB
HANG_SECONDS = 30
LOCK_SECONDS = 5
_UNSTRUCK_TRIALS = 12  # enough for the rarer paths, such as eviction, to have had their turn
_RANDOM_TRIALS = 20


class Search(NamedTuple):
    depth: int
    dice: random.Random
    struck: set[tuple]


class Trials:
    """Hands out cold jobs, and checks each one after its fault."""

    def __init__(self, kind, store, cache_dir):
        self.store, self._kind, self._cache_dir = store, kind, cache_dir
        self._settings = {
            "cache_dir": str(cache_dir),
            "block_size": BLOCK_SIZE,
            "disk_bytes": DISK_BYTES,
            "memory_bytes": 0,
            "patience": 0,
            "max_staleness": float("inf"),
        }
        self._numbers, self.faults = itertools.count(), 0
        for name, data in kind.files().items():
            store.put(f"{kind.__name__}/{name}", data)
        self.cold_job().run()  # no fault is aimed at the imports of a first use

    def cold_job(self):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        name = f"{self._kind.__name__}-{(number := next(self._numbers))}"
        # The store's listings would otherwise get slower with every trial.
        (self.store.bucket / f"{self._kind.__name__}-{number - 2}").unlink(missing_ok=True)
        (self.store.bucket / name).symlink_to(self._kind.__name__)
        return self._kind(self.store.s3(name), self._settings)

    def check(self, job, fault):
        print(fault, flush=True)  # a hang can say nothing afterwards
        self.faults += 1
        job.run()
        _await(lambda: not _holds_a_lock(), "a lock of the cache folder is still held")
        assert not self._stats().bypasses, "blocks are no longer stored"

    def finish(self):
        self.cold_job().run()
        assert allocated_bytes(self._cache_dir) <= DISK_BYTES, "the folder outgrew its cap"

    def _stats(self):
        return fsspec.filesystem("millpond+s3", **self._settings).stats()


def _holds_a_lock():
    """Claims and the ledger's lock. Only Linux tells."""
    with suppress(FileNotFoundError):
        return re.search(
            rf"POSIX +ADVISORY +WRITE +{os.getpid()} ", Path("/proc/locks").read_text()
        )
    return False


def _await(condition, complaint):
    deadline = time.monotonic() + LOCK_SECONDS
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.002)


def _sweep_steps(trials, attempt, search):
    """Each step at its first turn, then some at later turns.

    `attempt(job, struck, delay)` gives the step that it struck, or None.
    """
    struck, unstruck = search.struck, 0
    while unstruck < _UNSTRUCK_TRIALS:
        if step := attempt(job := trials.cold_job(), struck, 0):
            struck.add(step)
            trials.check(job, f"at {describe(step)}")
        unstruck = 0 if step else unstruck + 1
    for delay in (search.dice.randrange(2 * len(struck)) for _ in range(_RANDOM_TRIALS)):
        if step := attempt(job := trials.cold_job(), (), delay):
            trials.check(job, f"after {delay} steps, at {describe(step)}")


def interrupt(trials, search):
    """Ctrl-C, wherever the calling thread can receive it."""

    def raise_interrupt(_):
        raise KeyboardInterrupt

    def attempt(job, struck, delay):
        aim = Aim(is_signal_check, raise_interrupt, struck=struck, depth=search.depth, delay=delay)
        try:
            with _profiling(aim.watch):
                job.run()
        except (KeyboardInterrupt, RuntimeError) as error:
            # An interrupted `Condition.wait` fails again, as it releases a lock that it had let go.
            if not any(isinstance(it, KeyboardInterrupt) for it in (error, error.__context__)):
                raise
            sys.last_value = error  # as a notebook does, which keeps the frames alive
            job.recover_from_interrupt()
        return aim.step

    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finalizer
    _sweep_steps(trials, attempt, search)


@contextmanager
def _profiling(function):
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


def kill(trials, search):
    """SIGKILL for a forked process, after a system call in any of its threads."""

    def attempt(job, struck, delay):
        reader, writer = os.pipe()

        def die(step):
            os.write(writer, pickle.dumps(step))
            os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            _run_as_child(
                job, Aim(is_system_call, die, struck=struck, depth=search.depth, delay=delay)
            )
        os.close(writer)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), f"a forked process failed with status {status}"
        with open(reader, "rb") as steps:
            return pickle.load(steps) if steps.peek() else None

    _sweep_steps(trials, attempt, search)


def _run_as_child(job, aim):
    status = 1
    try:
        signal.alarm(HANG_SECONDS)
        threading.setprofile(aim.watch)
        sys.setprofile(aim.watch)
        job.run()
        status = 0
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


def _sweep_requests(trials, switch, *, errors):
    for number in itertools.count(1):
        job = trials.cold_job()
        trials.store.reset()
        trials.store.set(**{switch: number})
        with suppress(*errors):
            job.run()
        trials.store.set(**{switch: 0})
        if not trials.store.stats()["faults"]:
            return
        trials.check(job, f"at request {number}")


def cut(trials, _):
    """One dropped connection, which the job must not notice."""
    _sweep_requests(trials, "cut_at", errors=())


def deny(trials, _):
    """The store refuses everything until the job has failed, as when keys expire."""
    _sweep_requests(trials, "deny_from", errors=(PermissionError,))


FAULTS = {it.__name__: it for it in (interrupt, kill, cut, deny)}


def _sweep(arguments, store, cache_dir):
    os.chdir(cache_dir.parent)  # away from any project's config file
    search = Search(arguments.depth, random.Random(arguments.seed), set())
    for name in arguments.jobs:
        trials = Trials(JOBS[name], store, cache_dir)
        FAULTS[arguments.fault](trials, search)
        trials.finish()
        print(f"{name} survived {trials.faults} faults", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=FAULTS)
    parser.add_argument("jobs", choices=JOBS, nargs="+")
    parser.add_argument("--depth", type=int, default=1, help="callers that tell steps apart")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder, "store")) as store:
        os.environ.update(store.environment)
        # In a process of its own, so that this one can end the store however the sweep ends.
        sweep = multiprocessing.get_context("fork").Process(
            target=_sweep, args=(arguments, store, Path(folder, "cache")), daemon=True
        )
        sweep.start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        sweep.join()
    sys.exit(bool(sweep.exitcode))


if __name__ == "__main__":
    main()
