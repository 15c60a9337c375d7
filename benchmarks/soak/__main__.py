"""Eight processes share a small cache for ten minutes, under random faults. Linux only.

    python -m benchmarks.soak [--seconds N] [--seed N]

It fails on a wrong byte, a lost or repeated sample, a hang or a crash, and reports how memory grew.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import report
from benchmarks.soak import data
from benchmarks.soak.faults import Faults
from benchmarks.soak.tally import FAILURES, SURVIVED, WORK, open_tally
from tests.support.store import LoopbackStore, serve

READERS, IMMORTAL_READERS = 8, 4  # memory can only be followed in those that are never killed
# Every limit is small enough to be reached early. Growth after that is a leak, not a pool filling.
SETTINGS = {
    "CONCURRENCY": "4",
    "DISK_BYTES": "12MB",
    "MEMORY_BYTES": "2MB",
    "BLOCK_SIZE": "128KiB",
    "MAX_STALENESS": "2",
}
HANG_SECONDS = 90  # longer than an outage, a freeze and the pauses between retries together
EXIT_SECONDS = 45
MAX_FREEZE_SECONDS = 12
MAX_GROWTH_MB, MAX_GROWTH_DESCRIPTORS = 10, 20
_TICK_SECONDS = 0.2


class Watched:
    """One reader: started again when it is killed, woken when it is frozen, and measured."""

    def __init__(
        self, number: int, folder: Path, store: LoopbackStore, dice: random.Random
    ) -> None:
        self._number, self._folder, self._store, self._dice = number, folder, store, dice
        self._counts = open_tally(folder)[number]
        self._calls, self._wake_at = 0, None
        self.is_mortal = number >= IMMORTAL_READERS
        self.hangs = self.crashes = 0
        self.longest_seconds = 0.0
        self.usage: list[tuple[float, int]] = []  # MB and descriptors
        self._start()

    def _start(self) -> None:
        settings = {f"MILLPOND_{name}": value for name, value in SETTINGS.items()}
        settings["MILLPOND_CACHE_DIR"] = str(self._folder / "cache")
        url = (self._store.http() if self._number % 4 == 3 else self._store.s3()).rstrip("/")
        mortality = "mortal" if self.is_mortal else "immortal"
        arguments = (self._folder, url, self._number, self._dice.getrandbits(32), mortality)
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-X",
                "faulthandler",
                "-m",
                "benchmarks.soak.reader",
                *map(str, arguments),
            ],
            env=os.environ | self._store.environment | settings,
        )
        self._advanced_at, self._has_hung = time.monotonic(), False

    def tick(self, *, is_ending: bool = False) -> None:
        now = time.monotonic()
        if (status := self.process.poll()) is not None:
            if not is_ending:
                self.note_exit(status)
                self._start()
            return
        if (calls := int(self._counts["calls"])) != self._calls:
            self._calls, self._advanced_at = calls, now
        self.longest_seconds = max(self.longest_seconds, now - self._advanced_at)
        if now - self._advanced_at > HANG_SECONDS:
            self.end_hang()
            return
        facts = _status_of(self.process.pid)
        if facts["State"] == "T":
            self._wake_at = self._wake_at or now + self._dice.uniform(0, MAX_FREEZE_SECONDS)
            if now >= self._wake_at:
                self.process.send_signal(signal.SIGCONT)
                self._wake_at = None
        elif "RssAnon" in facts and not (self.is_mortal or is_ending):
            descriptors = len(os.listdir(f"/proc/{self.process.pid}/fd"))
            self.usage.append((int(facts["RssAnon"]) / 1000, descriptors))

    def note_exit(self, status: int) -> None:
        is_planned = self._has_hung or (self.is_mortal and status == -signal.SIGKILL)
        if status and not is_planned:
            self.crashes += 1
            print(f"reader {self._number} crashed, with status {status}", file=sys.stderr)

    def end_hang(self) -> None:
        self.hangs, self._has_hung = self.hangs + 1, True
        self.process.send_signal(signal.SIGABRT)  # which prints where each thread stands
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()

    def growth(self) -> np.ndarray:
        """From the second fifth of the run to the last."""
        fifths = np.array([np.median(it, axis=0) for it in np.array_split(self.usage, 5)])
        print(f"  reader {self._number}, MB in each fifth: {fifths[:, 0].round(1)}")
        return fifths[4] - fifths[1]


def _status_of(pid: int) -> dict[str, str]:
    rows = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): row[1] for row in rows if len(row) > 1}


def soak(folder: Path, store: LoopbackStore, seconds: float, dice: random.Random) -> bool:
    data.fill(store)
    tally, faults = open_tally(folder, READERS), Faults(store, folder / "cache", dice)
    readers = [Watched(number, folder, store, dice) for number in range(READERS)]
    try:
        ends = time.monotonic() + seconds
        while time.monotonic() < ends:
            time.sleep(_TICK_SECONDS)
            for each in (faults, *readers):
                each.tick()
        faults.end()
        _let_exit(readers, folder)
    finally:
        for reader in readers:
            reader.process.kill()
            reader.process.wait()
    return _report(tally, faults, readers)


def _let_exit(readers: list[Watched], folder: Path) -> None:
    (folder / "stop").touch()
    deadline = time.monotonic() + EXIT_SECONDS
    while left := [it for it in readers if it.process.poll() is None]:
        time.sleep(_TICK_SECONDS)
        for reader in left:
            reader.tick(is_ending=True)
            if time.monotonic() > deadline and reader.process.poll() is None:
                reader.end_hang()
    for reader in readers:
        reader.note_exit(reader.process.returncode)


def _report(tally: np.ndarray, faults: Faults, readers: list[Watched]) -> bool:
    def totals(names: tuple[str, ...]) -> dict[str, float]:
        return {name: int(tally[name].sum()) for name in names}

    work, survived = totals(WORK), totals(SURVIVED)
    errors, struck = survived.pop("errors raised"), survived | dict(+faults.counts)
    print(work, struck, sep="\n")
    report("Calls that finished and were checked", sum(work.values()) - work["epochs"], behind=work)
    report("Faults", sum(struck.values()), behind=struck)
    report("Calls that raised a documented error", errors)
    report(
        "Longest time without a finished call, seconds", max(it.longest_seconds for it in readers)
    )
    failures = totals(FAILURES) | {
        "hangs": sum(it.hangs for it in readers),
        "crashes": sum(it.crashes for it in readers),
    }
    for name, count in failures.items():
        report(name.capitalize(), count, at_most=0)
    immortal = [it for it in readers if not it.is_mortal]
    memory, descriptors = np.max([it.growth() for it in immortal], axis=0)
    typical = {"a reader (MB)": statistics.median(it.usage[-1][0] for it in immortal)}
    report("Most growth in a reader's memory, MB", memory, at_most=MAX_GROWTH_MB, behind=typical)
    report("Most growth in its open descriptors", descriptors, at_most=MAX_GROWTH_DESCRIPTORS)
    return all(work.values()) and not any(failures.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the readers are ended too
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder, "store"), profile="lan") as store,
    ):
        has_passed = soak(Path(folder), store, arguments.seconds, random.Random(arguments.seed))
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
