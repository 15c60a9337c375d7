"""Cold reads beside native clients, over TLS and, where latency matters, on the s3 profile.

Needs nginx, openssl and s5cmd on PATH. `--ours --rounds 1` is the quick way to see a change.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import medians, parse_arguments, report, run_python
from benchmarks.store_inputs import SMALL_COUNT
from tests.support.store import LoopbackStore, serve
from tests.support.tls_store import serve_tls

LINKS = {"tls": "over TLS", "s3": "on s3"}
STALE_SECONDS = 5

# A contender is a reader of benchmarks.store_readers and its settings. The peers' are the fastest
# of a sweep.
LARGE = {
    "millpond, prefetch": "large_by_prefetch",
    "millpond, open file": "large_by_file",
    "obstore, to a file": "large_by_obstore threads=4 part_mib=4 keep=1",
    "obstore, keeping nothing": "large_by_obstore threads=4 part_mib=8 keep=0",
    "AWS CRT": "large_by_crt gigabits=1 part_mib=8",
    "s5cmd": "large_by_s5cmd threads=2 part_mib=64",
}
SMALL = {
    "tls": {"millpond": "small_by_millpond", "obstore": "small_by_obstore tasks=32"},
    "s3": {
        "millpond": "small_by_millpond",
        "millpond, concurrency=256": "small_by_millpond concurrency=256",
        "obstore": "small_by_obstore tasks=256",
    },
}
PARTITIONED = {
    "tls": {
        "millpond": "partitioned cached=1 threads=8",
        "pyarrow": "partitioned cached=0 threads=8",
    },
    "s3": {
        "millpond": "partitioned cached=1 threads=64",
        "pyarrow": "partitioned cached=0 threads=64",
    },
}
COLUMN = {"millpond": "column cached=1", "pyarrow": "column cached=0"}
CHUNKED = {"millpond": "chunked cached=1 tasks=64", "s3fs": "chunked cached=0 tasks=64"}
FEW_STREAMS = "millpond, concurrency=4"
BOTO3_OVER_TLS = {"threads": 2, "part_mib": 32}
RUNAI_OVER_TLS = {"threads": 1, "part_mib": 32}


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.rounds = arguments.data, arguments.rounds
        self.with_peers = not arguments.ours
        self.links = [arguments.link] if arguments.link else list(LINKS)
        self.counts: dict[str, dict[str, int]] = {}  # the store's, of each contender's last run

    @contextmanager
    def store(self, name: str, link: str) -> Iterator[LoopbackStore]:
        root = self.data / "stores"
        with serve_tls(root) if link == "tls" else serve(root, profile=link) as store:
            run_python("-m", "benchmarks.store_inputs", name, store.bucket)
            yield store

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.data)

    def run(self, store: LoopbackStore, contender: str, folder: str) -> float:
        reader, *settings = contender.split()
        store.reset()
        arguments = ("-m", "benchmarks.store_readers", reader, folder, *settings)
        return run_python(*arguments, environment=store.environment).result

    def race(
        self, name: str, link: str, contenders: Mapping[str, str], *, prime_bytes: int = 2**29
    ) -> dict[str, float]:
        """Each contender's median seconds, from an empty folder."""

        def cold(who: str) -> float:
            with self.scratch() as folder:
                seconds = self.run(store, contenders[who], folder)
            self.counts[who] = store.stats()
            return seconds

        print(f"{name} {LINKS[link]}:", flush=True)
        with self.store(name, link) as store:
            runs = {who: partial(cold, who) for who in contenders if self.takes_part(who)}
            seconds = medians(runs, rounds=self.rounds, prime_bytes=prime_bytes)
        for who in runs:
            print(f"  {who}: {self.counts[who]}")
        return seconds

    def takes_part(self, who: str) -> bool:
        return self.with_peers or who.startswith("millpond")

    def compare(
        self, claim: str, seconds: dict[str, float], target: float | None, ours: str = "millpond"
    ) -> None:
        if self.with_peers:
            best = min(it for who, it in seconds.items() if not who.startswith("millpond"))
            report(claim, best / seconds[ours], at_least=target)


def _requests(counts: Mapping[str, int]) -> int:
    return counts["gets"] + counts["heads"] + counts["lists"]


