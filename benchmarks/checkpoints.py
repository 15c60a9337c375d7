"""Loads gpt2 into torch and touches every page, beside other loaders.

Needs `pip install boto3 runai-model-streamer runai-model-streamer-s3`, and Linux for `share`.
Each load has a new process, in which the same loader has first read a tiny checkpoint, so that no
contender is charged for its imports. `first` leaves that step out.
"""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash

from benchmarks.harness import medians, parse_arguments, report
from millpond.cache import CacheConfig
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.origin import PROFILES
from tests.support.store import LoopbackStore, serve

Tensors = dict[str, torch.Tensor]
Loader = Callable[[str, Path], Tensors]  # from a key in the bucket, given a scratch folder

GPT2, GPT2_TORCH, TINY = "gpt2.safetensors", "gpt2.pt", "tiny.safetensors"
GIGABYTE_FILES = ("double.safetensors", "double.pt", "double.gguf")
# The peers' fastest settings on the s3 profile, from the `sweep` case.
BOTO3_BEST = {"threads": 32, "part_mib": 32}
RUNAI_BEST = {"threads": 8, "part_mib": 32}
FORK = multiprocessing.get_context("fork")


def with_millpond(key: str, scratch: Path, **settings: Any) -> Tensors:
    checkpoint = open_checkpoint(f"s3://bucket/{key}", cache_dir=scratch, **settings)
    return checkpoint.load(framework="torch")


def with_boto3(key: str, scratch: Path, *, threads: int, part_mib: int) -> Tensors:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    client = boto3.client("s3", config=Config(max_pool_connections=threads))
    transfer = TransferConfig(
        max_concurrency=threads, multipart_chunksize=part_mib * 2**20, io_chunksize=2**20
    )
    client.download_file("bucket", key, str(scratch / key), Config=transfer)
    return safetensors.torch.load_file(scratch / key)


def with_runai(key: str, scratch: Path, *, threads: int, part_mib: int) -> Tensors:
    os.environ.update(
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        RUNAI_STREAMER_CONCURRENCY=str(threads),
        RUNAI_STREAMER_CHUNK_BYTESIZE=str(part_mib * 2**20),
        RUNAI_STREAMER_MEMORY_LIMIT="-1",
    )
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(f"s3://bucket/{key}")
        return dict(streamer.get_tensors())


def as_bytes(tensor: torch.Tensor) -> Any:
    return tensor.numpy().reshape(-1).view("u1")


def touch(tensors: Tensors) -> None:
    for tensor in tensors.values():
        as_bytes(tensor)[::4096].max()


def fingerprint(tensors: Tensors) -> dict[str, int]:
    return {name: xxhash.xxh3_64_intdigest(as_bytes(tensor)) for name, tensor in tensors.items()}


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=FORK) as pool:
        return pool.submit(function, *arguments).result()


def timed_load(load: Loader, key: str, scratch: Path, primer: str | None) -> tuple[float, Any]:
    if primer:
        touch(load(primer, scratch))
    started = time.perf_counter()
    tensors = load(key, scratch)
    touch(tensors)
    return time.perf_counter() - started, fingerprint(tensors)


def local_floor(bucket: Path, key: str, scratch: Path) -> Tensors:
    tensors = safetensors.torch.load_file(bucket / key)
    fingerprint(tensors)
    return tensors


def local_torch(bucket: Path, key: str, scratch: Path, *, mmap: bool) -> Tensors:
    return torch.load(bucket / key, weights_only=True, mmap=mmap)


