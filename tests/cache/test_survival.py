"""Every call ends and leaves the process usable: interrupts, handlers, stalls, clocks and logs."""

import json
import logging
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest

from millpond.cache import BlockCache, CacheConfig
from millpond.cache._base import _logs
from millpond.cache._disk._entry_file import read_payload, read_trailer
from tests.support.caches import KIB, block_files, cached, finish, noise, start_reader, wait_until
from tests.support.interrupts import at_every_step

BLOCK = 64 * KIB
DISK_ONLY = {"block_size": BLOCK, "memory_bytes": 0}


@pytest.fixture
def set_clock(monkeypatch):
    """Puts this process's clock so many seconds from the true time."""
    true_time = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: true_time() + seconds)


def test_a_handler_can_read_at_any_step_of_a_cold_read(origin):
    data = origin.put("a", noise(4096 * KIB))
    fs, path = cached(origin.http("a"), block_size=KIB, memory_bytes=0, max_staleness=0)
    fs.cat_file(path, 0, 1)
    wanted, handled = [0], []

    def read(step):
        wanted[0] = at = 2 * step * KIB
        assert fs.cat_file(path, at, at + 2 * KIB) == data[at : at + 2 * KIB]

    def handle():  # the same blocks, which the interrupted read may be half-way to asking for
        at = wanted[0]
        handled.append(fs.cat_file(path, at, at + 2 * KIB) == data[at : at + 2 * KIB])

    assert len(list(at_every_step(read, handle, stride=3))) == sum(handled) > 50


def test_a_finalizer_that_reads_on_a_fetching_thread_gets_an_error(monkeypatch):
    monkeypatch.setattr("millpond.cache._base._tasks._DEADLOCK_SECONDS", 0)
    errors = []

    class Garbage:
        def __del__(self):
            try:
                cache.read("a", 0, 1)
            except OSError as error:
                errors.append(error)

    def fetch(path, offset, count):
        Garbage()
        return b"data"

    cache = BlockCache(fetch, CacheConfig.load(block_size=8))
    assert cache.read("a", 0, 4) == b"data"
    assert "finalizer" in str(*errors)


def test_ctrl_c_ends_a_process_silently_and_frees_what_it_reserved(origin, cache_dir, capfd):
    origin.put("a", noise(4 * BLOCK))
    origin.set(stream_mbs=0.002)
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            fs.cat_file(path, 1)
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = start_reader(origin.http("a"), script, **DISK_ONLY)
    wait_until(lambda: origin.stats()["gets"])
    assert list(cache_dir.glob("v1/drafts/b-*"))
    process.send_signal(signal.SIGINT)
    assert (finish(process), capfd.readouterr().err) == ("interrupted", "")
    assert not list(cache_dir.glob("v1/drafts/*"))
    assert cached(origin.http("a"))[0].stats().disk_bytes < BLOCK


def test_cold_reads_work_until_the_very_end_and_then_raise(origin, capfd):
    origin.put("a", noise(4 * BLOCK))
    script = f"""
        import atexit, threading
        def read(index, blob=fs._blob(path), print=print):
            try:
                print(index, len(blob.read(index * {BLOCK}, index * {BLOCK} + 1)))
            except OSError:
                print("refused")
        class Last:
            def __del__(self, read=read):
                read(0), read(3)
        last = Last()
        atexit.register(read, 2)
        threading.Timer(0.1, read, [0]).start()
    """
    output = finish(start_reader(origin.http("a"), script, **DISK_ONLY))
    assert (output.split("\n"), capfd.readouterr().err) == (["0 1", "2 1", "0 1", "refused"], "")


def test_a_fetcher_that_is_alive_but_receives_nothing_is_bypassed(monkeypatch):
    for name, seconds in {"HEARTBEAT": 0.05, "ALL_STALLED": 0.3, "FROZEN": 0.3}.items():
        monkeypatch.setattr(f"millpond.cache._disk._folder._{name}_SECONDS", seconds)
    entered, released = threading.Event(), threading.Event()

    def hang(*_):
        entered.set()
        released.wait()
        return b"data"

    config = CacheConfig.load(block_size=8)
    stuck = threading.Thread(target=BlockCache(hang, config, namespace="n").read, args=("a", 0, 4))
    stuck.start()
    try:
        assert entered.wait(20)
        assert BlockCache(lambda *_: b"data", config, namespace="n").read("a", 0, 4) == b"data"
    finally:
        released.set()
        stuck.join()


