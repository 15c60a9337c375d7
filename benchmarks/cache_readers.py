"""One contender of benchmarks.cache, in a process of its own. Prints its seconds, imports aside.

python -m benchmarks.cache_readers READER PATTERN URL FOLDER [SETTING...]
"""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

SMALL_READ_BYTES = 4096


def read_in_order(file: BinaryIO, size: int, step: int) -> None:
    received = sum(len(file.read(min(step, size - at))) for at in range(0, size, step))
    assert received == size


def read_at_random(file: BinaryIO, offsets: list[int]) -> None:
    for offset in offsets:
        file.seek(offset)
        file.read(SMALL_READ_BYTES)


def download_with_boto3(url: str, folder: str, threads: str, part_bytes: str) -> float:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    transfer = TransferConfig(
        max_concurrency=int(threads), multipart_chunksize=int(part_bytes), io_chunksize=2**20
    )
    bucket, key = url.removeprefix("s3://").split("/", 1)
    started = time.perf_counter()
    client = boto3.client("s3", config=Config(max_pool_connections=int(threads)))
    client.download_file(bucket, key, f"{folder}/object", Config=transfer)
    return time.perf_counter() - started


def download_with_obstore(url: str, threads: str, part_bytes: str) -> float:
    """The least that a client can do: it receives each part, and keeps none."""
    from obstore.store import S3Store

    bucket, key = url.removeprefix("s3://").split("/", 1)
    endpoint, step = os.environ["AWS_ENDPOINT_URL"], int(part_bytes)
    started = time.perf_counter()
    store = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
    size = store.head(key)["size"]

    def receive(start: int) -> int:
        return sum(map(len, store.get(key, options={"range": (start, min(start + step, size))})))

    with ThreadPoolExecutor(int(threads)) as pool:
        received = sum(pool.map(receive, range(0, size, step)))
    assert received == size
    return time.perf_counter() - started


def open_with(reader: str, url: str, folder: str, settings: list[str]) -> Any:
    import fsspec

    if reader == "millpond":
        own = {"cache_dir": folder, **dict(setting.split("=") for setting in settings)}
        return fsspec.open(f"millpond::{url}", millpond=own)
    if reader == "blockcache":
        own, store = {"cache_storage": folder}, {"default_block_size": int(settings[0])}
        return fsspec.open(f"blockcache::{url}", blockcache=own, s3=store)
    return open(url, "rb")


def measure(reader: str, pattern: str, url: str, folder: str, *settings: str) -> float:
    """`pattern` is "randomCOUNT", "head", "whole", or the size of each read in order."""
    if reader == "boto3":
        return download_with_boto3(url, folder, *settings)
    if reader == "obstore":
        return download_with_obstore(url, *settings)
    import fsspec
    import s3fs  # noqa: F401

    import millpond.fs  # noqa: F401

    started = time.perf_counter()
    if pattern == "whole":
        fs, path = fsspec.url_to_fs(f"millpond::{url}", millpond={"cache_dir": folder})
        fs.prefetch([path])
        return time.perf_counter() - started
    with open_with(reader, url, folder, list(settings)) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if pattern.startswith("random"):
            dice, count = random.Random(0), int(pattern.removeprefix("random"))
            offsets = [dice.randrange(size - SMALL_READ_BYTES) for _ in range(count)]
            started = time.perf_counter()  # leaves out blockcache's request at opening
            read_at_random(file, offsets)
        elif pattern == "head":
            file.read(SMALL_READ_BYTES)
        else:
            read_in_order(file, size, int(pattern))
        return time.perf_counter() - started


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
