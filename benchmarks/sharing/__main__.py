"""What a local path takes on disk, and what a fleet with a shared tier takes from the store.

The figures are counts of bytes. The case fleet-s3 needs SeaweedFS's `weed` on PATH.
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import fsspec
import numpy as np

from benchmarks.harness import medians, parse_arguments, report, run_python
from tests.support.store import LOOPBACK_ENVIRONMENT, LoopbackStore, serve

HOSTS, SHARDS, SHARD_BYTES = 8, 4, 32 * 10**6
COPY = "import sys; from millpond.fs import local_path; local_path(sys.argv[1])"
COPY_AGAIN = f"{COPY}; local_path(sys.argv[1], include='*.safetensors')"
LOAD = """
import sys
from millpond.tensor_io import open_checkpoint
print(flush=True), input()
print(sum(int(it.sum()) for it in open_checkpoint(sys.argv[1]).load().values()))
"""


def write_inputs(bucket: Path) -> int:
    """A model and a folder of images. Gives the sum of the model's weights."""
    from millpond.tensor_io import save_checkpoint

    random = np.random.default_rng(0)
    weights = {f"w{n}": random.integers(0, 256, SHARD_BYTES, np.uint8) for n in range(SHARDS)}
    save_checkpoint(bucket / "model", weights, max_shard_bytes=SHARD_BYTES + 1)
    (bucket / "images").mkdir()
    for number in range(200):
        (bucket / f"images/{number}.jpg").write_bytes(random.bytes(110_000))
    return sum(int(it.sum()) for it in weights.values())


def size_of(folder: Path) -> int:
    return sum(it.stat().st_size for it in folder.iterdir())


def allocated_bytes(folder: str) -> int:
    """As `du` counts: a file with several names once."""
    inodes = {}
    for top, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(top, name))
                inodes[status.st_ino] = status.st_blocks * 512
    return sum(inodes.values())


def disk(store: LoopbackStore, _: int, rounds: int) -> None:
    def taken(name: str, program: str, *, at_peak: bool = False) -> float:
        samples, done = [0], threading.Event()
        with tempfile.TemporaryDirectory() as cache:

            def sample() -> None:
                while not done.wait(0.01):
                    samples.append(allocated_bytes(cache))

            (sampler := threading.Thread(target=sample)).start()
            try:
                environment = store.environment | {"MILLPOND_CACHE_DIR": cache}
                run_python("-c", program, store.s3(name), environment=environment)
            finally:
                done.set()
                sampler.join()
            return max(allocated_bytes(cache), max(samples) * at_peak) / 1e6

    for claim, name, program, at_peak, target in [
        ("A model's local path", "model", COPY, False, 1.1),
        ("The same, with a second choice of its files", "model", COPY_AGAIN, False, 1.1),
        ("The same, at the peak while it is made", "model", COPY, True, None),
        ("A local path of 200 files of 110 kB", "images", COPY, False, 1.1),
    ]:
        size = size_of(store.bucket / name) / 1e6
        measure = partial(taken, name, program, at_peak=at_peak)
        found = medians({"on disk (MB)": measure}, rounds=rounds) | {"files (MB)": size}
        report(
            f"{claim}: disk over size", found["on disk (MB)"] / size, at_most=target, behind=found
        )


def load_together(store: LoopbackStore, hosts: int, variables: dict[str, str], total: int) -> float:
    """The MB that the store sends to hosts with empty caches, which all start at one moment."""
    with ExitStack() as stack:
        processes = []
        for _ in range(hosts):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(
                [sys.executable, "-c", LOAD, store.s3("model")],
                env=os.environ | store.environment | variables | {"MILLPOND_CACHE_DIR": cache},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
        store.reset()
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        if any(process.stdout.read().strip() != str(total) for process in processes):
            raise AssertionError("a host failed, or read wrong weights")
        return store.stats()["bytes"] / 1e6


def fleet(store: LoopbackStore, total: int, name: str, tiers: list[dict[str, str]]) -> None:
    """One round for each of the tiers, which are empty."""
    size = size_of(store.bucket / "model") / 1e6
    for hosts, claim, target in [(HOSTS, "Eight hosts at once", 1.5), (1, "A ninth", 0)]:
        turns = iter(tiers)
        measure = partial(
            lambda n, turns: load_together(store, n, next(turns), total), hosts, turns
        )
        found = medians({"sent (MB)": measure}, rounds=len(tiers)) | {"model (MB)": size}
        copies = found["sent (MB)"] / size
        report(
            f"{claim}, sharing {name}: copies from the store", copies, at_most=target, behind=found
        )


def fleet_folder(store: LoopbackStore, total: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        tiers = [{"MILLPOND_SHARED_CACHE": f"{root}/{number}"} for number in range(rounds)]
        fleet(store, total, "a folder", tiers)


def fleet_s3(store: LoopbackStore, total: int, rounds: int) -> None:
    from tests.support.servers import running_seaweedfs

    with running_seaweedfs() as server, tempfile.NamedTemporaryFile("w") as keys:
        # A new server takes some 15 s to accept its first data.
        fsspec.filesystem("s3", **server).pipe_file("bucket/first", bytes(2**20))
        keys.write(f"[fleet]\naws_access_key_id = {server['key']}\n")
        print(f"aws_secret_access_key = {server['secret']}", file=keys, flush=True)
        options = f"endpoint_url={server['endpoint_url']}&profile=fleet"
        tiers = [
            {
                "MILLPOND_SHARED_CACHE": f"s3://bucket/{number}?{options}",
                "AWS_SHARED_CREDENTIALS_FILE": keys.name,
            }
            for number in range(rounds)
        ]
        fleet(store, total, "SeaweedFS", tiers)


CASES = {"disk": disk, "fleet-folder": fleet_folder, "fleet-s3": fleet_s3}


def main() -> None:
    arguments = parse_arguments(__doc__, list(CASES))
    os.environ.update(LOOPBACK_ENVIRONMENT)
    with (
        tempfile.TemporaryDirectory(dir=arguments.data) as root,
        serve(root, profile="s3") as store,
    ):
        total = write_inputs(store.bucket)
        for case in arguments.cases:
            CASES[case](store, total, arguments.rounds)


if __name__ == "__main__":
    main()
