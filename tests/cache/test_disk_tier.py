"""The cache folder under damage, pressure and neighbours, seen through the filesystem."""

import logging
import os
import shutil
import signal
import stat

import pytest

from millpond.fs._access import open_store
from tests.support.caches import (
    KIB,
    allocated_bytes,
    block_files,
    cached,
    finish,
    flip_byte,
    noise,
    start_reader,
    wait_until,
)

BLOCK = 128 * KIB
DISK_ONLY = {"block_size": BLOCK, "memory_bytes": 0, "max_staleness": "inf"}


def room_for(blocks):
    return blocks * (BLOCK + 5 * KIB) + 64 * KIB


def fetched_by_reading(origin, fs, path, *indexes):
    origin.reset()
    for index in indexes:
        fs.cat_file(path, index * BLOCK, index * BLOCK + 10)
    return origin.stats()["gets"]


def test_the_folder_is_private_and_versioned(origin, tmp_path):
    origin.put("a", b"data")
    fs, path = cached(origin.http("a"), cache_dir=tmp_path / "new")
    fs.cat_file(path)
    for folder in (tmp_path / "new", tmp_path / "new" / "v1"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_hit_renews_a_block_on_disk(origin):
    origin.put("a", noise(8 * BLOCK))
    fs, path = cached(origin.http("a"), disk_bytes=room_for(3), **DISK_ONLY)
    assert fetched_by_reading(origin, fs, path, 0, 1, 2, 0, 3) == 4
    assert fetched_by_reading(origin, fs, path, 0, 2, 3) == 0
    assert fetched_by_reading(origin, fs, path, 1) == 1


def test_hits_in_one_process_steer_evictions_in_the_next(origin):
    origin.put("a", noise(8 * BLOCK))
    settings = {"disk_bytes": room_for(3), **DISK_ONLY}
    fs, path = cached(origin.http("a"), **settings)
    fetched_by_reading(origin, fs, path, 0, 1, 2)
    finish(start_reader(origin.http("a"), "fs.cat_file(path, 0, 1)", **settings))
    assert fetched_by_reading(origin, fs, path, 3, 0, 2) == 1


def test_each_reader_admits_against_its_own_limit(origin, cache_dir):
    origin.put("a", noise(8 * BLOCK))
    roomy, path = cached(origin.http("a"), **DISK_ONLY)
    fetched_by_reading(origin, roomy, path, *range(7))
    tight, _ = cached(origin.http("a"), disk_bytes=room_for(2), **DISK_ONLY)
    fetched_by_reading(origin, tight, path, 7)
    assert allocated_bytes(cache_dir) <= room_for(2)


def lose(path):
    path.unlink()


def tear(path):
    os.truncate(path, path.stat().st_size // 2)


def scramble(path):
    path.write_bytes(noise(path.stat().st_size))


@pytest.mark.parametrize("harm", [lose, tear, scramble])
def test_a_ruined_ledger_is_rebuilt_from_the_files(origin, cache_dir, harm):
    data = origin.put("a", noise(12 * BLOCK))
    settings = {"disk_bytes": room_for(4), **DISK_ONLY}
    finish(start_reader(origin.http("a"), f"fs.cat_file(path, 0, {4 * BLOCK})", **settings))
    harm(cache_dir / "v1" / "ledger.sqlite")
    fs, path = cached(origin.http("a"), **settings)
    assert fetched_by_reading(origin, fs, path, 0, 1, 2, 3) == 0
    assert fetched_by_reading(origin, fs, path, 8, 9, 8, 9) == 2
    assert allocated_bytes(cache_dir) <= room_for(4)
    assert fs.cat_file(path) == data


@pytest.mark.parametrize("at", [0, BLOCK - 1, BLOCK + 3, -30, -1])
def test_damage_anywhere_in_a_block_file_is_never_served(origin, cache_dir, at):
    data = origin.put("a", noise(2 * BLOCK))
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    fs.cat_file(path)
    file = block_files(cache_dir)[1]
    flip_byte(file, at % file.stat().st_size)
    assert fs.cat_file(path) == data
    assert fs.stats().repairs == 1


def test_a_block_under_another_name_is_not_served(origin, cache_dir):
    data = origin.put("a", noise(2 * BLOCK))
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    fs.cat_file(path)
    shutil.copyfile(*block_files(cache_dir))
    assert fs.cat_file(path, BLOCK + 5, BLOCK + 50) == data[BLOCK + 5 : BLOCK + 50]


def test_files_that_millpond_did_not_make_survive_eviction(origin, cache_dir):
    origin.put("a", noise(8 * BLOCK))
    fs, path = cached(origin.http("a"), disk_bytes=room_for(2), **DISK_ONLY)
    fs.cat_file(path, 0, 1)
    strangers = [cache_dir / name for name in ("notes", "v1/entries/notes", "v1/drafts/notes")]
    for stranger in strangers:
        stranger.write_text("mine")
    lose(cache_dir / "v1" / "ledger.sqlite")
    fs.cat_file(path)
    assert [stranger.read_text() for stranger in strangers] == ["mine"] * 3


def test_a_folder_that_cannot_be_made_costs_one_warning(origin, tmp_path, caplog):
    data = origin.put("a", noise(4 * BLOCK))
    (tmp_path / "file").touch()
    fs, path = cached(origin.http("a"), cache_dir=tmp_path / "file" / "cache", **DISK_ONLY)
    with caplog.at_level(logging.WARNING):
        assert fs.cat_file(path) == fs.cat_file(path) == data
    assert len(caplog.records) == 1
    assert fs.stats().bypasses >= 8


def test_a_wiped_folder_is_used_again(origin, cache_dir):
    origin.put("a", noise(2 * BLOCK))
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    fetched_by_reading(origin, fs, path, 0, 1)
    shutil.rmtree(cache_dir)
    assert fetched_by_reading(origin, fs, path, 0, 1, 0, 1) == 2


def start_slow_fetcher(origin, cache_dir, **settings):
    """A process that holds the claims on all of object "a", and will for a long time."""
    origin.set(stream_mbs=0.001)
    process = start_reader(origin.http("a"), "fs.cat_file(path)", **settings)
    wait_until(lambda: origin.stats()["gets"])
    origin.set(stream_mbs=0)
    assert list(cache_dir.glob("v1/drafts/b-*"))
    return process


def test_a_killed_fetchers_claims_and_space_are_taken_back(origin, cache_dir):
    origin.put("a", noise(3 * BLOCK))
    other = origin.put("b", noise(BLOCK, seed=1))
    with start_slow_fetcher(origin, cache_dir, **DISK_ONLY) as process:
        process.kill()
    fs, path = cached(origin.http("b"), **DISK_ONLY)
    assert fs.cat_file(path) == other
    assert not list(cache_dir.glob("v1/drafts/*"))
    assert fs.stats().disk_bytes < 2 * BLOCK


def test_a_frozen_fetcher_is_bypassed(origin, cache_dir, monkeypatch):
    monkeypatch.setattr("millpond.cache._disk._folder._FROZEN_SECONDS", 0.3)
    data = origin.put("a", noise(3 * BLOCK))
    with start_slow_fetcher(origin, cache_dir, **DISK_ONLY) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            fs, path = cached(origin.http("a"), **DISK_ONLY)
            assert fs.cat_file(path) == data
        finally:
            process.kill()


def test_a_slow_fetcher_is_waited_for(origin, monkeypatch):
    monkeypatch.setattr("millpond.cache._disk._folder._FROZEN_SECONDS", 2.5)
    data = origin.put("a", noise(BLOCK))
    origin.set(stream_mbs=BLOCK / 4e6)
    process = start_reader(origin.http("a"), "fs.cat_file(path)", **DISK_ONLY)
    wait_until(lambda: origin.stats()["gets"])
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    assert fs.cat_file(path) == data
    finish(process)
    assert origin.stats()["gets"] == 1


def test_a_process_frozen_in_the_ledger_is_bypassed(origin, monkeypatch):
    monkeypatch.setattr("millpond.cache._disk._ledger._PATIENCE_SECONDS", 0.2)
    data = origin.put("a", noise(3 * BLOCK))
    script = """
        fs.info(path)
        with fs._catalog.cache.tiers.disk.folder.ledger.transaction():
            print(flush=True)
            sys.stdin.read()
    """
    process = start_reader(origin.http("a"), script)
    process.stdout.readline()
    fs, path = cached(origin.http("a"), **DISK_ONLY)
    assert fs.cat_file(path) == data
    assert fs.stats().bypasses >= 3
    finish(process)


@pytest.mark.parametrize(("declared", "least", "most"), [(False, 0, 0), (True, 0.4, 0.5)])
def test_a_declared_loop_keeps_a_resident_share_where_lru_keeps_none(origin, declared, least, most):
    for name in "abcd":
        origin.put(name, noise(16 * BLOCK))
    store, folder = open_store(origin.http(), disk_bytes=room_for(32), **DISK_ONLY)
    blobs = [store.open(store.join(folder, name)) for name in "abcd"]
    if declared:
        store.declare_loop(blobs, window_bytes=2 * BLOCK)
    for _ in range(3):
        origin.reset()
        for blob in blobs:
            for start in range(0, blob.size, BLOCK):
                blob.read(start, start + 1)
    assert least <= 1 - origin.stats()["gets"] / 64 <= most


def test_other_data_costs_a_loop_its_own_size_and_no_more(origin):
    origin.put("loop", noise(64 * BLOCK))
    origin.put("other", noise(4 * BLOCK))
    store, folder = open_store(origin.http(), disk_bytes=room_for(32), **DISK_ONLY)
    loop, other = (store.open(store.join(folder, name)) for name in ("loop", "other"))
    store.declare_loop([loop], window_bytes=2 * BLOCK)
    for _ in range(4):
        other.read(0, other.size)
        origin.reset()
        for start in range(0, loop.size, BLOCK):
            loop.read(start, start + 1)
    assert 64 - origin.stats()["gets"] >= 32 - 2 - 4 - 2