def write_inputs(bucket: Path, keys: tuple[str, ...]) -> None:
    from huggingface_hub import hf_hub_download

    from tests.support.checkpoint_files import write_gguf

    if not (bucket / GPT2).exists():
        shutil.copyfile(
            hf_hub_download("openai-community/gpt2", "model.safetensors"), bucket / GPT2
        )
    gpt2, tiny = safetensors.torch.load_file(bucket / GPT2), {"w": torch.ones(2**16)}

    def repeated(times: int) -> Iterator[tuple[str, torch.Tensor]]:
        return ((f"{n}.{name}", w.clone()) for n in range(times) for name, w in gpt2.items())

    writers: dict[str, Callable[[Path], object]] = {
        TINY: lambda path: safetensors.torch.save_file(tiny, path),
        "tiny.pt": lambda path: torch.save(tiny, path),
        GPT2_TORCH: lambda path: torch.save({n: w.clone() for n, w in gpt2.items()}, path),
        "once": lambda path: save_checkpoint(path, repeated(1), max_shard_bytes="160MB"),
        "tenfold": lambda path: save_checkpoint(path, repeated(10), max_shard_bytes="160MB"),
        "double.safetensors": lambda path: safetensors.torch.save_file(dict(repeated(2)), path),
        "double.pt": lambda path: torch.save(dict(repeated(2)), path),
        "double.gguf": lambda path: write_gguf(
            bucket, {name: w.numpy() for name, w in repeated(2)}
        ).rename(path),
    }
    for key in (TINY, "tiny.pt", *keys):
        if not (bucket / key).exists():
            writers[key](bucket / key)
    os.sync()


