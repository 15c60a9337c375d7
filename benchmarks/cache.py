"""The cache beside obstore's and boto3's concurrent downloads, blockcache and a plain file."""

import argparse
import io
import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import Finished, medians, parse_arguments, report, run_python
from tests.support.origin import PROFILES
from tests.support.store import LoopbackStore, serve

SIZE, KEY, MIB = 10**9, "gigabyte", 2**20
CROWD = 200_000


class Bench:
    def __init__(self, arguments: argparse.Namespace, store: LoopbackStore) -> None:
        self.rounds, self.store, self.work = arguments.rounds, store, arguments.data / "cache-work"
        self.file = store.bucket / KEY
        if not self.file.exists():
            with self.file.open("wb") as file:
                file.writelines(os.urandom(SIZE // 100) for _ in range(100))
        self.peaks: list[int] = []

    def use_profile(self, name: str) -> None:
        self.store.set(**vars(PROFILES[name]))

    def run(self, reader: str, pattern: object, folder: Path, *settings: object) -> Finished:
        url = self.file if reader == "plain" else self.store.s3(KEY)
        arguments = ("-m", "benchmarks.cache_readers", reader, pattern, url, folder, *settings)
        return run_python(*arguments, environment=self.store.environment)

    def cold(self, reader: str, *settings: object, pattern: object = MIB) -> Callable[[], float]:
        def measure() -> float:
            folder = self.work / "cold"
            folder.mkdir(parents=True, exist_ok=True)
            finished = self.run(reader, pattern, folder, *settings)
            shutil.rmtree(folder)
            self.peaks += [finished.peak_bytes] * (reader == "millpond")
            return finished.result

        return measure

    def warmed(self, reader: str, *settings: object) -> Callable[[object], float]:
        self.use_profile("raw")
        self.run(reader, 4 * MIB, self.work / reader, *settings)
        os.sync()  # or writing it out would run beside the measurement
        return lambda pattern: self.run(reader, pattern, self.work / reader, *settings).result


def cold_wan(bench: Bench) -> None:
    bench.use_profile("wan")
    seconds = medians({"millpond": bench.cold("millpond")}, rounds=bench.rounds, prime_bytes=2**30)
    share = SIZE / seconds["millpond"] / (PROFILES["wan"].total_mbs * 1e6)
    report("cold 1 GB on wan, share of the link", share, at_least=0.9)


def cold_s3(bench: Bench) -> None:
    bench.use_profile("s3")
    contenders = {"millpond": bench.cold("millpond")}
    contenders["millpond, prefetch"] = bench.cold("millpond", pattern="whole")
    for client in ("obstore", "boto3"):
        for threads, part in ((16, 16), (32, 8), (32, 16)):
            name = f"{client} {threads} x {part} MiB"
            contenders[name] = bench.cold(client, threads, part * MIB)
    seconds = medians(contenders, rounds=bench.rounds, prime_bytes=3 * 2**29)
    ours, whole = seconds.pop("millpond"), seconds.pop("millpond, prefetch")
    best = min(seconds.values())
    report("cold 1 GB on s3, times the fastest client's speed", best / ours, at_least=1)
    report("the same with `fs.prefetch`, which asks for all at once", best / whole)
    report("its peak memory, MB", max(bench.peaks) / 1e6, at_most=256 * MIB / 1e6 + 250)


def cold_blockcache(bench: Bench) -> None:
    bench.use_profile("s3")
    contenders = {
        "millpond": bench.cold("millpond"),
        "blockcache": bench.cold("blockcache", 64 * MIB),
    }
    seconds = medians(contenders, rounds=bench.rounds, prime_bytes=3 * 2**29)
    ratio = seconds["blockcache"] / seconds["millpond"]
    report("cold 1 GB on s3, times blockcache's speed", ratio, at_least=5)


def warm_sequential(bench: Bench) -> None:
    ours, plain = bench.warmed("millpond", "max_staleness=inf"), bench.warmed("plain")
    for step in (2**16, MIB, 8 * MIB):
        contenders = {"millpond": partial(ours, step), "plain file": partial(plain, step)}
        seconds = medians(contenders, rounds=3 * bench.rounds)  # each is short, and so noisy
        claim = f"warm, in reads of {step // 1024} KiB, share of a plain file's speed"
        report(claim, seconds["plain file"] / seconds["millpond"], at_least=0.7)


def warm_random(bench: Bench) -> None:
    ours, peer = bench.warmed("millpond", "max_staleness=inf"), bench.warmed("blockcache", 4 * MIB)
    for count in (10_000, 1_000_000):
        pattern = f"random{count}"
        contenders = {"millpond": partial(ours, pattern), "blockcache": partial(peer, pattern)}
        seconds = medians(contenders, rounds=bench.rounds)
        ratio = seconds["blockcache"] / seconds["millpond"]
        report(f"warm, {count:,} random 4 KiB reads, times blockcache's speed", ratio, at_least=1)


def _fill(folder: Path, blocks: int, **settings: object) -> list[float]:
    """Admit one-page blocks, and return the seconds that each took."""
    from millpond.cache import BlockCache, CacheConfig

    config = CacheConfig(cache_dir=folder, block_size=64, memory_bytes=0, **settings)
    cache, seconds = BlockCache(lambda path, offset, count: bytes(count), config), []
    for index in range(blocks):
        started = time.perf_counter()
        cache.read("filler", index * 64, 64)
        seconds.append(time.perf_counter() - started)
    return seconds


def _crowd(folder: Path, blocks: int) -> int:
    """Make a cache folder of that many real block files, and return its size."""
    from millpond.cache import CacheConfig
    from millpond.cache._disk._entry_file import EntryWriter
    from millpond.cache._disk._folder import Folder
    from millpond.cache._disk._maintenance import Maintenance

    place = Folder.at(folder)
    place.create()
    for index in range(blocks):
        with io.FileIO(place.entry_path(name := f"b-{'0' * 32}-{index}"), "w") as file:
            writer = EntryWriter(file.fileno(), name)
            writer.write(bytes(64))
            writer.finish("")
    return sum(row.bytes for row in Maintenance(CacheConfig(cache_dir=folder)).rows())


def crowded(bench: Bench) -> None:
    bench.use_profile("raw")
    sizes = {count: _crowd(bench.work / str(count), count) for count in (0, 5000, CROWD)}
    os.sync()

    def open_and_read(count: int) -> float:
        fresh_block = f"block_size={MIB + time.monotonic_ns() % MIB}"  # so it is a miss, and stored
        return bench.run("millpond", "head", bench.work / str(count), fresh_block).seconds

    def evict(count: int) -> float:
        return statistics.mean(_fill(bench.work / str(count), 500, disk_bytes=sizes[count])[1:])

    seconds = medians({str(n): partial(open_and_read, n) for n in (0, CROWD)}, rounds=bench.rounds)
    extra = seconds[str(CROWD)] - seconds["0"]
    report("opening and reading among 200,000 blocks, extra seconds", extra, at_most=0.2)
    seconds = medians({str(n): partial(evict, n) for n in (5000, CROWD)}, rounds=bench.rounds)
    report(
        "an eviction among 200,000 blocks over one among 5,000",
        seconds[str(CROWD)] / seconds["5000"],
    )


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (cold_wan, cold_s3, cold_blockcache, warm_sequential, warm_random, crowded)
}


def main() -> None:
    arguments = parse_arguments(__doc__, list(CASES))
    with serve(arguments.data / "cache-origin") as store:
        bench = Bench(arguments, store)
        for name in arguments.cases:
            try:
                CASES[name](bench)
            finally:
                shutil.rmtree(bench.work, ignore_errors=True)


if __name__ == "__main__":
    main()
