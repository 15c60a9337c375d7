"""What every benchmark shares: interleaved rounds, medians, whole processes and the report."""

import argparse
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIGURES_VARIABLE = "BENCHMARK_FIGURES"  # names a file to which each report adds a line of JSON
_unreported_medians: dict[str, float] = {}


def parse_arguments(
    description: str | None, cases: Sequence[str], *, more: Sequence[argparse.ArgumentParser] = ()
) -> argparse.Namespace:
    """The common flags: which cases, how many rounds, and where generated inputs are kept."""
    parser = argparse.ArgumentParser(description=description, parents=more)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "millpond-bench"))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown case: {', '.join(sorted(unknown))}")
    arguments.cases = arguments.cases or list(cases)
    arguments.data.mkdir(parents=True, exist_ok=True)
    return arguments


def medians(
    contenders: Mapping[str, Callable[[], float]], *, rounds: int, prime_bytes: int = 0
) -> dict[str, float]:
    """Each contender's median figure. They take turns, so that drift touches all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            if prime_bytes:
                _prime_memory(prime_bytes)
            samples[name].append(measure())
    for name, figures in samples.items():
        print(f"  {name}: {', '.join(f'{figure:.4g}' for figure in figures)}", flush=True)
    found = {name: statistics.median(figures) for name, figures in samples.items()}
    _unreported_medians.clear()
    _unreported_medians.update(found)
    return found


def _prime_memory(size: int) -> None:
    """Touch and free some memory, for every contender alike.

    A virtual machine hands idle pages back to its host, and the first touch of such a page costs
    several times the usual fault. That would swamp the differences being measured. It is done in
    a child, since a process's peak memory is inherited by those that it starts.
    """
    if not (child := os.fork()):
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
        os._exit(0)
    os.waitpid(child, 0)


@dataclass(frozen=True)
class Finished:
    seconds: float  # the whole process
    peak_bytes: int  # resident; never below the parent's at the start, so keep the parent small
    stdout: str

    @property
    def result(self) -> Any:
        """The last line printed, as JSON."""
        return json.loads(self.stdout.splitlines()[-1])


def run_python(*arguments: object, environment: Mapping[str, str] | None = None) -> Finished:
    """Run a new interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    variables = {**os.environ, **(environment or {})}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        assert process.stdout
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stdout)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(time.perf_counter() - started, peak_bytes, stdout)


def report(
    claim: str,
    figure: float,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    behind: Mapping[str, float] | None = None,
) -> None:
    """Print a figure beside its target. It rests on `behind`, or else on the latest medians."""
    if at_least is not None:
        verdict = f" (target >= {at_least:g}: {'met' if figure >= at_least else 'MISSED'})"
    elif at_most is not None:
        verdict = f" (target <= {at_most:g}: {'met' if figure <= at_most else 'MISSED'})"
    else:
        verdict = ""
    print(f"{claim}: {figure:.4g}{verdict}", flush=True)
    if path := os.environ.get(FIGURES_VARIABLE):
        row = {"claim": claim, "figure": float(figure), "at_least": at_least, "at_most": at_most}
        with open(path, "a") as figures:
            print(json.dumps(row | {"medians": behind or _unreported_medians}), file=figures)
    _unreported_medians.clear()
