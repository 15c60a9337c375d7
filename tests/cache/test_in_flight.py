"""One bound on the requests and bytes that a process has in flight."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fsspec.implementations.local import LocalFileSystem

from millpond.cache import BlockCache, CacheConfig
from millpond.fs import CachedFileSystem
from millpond.fs._access import open_store
from tests.support.caches import KIB, MIB, noise


class Gauge:
    def __init__(self):
        self.lock, self.sizes, self.peak_requests, self.peak_bytes = threading.Lock(), [], 0, 0

    def during(self, size, call):
        with self.lock:
            self.sizes.append(size)
            self.peak_requests = max(self.peak_requests, len(self.sizes))
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes))
        try:
            time.sleep(0.02)
            return call()
        finally:
            with self.lock:
                self.sizes.remove(size)


@pytest.fixture
def gauge():
    return Gauge()


@pytest.fixture
def store(gauge):
    """A client that gives each range whole, as most do."""

    class Whole(LocalFileSystem):
        protocol, cachable = "whole", False

        def cat_file(self, path, start=None, end=None, **options):
            return gauge.during(end - start, lambda: LocalFileSystem().cat_file(path, start, end))

        def info(self, path, **options):
            return gauge.during(0, lambda: LocalFileSystem().info(path))

    return Whole()


def test_filesystems_share_one_concurrency_for_data_and_questions(store, gauge, tmp_path):
    (tmp_path / "a").write_bytes(data := noise(64 * KIB))
    options = {"fs": store, "concurrency": 3, "max_staleness": 0}
    systems = [
        CachedFileSystem(cache_dir=tmp_path / f"cache{n}", block_size=size, **options)
        for n, size in enumerate([4 * KIB, 8 * KIB, 0])
    ]

    def read(turn):
        at = turn * 2 * KIB
        return systems[turn % 3].cat_file(str(tmp_path / "a"), at, at + 9) == data[at : at + 9]

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(read, range(30)))
    assert 2 <= gauge.peak_requests <= 3


def test_whole_replies_stay_within_the_bound_on_bytes(store, gauge, tmp_path):
    with open(tmp_path / "a", "wb") as file:
        file.truncate(96 * MIB)
    fs = CachedFileSystem(fs=store, concurrency=8, memory_bytes=32 * MIB)
    fs.prefetch(str(tmp_path / "a"))
    assert fs.stats().bytes_fetched == 96 * MIB
    assert 8 * MIB <= gauge.peak_bytes <= 16 * MIB


def test_a_store_may_read_another_through_the_cache_with_one_request_at_a_time(monkeypatch):
    monkeypatch.setattr("millpond.cache._base._in_flight._STUCK_SECONDS", 600)
    config = CacheConfig.load(block_size=4, concurrency=1)
    inner = BlockCache(lambda _, offset, count: b"0123456789"[offset : offset + count], config)
    assert BlockCache(inner.read, config).read("a", 1, 6) == b"123456"


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_a_reader_is_not_kept_waiting_by_requests_that_hang(tmp_path, monkeypatch, is_prefetched):
    monkeypatch.setattr("millpond.cache._base._in_flight._STUCK_SECONDS", 0.05)
    (tmp_path / "a").write_bytes(b"more")
    store, path = open_store(f"millpond::{tmp_path}/a", concurrency=1)
    blob, entered, released = store.open(path), threading.Event(), threading.Event()
    hanging = BlockCache(lambda *_: (entered.set(), released.wait(60), b"data")[2], store.config)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(hanging.read, "a", 0, 4)
        assert entered.wait(20)
        if is_prefetched:
            blob.prefetch(0, 4)
            time.sleep(0.2)
            assert blob.cache.stats.misses == 0
        assert blob.read(0, 4) == b"more"
        assert not stuck.done()
        released.set()
