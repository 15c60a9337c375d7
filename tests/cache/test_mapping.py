"""Zero-copy views of cached blocks."""

import gc
import shutil
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache._disk import _space
from millpond.cache._disk._folder import Folder
from millpond.fs._access import open_store
from tests.support.caches import KIB, allocated_bytes, block_files, cached, flip_byte, noise

BLOCK = 128 * KIB
DATA = noise(6 * BLOCK + 12345)


def open_blob(origin, **settings):
    origin.put("a", DATA)
    store, path = open_store(origin.http("a"), **{"block_size": BLOCK, **settings})
    return store.open(path)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"block_size": 100_001},
        {"block_size": 12 * KIB},
        {"disk_bytes": 0},
        {"disk_bytes": 3 * BLOCK, "memory_bytes": 0},
        {"disk_bytes": 0, "memory_bytes": 0},
    ],
    ids=str,
)
def test_any_range_maps_to_its_bytes(origin, settings):
    blob = open_blob(origin, **settings)

    @given(st.integers(0, len(DATA) + 9), st.integers(0, len(DATA) + 9), st.booleans())
    def check(start, stop, writable):
        view = blob.map(start, stop, writable=writable)
        assert view.tobytes() == DATA[start:stop]
        assert view.readonly != writable

    check()


def test_a_mapping_pins_its_blocks_until_it_dies(origin, cache_dir):
    settings = {"block_size": BLOCK, "disk_bytes": 5 * BLOCK, "memory_bytes": 0}
    array = np.frombuffer(open_blob(origin, **settings).map(0, 2 * BLOCK), np.uint8)
    pinned = block_files(cache_dir)
    origin.put("b", noise(8 * BLOCK, seed=1))
    fs, path = cached(origin.http("b"), **settings)
    fs.cat_file(path)
    assert [file.exists() for file in pinned] == [True, True]
    assert allocated_bytes(cache_dir) <= 5 * BLOCK

    del array
    gc.collect()
    fs.cat_file(path)
    assert [file.exists() for file in pinned] == [False, False]


@pytest.mark.parametrize(("many", "goes_on"), [(100, True), (2, False)])
def test_only_a_search_past_many_pinned_blocks_pauses_eviction(
    origin, cache_dir, monkeypatch, many, goes_on
):
    settings = {"block_size": BLOCK, "disk_bytes": 4 * BLOCK, "memory_bytes": 0}
    view = open_blob(origin, **settings).map(0, 3 * BLOCK)
    pinned = block_files(cache_dir)
    origin.put("b", noise(BLOCK, seed=1))
    fs, path = cached(origin.http("b"), **settings)
    monkeypatch.setattr(_space, "_MANY_IN_USE", many)
    with monkeypatch.context() as patch:  # a search that takes an hour, as on a very busy machine
        remove, hours = Folder.remove, []
        monkeypatch.setattr(_space, "monotonic", lambda: time.monotonic() + 3600 * len(hours))
        patch.setattr(Folder, "remove", lambda *it, **how: hours.append(1) or remove(*it, **how))
        fs.cat_file(path)
    assert len(pinned) == 3 and block_files(cache_dir) == pinned

    del view
    gc.collect()
    fs.cat_file(path)
    assert (block_files(cache_dir) != pinned) == goes_on


def test_a_view_outlives_the_folder(origin, cache_dir):
    view = open_blob(origin).map(3, len(DATA))
    shutil.rmtree(cache_dir)
    assert view.tobytes() == DATA[3:]


def test_writes_to_a_writable_view_reach_nobody_else(origin):
    blob = open_blob(origin, memory_bytes=0)
    shared, private = blob.map(0, len(DATA)), blob.map(0, len(DATA), writable=True)
    private[:] = bytes(len(DATA))
    assert not any(private.tobytes())
    assert shared.tobytes() == blob.read(0, len(DATA)) == DATA
    assert origin.stats()["bytes"] == len(DATA)


def test_a_damaged_block_is_repaired_before_it_is_mapped(origin, cache_dir):
    blob = open_blob(origin, memory_bytes=0)
    blob.read(0, len(DATA))
    flip_byte(block_files(cache_dir)[2], 77)
    origin.reset()
    assert blob.map(0, len(DATA)).tobytes() == DATA
    assert origin.stats()["bytes"] == BLOCK


def test_past_the_budget_of_mappings_views_are_copies(origin, cache_dir, monkeypatch):
    monkeypatch.setattr("millpond.cache._base._pages._map_budget", lambda: 0)
    view = open_blob(origin).map(0, len(DATA))
    flip_byte(block_files(cache_dir)[0], 0)
    assert view.tobytes() == DATA
