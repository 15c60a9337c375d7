import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache import BlockCache, CacheConfig, OfflineError

FILE = bytes(range(256))
YEAR = 365 * 86400


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Origin:
    def __init__(self, data=FILE):
        self.data, self.calls, self.checks = data, [], 0

    def __call__(self, path, offset, count):
        self.calls.append((offset, count))
        return self.data[offset : offset + count]

    def signature(self, path):
        self.checks += 1
        return self.data

    @property
    def offsets(self):
        return [offset for offset, _ in self.calls]


def make(fetcher, block, memory, staleness=math.inf, **options):
    config = CacheConfig(
        block_size=block, memory_bytes=memory, disk_bytes=0, max_staleness=staleness
    )
    return BlockCache(fetcher, config, **options)


@pytest.mark.parametrize(("block", "memory"), [(1, 0), (0, 1), (0, 0), (1000, 1000)])
def test_a_read_that_cannot_be_cached_passes_through_unchanged(block, memory):
    origin = Origin(FILE * 8)
    cache = make(origin, block, memory)
    assert cache.read("a", 42, 1024) == origin.data[42:1066]
    assert (origin.calls, cache.size) == ([(42, 1024)], 0)


def test_an_empty_read_fetches_nothing():
    origin = Origin()
    assert make(origin, 16, 32).read("a", 5, 0) == b""
    assert origin.calls == []


@pytest.mark.parametrize("block", [2, 3, 4])
def test_fetches_are_whole_blocks_and_callers_get_their_slice(block):
    origin = Origin()
    cache = make(origin, block, block)
    for offset in range(10):
        for count in range(block - 2, block + 3):
            origin.calls.clear()
            assert cache.read("a", offset, count) == FILE[offset : offset + count]
            if count <= block:
                assert all(at % block == 0 and size == block for at, size in origin.calls)


def test_what_fits_the_cap_is_fetched_once():
    origin = Origin(FILE * 16)
    cache = make(origin, 16, 4096)
    for offset in [*range(0, 4096, 16)] * 2:
        cache.read("a", offset, 16)
    assert (len(origin.calls), cache.size) == (256, 4096)


def test_the_least_recently_used_block_goes():
    origin = Origin()
    cache = make(origin, 16, 32)
    for offset in (0, 0, 16, 16, 32, 32, 0, 32, 16, 0):
        cache.read("a", offset, 1)
    assert origin.offsets == [0, 16, 32, 0, 16, 0]


def test_a_short_block_ends_the_file():
    origin = Origin(FILE[:24])
    cache = make(origin, 16, 16)
    assert cache.read("a", 0, 16) == FILE[:16]
    with pytest.raises(EOFError, match="28"):
        cache.read("a", 28, 4)
    assert cache.read("a", 16, 16) == FILE[16:24]
    assert origin.offsets == [0, 16]


def test_a_short_block_ahead_of_a_cached_one_is_an_error():
    cache = make(lambda path, offset, count: b"x", 16, 32)
    assert cache.read("weights", 16, 16) == b"x"
    with pytest.raises(OSError, match="weights"):
        cache.read("weights", 0, 16)


def test_a_fetcher_that_gives_too_much_is_an_error():
    cache = make(lambda path, offset, count: FILE, 16, 32)
    with pytest.raises(OSError, match="256 bytes of weights"):
        cache.read("weights", 16, 4)


def test_a_new_signature_drops_the_blocks():
    origin, seen = Origin(), []
    cache = make(origin, 16, 32)
    for token in (123, 123, 321):
        valid = cache.validate_signature("a", token)
        cache.read("a", 0, 16)
        seen.append((valid, len(origin.calls)))
    assert seen == [(True, 1), (True, 1), (False, 2)]


def test_an_age_equal_to_the_limit_is_fresh_and_a_hit_does_not_renew_it():
    clock, fetched_at = Clock(), []
    cache = make(lambda *_: fetched_at.append(clock.now) or FILE[:8], 8, 16, 2, clock=clock)
    for clock.now in range(11):
        cache.read("a", 0, 1)
    assert fetched_at == [0, 3, 6, 9]


def test_an_unchanged_signature_renews_without_a_download():
    clock, origin = Clock(), Origin()
    cache = make(origin, 16, 32, 60, clock=clock, signature=origin.signature)
    counts = []
    for clock.now in (0, 60, 61, 121):
        cache.read("a", 0, 4)
        counts.append((origin.checks, len(origin.calls)))
    assert counts == [(1, 1), (1, 1), (2, 1), (2, 1)]


def test_a_clock_set_back_does_not_extend_freshness():
    clock, origin = Clock(), Origin()
    cache = make(origin, 16, 32, 60, clock=clock)
    for clock.now in (1000, 0):
        cache.read("a", 0, 4)
    assert len(origin.calls) == 2


def test_a_zero_limit_confirms_on_every_read():
    origin = Origin(b"old")
    cache = make(origin, 16, 32, 0, clock=Clock(), signature=origin.signature)
    assert [cache.read("a", 0, 3) for _ in range(3)] == [b"old"] * 3
    assert (origin.checks, len(origin.calls)) == (3, 1)
    origin.data = b"new"
    assert cache.read("a", 0, 3) == b"new"


