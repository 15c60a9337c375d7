"""Bulk work on a Dask cluster."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....cache._base import import_extra
from ....cache._settings import CacheConfig, ConfigLike, resolve_config
from .._shards import (
    CHUNK_BYTES,
    ChunkCatalog,
    Damage,
    Prefetcher,
    Shard,
    ShardIndex,
    prefetch_distance,
)
from ._finish import Finisher
from ._steps import origins_of
from ._stream import Broken

Progress = Callable[[int, int], None]  # done, and in all

_WORKER_WAIT_SECONDS = 30


def _import(module: str) -> Any:
    return import_extra(module, extra="dask", purpose="Working on a Dask cluster")


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    with _import("distributed").Client(address, set_as_default=False) as client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise OSError(f"the scheduler at {address} has no workers; start some") from None
        yield client


def result_of(future: Any) -> Any:
    try:
        return future.result()
    except _import("distributed").KilledWorker as cause:
        raise OSError(f"workers keep dying on one task ({cause}); check their memory") from cause


def _fetch_here(urls: list[str], config: CacheConfig | None) -> int:
    from ....fs._jobs import fetch

    return sum(fetched.size for fetched in fetch(urls, config=config))


def warm_hosts(
    address: str,
    urls: Sequence[str],
    *,
    config: ConfigLike,
) -> dict[str, int]:
    """Have every host of a cluster fetch the URLs into its cache, and give the bytes by host.

    Without `config`, each host uses its own settings.
    """
    config = None if config is None else resolve_config(config, {})  # the file is only here
    with connect_to_cluster(address) as client:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        # Tasks are tied to hosts, not workers, so that a dead worker's neighbour takes over.
        futures = {
            host: client.submit(_fetch_here, list(urls), config, workers=[host], pure=False)
            for host in sorted({worker["host"] for worker in workers})
        }
        sizes: dict[str, int] = {}
        for host, future in futures.items():
            _wait_on_host(client, future, host)
            sizes[host] = result_of(future)
        return sizes


def _wait_on_host(client: Any, future: Any, host: str) -> None:
    """A task tied to a host that has gone would wait for ever."""
    seconds_absent = 0
    while not future.done():
        try:
            future.exception(timeout=1)
        except TimeoutError:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
            is_there = any(worker["host"] == host for worker in workers)
            seconds_absent = 0 if is_there else seconds_absent + 1
            if seconds_absent >= _WORKER_WAIT_SECONDS:
                raise OSError(
                    f"the host {host} lost all its workers before its cache was warm; "
                    "start one there and fetch again"
                ) from None


def _index_shard(shard: Shard) -> ShardIndex:
    ChunkCatalog([shard], [""]).summarize()
    return shard.export_index()


def index_on_cluster(
    address: str, shards: Sequence[Shard], progress: Progress | None
) -> Iterator[ShardIndex]:
    done, total = 0, sum(shard.blob.size for shard in shards)
    with connect_to_cluster(address) as client:
        futures = client.map(_index_shard, shards, pure=False)[::-1]
        for shard in shards:
            yield result_of(futures.pop())
            if progress:
                progress(done := done + shard.blob.size, total)


class _Partition:
    """Consecutive chunks. Dask would look inside a plain list for tasks."""

    def __init__(self, chunks: list[tuple[Shard, int]], finish: Finisher) -> None:
        self._chunks, self._finish = chunks, finish

    def read(self) -> list[Any]:
        samples, cursor = [], None
        distance = prefetch_distance(self._chunks[0][0].store, len(self._chunks) * CHUNK_BYTES)
        with Prefetcher(self._chunks, distance) as prefetcher:
            for shard, chunk in self._chunks:
                prefetcher.advance()
                loaded, cursor = shard.load(chunk, cursor if chunk else None)
                found = loaded.take(list(range(loaded.length))) if loaded.length else []
                found = [Broken(shard, it) if isinstance(it, Damage) else it for it in found]
                origins = origins_of(np.full(len(found), chunk), np.arange(len(found)))
                samples += self._finish(
                    ChunkCatalog([shard], [""]),
                    found,
                    origins,
                    (0, zlib.crc32(shard.blob.url.encode())),
                )
        return samples


def to_bag(catalog: ChunkCatalog, finish: Finisher, *, partition_bytes: int) -> Any:
    groups: list[list[tuple[Shard, int]]] = [[]]
    size = 0
    for number, shard in enumerate(catalog.shards):
        entries = set(shard.entry_chunks() if shard.blob.size > partition_bytes else (0,))
        weights = catalog.weights[slice(*catalog.first_chunk[number : number + 2])]
        for chunk, weight in enumerate(np.asarray(weights).tolist()):
            if size >= partition_bytes and chunk in entries:
                groups.append([])
                size = 0
            groups[-1].append((shard, chunk))
            size += weight
    read = _import("dask").delayed(_Partition.read, pure=False)
    return _import("dask.bag").from_delayed([read(_Partition(group, finish)) for group in groups])
