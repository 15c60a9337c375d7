"""Metrics: those that a program defines, and the cache's across processes."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from millpond.cache import metrics
from millpond.fs._access import open_store
from tests.support.caches import KIB, block_files, cached, flip_byte, noise

BLOCK = 128 * KIB
SETTINGS = {"block_size": BLOCK, "max_staleness": "inf"}


@pytest.fixture(autouse=True)
def no_leftovers():
    yield
    for metric in list(sys.modules["millpond.cache._counting.prometheus._types"].defined.values()):
        metric.delete()


def cells(name):
    return metrics.collect()[name].cells


def total(name):
    return sum(cells(f"millpond_{name}").values())


def scrape(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.mark.parametrize("values", [(), ("a",), ("a", "b")])
def test_a_counter_adds_up(values):
    counter = metrics.Counter("steps", "Steps taken.", labels=["x", "y"][: len(values)])
    counter.increment(1, *values)
    earlier = metrics.collect()["steps"]
    counter.increment(5, *values)
    assert (earlier.cells, cells("steps")) == ({values: 1}, {values: 6})
    assert (earlier.description, earlier.labels) == ("Steps taken.", ("x", "y")[: len(values)])


def test_each_tuple_of_label_values_is_a_cell():
    counter = metrics.Counter("steps_total", "", labels=["phase", "rank"])
    for values in [("train", 0), ("train", 1), ("train", 0)]:
        counter.increment(1, *values)
    assert cells("steps_total") == {("train", "0"): 2, ("train", "1"): 1}


@pytest.mark.parametrize(("first", "last"), [(1, 5), (True, False), ("warm", "cold")])
def test_a_gauge_keeps_the_last_value(first, last):
    gauge = metrics.Gauge("state", "")
    gauge.set(first)
    gauge.set(last)
    assert repr(cells("state")) == repr({(): last})


def test_a_sampler_is_a_histogram():
    buckets = metrics.exponential_buckets(scale=1, growth=2, count=2)
    sampler = metrics.Sampler("sizes", "", buckets=buckets, labels=["kind"])
    sampler.add(1.0, "a")
    assert cells("sizes")["a",].sum == 1
    sampler.add(5.0, "a")
    assert cells("sizes")["a",] == metrics.Distribution(
        edges=(1, 2), counts=(1, 0, 1), count=2, sum=6
    )


def test_a_deleted_metric_is_absent_and_its_name_is_free():
    counter = metrics.Counter("steps", "")
    counter.increment()
    assert prometheus_client.REGISTRY.get_sample_value("steps_total") == 1
    counter.delete()
    assert "steps" not in metrics.collect()
    assert prometheus_client.REGISTRY.get_sample_value("steps_total") is None
    metrics.Gauge("steps", "").set(3)
    assert cells("steps") == {(): 3}


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda counter: counter.increment(-1, "a"), "add 0 or more"),
        (lambda counter: counter.increment(float("nan"), "a"), "add 0 or more"),
        (lambda counter: counter.increment(1), "one for each"),
        (lambda counter: metrics.Gauge("g", "").set(1, "a"), "one for each"),
        (lambda counter: metrics.Gauge("steps", ""), "exists"),
        (lambda counter: metrics.Gauge("millpond_hits", ""), "another name"),
        (lambda counter: metrics.Gauge("g", "", labels=["a", "b", "c"]), "at most 2"),
        (lambda counter: metrics.Sampler("s", "", buckets=[2, 1]), "rising"),
        (lambda counter: metrics.exponential_buckets(scale=1, growth=1, count=2), "growth above"),
    ],
)
def test_mistakes_are_refused(mistake, advice):
    counter = metrics.Counter("steps", "", labels=["phase"])
    with pytest.raises(ValueError, match=advice):
        mistake(counter)
    assert cells("steps") == {}


def test_text_in_a_metric_stays_text():
    nasty = 'a"} 1\nmillpond_misses_total 99 \\'
    metrics.Gauge("/odd/name", nasty, labels=["path"]).set(nasty, nasty)
    scraped = scrape(metrics.prometheus_text())
    assert scraped["_odd_name", nasty, nasty] == 1
    assert scraped["millpond_misses_total",] == 0


def test_hits_are_counted_by_tier(origin):
    origin.put("data", noise(2 * BLOCK))
    for memory_bytes in ("1MB", "1MB", "1MB", 0):
        fs, path = cached(origin.http("data"), memory_bytes=memory_bytes, **SETTINGS)
        fs.cat_file(path, 0, 10)
    assert cells("millpond_hits") == {("memory",): 2, ("disk",): 1}
    assert (total("misses"), total("served_bytes")) == (1, 40)


def read_block(url, index, then):
    fs, path = cached(url, memory_bytes=0, **SETTINGS)
    for _ in range(3):
        fs.cat_file(path, index * BLOCK, index * BLOCK + 10)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("then", "hits"), [("exit", 2 * 12), ("die", None)])
def test_the_counts_of_ended_workers_add_up_to_the_stores(origin, millpond, then, hits):
    origin.put("data", noise(13 * BLOCK))
    url, context = origin.http("data"), multiprocessing.get_context("fork")
    read_block(url, 12, "go on")
    workers = [context.Process(target=read_block, args=(url, at, then)) for at in range(12)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    scraped = scrape(millpond("cache", "stats", "--prometheus").stdout)
    assert scraped["millpond_requests_total",] == origin.requests()
    assert scraped["millpond_fetched_bytes_total",] == origin.stats()["bytes"]
    assert scraped["millpond_fetch_latency_seconds_count",] == origin.stats()["gets"]
    assert scraped["millpond_misses_total",] == 13
    assert hits is None or total("hits") == hits + 2


def test_faults_expiry_damage_and_pressure_are_counted(origin, cache_dir, monkeypatch):
    origin.put("data", noise(12 * BLOCK))
    settings = {"block_size": BLOCK, "memory_bytes": 0, "disk_bytes": 5 * BLOCK}
    fs, path = cached(origin.http("data"), max_staleness=0, **settings)
    origin.set(latency_ms=20)
    fs.cat_file(path, 0, 10)
    latency = cells("millpond_fetch_latency_seconds")[()]
    assert total("wait_seconds") >= latency.sum >= 0.02
    assert not any(latency.counts[: latency.edges.index(0.016) + 1])
    origin.set(latency_ms=0)
    flip_byte(block_files(cache_dir)[0], 5)
    fs.cat_file(path, 0, 10)
    cached(origin.http("data"), max_staleness=0, offline=True, **settings)[0].size(path)
    assert (total("repairs"), total("revalidations"), total("stale_serves")) == (1, 1, 1)
    origin.set(error_rate=0.3)
    for index in range(12):
        fs.cat_file(path, index * BLOCK, index * BLOCK + 10)
    assert total("retries") >= origin.stats()["faults"] > 0
    assert total("evictions") >= 8
    assert total("requests") == fs.stats().requests


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its locks")
def test_mapped_blocks_are_pinned_and_then_others_bypass(origin):
    origin.put("data", noise(6 * BLOCK))
    store, path = open_store(origin.http("data"), disk_bytes=5 * BLOCK, **SETTINGS)
    blob = store.open(path)
    view = blob.map(0, 4 * BLOCK)
    assert total("pinned_bytes") // BLOCK == 4
    blob.read(5 * BLOCK, 6 * BLOCK)
    assert total("bypasses") == 1
    del view
    assert total("pinned_bytes") == 0


@pytest.mark.parametrize("damage", [b"", b"\xff" * 700])
def test_damaged_counts_start_again_from_zero(origin, cache_dir, damage):
    origin.put("data", noise(2 * BLOCK))
    read_block(origin.http("data"), 0, "go on")
    assert total("misses") == 1
    (cache_dir / "v1/counts").write_bytes(damage)
    assert total("misses") == 0
    read_block(origin.http("data"), 1, "go on")
    assert total("misses") == 1


def test_a_registry_takes_the_caches_metrics(origin):
    origin.put("data", b"abc")
    registry = prometheus_client.CollectorRegistry()
    registry.register(metrics.CacheCollector())
    read_block(origin.http("data"), 0, "go on")
    assert registry.get_sample_value("millpond_fetched_bytes_total") == 3


@pytest.mark.parametrize("flags", [["--json"], []])
def test_watch_shows_another_processes_reads_until_interrupted(origin, flags):
    origin.put("data", noise(BLOCK))
    command = [sys.executable, "-m", "millpond.cli", "cache", "stats", "--watch", *flags]
    command += ["--interval", "0.05s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        watcher.stdout.readline()
        read_block(origin.http("data"), 0, "go on")
        deadline = time.monotonic() + 60
        for line in watcher.stdout:
            if json.loads(line)["misses"] if flags else line.startswith("misses") and "/s" in line:
                break
            assert time.monotonic() < deadline
        watcher.send_signal(signal.SIGINT)
        watcher.stdout.read()
    assert watcher.returncode == 0
