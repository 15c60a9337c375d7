"""Saving 1 GB to SeaweedFS beside boto3 and s3torchconnector, how long a save stalls a loop,
and loading through torch.distributed.checkpoint.

Needs `weed` on PATH: see .ci/install-servers.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import boto3
import safetensors.torch
import torch
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from benchmarks.harness import medians, parse_arguments, report
from millpond.tensor_io import CheckpointManager, open_checkpoint, save_checkpoint
from tests.support.servers import running_seaweedfs
from tests.support.store import LOOPBACK_ENVIRONMENT, serve
from tests.support.tls_store import CA_VARIABLES, make_certificates

State = dict[str, torch.Tensor]
PRIME_BYTES = 3 * 2**29


def timed(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def upload(state: State, data: Path, rounds: int) -> None:
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=data)))
        make_certificates(scratch)
        certificate = (scratch / "server.pem", scratch / "server.key")
        options = stack.enter_context(running_seaweedfs(certificate))
        endpoint, url = options["endpoint_url"], "s3://bucket/model.safetensors"
        variables = dict.fromkeys(CA_VARIABLES, str(scratch / "ca.pem"))
        variables |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": options["key"]}
        variables |= {"AWS_SECRET_ACCESS_KEY": options["secret"]}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        client = boto3.client("s3", config=Config(max_pool_connections=32))
        safetensors.torch.save_file(state, file := f"{scratch}/model.safetensors")

        def by_millpond(**settings: int) -> float:
            with tempfile.TemporaryDirectory(dir=data) as cache:
                seconds = timed(partial(save_checkpoint, url, state, cache_dir=cache, **settings))
                assert len(open_checkpoint(url, cache_dir=cache)) == len(state)
            return seconds

        def by_boto3(part_mib: int, threads: int) -> None:
            parts = TransferConfig(multipart_chunksize=part_mib * 2**20, max_concurrency=threads)
            client.upload_file(file, "bucket", "model.safetensors", Config=parts)

        def by_connector(part_mib: int, gigabits: int) -> None:
            config = S3ClientConfig(gigabits, part_mib * 2**20, force_path_style=True)
            store = S3Checkpoint("us-east-1", endpoint=endpoint, s3client_config=config)
            with store.writer(url) as writer:
                torch.save(state, writer)

        client.put_object(Bucket="bucket", Key="first", Body=b"first")  # the server makes volumes
        save_checkpoint("s3://bucket/first", {}, cache_dir=scratch)
        peers = {
            f"boto3 {threads} x {mib} MiB": partial(timed, partial(by_boto3, mib, threads))
            for mib, threads in ((16, 8), (32, 4))
        } | {
            f"s3torchconnector {mib} MiB": partial(timed, partial(by_connector, mib, gigabits))
            for mib, gigabits in ((16, 10), (32, 1))
        }
        jobs = {
            "millpond": by_millpond,
            "millpond, no cache": partial(by_millpond, disk_bytes=0, memory_bytes=0),
        }
        found = medians(jobs | peers, rounds=rounds, prime_bytes=PRIME_BYTES)
        best = min(found[name] for name in peers)
        name = "saving 1 GB to S3 over TLS, times the faster peer's speed"
        report(name, best / found["millpond"], at_least=1)
        report("the same without filling the cache", best / found["millpond, no cache"])


def stall(state: State, data: Path, rounds: int) -> None:
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=data) as folder:
        kept = CheckpointManager(f"{folder}/kept")

        def by_millpond(saves: CheckpointManager | None) -> float:
            saves = saves or CheckpointManager(f"{folder}/kept")
            seconds = timed(partial(saves.save, 1, state))
            saves.wait()
            return seconds

        def by_dcp() -> float:
            started = time.perf_counter()
            future = dcp.async_save(state, checkpoint_id=f"{folder}/dcp", no_dist=True)
            seconds = time.perf_counter() - started
            future.result()
            return seconds

        def by_copy() -> float:
            copies = []
            return timed(lambda: copies.extend(tensor.clone() for tensor in state.values()))

        by_millpond(kept)
        jobs = {
            "first save": partial(by_millpond, None),
            "later save": partial(by_millpond, kept),
            "clone": by_copy,
            "dcp.async_save": by_dcp,
        }
        found = medians(jobs, rounds=rounds, prime_bytes=PRIME_BYTES)
        worse = max(found["first save"], found["later save"])
        report(
            "a background save's stall for 1 GB, over a copy's", worse / found["clone"], at_most=1.5
        )
        report("the same, over that of dcp.async_save", worse / found["dcp.async_save"], at_most=1)


def load(state: State, data: Path, rounds: int) -> None:
    import torch.distributed.checkpoint as dcp
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client
    from s3torchconnector.dcp import S3StorageReader
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    from millpond.tensor_io.pytorch import StorageReader

    warnings.simplefilter("ignore")
    state = dict(list(state.items())[:40])
    url, target = "s3://bucket/dcp", {name: torch.zeros_like(it) for name, it in state.items()}
    with tempfile.TemporaryDirectory(dir=data) as root, serve(root, profile="s3") as store:
        dcp.save(state, checkpoint_id=store.bucket / "dcp")
        os.environ.update(store.environment)
        config = S3ClientConfig(force_path_style=True, throughput_target_gbps=25)

        def connector(_: str) -> S3StorageReader:
            reader = S3StorageReader("us-east-1", url)  # which has no option for an endpoint
            reader.fs._client = S3Client(
                "us-east-1", endpoint=store.endpoint, s3client_config=config
            )
            return reader

        readers = {
            "millpond": lambda cache: StorageReader(url, cache_dir=cache),
            "fsspec": lambda _: FsspecReader(
                url, default_cache_type="blockcache", skip_instance_cache=True
            ),
            "s3torchconnector": connector,
        }

        def measure(name: str) -> float:
            for tensor in target.values():
                tensor.zero_()
            with tempfile.TemporaryDirectory(dir=data) as cache:
                seconds = timed(lambda: dcp.load(target, storage_reader=readers[name](cache)))
            assert all(torch.equal(target[name], tensor) for name, tensor in state.items())
            return seconds

        jobs = {name: partial(measure, name) for name in readers}
        found = medians(jobs, rounds=rounds, prime_bytes=PRIME_BYTES)
        ratio = min(found["fsspec"], found["s3torchconnector"]) / found["millpond"]
        report(
            "a cold dcp.load of 400 MB on s3, times the faster peer's speed", ratio, at_least=1.3
        )


CASES = {"upload": upload, "stall": stall, "load": load}


def main() -> None:
    arguments = parse_arguments(__doc__, list(CASES))
    os.environ.update(LOOPBACK_ENVIRONMENT)
    state = {f"layer{number}.weight": torch.rand(2500, 1000) for number in range(100)}
    for case in arguments.cases:
        CASES[case](state, arguments.data, arguments.rounds)


if __name__ == "__main__":
    main()
