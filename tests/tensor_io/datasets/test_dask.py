import contextlib
import json
import os
import signal
import time

import pytest

from millpond.tensor_io import open_dataset
from tests.support.shards import number, write_shards
from tests.support.store import serve


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("origin")) as store:
        store.size = write_shards(store.bucket, "tar", [25] * 8, sample_bytes=20_000)
        store.urls = [store.http(f"shard-{shard:03}.tar") for shard in range(8)]
        yield store


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Two worker processes on one host, whose cache is a folder of its own."""
    from distributed import Client, LocalCluster

    cache = tmp_path_factory.mktemp("host-cache")
    options = {"n_workers": 2, "threads_per_worker": 1, "env": {"MILLPOND_CACHE_DIR": str(cache)}}
    quiet = {"dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(host="127.0.0.1", scheduler_kwargs=scheduler, **options, **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.host_cache = cache
        yield client


@contextlib.contextmanager
def slowly(store):
    store.reset()
    store.set(stream_mbs=0.5)
    try:
        yield
    finally:
        store.set(stream_mbs=0)


def kill_a_busy_worker(client, store):
    """Waits until a worker is in the middle of fetching, and kills it."""
    client.wait_for_workers(2)
    pids, deadline = client.run(os.getpid), time.monotonic() + 30
    while not (store.stats()["gets"] and any((busy := client.processing()).values())):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    os.kill(pids[max(busy, key=lambda worker: len(busy[worker]))], signal.SIGKILL)


def test_partitions_hold_every_sample_though_a_worker_is_killed(client, store):
    bag = open_dataset(store.urls, transform=number).to_dask(partition_bytes="1MB")
    assert bag.npartitions == 4
    with slowly(store):
        result = client.compute(bag)
        kill_a_busy_worker(client, store)
    assert result.result() == list(range(200))


def test_a_large_file_is_split_into_partitions(tmp_path):
    write_shards(tmp_path, "jsonl", [100], sample_bytes=100_000)
    bag = open_dataset(tmp_path).to_dask(partition_bytes="4MiB")
    assert bag.npartitions == 3
    assert bag.map(number).compute(scheduler="sync") == list(range(100))


def test_fetch_warms_the_hosts_own_cache_though_a_worker_is_killed(client, store, millpond):
    from concurrent.futures import ThreadPoolExecutor

    client.wait_for_workers(2)
    arguments = ("fetch", *store.urls, "--scheduler", client.scheduler.address, "--json")
    with ThreadPoolExecutor(1) as pool, slowly(store):
        running = pool.submit(millpond, *arguments)
        kill_a_busy_worker(client, store)
    assert json.loads(running.result().stdout) == {"hosts": {"127.0.0.1": store.size}}
    store.reset()
    assert len(list(open_dataset(store.urls, cache_dir=client.host_cache))) == 200
    assert store.stats()["gets"] == 0  # bytes may still be on their way to the killed worker


def test_the_cluster_builds_the_same_index_as_one_process(client, store, millpond, tmp_path):
    arguments = ("--output", tmp_path / "theirs", "--scheduler", client.scheduler.address)
    assert millpond("index", *store.urls, *arguments).stdout == "Indexed 200 samples in 8 shards\n"
    open_dataset(store.urls, cache_dir=tmp_path / "cache").save_index(tmp_path / "ours")
    assert (tmp_path / "theirs").read_bytes() == (tmp_path / "ours").read_bytes()
