"""What users do with the cache, judged by the bytes they get and the store's own counters."""

import gc
import hashlib
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from millpond.cache import OfflineError
from millpond.fs import ObjectChangedError, StoreUnreachableError
from tests.support.caches import (
    KIB,
    MIB,
    allocated_bytes,
    block_files,
    cached,
    finish,
    flip_byte,
    noise,
    start_reader,
    wait_until,
)

BLOCK = 256 * KIB
SMALL = {"block_size": BLOCK, "memory_bytes": 0}


@pytest.fixture(params=["s3", "http"])
def url(request, origin):
    return getattr(origin, request.param)("object")


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr("millpond.fs._stores.transport._retries._FIRST_DELAY_SECONDS", 0.001)


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getpid(), 9)"])
def test_a_restart_keeps_finished_blocks_and_invents_none(origin, ending):
    data = origin.put("object", noise(20 * BLOCK))
    reads = f"for at in (2, 7, 15): fs.cat_file(path, at * {BLOCK} + 9, at * {BLOCK} + 99)"
    start_reader(origin.http("object"), f"{reads}\n{ending}", **SMALL).communicate()
    origin.reset()
    fs, path = cached(origin.http("object"), **SMALL)
    assert fs.cat_file(path) == data
    assert origin.stats()["bytes"] == 17 * BLOCK


