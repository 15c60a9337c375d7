"""Unusual callers, names and machines."""

import errno
import gc
import os
import resource
import threading
import weakref

import numpy as np
import pytest

from millpond.cache import BlockCache, CacheConfig
from millpond.cache._base import _pages, _workers, on_first_use
from millpond.fs import StoreUnreachableError
from millpond.fs._access import open_store
from tests.support.caches import KIB, cached, finish, noise, start_reader
from tests.support.web import Site, refusing, running

BLOCK = 128 * KIB
DISK_ONLY = {"block_size": BLOCK, "memory_bytes": 0, "max_staleness": "inf"}
DATA = noise(8 * BLOCK)


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.uint32, np.uint64])
def test_numpy_integers_do_not_overflow(site, kind):
    site.put("data", DATA)
    fs, path = cached(site.url("data"), **DISK_ONLY)
    with fs.open(path) as file:
        file.seek(BLOCK - 100)
        assert file.read(kind(200)) + file.readline(kind(1)) == DATA[BLOCK - 100 : BLOCK + 101]
        assert type(file.tell()) is int
    store, _ = open_store(site.url("data"), **DISK_ONLY)
    assert store.open(path).map(kind(100), kind(200)) == DATA[100:200]
    cache = BlockCache(lambda _, at, count: DATA[at : at + count], CacheConfig.load(block_size=64))
    assert cache.read("data", kind(200), kind(200)) == DATA[200:400]


def test_a_name_that_is_not_unicode_is_cached_and_invalidated(tmp_path):
    name = tmp_path / os.fsdecode(b"caf\xe9")
    name.write_bytes(b"old")
    fs, path = cached(str(name))
    assert fs.cat_file(path) == b"old"
    name.write_bytes(b"newer")
    fs.invalidate_cache(str(name))
    assert fs.cat_file(path) == b"newer"


def test_one_host_being_down_does_not_make_another_stale(site, quick_retries):
    with running(Site()) as other:
        site.put("a", b"old"), other.put("a", b"old")
        fs, _ = cached(site.url("a"), max_staleness=0, stale_on_error=True)
        fs.cat_file(site.url("a")), fs.cat_file(other.url("a"))
        site.intercept = refusing(503)
        other.put("a", b"new")
        assert (fs.cat_file(site.url("a")), fs.cat_file(other.url("a"))) == (b"old", b"new")
        with pytest.raises(StoreUnreachableError):
            fs.cat_file(site.url("b"))


@pytest.mark.parametrize("call", ["preadv", "place_file"])
def test_a_disk_that_fails_to_read_costs_only_fetches(site, monkeypatch, call):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    site.put("data", DATA)
    store, path = open_store(site.url("data"), **DISK_ONLY)
    store.open(path).read(0, len(DATA))
    monkeypatch.setattr(os if call == "preadv" else _pages.Region, call, fail)
    assert store.open(path).read(0, len(DATA)) == DATA
    assert store.open(path).map(0, len(DATA)) == DATA
    with store.fs.open(path) as file:
        assert b"".join(iter(lambda: file.read(BLOCK // 2), b"")) == DATA


def test_a_block_size_of_zero_stores_no_block_even_for_a_mapping(site, cache_dir):
    site.put("data", DATA)
    store, path = open_store(site.url("data"), block_size=0)
    assert store.open(path).map(0, len(DATA)) == DATA
    assert list(cache_dir.glob("v1/entries/b-*")) == []


def test_a_read_after_ctrl_c_does_not_wait_for_a_request_that_was_never_sent(site, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    site.put("data", DATA)
    store, path = open_store(site.url("data"), **DISK_ONLY)
    blob = store.open(path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_workers.Workers, "run", interrupt)
        blob.read(0, 10)
    assert blob.read(0, 10) == DATA[:10]


def test_a_fork_waits_for_another_threads_first_use():
    inside, forked = threading.Event(), threading.Event()

    class Client:
        @on_first_use
        def session(self):
            inside.set()
            return forked.wait(0.2)

    client = Client()
    threading.Thread(target=lambda: client.session).start()
    inside.wait()
    if not (child := os.fork()):
        os._exit("session" not in vars(client) or Client().session)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_half_read_download_from_a_store_without_ranges_is_let_go(site):
    site.put("data", DATA)
    site.ranges = False
    store, path = open_store(site.url("data"), disk_bytes=4 * BLOCK, **DISK_ONLY)
    blob = store.open(path)
    assert blob.read(BLOCK, BLOCK + 10) == DATA[BLOCK : BLOCK + 10]
    gone = weakref.ref(blob.source)
    del blob
    for _ in range(100):  # the fetching thread may still be on its way out
        gc.collect()
        if not gone() or threading.Event().wait(0.05):
            break
    assert gone() is None


def test_a_cut_reply_of_an_object_without_a_version_is_resumed_once_it_is_known(
    site, cache_dir, quick_retries
):
    site.put("data", DATA)
    site.validator = None
    fs, path = cached(site.url("data"), **DISK_ONLY)
    with fs.open(path) as file:
        for block in cache_dir.glob("v1/entries/b-*"):
            block.unlink()

        def cut_once(request):
            site.intercept = lambda request: None
            status, headers, body = site.answer(request)
            return status, headers | {"Content-Length": len(body), "Connection": "close"}, body[:99]

        site.intercept = cut_once
        assert file.read(10) == DATA[:10]


def test_a_thousand_local_mappings_hold_no_descriptors(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    store, path = open_store(tmp_path / "data")
    before = len(os.listdir("/dev/fd"))
    views = [store.open(path).map(at, at + BLOCK) for at in range(1000)]
    assert len(os.listdir("/dev/fd")) < before + 100
    assert views[999] == DATA[999 : 999 + BLOCK]


def test_a_low_limit_on_open_files_costs_no_block(origin):
    origin.put("data", noise(600 * 16 * KIB))
    origin.set(latency_ms=30)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
        fs, _ = fsspec.url_to_fs("millpond::" + path, millpond={{"block_size": "16KiB"}})
        fs.prefetch(path)
        print(fs.stats().misses, fs.stats().bypasses)
    """
    assert finish(start_reader(origin.http("data"), script, disk_bytes=0)) == "600 0"