def test_an_infinite_limit_never_confirms():
    clock, origin = Clock(), Origin()
    cache = make(origin, 16, 32, clock=clock, signature=origin.signature)
    for clock.now in (0, YEAR):
        cache.read("a", 0, 4)
    assert (origin.checks, len(origin.calls)) == (1, 1)


def test_removing_a_file_leaves_the_others():
    origin = Origin()
    cache = make(origin, 8, 32)

    def fetches_after_reading(*paths):
        for path in paths:
            cache.read(path, 0, 16)
        return len(origin.calls)

    assert fetches_after_reading("a", "b") == 4
    cache.remove_file("a")
    assert (fetches_after_reading("b"), fetches_after_reading("a")) == (4, 6)


def test_expired_files_without_a_signature_are_pruned_whole():
    clock, origin = Clock(), Origin()
    cache = make(origin, 8, 32, 1, clock=clock)
    cache.read("a", 0, 1)
    clock.now = 1
    cache.read("b", 0, 1)
    cache.read("a", 8, 1)
    assert cache.size == 24
    clock.now = 2
    assert cache.size == 8
    cache.read("b", 0, 1)
    assert len(origin.calls) == 3
    clock.now = 3
    assert cache.size == 0


@pytest.mark.parametrize(("limit", "signed"), [(1, True), (0, False), (math.inf, False)])
def test_files_that_are_never_pruned(limit, signed):
    clock, origin = Clock(), Origin()
    cache = make(origin, 8, 32, limit, clock=clock, signature=origin.signature if signed else None)
    cache.read("a", 0, 1)
    clock.now = YEAR
    cache.prune()
    assert cache.size == 8


def test_different_blocks_download_at_once():
    barrier = threading.Barrier(4, timeout=20)

    def fetch(path, offset, count):
        barrier.wait()
        return FILE[offset : offset + count]

    cache = make(fetch, 8, 64)
    with ThreadPoolExecutor(4) as pool:
        assert b"".join(pool.map(lambda at: cache.read("a", at, 8), (0, 8, 16, 24))) == FILE[:32]


class GatedOrigin(Origin):
    """Holds each fetch until the gate opens, and fails the first `failures` of them."""

    def __init__(self, failures=0):
        super().__init__()
        self.entered, self.gate, self.failures = threading.Event(), threading.Event(), failures

    def __call__(self, path, offset, count):
        self.entered.set()
        assert self.gate.wait(20)
        data = super().__call__(path, offset, count)
        if len(self.calls) <= self.failures:
            raise ConnectionResetError("cut")
        return data


def read_while_another_fetches(cache, origin):
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cache.read, "a", 0, 8)
        assert origin.entered.wait(20)
        second = pool.submit(cache.read, "a", 8, 8)
        threading.Timer(0.1, origin.gate.set).start()
    return first, second


def test_overlapping_reads_share_one_fetch():
    origin = GatedOrigin()
    first, second = read_while_another_fetches(make(origin, 16, 16), origin)
    assert (first.result(), second.result(), len(origin.calls)) == (FILE[:8], FILE[8:16], 1)


def test_a_failure_goes_to_the_fetching_caller_and_a_waiter_tries_again():
    origin = GatedOrigin(failures=1)
    first, second = read_while_another_fetches(make(origin, 16, 16), origin)
    assert isinstance(first.exception(), ConnectionResetError)
    assert second.result() == FILE[8:16]


def test_a_block_removed_while_downloading_stays_out():
    origin = GatedOrigin()
    cache = make(origin, 16, 32)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(cache.read, "a", 0, 8)
        assert origin.entered.wait(20)
        cache.remove_file("a")
        origin.gate.set()
    assert (reading.result(), cache.size) == (FILE[:8], 0)


def test_flush_empties_the_cache():
    origin = Origin()
    cache = make(origin, 16, 32)
    cache.read("a", 0, 16)
    cache.read("a", 0, 16)
    cache.flush()
    assert (len(origin.calls), cache.size) == (1, 0)
    cache.read("a", 0, 16)
    assert len(origin.calls) == 2


def test_blocks_on_disk_are_shared_only_within_a_namespace():
    config, origin = CacheConfig.load(block_size=100), Origin()
    BlockCache(origin, config, namespace="one").read("a", 0, 256)
    offline = CacheConfig.load(block_size=100, offline=True)
    assert BlockCache(origin, offline, namespace="one").read("a", 0, 300) == FILE
    assert len(origin.calls) == 3
    for namespace in ("two", None):
        with pytest.raises(OfflineError):
            BlockCache(origin, offline, namespace=namespace).read("a", 0, 1)


@given(
    size=st.integers(1, 256),
    block=st.integers(1, 40),
    memory=st.integers(0, 120),
    reads=st.lists(st.tuples(st.integers(0, 255), st.integers(0, 90)), max_size=12),
)
def test_any_reads_equal_slices_and_respect_the_cap(size, block, memory, reads):
    cache = make(Origin(FILE[:size]), block, memory)
    for offset, count in reads:
        assert cache.read("a", offset % size, count) == FILE[:size][offset % size :][:count]
        assert cache.size <= memory
