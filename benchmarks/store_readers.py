"""One contender of benchmarks.stores, in a process of its own. Prints its seconds.

    python -m benchmarks.store_readers READER FOLDER [NAME=NUMBER...]

The store is the one in the AWS variables. Each reader imports what it needs and returns the job to
time, so making a client is timed and imports are not. `busy=1` has another thread compute.
"""

import asyncio
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.store_inputs import LARGE_BYTES, SMALL_BYTES, SMALL_COUNT

Job = Callable[[], object]
MIB = 2**20
SMALL_KEYS = [f"small/{number:05}" for number in range(SMALL_COUNT)]


def _millpond(folder: str, **settings: object) -> Callable[[], Any]:
    import curl_cffi  # noqa: F401
    import fsspec
    import s3fs  # noqa: F401

    import millpond.fs  # noqa: F401

    options = {"cache_dir": folder, **settings}
    return lambda: fsspec.url_to_fs("millpond::s3://bucket", millpond=options)[0]


def _obstore() -> Callable[[], Any]:
    from obstore.store import S3Store

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    return lambda: S3Store("bucket", endpoint=endpoint, client_options={"allow_http": True})


# One large object.


def large_by_prefetch(folder: str) -> Job:
    connect = _millpond(folder)
    return lambda: connect().prefetch("bucket/large")


def large_by_file(folder: str) -> Job:
    connect = _millpond(folder)

    def job() -> None:
        with connect().open("bucket/large") as file:
            assert sum(map(len, iter(lambda: file.read(MIB), b""))) == LARGE_BYTES

    return job


def large_by_obstore(folder: str, *, threads: int, part_mib: int, keep: int) -> Job:
    connect = _obstore()

    def job() -> None:
        store, step = connect(), part_mib * MIB
        size = store.head("large")["size"]
        with open(f"{folder}/large", "wb") as file, ThreadPoolExecutor(threads) as pool:

            def fetch(start: int) -> int:
                data = store.get_range("large", start=start, end=min(start + step, size))
                return os.pwrite(file.fileno(), data, start) if keep else len(data)

            assert sum(pool.map(fetch, range(0, size, step))) == LARGE_BYTES

    return job


def large_by_crt(folder: str, *, gigabits: int, part_mib: int) -> Job:
    from awscrt import auth, http, io, s3

    def job() -> None:
        host = os.environ["AWS_ENDPOINT_URL"].removeprefix("https://")
        trust = io.TlsContextOptions()
        trust.override_default_trust_store_from_path(ca_filepath=os.environ["AWS_CA_BUNDLE"])
        credentials = auth.AwsCredentialsProvider.new_environment()
        client = s3.S3Client(
            region="us-east-1",
            signing_config=s3.create_default_s3_signing_config(
                region="us-east-1", credential_provider=credentials
            ),
            tls_connection_options=io.ClientTlsContext(trust).new_connection_options(),
            part_size=part_mib * MIB,
            throughput_target_gbps=gigabits,
        )
        request = http.HttpRequest("GET", "/bucket/large", http.HttpHeaders([("Host", host)]))
        client.make_request(
            type=s3.S3RequestType.GET_OBJECT, request=request, recv_filepath=f"{folder}/large"
        ).finished_future.result()
        assert os.path.getsize(f"{folder}/large") == LARGE_BYTES

    return job


def large_by_s5cmd(folder: str, *, threads: int, part_mib: int) -> Job:
    command = ["s5cmd", "--log=error", f"--endpoint-url={os.environ['AWS_ENDPOINT_URL']}", "cp"]
    command += [f"--concurrency={threads}", f"--part-size={part_mib}"]
    return lambda: subprocess.run([*command, "s3://bucket/large", f"{folder}/large"], check=True)


# Many small objects.


def small_by_millpond(folder: str, **settings: int) -> Job:
    connect, paths = _millpond(folder, **settings), [f"bucket/{key}" for key in SMALL_KEYS]

    def job() -> None:
        found = connect().cat_ranges(paths, None, None, on_error="raise")
        assert sum(map(len, found)) == SMALL_COUNT * SMALL_BYTES

    return job


def small_by_obstore(folder: str, *, tasks: int) -> Job:
    connect = _obstore()

    async def job() -> None:
        store, keys, found = connect(), iter(SMALL_KEYS), []

        async def work() -> None:
            for key in keys:
                found.append(await (await store.get_async(key)).bytes_async())

        await asyncio.gather(*(work() for _ in range(tasks)))
        assert sum(map(len, found)) == SMALL_COUNT * SMALL_BYTES

    return lambda: asyncio.run(job())


# Parquet. pyarrow reads it either way, through our filesystem or through its own S3 client.


def _arrow_filesystem(folder: str, cached: int) -> Callable[[], Any]:
    from pyarrow.fs import S3FileSystem

    options = {"endpoint_override": os.environ["AWS_ENDPOINT_URL"], "region": "us-east-1"}
    return _millpond(folder) if cached else lambda: S3FileSystem(**options)


def partitioned(folder: str, *, cached: int, threads: int) -> Job:
    import pyarrow.dataset

    connect = _arrow_filesystem(folder, cached)
    pyarrow.set_io_thread_count(threads)

    def job() -> None:
        files = pyarrow.dataset.dataset(
            "bucket/partitioned", filesystem=connect(), partitioning="hive"
        )
        assert files.to_table(fragment_readahead=threads).shape == (300 * 5000, 8)

    return job


def column(folder: str, *, cached: int) -> Job:
    import pyarrow.dataset
    import pyarrow.parquet

    connect = _arrow_filesystem(folder, cached)

    def job() -> None:
        table = pyarrow.parquet.read_table("bucket/wide", columns=["c17"], filesystem=connect())
        assert table.shape == (10**6, 1)

    return job


# zarr.


def chunked(folder: str, *, cached: int, tasks: int) -> Job:
    import xarray
    import zarr

    _millpond(folder)
    zarr.config.set({"async.concurrency": tasks})
    url = "s3://bucket/chunked"
    # With a `max_concurrency` above 1, s3fs asks for each object's size first.
    options = {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": tasks}}
    if cached:
        url, options = f"millpond::{url}", {"millpond": {"cache_dir": folder}}
    xarray.backends.list_engines()  # imports every library that has one

    def job() -> None:
        values = xarray.open_zarr(url, storage_options=options, chunks=None)["v"].values
        assert (values[:, 0].sum(axis=1) > 0).all()  # a missing chunk would read as NaN

    return job


def _compute() -> None:
    while True:
        sum(number * number for number in range(1000))


def measure(reader: str, folder: str, *arguments: str) -> float:
    settings = {name: int(value) for name, value in (it.split("=") for it in arguments)}
    is_busy = settings.pop("busy", 0)
    job = globals()[reader](folder, **settings)
    if is_busy:
        threading.Thread(target=_compute, daemon=True).start()
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


if __name__ == "__main__":
    print(measure(*sys.argv[1:]), flush=True)
    time.sleep(0.1)  # pyarrow aborts if its threads still hold Python objects at the exit
