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

RCLONE = "--read-only --config= --s3-provider=Other --s3-env-auth --s3-list-version=2"
RCLONE += " --vfs-cache-mode=full --vfs-fast-fingerprint --use-server-modtime --no-checksum"
RCLONE += " --max-read-ahead=1M"
# rclone's best further options for each job, from a sweep.
STREAMS = "--vfs-read-chunk-streams={} --vfs-read-chunk-size={}M --vfs-read-ahead={}M"
RCLONE_COLD = {"tls": STREAMS.format(4, 8, 1024) + " --direct-io", "s3": STREAMS.format(32, 4, 512)}
RCLONE_IN_ORDER = "--attr-timeout=1m --async-read=false"
RCLONE_SCATTERED = "--attr-timeout=1m --direct-io --buffer-size=0"

Job = Callable[[Path], None]


@contextmanager
def mounted(name: str, store: LoopbackStore, cache: str, options: str = "") -> Iterator[Path]:
    """`options` are for rclone."""
    with tempfile.TemporaryDirectory() as folder:
        if name == "millpond":
            variables = {"MILLPOND_CACHE_DIR": cache, "MILLPOND_MAX_STALENESS": "5m"}  # as rclone
            gateway = mount_of(store.s3(), folder, **store.environment, **variables)
        else:
            command = ["rclone", "mount", ":s3:bucket", folder, f"--s3-endpoint={store.endpoint}"]
            command += [f"--cache-dir={cache}", *RCLONE.split(), *options.split()]
            variables = store.environment | {"AWS_CA_BUNDLE": ""}  # it trusts SSL_CERT_FILE
            gateway = mounted_by(command, folder, **variables)
        with gateway:
            os.listdir(folder)
            if name == "rclone" and os.geteuid() == 0:  # as millpond does for itself
                device = os.stat(folder).st_dev
                Path(f"/sys/class/bdi/0:{os.minor(device)}/read_ahead_kb").write_text("1024")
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


def timed(job: Job, name: str, store: LoopbackStore, cache: str, options: str) -> float:
    """On a new mount, so that the kernel holds none of its pages."""
    with mounted(name, store, cache, options) as folder:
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
            return timed(read_whole, name, stores[link], cache, RCLONE_COLD[link])

    for link in stores:
        compare(f"cold 1 GB on {link}", partial(measure, link), rounds)


def warm(stores: Stores, rounds: int) -> None:
    store = next(iter(stores.values()))
    with tempfile.TemporaryDirectory() as caches:

        def measure(job: Job, options: str, name: str) -> float:
            if not os.path.exists(cache := f"{caches}/{name}-{job is read_small}"):
                timed(read_small if job is read_small else read_whole, name, store, cache, options)
                os.sync()
            store.reset()
            seconds = timed(job, name, store, cache, options)
            assert store.stats()["bytes"] == 0
            return seconds

        for claim, job, options in [
            ("1 GB read", read_whole, RCLONE_IN_ORDER),
            ("1 GB mapped", touch_mapped, RCLONE_IN_ORDER),
            ("5,000 random reads of 4 KiB", read_scattered, RCLONE_SCATTERED),
            ("500 files of 20 kB", read_small, RCLONE_SCATTERED),
        ]:
            compare(f"warm, {claim}", partial(measure, job, options), rounds)


def sparse(stores: Stores, rounds: int) -> None:
    store = next(iter(stores.values()))
    block, worst = CacheConfig().block_size, 0
    with tempfile.TemporaryDirectory() as cache, mounted("millpond", store, cache) as folder:
        for start in (0, 10 * block - 100, 50 * block + 12345, LARGE_BYTES - 4096):
            store.reset()
            with open(folder / "large", "rb") as file:
                os.pread(file.fileno(), 4096, start)
                time.sleep(0.3)  # for any read-ahead to land
            worst = max(worst, store.stats()["bytes"])
    report("mount, most blocks moved by a cold read of 4 KiB", worst / block, at_most=2)


CASES = {"mount-cold": cold, "mount-warm": warm, "mount-sparse": sparse}