def test_eight_processes_of_four_threads_share_one_cap_and_leave_no_pins(
    origin, cache_dir, millpond
):
    origin.put("object", noise(48 * BLOCK))
    cap = 12 * BLOCK
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        data = random.Random(0).randbytes({48 * BLOCK})
        def read(seed):
            dice = random.Random(seed)
            with fs.open(path) as file:
                for _ in range(4):
                    start = file.seek(dice.randrange(len(data)))
                    got = b"".join(file.read(100_001) for _ in range(6))
                    assert got == data[start : start + 600_006]
        print(flush=True)
        sys.stdin.readline()
        list(ThreadPoolExecutor(4).map(read, range(os.getpid(), os.getpid() + 4)))
    """
    readers = [
        start_reader(origin.http("object"), script, disk_bytes=cap, **SMALL) for _ in range(8)
    ]
    for reader in readers:
        reader.stdout.readline()
    for reader in readers:
        print(file=reader.stdin, flush=True)
    peak = 0
    while running := [reader for reader in readers if reader.poll() is None]:
        for reader in running:  # or an evicted file and its successor could both be counted
            reader.send_signal(signal.SIGSTOP)
        time.sleep(0.005)
        peak = max(peak, min(allocated_bytes(cache_dir) for _ in range(2)))
        for reader in running:
            reader.send_signal(signal.SIGCONT)
        time.sleep(0.05)
    assert [finish(reader) for reader in readers] == [""] * 8
    assert cap / 2 < peak <= cap
    assert '"in_use": 0' in millpond("cache", "clear", "--json").stdout


def test_a_flipped_byte_costs_one_block(origin, url, cache_dir):
    data = origin.put("object", noise(8 * BLOCK))
    fs, path = cached(url, **SMALL)
    fs.cat_file(path)
    flip_byte(block_files(cache_dir)[3], 1234)
    origin.reset()
    assert fs.cat_file(path) == data
    assert (origin.stats()["bytes"], fs.stats().repairs) == (BLOCK, 1)


def test_an_object_replaced_while_open_is_never_blended(origin, url):
    old = origin.put("object", noise(8 * BLOCK))
    fs, path = cached(url, max_staleness="inf", **SMALL)
    with fs.open(path) as file:
        assert file.read(100) == old[:100]
        new = origin.put("object", noise(8 * BLOCK, seed=1))
        for _ in range(2):
            file.seek(5 * BLOCK)
            with pytest.raises(ObjectChangedError, match="bucket/object"):
                file.read(100)
        file.seek(200)
        assert file.read(100) == old[200:300]
    with fs.open(path) as file:
        assert file.read() == new


def test_reading_ten_times_the_cap_stays_under_it(origin, cache_dir):
    cap = 8 * BLOCK
    objects = {
        f"{n}": origin.put(f"{n}", noise(size * BLOCK, n)) for n, size in enumerate([20] + [3] * 20)
    }
    finish(start_reader(origin.http("1"), "fs.cat_file(path)", **SMALL))
    left_earlier = block_files(cache_dir)
    fs, _ = cached(origin.http(), disk_bytes=cap, **SMALL)
    for name, data in objects.items():
        with fs.open(origin.http(name)) as file:
            assert b"".join(iter(partial(file.read, BLOCK), b"")) == data
        assert allocated_bytes(cache_dir) <= cap
        assert name != "0" or not any(file.exists() for file in left_earlier)
    origin.reset()
    fs.cat_file(origin.http("20"))
    assert origin.stats()["bytes"] == 0


def test_polling_a_pointer(origin, url, monkeypatch):
    real_time, skew = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real_time() + skew[0])
    origin.put("object", b"step-100")
    fs, path = cached(url, max_staleness=200)
    assert fs.cat_file(path) == b"step-100"

    origin.reset()
    skew[0] = 201
    assert fs.cat_file(path) == fs.cat_file(path) == b"step-100"
    assert (origin.requests(), origin.stats()["bytes"]) == (1, 0)

    origin.put("object", b"step-200")
    skew[0] = 402
    assert fs.cat_file(path) == b"step-200"


def test_with_the_store_down(origin, url, short_backoff):
    data = origin.put("object", noise(3 * BLOCK))
    finish(start_reader(url, f"fs.cat_file(path, 0, {2 * BLOCK})", **SMALL))

    def read(stop=2 * BLOCK, **settings):
        fs, path = cached(url, **SMALL, **settings)
        return fs.cat_file(path, 0, stop)

    origin.reset()
    assert read(max_staleness="1h") == data[: 2 * BLOCK]
    assert origin.requests() == 0
    origin.set(down=1)
    with pytest.raises(StoreUnreachableError, match=r"bucket/object.*503"):
        read(max_staleness=0)
    for choice, error in (("offline", OfflineError), ("stale_on_error", StoreUnreachableError)):
        assert read(max_staleness=0, **{choice: True}) == data[: 2 * BLOCK]
        with pytest.raises(error, match="bucket/object"):
            read(3 * BLOCK, max_staleness=0, **{choice: True})


def test_a_cold_read_opens_enough_connections_to_fill_a_link_in_bounded_memory(origin, cache_dir):
    data = origin.put("object", noise(MIB) * 96)
    origin.set(stream_mbs=8)
    fs, path = cached(origin.s3("object"))
    with ThreadPoolExecutor(1) as pool, fs.open(path) as file:
        reading = pool.submit(hashlib.file_digest, file, "md5")
        wait_until(lambda: len(list(cache_dir.glob("v1/drafts/b-*"))) >= 12)
        origin.set(stream_mbs=0)
        assert reading.result().digest() == hashlib.md5(data).digest()
    assert fs._catalog.cache.tiers.memory.size <= 8 * MIB


def test_a_flaky_link_gives_exact_bytes_and_counters_that_agree(
    origin, url, short_backoff, millpond
):
    data = origin.put("object", noise(120 * 32 * KIB))
    origin.set(error_rate=0.05, cut_rate=0.05, stall_rate=0.05, stall_ms=20)
    fs, path = cached(url, block_size="32KiB")
    parts = [fs.cat_file(path, at, at + 32 * KIB) for at in range(0, len(data), 32 * KIB)]
    assert b"".join(parts) == data
    stats = fs.stats()
    assert origin.stats()["faults"] > 5 and stats.retries > 3
    assert (stats.requests, stats.bytes_fetched) == (origin.requests(), origin.stats()["bytes"])
    assert (stats.misses, stats.hits, stats.bytes_served) == (120, 0, len(data))
    assert '"damaged": 0' in millpond("cache", "verify", "--json").stdout


def test_a_lasting_fault_names_the_object_range_and_cause(origin, url, short_backoff):
    origin.put("object", noise(4 * BLOCK))
    origin.set(error_rate=1)
    fs, path = cached(url, **SMALL)
    with pytest.raises(StoreUnreachableError, match=f"bucket/object.*503.*{BLOCK} to {2 * BLOCK}"):
        fs.cat_file(path, BLOCK, BLOCK + 1)
    assert origin.stats()["gets"] == 8


def test_a_stalled_request_gets_a_second_beside_it(origin, url, usual_hedging):
    data = origin.put("object", noise(2 * BLOCK))
    fs, path = cached(url, **SMALL)
    fs.cat_file(path, 0, 1)
    origin.set(stall_rate=1, stall_ms=600_000)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fs.cat_file, path, BLOCK, BLOCK + 9)
        wait_until(lambda: origin.stats()["faults"])
        origin.set(stall_rate=0)
        assert reading.result(timeout=12) == data[BLOCK : BLOCK + 9]  # before any socket times out


def test_no_more_requests_run_than_concurrency_allows(origin):
    origin.put("object", noise(MIB) * 40)
    origin.set(stream_mbs=0.5)
    fs, path = cached(origin.http("object"), concurrency=3)
    with fs.open(path) as file:
        file._blob.prefetch(0, file.size)
        wait_until(lambda: origin.stats()["gets"] >= 3)
        time.sleep(0.2)
        assert origin.stats()["gets"] == 3
        file._blob.cancel_prefetch()


def test_a_store_without_ranges_is_downloaded_once_for_a_pass_larger_than_the_cache(origin):
    data = origin.put("object", noise(40 * BLOCK))
    origin.set(ignore_range=1)
    fs, path = cached(origin.http("object"), disk_bytes=12 * BLOCK, **SMALL)
    with fs.open(path) as file:
        assert b"".join(iter(lambda: file.read(100_000), b"")) == data
    assert origin.stats()["gets"] <= 3


def test_processes_that_want_the_same_blocks_fetch_one_copy(origin):
    data = origin.put("object", noise(24 * BLOCK))
    origin.set(stream_mbs=10)
    script = (
        "print(flush=True); sys.stdin.readline(); print(hashlib.md5(fs.cat_file(path)).hexdigest())"
    )
    readers = [start_reader(origin.http("object"), script, **SMALL) for _ in range(4)]
    for reader in readers:
        reader.stdout.readline()
    for reader in readers:
        print(file=reader.stdin, flush=True)
    assert {finish(reader) for reader in readers} == {hashlib.md5(data).hexdigest()}
    assert origin.stats()["bytes"] == len(data)


def digest_in_child(fs, path, results):
    results.put((hashlib.md5(fs.cat_file(path)).digest(), fs.stats().bytes_served))
    gc.collect()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_read_with_no_reset_while_the_parent_is_fetching(origin, url, method):
    data = origin.put("object", noise(16 * BLOCK))
    origin.set(stream_mbs=8)
    fs, path = cached(url, **SMALL)
    context = multiprocessing.get_context(method)
    results = context.Queue()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(fs.cat_file, path)
        wait_until(lambda: origin.stats()["gets"])
        child = context.Process(target=digest_in_child, args=(fs, path, results), daemon=True)
        child.start()
        assert results.get(timeout=60) == (hashlib.md5(data).digest(), len(data))
        assert reading.result() == data
    child.join()
    assert origin.stats()["bytes"] == len(data)
