"""The file object, and how much it fetches."""

import io
import os
import pickle
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.caches import KIB, block_files, cached, flip_byte, noise, wait_until

BLOCK = 64 * KIB
TEXT = noise(40 * BLOCK + 777)

counts = st.one_of(st.integers(-1, 300), st.integers(0, 5 * BLOCK))
steps = st.one_of(
    st.tuples(st.sampled_from(["read", "readline", "readinto"]), counts),
    st.tuples(st.just("seek"), st.integers(0, len(TEXT) + 9)),
)


def apply(file, verb, amount):
    if verb != "readinto":
        return getattr(file, verb)(amount)
    buffer = bytearray(max(amount, 0))
    return file.readinto(buffer), buffer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"disk_bytes": 0},
        {"disk_bytes": 20 * BLOCK, "memory_bytes": 0},
        {"block_size": 300_000, "memory_bytes": 0},  # several checksums a block, and a short one
    ],
    ids=str,
)
def test_it_behaves_as_bytesio_does(origin, settings):
    origin.put("a", TEXT)
    fs, path = cached(origin.http("a"), **{"block_size": BLOCK} | settings)

    @given(st.lists(steps, max_size=12))
    def check(script):
        with fs.open(path) as file:
            model = io.BytesIO(TEXT)
            for step in script:
                assert apply(file, *step) == apply(model, *step)
                assert file.tell() == model.tell()

    check()


@pytest.mark.parametrize("step", [1000, 16 * KIB, BLOCK, 3 * BLOCK + 1])
def test_a_sequential_pass_fetches_each_byte_once_in_merged_requests(origin, step):
    origin.put("a", TEXT)
    fs, path = cached(origin.http("a"), block_size=BLOCK, memory_bytes=0)
    for _ in ("cold", "warm"):
        with fs.open(path) as file:
            assert b"".join(iter(lambda: file.read(step), b"")) == TEXT
    assert origin.stats()["bytes"] == len(TEXT)
    assert origin.stats()["gets"] < 41 / 2


def test_read_ahead_grows_with_the_run(origin, cache_dir):
    origin.put("a", noise(400 * BLOCK))
    fs, path = cached(origin.http("a"), block_size=BLOCK)
    with fs.open(path) as file:
        file.read(100)
        assert origin.stats()["bytes"] == BLOCK
        for _ in range(5):
            file.read(BLOCK)
        wait_until(lambda: len(block_files(cache_dir)) >= 40)
    assert origin.stats()["bytes"] < 100 * BLOCK


def test_random_reads_fetch_only_their_own_blocks(origin):
    origin.put("a", noise(400 * BLOCK))
    fs, path = cached(origin.http("a"), block_size=BLOCK)
    with fs.open(path) as file:
        for index in random.Random(0).sample(range(400), 20):
            file.seek(index * BLOCK + 100)
            file.read(512)  # a header, then its body
            file.read(20_000)
    assert origin.stats()["bytes"] == 20 * BLOCK


@pytest.mark.parametrize("settings", [{"block_size": 0}, {"disk_bytes": 0, "memory_bytes": 0}])
def test_with_caching_off_a_read_fetches_just_its_bytes(origin, cache_dir, settings):
    origin.put("a", TEXT)
    fs, path = cached(origin.http("a"), **settings)
    assert fs.cat_file(path, 42, 1066) == TEXT[42:1066]
    assert (origin.stats()["bytes"], block_files(cache_dir)) == (1024, [])


@pytest.fixture
def read_scattered(origin, monkeypatch):
    """Reads from mapped blocks of an open file, on a clock that only `seconds_apart` moves."""
    now, starts = [1.0], range(0, 40 * BLOCK, 3 * BLOCK)
    monkeypatch.setattr("millpond.cache._blocks._handles.monotonic", lambda: now[0])
    origin.put("a", TEXT)
    fs, path = cached(origin.http("a"), block_size=BLOCK, memory_bytes=0)
    fs.cat_file(path)
    time.sleep(0.02)  # older kernels date all writes within one tick alike

    def read(*, rounds, seconds_apart):
        """Whether the last round was right."""
        for _ in range(rounds):
            now[0] += seconds_apart
            found = [file.seek(start) == start and file.read(64) for start in starts]
        return found == [TEXT[start : start + 64] for start in starts]

    with fs.open(path) as file:
        assert read(rounds=20, seconds_apart=0)
        yield read


@pytest.mark.parametrize(
    "harm", [lambda file: flip_byte(file, 5), lambda file: os.truncate(file, 3)]
)
def test_damage_while_a_busy_open_file_pauses_is_not_served(read_scattered, cache_dir, harm):
    for block in block_files(cache_dir):
        harm(block)
    assert read_scattered(rounds=1, seconds_apart=0.0006)


def test_a_file_that_never_pauses_finds_damage_in_a_tenth_of_a_second(read_scattered, cache_dir):
    for block in block_files(cache_dir):
        flip_byte(block, 5)
    assert read_scattered(rounds=251, seconds_apart=0.0004)


def test_damage_ahead_of_a_sequential_reader_is_not_served(origin, cache_dir):
    origin.put("a", TEXT)
    fs, path = cached(origin.http("a"), block_size=BLOCK, memory_bytes=0)
    fs.cat_file(path)
    with fs.open(path) as file:
        head = b"".join(file.read(BLOCK // 2) for _ in range(9))
        for block in block_files(cache_dir)[:-1]:
            flip_byte(block, BLOCK - 1)
        assert head + b"".join(iter(lambda: file.read(BLOCK // 2), b"")) == TEXT


@pytest.mark.parametrize("at", [0, BLOCK - 1, BLOCK, 3 * BLOCK + 5, 299_999])
@pytest.mark.parametrize("step", [4000, BLOCK, 100_000, 700_000])
def test_damage_anywhere_in_a_block_is_repaired_by_every_way_of_reading(site, cache_dir, at, step):
    site.put("a", TEXT)
    fs, path = cached(site.url("a"), block_size=300_000, memory_bytes=0)
    fs.cat_file(path)
    starts = range(0, len(TEXT), step)
    for order in (starts, starts[::-1]):
        flip_byte(block_files(cache_dir)[3], at)
        with fs.open(path) as file:
            parts = {file.seek(start): file.read(step) for start in order}
        assert b"".join(parts[start] for start in starts) == TEXT
    assert fs.stats().repairs == 2


def test_the_edges_of_a_file(origin):
    origin.put("a", b"one\ntwo")
    fs, path = cached(origin.http("a"))
    with fs.open(path) as file:
        assert (file.size, file.peek()[:3], list(file)) == (7, b"one", [b"one\n", b"two"])
        assert (file.seek(-3, os.SEEK_END), file.read(), file.read(1)) == (4, b"two", b"")
        assert (file.seek(50), file.read()) == (50, b"")
        with pytest.raises(OSError, match="-1"):
            file.seek(-1)
        file.seek(0)
    for read in (file.read, file.readline):
        with pytest.raises(ValueError, match="closed"):
            read(1)


def test_a_pickled_file_keeps_its_place_and_version(origin):
    origin.put("a", b"old text")
    fs, path = cached(origin.http("a"), max_staleness=0)
    with fs.open(path) as file:
        file.read(4)
        pickled = pickle.dumps(file)
    origin.put("a", b"new words")
    assert pickle.loads(pickled).read() == b"text"