def test_entries_from_a_clock_that_ran_ahead_do_not_hold_the_cache(origin, set_clock, monkeypatch):
    monkeypatch.setattr("millpond.cache._disk._recency._CLOCK_CHECK_SECONDS", 0)
    origin.put("a", noise(16 * BLOCK))
    fs, path = cached(origin.http("a"), disk_bytes=10 * BLOCK, **DISK_ONLY)

    def fetched_by_reading(indexes):
        origin.reset()
        for index in indexes:
            fs.cat_file(path, index * BLOCK, index * BLOCK + 1)
        return origin.stats()["gets"]

    set_clock(86400)
    fetched_by_reading(range(12))
    set_clock(0)
    assert [fetched_by_reading(range(12, 16)) for _ in range(2)] == [4, 0]
    assert fetched_by_reading([11]) == 0


@pytest.mark.parametrize("is_another_cache", [False, True])
def test_a_clock_set_back_neither_lengthens_nor_ends_freshness(origin, set_clock, is_another_cache):
    def size():  # with other settings, it knows only what the folder holds
        fs, path = cached(origin.http("a"), max_staleness=60, concurrency=1 + is_another_cache)
        return fs.size(path)

    origin.put("a", b"old")
    set_clock(1000)
    fs, path = cached(origin.http("a"), max_staleness=60, concurrency=1)
    fs.size(path)
    origin.put("a", b"newer")
    set_clock(0)
    assert size() == 3
    steady = time.clock_gettime
    with pytest.MonkeyPatch.context() as patch:  # time goes by, until the date looks recent
        patch.setattr(time, "clock_gettime", lambda kind: steady(kind) + 1010)
        set_clock(1010)
        assert size() == 5


def test_an_invalidation_by_a_clock_that_ran_ahead_does_not_stop_caching(origin, set_clock):
    origin.put("a", b"data")
    fs, path = cached(origin.http("a"))
    set_clock(86400)
    fs.invalidate_cache(path)
    set_clock(0)
    time.sleep(0.02)
    fs.info(path)
    origin.reset()
    fs.info(path)
    assert origin.requests() == 0


def test_a_record_has_only_the_keys_that_the_first_release_reads(origin, cache_dir):
    origin.put("a", b"data")
    fs, path = cached(origin.http("a"))
    fs.info(path)
    for record in [*cache_dir.glob("v1/entries/r-*")] or [None]:
        with open(record, "rb") as file:
            trailer = read_trailer(file.fileno(), record.name)
            fields = json.loads(read_payload(file.fileno(), trailer, 0, trailer.length))
        assert fields.keys() == {"value", "version", "since", "confirmed", "replaced"}
        assert fields["replaced"] is False


@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, 0), os.unlink])
def test_each_of_our_files_can_be_emptied_or_deleted_between_reads(origin, tmp_path, harm):
    data = origin.put("a", noise(3 * BLOCK))
    ours = tmp_path / "ours"
    fs, path = cached(origin.http("a"), cache_dir=ours, trace=ours / "trace", **DISK_ONLY)
    with fs.open(path) as file:

        def read_all_ways():
            time.sleep(0.002)
            for at in [5, 2 * BLOCK, 9, 2 * BLOCK + 9] * 3:  # scattered, so the blocks get mapped
                assert (file.seek(at), file.read(8))[1] == data[at : at + 8]
            assert fs.cat_file(path) == data
            fs.stats()

        read_all_ways()
        names = [it for it in ours.rglob("*") if it.is_file()]
        assert len(block_files(ours)) == 3
        for name in filter(Path.exists, names):
            harm(name)
            read_all_ways()


def test_debug_logging_names_misses_stalls_and_waits(origin, caplog, monkeypatch):
    monkeypatch.setattr("millpond.cache._blocks._tiered_cache._STALL_SECONDS", 0.02)
    origin.put("a", noise(BLOCK))
    origin.set(stream_mbs=BLOCK / 0.3e6)
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    with caplog.at_level(logging.DEBUG, "millpond"):
        fs.cat_file(path, 1, 2)
    for phrase in ("miss: fetched bytes 0 to 65536 of", "stall: block 0 of", "s for block 0 of"):
        assert any(phrase in line and origin.http("a") in line for line in caplog.messages)


def test_names_stay_text_in_the_lines_of_every_logger(caplog):
    root = Path(__file__).parents[2]
    sources = (
        it for top in ("cache", "fs", "tensor_io", "engine") for it in root.glob(f"{top}/**/*.py")
    )
    used = {
        name for it in sources for name in re.findall(r'Logger\("millpond\.(.*?)"', it.read_text())
    }
    assert {"cache", "fs"} <= used <= set(_logs.LOGGERS)
    for name in used:
        logging.getLogger(f"millpond.{name}").warning("cannot read %s", "é\x1b[2J\nforged 100%")
    assert set(caplog.messages) == {"cannot read é\\x1b[2J\\nforged 100%"}
