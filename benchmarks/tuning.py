"""How well `millpond tune` predicts and advises, and what tracing and analysis cost."""

import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import medians, parse_arguments, report, run_python
from millpond.cache._base._units import format_setting
from tests.support.store import LoopbackStore, serve

WORKLOADS = ("checkpoints", "epochs", "skewed", "parquet")
CASES = ["predict", "advise", "probe", "analysis", "overhead"]
# The inputs are small, so the default memory tier would hold them whatever the disk's size.
SMALL_MEMORY = {"memory_bytes": 2**24}
READ_BYTES = 2**16


@contextmanager
def scratch(data: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=data) as folder:
        yield Path(folder)


def run_cold(store: LoopbackStore, workload: str, settings: Mapping[str, object]) -> Any:
    """The workload's own figures, and the bytes that the store counted."""
    with scratch(store.bucket.parent) as folder:
        settings = {"cache_dir": folder, **settings}
        variables = {f"MILLPOND_{name.upper()}": str(it) for name, it in settings.items()}
        store.reset()
        program = ("-m", "benchmarks.tuning_workloads", workload)
        result = run_python(*program, environment=store.environment | variables).result
    return result | {"bytes_fetched": store.stats()["bytes"]}


def tune(trace: Path, *options: object) -> Any:
    return run_python("-m", "millpond.cli", "tune", trace, "--json", *options).result


def predict(data: Path, workload: str) -> None:
    """Trace once with room for everything, then rerun in three smaller caches."""
    with serve(data, profile="lan") as store, scratch(data) as folder:
        run_cold(store, workload, {"trace": folder / "trace", **SMALL_MEMORY})
        rows = tune(folder / "trace")["by_block_size"]
        block_size = 2**18 if workload in ("skewed", "parquet") else 2**22
        total = next(row["bytes_fetched"] for row in rows if row["block_size"] == block_size)
        (folder / "try.toml").write_text(
            "".join(
                f"{name} = {it}\n"
                for name, it in [("block_size", block_size), *SMALL_MEMORY.items()]
            )
        )
        sizes = [f"--disk-size={int(total * share)}" for share in (0.4, 0.7, 1.1)]
        rows = tune(folder / "trace", "--config", folder / "try.toml", *sizes)["by_disk_size"]
        byte_errors, hit_errors = [], []
        for row in (row for row in rows if row["block_size"] == block_size):
            settings = {name: row[name] for name in ("block_size", "disk_bytes")}
            real = run_cold(store, workload, settings | SMALL_MEMORY)
            print(
                f"  {row['disk_bytes'] / 1e6:.0f} MB of disk: predicted "
                f"{row['bytes_fetched'] / 1e6:.1f} MB and {row['hit_rate']:.1%}, real "
                f"{real['bytes_fetched'] / 1e6:.1f} MB and {real['hit_rate']:.1%}"
            )
            byte_errors.append(abs(row["bytes_fetched"] / real["bytes_fetched"] - 1))
            hit_errors.append(abs(row["hit_rate"] - real["hit_rate"]))
    report(f"{workload}: worst error in bytes, percent", 100 * max(byte_errors), at_most=3)
    report(f"{workload}: worst error in hit rate, points", 100 * max(hit_errors), at_most=3)


def advise(data: Path, workload: str, rounds: int) -> None:
    with serve(data, profile="wan") as store, scratch(data) as folder:
        run_cold(store, workload, {"trace": folder / "trace"})
        found = tune(folder / "trace")
        changes = {
            it["setting"]: it["value"]
            for it in found["recommendations"]
            if it["value"] != it["current"]
        }
        waits = [found[name]["wait_seconds"] for name in ("current", "recommended")]
        print(f"  advice: {changes}; estimated wait {waits[0]:.2f} s, then {waits[1]:.2f} s")
        if not changes and workload != "skewed-sparse":  # there is nothing to compare
            report(f"{workload}: settings that the advice changes", 0)
            return

        def seconds(settings: Mapping[str, object]) -> float:
            return run_cold(store, workload, settings)["seconds"]

        advice = ", ".join(f"{name} {format_setting(name, it)}" for name, it in changes.items())
        contenders = {"defaults": partial(seconds, {}), f"{advice}:": partial(seconds, changes)}
        took = medians(contenders, rounds=rounds)
    target = 2 if workload == "skewed-sparse" else 0.95
    report(f"{workload}: speed-up on wan", took["defaults"] / took[f"{advice}:"], at_least=target)