def _large(bench: Bench, claim: str, target: float, *, busy: int) -> None:
    contenders = {who: f"{reader} busy={busy}" for who, reader in LARGE.items()}
    seconds = bench.race("large", "tls", contenders, prime_bytes=3 * 2**29)
    bench.compare(f"{claim}, times the best peer's speed", seconds, target, "millpond, prefetch")
    bench.compare(f"{claim}, through an open file", seconds, target, "millpond, open file")


def large(bench: Bench) -> None:
    _large(bench, "1 GB over TLS", 0.9, busy=0)


def large_busy(bench: Bench) -> None:
    _large(bench, "1 GB over TLS while a thread computes", 0.55, busy=1)


def small(bench: Bench) -> None:
    for link in bench.links:
        seconds = bench.race("small", link, SMALL[link])
        bench.compare(f"4,000 small objects {LINKS[link]}, times obstore's speed", seconds, 0.6)
    each = _requests(bench.counts["millpond"]) / SMALL_COUNT
    report("4,000 small objects, requests for each", each, at_most=1, behind={"objects": 4000})


def small_stale(bench: Bench) -> None:
    with bench.store("small", "tls") as store, bench.scratch() as folder:
        contender = f"small_by_millpond max_staleness={STALE_SECONDS}"
        bench.run(store, contender, folder)
        time.sleep(STALE_SECONDS)
        behind = {"seconds": bench.run(store, contender, folder)}
        print(f"  {behind}, {store.stats()}")
        claim = "4,000 small objects again, past `max_staleness`, requests"
        report(claim, store.requests(), at_most=200, behind=behind)


def partitioned(bench: Bench) -> None:
    for link in bench.links:
        seconds = bench.race("partitioned", link, PARTITIONED[link])
        claim = f"300 Parquet files {LINKS[link]}, times the speed of pyarrow's S3 client"
        bench.compare(claim, seconds, 1)
    if "s3" in bench.links:
        seconds = bench.race("partitioned", "s3", PARTITIONED["tls"])
        bench.compare("the same on s3, both with pyarrow's default of 8 threads", seconds, None)


def column(bench: Bench) -> None:
    for link in bench.links:
        seconds = bench.race("wide", link, COLUMN)
        claim = f"one column of 31 {LINKS[link]}, times the speed of pyarrow's S3 client"
        bench.compare(claim, seconds, None)
    if bench.with_peers:
        moved = {f"{who}, MB": bench.counts[who]["bytes"] / 1e6 for who in COLUMN}
        ours, peer = moved.values()
        report("one column of 31, bytes over pyarrow's", ours / peer, at_most=2, behind=moved)


def zarr(bench: Bench) -> None:
    for link in bench.links:
        seconds = bench.race("chunked", link, CHUNKED)
        bench.compare(f"2,000 zarr chunks {LINKS[link]}, times s3fs's speed", seconds, 2)


def checkpoint(bench: Bench) -> None:
    from benchmarks import checkpoints  # imports torch

    loaders = {
        "millpond": checkpoints.with_millpond,
        FEW_STREAMS: partial(checkpoints.with_millpond, concurrency=4),
        "boto3 + safetensors": partial(checkpoints.with_boto3, **BOTO3_OVER_TLS),
        "Run:ai Model Streamer": partial(checkpoints.with_runai, **RUNAI_OVER_TLS),
    }
    loads = checkpoints.Bench(Path(bench.data), bench.rounds)
    with serve_tls(loads.root) as store:
        checkpoints.in_child(checkpoints.write_inputs, loads.bucket, ())
        os.environ.update(store.environment)
        runs = {
            n: partial(loads.cold_seconds, f) for n, f in loaders.items() if bench.takes_part(n)
        }
        seconds = loads.medians(runs)
    bench.compare("a checkpoint into torch over TLS, times the faster peer", seconds, 1.3)
    bench.compare("the same with `concurrency=4`", seconds, None, FEW_STREAMS)


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (large, large_busy, small, small_stale, partitioned, column, zarr, checkpoint)
}


def main() -> None:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--ours", action="store_true", help="leave the peers out")
    flags.add_argument("--link", choices=LINKS, help="where a case has both, only this one")
    arguments = parse_arguments(__doc__, list(CASES), more=[flags])
    bench = Bench(arguments)
    for name in arguments.cases:
        CASES[name](bench)


if __name__ == "__main__":
    main()
