"""Reading through the mount, beside `rclone mount` with its full cache and parallel streams."""

import mmap
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.gateways.proxy import Stores
from benchmarks.harness import medians, report
from benchmarks.store_inputs import LARGE_BYTES, SMALL_BYTES
from millpond.cache import CacheConfig
from tests.gateways.running import mount_of, mounted_by
from tests.support.store import LoopbackStore

# rclone's best for each link in a sweep: streams, MiB in a chunk, and further options.
RCLONE = {"tls": (4, 16, ""), "s3": (16, 16, "")}


@contextmanager
def mounted(name: str, link: str, store: LoopbackStore, cache: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if name == "millpond":
            gateway = mount_of(store.s3(), folder, **store.environment, MILLPOND_CACHE_DIR=cache)
        else:
            streams, chunk, more = RCLONE[link]
            command = ["rclone", "mount", ":s3:bucket", folder, "--read-only", "--config="]
            command += ["--s3-provider=Other", "--s3-env-auth", f"--s3-endpoint={store.endpoint}"]
            command += ["--vfs-cache-mode=full", f"--cache-dir={cache}", "--vfs-fast-fingerprint"]
            command += [f"--vfs-read-chunk-streams={streams}", f"--vfs-read-chunk-size={chunk}M"]
            command += [
                "--s3-list-version=2",
                "--use-server-modtime",
                "--no-checksum",
                "--max-read-ahead=1M",
            ]
            variables = store.environment | {"AWS_CA_BUNDLE": ""}  # it trusts SSL_CERT_FILE
            gateway = mounted_by([*command, *more.split()], folder, **variables)
        with gateway:
            os.listdir(folder)
            if name == "rclone":  # as millpond does for itself
                device = os.stat(folder).st_dev
                setting = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}")
                if os.geteuid() == 0:
                    (setting / "read_ahead_kb").write_text("1024")
            yield Path(folder)


def read_whole(folder: Path) -> None:
    with open(folder / "large", "rb", buffering=0) as file:
        buffer = bytearray(2**20)
        assert sum(iter(partial(file.readinto, buffer), 0)) == LARGE_BYTES


def touch_mapped(folder: Path) -> None:
    with open(folder / "large", "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with pages:
        pages[:: mmap.PAGESIZE]


def read_scattered(folder: Path) -> None:
    dice = random.Random(0)
    with open(folder / "large", "rb", buffering=0) as file:
        for _ in range(5000):
            assert len(os.pread(file.fileno(), 4096, dice.randrange(LARGE_BYTES - 4096))) == 4096


def read_small(folder: Path) -> None:
    for name in sorted(os.listdir(folder / "small"))[:500]:
        assert len((folder / "small" / name).read_bytes()) == SMALL_BYTES


def timed(
    job: Callable[[Path], None], name: str, link: str, store: LoopbackStore, cache: str
) -> float:
    """On a new mount, so that the kernel holds none of its pages."""
    with mounted(name, link, store, cache) as folder:
        started = time.perf_counter()
        job(folder)
        return time.perf_counter() - started


def compare(claim: str, measure: Callable[[str], float], rounds: int) -> None:
    jobs = {name: partial(measure, name) for name in ("millpond", "rclone")}
    found = medians(jobs, rounds=rounds, prime_bytes=5 * 2**29)
    report(f"mount, {claim}, times rclone's speed", found["rclone"] / found["millpond"], at_least=1)


def cold(stores: Stores, rounds: int) -> None:
    def measure(link: str, name: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return timed(read_whole, name, link, stores[link], cache)

    for link in stores:
        compare(f"cold 1 GB on {link}", partial(measure, link), rounds)


def warm(stores: Stores, rounds: int) -> None:
    link, store = next(iter(stores.items()))
    with tempfile.TemporaryDirectory() as caches:

        def measure(job: Callable[[Path], None], name: str) -> float:
            store.reset()
            seconds = timed(job, name, link, store, f"{caches}/{name}")
            assert store.stats()["bytes"] == 0
            return seconds

        for name in ("millpond", "rclone"):
            with mounted(name, link, store, f"{caches}/{name}") as folder:
                read_whole(folder)
                read_small(folder)
        os.sync()
        for claim, job in [
            ("1 GB read", read_whole),
            ("1 GB mapped", touch_mapped),
            ("5,000 random reads of 4 KiB", read_scattered),
            ("500 files of 20 kB", read_small),
        ]:
            compare(f"warm, {claim}", partial(measure, job), rounds)


def sparse(stores: Stores, rounds: int) -> None:
    link, store = next(iter(stores.items()))
    block, worst = CacheConfig().block_size, 0
    with tempfile.TemporaryDirectory() as cache, mounted("millpond", link, store, cache) as folder:
        for start in (0, 10 * block - 100, 50 * block + 12345, LARGE_BYTES - 4096):
            store.reset()
            with open(folder / "large", "rb") as file:
                os.pread(file.fileno(), 4096, start)
                time.sleep(0.3)  # for any read-ahead to land
            worst = max(worst, store.stats()["bytes"])
    report("mount, most blocks moved by a cold read of 4 KiB", worst / block, at_most=2)


CASES = {"mount-cold": cold, "mount-warm": warm, "mount-sparse": sparse}