def probe(data: Path) -> None:
    with serve(data, profile="wan") as store:
        command = ("-m", "millpond.cli", "tune", "--json", "--probe", store.s3("skewed/small"))
        link = run_python(*command, environment=store.environment).result["link"]
    report("probe of wan: latency, ms", link["latency_seconds"] * 1e3)
    report("probe of wan: one request, MB/s", link["stream_bytes_per_second"] / 1e6)
    report("probe of wan: the whole link, MB/s", link["total_bytes_per_second"] / 1e6)


def write_long_trace(path: Path, reopens: bool) -> None:
    """Eight processes read 100 GB: half of the reads are skewed, and half uniform."""
    import numpy as np

    from tests.support.traces import write_trace

    dice, reads, per_object = np.random.default_rng(0), 10**7, 2**14
    records = 100 * per_object
    rank = (records ** dice.random(reads)).astype(np.int64)
    rank[::2] = dice.integers(records, size=reads // 2)
    objects, places = np.divmod(rank * 1_000_003 % records, per_object)
    sizes = [per_object * READ_BYTES] * 100
    options = {"processes": 8, "reopens": reopens, "memory_bytes": 2**28}
    write_trace(path, sizes, objects, places * READ_BYTES, 4096, **options)


def analysis(data: Path) -> None:
    for reopens, reads in enumerate(("reads of open files", "calls of cat_file")):
        if not (trace := data / f"long-{reopens}.trace").exists():  # in a child, to stay small
            writer = multiprocessing.Process(target=write_long_trace, args=(trace, reopens))
            writer.start()
            writer.join()
        done = run_python("-m", "millpond.cli", "tune", trace, "--json", "--max-disk", "20GB")
        assert done.result["trace"]["reads"] == 10**7
        report(f"ten million {reads}: seconds", done.seconds, at_most=30)
        report(f"ten million {reads}: peak GB", done.peak_bytes / 1e9, at_most=1)


def overhead(data: Path) -> None:
    import fsspec

    size, dice = 2**28, random.Random(0)
    in_order = range(0, size, READ_BYTES)
    patterns = {"in order": in_order, "at random": dice.sample(in_order, len(in_order))}
    with scratch(data) as folder:
        (folder / "object").write_bytes(dice.randbytes(2**20) * (size >> 20))

        def opened(trace: Path | None) -> Any:
            settings = {"cache_dir": folder / "cache", "memory_bytes": 0, "trace": trace}
            return fsspec.open(f"millpond::{folder}/object", millpond=settings).open()

        for name, offsets in patterns.items():
            with opened(None) as plain, opened(folder / "trace") as traced:
                ratios = []
                for turn in range(41):  # in pairs, since the cost is smaller than the drift
                    pair = [plain, traced][:: 1 if turn % 2 else -1]
                    took = {id(file): _read_at(file, offsets) for file in pair}
                    ratios.append((took[id(traced)] / took[id(plain)], took[id(plain)]))
            ratio, seconds = sorted(ratios)[len(ratios) // 2]
            print(f"  untraced: {seconds / len(offsets) * 1e6:.1f} microseconds a read")
            report(f"tracing warm 64 KiB reads {name}, percent", 100 * (ratio - 1), at_most=5)


def _read_at(file: Any, offsets: Any) -> float:
    started = time.perf_counter()
    for offset in offsets:
        file.seek(offset)
        file.read(READ_BYTES)
    return time.perf_counter() - started


def main() -> None:
    arguments = parse_arguments(__doc__, CASES)
    data = arguments.data / "tuning"
    if not (made := data / "made").exists():
        run_python("-m", "benchmarks.tuning_workloads", "make", data / "bucket")
        made.touch()
    for case in arguments.cases:
        if case == "predict":
            for workload in WORKLOADS:
                predict(data, workload)
        elif case == "advise":
            for workload in (*WORKLOADS, "skewed-sparse"):
                advise(data, workload, arguments.rounds)
        else:
            {"probe": probe, "analysis": analysis, "overhead": overhead}[case](data)


if __name__ == "__main__":
    main()
