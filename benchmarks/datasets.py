"""Datasets: samples per second beside webdataset and litdata, hit rates, memory and resuming.

    python -m benchmarks.datasets [CASE...] [--link tls]

Installing litdata with its dependencies may replace torch, so use
`pip install --no-deps litdata lightning-utilities tifffile s3torchconnector
s3torchconnectorclient`. `pictures` needs Pillow, and `tokens` needs zstandard for its peer.
"""

import argparse
import json
import math
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import medians, parse_arguments, report, run_python
from tests.support.store import LoopbackStore, serve
from tests.support.tls_store import serve_tls

# Shards, samples in each, and bytes in a sample.
SETS = {"100kb": (20, 500, 100_000), "1kb": (16, 1000, 1000)}
# What each peer is tried with. Cold, webdataset may either stream or fill its cache as it goes.
SWEEPS = {
    ("webdataset", "cold"): [
        *({"workers": count, "keeps": False} for count in (4, 7, 10, 16, 20)),
        *({"workers": count, "keeps": True} for count in (7, 10)),
    ],
    ("webdataset", "warm"): [{"workers": count, "keeps": True} for count in (0, 2, 4)],
    ("litdata", "cold"): [{"workers": count} for count in (0, 2, 4)],
    ("litdata", "warm"): [{"workers": count} for count in (0, 2)],
}
# Where each request waits, s3torchconnector needs many more workers, since each has one under way.
SLOW_LINK_SWEEPS = {"pictures": {"obstore": [256], "s3torchconnector": [64]}}
TARGETS = {"cold": {"webdataset": 2, "litdata": 2}, "warm": {"webdataset": 3, "litdata": 1}}
# By work: its data, that data's size, each reader's numbers of workers, and the targets.
RACES = {
    "pictures": (
        "pictures",
        {"count": 20_000},
        {"millpond": [0], "obstore": [64, 256], "s3torchconnector": [2, 8]},
        {"obstore": 0.6, "s3torchconnector": 1},
    ),
    "tokens": (
        "texts",
        {"documents": 24_000},
        {"millpond": [2], "datasets": [0, 2]},
        {"datasets": 3},
    ),
}
PEER_ENVIRONMENT = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "GOPEN_BUFFER": "1048576",
    "PYTHONWARNINGS": "ignore",
}


def child(origin: LoopbackStore, job: str, **arguments: object) -> Any:
    environment = origin.environment | PEER_ENVIRONMENT
    command = ("-m", "benchmarks.dataset_jobs", job, json.dumps(arguments))
    return run_python(*command, environment=environment).result


def prepare(origin: LoopbackStore, job: str, name: str, **arguments: object) -> None:
    folder = origin.bucket / name
    if not folder.exists():
        draft = origin.bucket.parent / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        child(origin, job, folder=str(draft), **arguments)
        draft.rename(folder)


def prepare_set(origin: LoopbackStore, name: str, peers: list[str]) -> None:
    for peer in peers:
        prepare(origin, f"write_{peer}", f"{name}-{peer}", shape=SETS[name])