class Bench:
    def __init__(self, data: Path, rounds: int) -> None:
        self.root, self.rounds = data / "checkpoints", rounds
        self.bucket = self.root / "bucket"
        self._fingerprints: dict[str, Any] = {}

    @contextmanager
    def store(self, profile: str, *keys: str) -> Iterator[LoopbackStore]:
        with serve(self.root, profile=profile) as store:
            in_child(write_inputs, self.bucket, keys)
            os.environ.update(store.environment)
            yield store

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            yield Path(folder)

    def medians(
        self, runs: dict[str, Callable[[], float]], prime_bytes: int = 2**30
    ) -> dict[str, float]:
        return medians(runs, rounds=self.rounds, prime_bytes=prime_bytes)

    def warm_seconds(self, load: Loader, key: str, cache: Path) -> float:
        self.seconds(load, key, cache)  # brings back what the page cache has dropped
        return self.seconds(load, key, cache)

    def seconds(self, load: Loader, key: str, scratch: Path, *, primed: bool = True) -> float:
        primer = "tiny.pt" if key == GPT2_TORCH else TINY
        seconds, found = in_child(timed_load, load, key, scratch, primer if primed else None)
        assert self._fingerprints.setdefault(key, found) == found, "the loaders disagree"
        return seconds

    def cold_seconds(self, load: Loader, key: str = GPT2, *, primed: bool = True) -> float:
        with self.scratch() as scratch:
            return self.seconds(load, key, scratch, primed=primed)

    def against_peers(self, *, primed: bool) -> float:
        loaders = {
            "millpond": with_millpond,
            "boto3 + safetensors": partial(with_boto3, **BOTO3_BEST),
            "Run:ai Model Streamer": partial(with_runai, **RUNAI_BEST),
        }
        with self.store("s3"):
            runs = {n: partial(self.cold_seconds, f, primed=primed) for n, f in loaders.items()}
            ours, *peers = self.medians(runs).values()
        return min(peers) / ours

    def cold(self) -> None:
        report("cold, times the faster peer", self.against_peers(primed=True), at_least=1.3)

    def first(self) -> None:
        report("cold with imports, times the faster peer", self.against_peers(primed=False))

    def wan(self) -> None:
        with self.store("wan"):
            runs = {"millpond": partial(self.cold_seconds, with_millpond)}
            seconds = self.medians(runs)["millpond"]
        link_seconds = (self.bucket / GPT2).stat().st_size / (PROFILES["wan"].total_mbs * 1e6)
        report("wan, share of the link", link_seconds / seconds, at_least=0.85)

    def warm(self) -> None:
        contenders = {
            "millpond": (with_millpond, GPT2),
            "safetensors + xxh3": (partial(local_floor, self.bucket), GPT2),
            "millpond, .pt": (with_millpond, GPT2_TORCH),
            "torch.load": (partial(local_torch, self.bucket, mmap=False), GPT2_TORCH),
            "torch.load(mmap=True)": (partial(local_torch, self.bucket, mmap=True), GPT2_TORCH),
        }
        with self.store("s3", GPT2_TORCH), self.scratch() as cache:
            runs = {
                name: partial(self.warm_seconds, *run, cache) for name, run in contenders.items()
            }
            for key in (GPT2, GPT2_TORCH):
                self.seconds(with_millpond, key, cache)
            os.sync()
            ours, floor, ours_pt, plain, mapped = self.medians(runs).values()
        report("warm, time over the floor's", ours / floor, at_most=1.5)
        report("warm .pt, times torch.load", plain / ours_pt, at_least=3)
        report("warm .pt, times torch.load(mmap=True), which verifies nothing", mapped / ours_pt)

    def share(self) -> None:
        barrier, added = FORK.Barrier(8, timeout=120), FORK.Array("q", 8)

        def proportional_bytes() -> int:
            barrier.wait()
            text = Path("/proc/self/smaps_rollup").read_text()
            barrier.wait()
            return int(text.split("Pss:")[1].split()[0]) * 1024

        def rank(number: int, cache: Path) -> None:
            with_millpond(TINY, cache)
            before = proportional_bytes()
            touch(tensors := with_millpond(GPT2, cache))
            added[number] = proportional_bytes() - before
            del tensors

        with self.store("s3") as store, self.scratch() as cache:
            ranks = [FORK.Process(target=rank, args=(number, cache)) for number in range(8)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            assert not any(process.exitcode for process in ranks)
            size = (self.bucket / GPT2).stat().st_size
            report("eight processes, copies in memory", sum(added) / size, at_most=1.25)
            report("eight processes, copies fetched", store.stats()["bytes"] / size, at_most=1.1)

    def scale(self) -> None:
        with self.store("s3", "once", "tenfold"):
            keys = ("once", "tenfold")
            cold = {f"cold {key}": partial(self.cold_seconds, with_millpond, key) for key in keys}
            once, tenfold = self.medians(cold, prime_bytes=6 * 2**30).values()
            report("cold, time for ten times the size", tenfold / once, at_most=12)
            with self.scratch() as cache:
                warm = {
                    f"warm {k}": partial(self.warm_seconds, with_millpond, k, cache) for k in keys
                }
                once, tenfold = self.medians(warm, prime_bytes=0).values()
            report("warm, time for ten times the size", tenfold / once, at_most=12)

    def small(self) -> None:
        def blocks_moved(key: str, name: str) -> float:
            with self.scratch() as cache:
                store.reset()
                in_child(read_one, store.s3(key), name, cache)
                return store.stats()["bytes"] / CacheConfig().block_size

        names = ("0.h.0.ln_1.bias", "0.h.7.mlp.c_fc.bias", "1.h.3.ln_2.weight", "1.ln_f.bias")
        with self.store("raw", *GIGABYTE_FILES) as store:
            for key in GIGABYTE_FILES:
                most = max(blocks_moved(key, name) for name in names)
                report(f"one small tensor of {key}, blocks moved", most, at_most=4)

    def sweep(self) -> None:
        with self.store("s3"):
            runs = {
                f"{load.__name__}, {threads} threads, {part_mib} MiB": partial(
                    self.cold_seconds, partial(load, threads=threads, part_mib=part_mib)
                )
                for load in (with_boto3, with_runai)
                for threads in (8, 16, 32)
                for part_mib in (8, 16, 32, 48)
            }
            self.medians(runs)


def read_one(url: str, name: str, cache: Path) -> None:
    open_checkpoint(url, cache_dir=cache)[name].sum()


def main() -> None:
    cases = ["cold", "first", "wan", "warm", "share", "scale", "small", "sweep"]
    arguments = parse_arguments(__doc__, cases)
    bench = Bench(arguments.data, arguments.rounds)
    for case in arguments.cases:
        print(f"{case}:", flush=True)
        getattr(bench, case)()


if __name__ == "__main__":
    main()
