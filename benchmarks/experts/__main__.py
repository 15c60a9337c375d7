"""Granite 3.1 1B-A400M in Q8_0, in a budget of half its size: from the page cache, and from disk.

Needs Linux and llama.cpp, as `benchmarks.generation` does. Only the model's own file is ever
dropped from the kernel's cache. Each measurement is a process of its own.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.budget import OVERHEAD_MB
from benchmarks.experts import pages
from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.models import converted_model
from tests.support.store import serve

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
BUDGET_BYTES = 700 * 10**6
WARM_TOKENS, COLD_TOKENS = 160, 48


class Bench:
    def __init__(self, path: Path, rounds: int) -> None:
        self.path, self.rounds = path, rounds
        self._replies: dict[tuple[str, int], list[int]] = {}
        self._peaks: list[int] = []

    def run(self, contender: str, **options: Any) -> dict[str, Any]:
        options = {"source": str(self.path), "budget": BUDGET_BYTES, **options}
        finished = run_python("-m", "benchmarks.experts.runs", contender, json.dumps(options))
        result = finished.result
        if contender == "ours":
            key = options.get("precision", "full"), options["count"]
            if self._replies.setdefault(key, result["tokens"]) != result["tokens"]:
                sys.exit("the tokens differ from a resident run's")
            self._peaks += [finished.peak_bytes] if options["budget"] else []
        return result

    def report_peak(self) -> None:
        over = (max(self._peaks) - BUDGET_BYTES) / 1e6
        report("Peak MB over the budget", over, at_most=OVERHEAD_MB)

    def warm(self) -> None:
        def rate(**options: Any) -> Callable[[], float]:
            return lambda: self.run("ours", count=WARM_TOKENS, **options)["rate"]

        def compare(claim: str, contenders: dict[str, Callable[[], float]]) -> None:
            rates = medians(contenders, rounds=self.rounds)
            resident = rates.pop("resident")
            for name, figure in rates.items():
                behind = {"tokens/s": figure, "resident": resident}
                share = 100 * figure / resident
                report(f"{claim}{name}: % of the resident speed", share, at_least=60, behind=behind)

        bucket = self.path.parent
        with serve(bucket.parent) as store, tempfile.TemporaryDirectory(dir=bucket.parent) as cache:
            pages.evict(self.path)
            self.run("ours", count=2)  # the page cache is then as a first run leaves it
            self.run("ours", count=2, budget=None)
            remote = {"source": store.http(self.path.name), "cache_dir": cache}
            self.run("ours", count=2, **remote)
            resident = {"resident": rate(budget=None)}
            compare("", resident | {"A local file": rate(), "A cached URL": rate(**remote)})
        reduced = partial(rate, precision="reduced")
        compare("A local file, ", {"resident": reduced(budget=None), "reduced": reduced()})
        pages.read_in_small_pages(self.path)
        compare("A local file, ", resident | {"in small pages": rate()})
        self.report_peak()

    def disk(self) -> None:
        """Before each token, whatever a contender does not hold leaves the page cache."""
        reply = self.run("ours", count=COLD_TOKENS, budget=None)
        popular = self.run("popular_experts", **reply)["experts"]
        results: dict[str, list[dict[str, Any]]] = {}

        def starved(contender: str, **options: Any) -> float:
            pages.read_in_small_pages(self.path)  # a huge page stays while any of it is held
            result = self.run(contender, is_starved=True, **options)
            results.setdefault(contender, []).append(result)
            return result["rate"]

        contenders = {
            "millpond": partial(starved, "ours", count=COLD_TOKENS),
            "llama.cpp": partial(starved, "llama_cpp", experts=popular, **reply),
            "disk, GB/s": partial(pages.disk_speed, self.path),
        }
        rates = medians(contenders, rounds=self.rounds)
        ours, theirs = results["ours"][-1], results["llama_cpp"][-1]
        disk = rates["disk, GB/s"]
        for clock, when, target in (
            ("rate", "", 70),
            ("whole_rate", ", with the dropping timed", None),
        ):
            useful = statistics.median(
                min(it["missed_bytes"], it["read_bytes"]) / 1e9 * it[clock]
                for it in results["ours"]
            )
            behind, claim = (
                {"GB/s": useful, "the disk's": disk},
                f"Misses{when}: % of the disk's speed",
            )
            report(claim, 100 * useful / disk, at_least=target, behind=behind)
        behind = {name: rates[name] for name in ("millpond", "llama.cpp")}
        ratio = rates["millpond"] / rates["llama.cpp"]
        report("Decoding from disk: times llama.cpp", ratio, at_least=1, behind=behind)
        behind = {"missed": ours["missed_bytes"] / 1e6, "llama.cpp": theirs["read_bytes"] / 1e6}
        report("MB read for each token", ours["read_bytes"] / 1e6, behind=behind)
        self.report_peak()

    def start(self) -> None:
        """The file leaves the page cache once, and llama.cpp may then take all that it likes."""
        reply = self.run("ours", count=COLD_TOKENS, budget=None)

        def seconds(contender: str, **options: Any) -> float:
            pages.evict(self.path)
            return self.run(contender, **options)["seconds"]

        contenders = {
            "millpond": partial(seconds, "ours", count=COLD_TOKENS),
            "llama.cpp": partial(seconds, "llama_cpp", **reply),
        }
        found = medians(contenders, rounds=self.rounds)
        claim = f"Loading and {COLD_TOKENS} tokens, cold: times llama.cpp with no limit"
        report(claim, found["llama.cpp"] / found["millpond"])


def main() -> None:
    arguments = parse_arguments(__doc__, ["warm", "disk", "start"])
    bench = Bench(converted_model(REPOSITORY, arguments.data), arguments.rounds)
    for case in arguments.cases:
        print(f"{case}:", flush=True)
        getattr(bench, case)()


if __name__ == "__main__":
    main()