def throughput(
    origin: LoopbackStore, name: str, state: str, link: str, scratch: Path, rounds: int
) -> None:
    peers = ["webdataset", "litdata"]
    prepare_set(origin, name, peers)

    def rates(reader: str, settings: list[dict[str, Any]]) -> list[float]:
        place = {"endpoint": origin.endpoint, "cache": str(scratch / reader)}
        options = {"reader": reader, "name": name, "shape": SETS[name], "settings": settings}
        return child(origin, "epochs", cold=state == "cold", **place, **options)

    print(f"{name}, {state}: samples per second", flush=True)
    best: dict[str, dict[str, Any]] = {"millpond": {}}
    for peer in peers:
        tried = [it for it in SWEEPS[peer, state] if it["workers"] <= SETS[name][0]]  # a shard each
        sweep = list(zip(rates(peer, tried), tried, strict=True))
        best[peer] = max(sweep, key=lambda pair: pair[0])[1]
        for rate, settings in sweep:
            print(f"  {peer} with {settings}: {rate:.0f}", flush=True)
    figures = medians(
        {reader: partial(lambda who: rates(who, [best[who]])[0], reader) for reader in best},
        rounds=rounds,
        prime_bytes=2**20 * (3 * math.prod(SETS[name]) // 2**21),
    )
    for peer in sorted(peers, key=figures.__getitem__, reverse=True):  # the faster leads
        settings = ", ".join(f"{key}={value}" for key, value in best[peer].items())
        claim = f"{name} samples, {state}, {link}: times {peer} ({settings})"
        target = 1 if (name, peer) == ("1kb", "litdata") else TARGETS[state][peer]
        report(claim, figures["millpond"] / figures[peer], at_least=target)


def race(origin: LoopbackStore, work: str, link: str, scratch: Path, rounds: int) -> None:
    """Loose pictures, or mixed and packed text, beside each peer at its best number of workers."""
    name, size, sweeps, targets = RACES[work]
    sweeps = sweeps | (SLOW_LINK_SWEEPS.get(work, {}) if link == "s3" else {})
    prepare(origin, f"write_{name}", name, **size)
    place = {"endpoint": origin.endpoint, "cache": str(scratch / "cache")}
    place["tokenizer"] = str(origin.bucket / "texts/tokenizer.json")

    def rate(reader: str, workers: int) -> float:
        return child(origin, "rate_of", reader=reader, work=work, workers=workers, **place)

    best = {
        reader: max(counts, key=partial(rate, reader)) if counts[1:] else counts[0]
        for reader, counts in sweeps.items()
    }
    print(f"{work} per second, with workers {best}", flush=True)
    contenders = {it: partial(rate, it, best[it]) for it in best}
    if wider := (work, link) == ("pictures", "s3") and "millpond, concurrency=256":
        contenders[wider] = partial(rate, "millpond", 256)
    figures = medians(contenders, rounds=rounds)
    for peer, target in targets.items():
        claim = f"{work}, {link}: times {peer} (workers={best[peer]})"
        report(claim, figures["millpond"] / figures[peer], at_least=target)


def ten_times(origin: LoopbackStore, scratch: Path) -> None:
    """One shuffled epoch of 0.5 GB and of 5 GB. The shards are links to the same ten files."""
    prepare_set(origin, "100kb", ["webdataset"])
    (folder := origin.bucket / "linked").mkdir(exist_ok=True)
    for number in range(100):
        if not (link := folder / f"{number:03}.tar").exists():
            link.hardlink_to(origin.bucket / f"100kb-webdataset/{number % 10:03}.tar")
    peaks = {}
    for count in (10, 100):
        urls = [origin.s3(f"linked/{{000..{count - 1:03}}}.tar")]
        megabytes = child(origin, "epoch_memory", urls=urls, cache=str(scratch / str(count))) / 1e6
        peaks[f"MB for {count} shards"] = megabytes
    small, large = peaks.values()
    report("ten times the data: times the memory", large / small, at_most=1.1, behind=peaks)


def half_cache(origin: LoopbackStore, scratch: Path) -> None:
    """The disk tier holds half the data, and there is no memory tier to help it."""
    prepare_set(origin, "100kb", ["webdataset"])
    total = sum(path.stat().st_size for path in (origin.bucket / "100kb-webdataset").iterdir())
    for label, options in {
        "loader": {},
        "loader, plain LRU": {"epoch_aware": False},
        "to_torch with 2 workers": {"way": "to_torch"},
        "batch_sampler with 2 workers": {"way": "batch_sampler"},
    }.items():
        cache = tempfile.mkdtemp(dir=scratch)
        place = {"endpoint": origin.endpoint, "cache": cache, "disk_bytes": total // 2}
        fetched = child(origin, "traffic", **place, **options)
        shutil.rmtree(cache)
        for epoch, size in enumerate(fetched, 1):
            lacked = total if epoch == 1 else total / 2
            floor, ceiling = (None, None) if "LRU" in label else (0.45, 1.1)
            if epoch > 1:
                report(f"{label}, epoch {epoch}: share cached", 1 - size / total, at_least=floor)
            report(f"{label}, epoch {epoch}: fetched over lacked", size / lacked, at_most=ceiling)


def ten_million(origin: LoopbackStore, scratch: Path, rounds: int) -> None:
    """Reads the first 500,000 samples, saves the state, and resumes in a new process."""
    for format in ("npy", "jsonl", "parquet", "tfrecord"):
        name = f"10m-{format}"
        prepare(origin, "write_ten_million", name, format=format)
        place = {"url": origin.s3(name), "cache": str(scratch / name)}
        first = child(origin, "read_on", batches=500, **place)
        resumed = [
            child(origin, "read_on", batches=1, state=first["state"], **place)
            for _ in range(rounds)
        ]
        seconds = statistics.median(each["seconds"] for each in resumed)
        report(f"{name}: samples per second", 5e5 / first["seconds"])
        report(f"{name}: MB above the imports", first["memory"] / 1e6, at_most=300)
        report(f"{name}: seconds from opening to the resumed batch", seconds, at_most=1)
        report(f"{name}: bytes of state", len(json.dumps(first["state"])))


def main() -> None:
    races = {f"{name}-{state}": (name, state) for name in SETS for state in TARGETS}
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--link", choices=["s3", "tls"], default="s3")
    cases = [*races, *RACES, "half-cache", "ten-million", "ten-times"]
    arguments = parse_arguments(__doc__, cases, more=[flags])
    root = arguments.data / "datasets"
    with serve_tls(root) if arguments.link == "tls" else serve(root, profile="s3") as origin:
        for case in arguments.cases:
            with tempfile.TemporaryDirectory(dir=arguments.data) as scratch:
                if case in races:
                    throughput(
                        origin, *races[case], arguments.link, Path(scratch), arguments.rounds
                    )
                elif case in RACES:
                    race(origin, case, arguments.link, Path(scratch), arguments.rounds)
                elif case == "ten-times":
                    ten_times(origin, Path(scratch))
                elif case == "half-cache":
                    half_cache(origin, Path(scratch))
                else:
                    ten_million(origin, Path(scratch), arguments.rounds)


if __name__ == "__main__":
    main()
