"""What the store has to send, taken from its own counters."""

import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest

from millpond.tensor_io import RandomAccessWarning, open_dataset
from tests.support.shards import flat, number, numbers, write_shards
from tests.support.store import serve

SMALL_BLOCKS = {"block_size": "256KiB", "memory_bytes": 0}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """A store with two sets of 1,280 samples: 32 small shards, and 4 of many chunks each."""
    with serve(tmp_path_factory.mktemp("shelf")) as store:
        store.sizes = {
            "small": write_shards(store.bucket / "small", "tar", [40] * 32, sample_bytes=20_000),
            "large": write_shards(store.bucket / "large", "tar", [320] * 4, sample_bytes=130_000),
        }
        yield store


def url(store, name):
    return store.http(f"{name}/shard-{{000..{31 if name == 'small' else 3:03}}}.tar")


def test_the_first_batch_does_not_wait_for_the_whole_dataset(origin):
    """In a store of its own, since the fetches that it abandons would count in the next test."""
    total = write_shards(origin.bucket / "small", "tar", [40] * 32, sample_bytes=20_000)
    loader = open_dataset(url(origin, "small")).loader()
    assert origin.stats()["bytes"] == 0
    with pytest.raises(TypeError, match="not known until"):
        len(loader)
    next(iter(loader))
    assert origin.stats()["bytes"] < total / 2


@pytest.mark.parametrize("name", ["small", "large"])
def test_an_epoch_fetches_each_block_once_and_leaves_an_index(shelf, name):
    shelf.reset()
    cold = list(open_dataset(url(shelf, name)).loader(collate=numbers))
    assert shelf.reset()["bytes"] == shelf.sizes[name]
    data = open_dataset(url(shelf, name))
    assert len(data.loader()) == 40
    assert list(data.loader(collate=numbers)) == cold
    assert shelf.requests() == 0


@pytest.mark.parametrize(
    "settings", [SMALL_BLOCKS, {"block_size": "5MB"}, {"disk_bytes": 0}, {"block_size": 0}]
)
def test_no_cache_setting_changes_the_order_or_the_state(shelf, tmp_path, settings):
    def start(**settings):
        loader = open_dataset(url(shelf, "large"), **settings).loader(collate=numbers)
        return list(itertools.islice(loader, 6)), loader.state_dict()

    assert start(cache_dir=tmp_path, **settings) == start()


@pytest.mark.parametrize(("name", "floor"), [("small", 0.35), ("large", 0.39)])
def test_with_data_twice_the_cache_later_epochs_get_nearly_half_from_it(shelf, name, floor):
    total = shelf.sizes[name]
    data = open_dataset(url(shelf, name), disk_bytes=total // 2, **SMALL_BLOCKS)
    loader, shares = data.loader(collate=numbers), []
    for _ in range(3):
        shelf.reset()
        assert sorted(flat(loader)) == list(range(1280))
        shares.append(1 - shelf.stats()["bytes"] / total)
    assert shares[0] > -0.05
    assert min(shares[1:]) > floor


@pytest.mark.parametrize(("epoch_aware", "low", "high"), [(False, -0.1, 0.05), (True, 0.35, 0.5)])
def test_a_repeated_scan_gets_hits_only_when_epoch_aware(shelf, epoch_aware, low, high):
    total = shelf.sizes["small"]
    data = open_dataset(url(shelf, "small"), disk_bytes=total // 2, **SMALL_BLOCKS)
    loader = data.loader(shuffle=False, collate=len, epoch_aware=epoch_aware)
    for _ in range(2):
        shelf.reset()
        assert sum(loader) == 1280
    assert low < 1 - shelf.stats()["bytes"] / total < high


RESUME = """
import json, sys
from millpond.tensor_io import open_dataset
loader = open_dataset(sys.argv[1], cache_dir=sys.argv[2], block_size="256KiB").loader()
loader.load_state_dict(json.load(sys.stdin))
print(json.dumps([[int(id) for id in batch["id"]] for batch in list(loader)]))
"""


@pytest.mark.parametrize("name", ["small", "large"])
def test_a_new_process_with_an_empty_cache_resumes_without_what_was_consumed(shelf, tmp_path, name):
    loader = open_dataset(url(shelf, name)).loader(collate=numbers)
    batches = iter(loader)
    list(itertools.islice(batches, 31))
    state, rest = json.dumps(loader.state_dict()), list(batches)
    shelf.reset()
    command = [sys.executable, "-c", RESUME, url(shelf, name), tmp_path]
    assert json.loads(subprocess.check_output(command, input=state, text=True)) == rest
    assert shelf.stats()["bytes"] < shelf.sizes[name] * (9 / 40 + 1 / 8)  # the rest, and a window


@pytest.mark.parametrize("name", ["small", "large"])
def test_ranks_on_separate_hosts_fetch_about_one_copy_between_them(shelf, tmp_path, name):
    open_dataset(url(shelf, name)).save_index(tmp_path / "index")
    shelf.reset()
    seen = []
    for rank in range(3):
        data = open_dataset(
            url(shelf, name), index=tmp_path / "index", cache_dir=tmp_path / f"{rank}"
        )
        seen += flat(data.loader(rank=rank, world_size=3, collate=numbers))
    assert sorted(seen) == list(range(1280))
    assert shelf.stats()["bytes"] < 1.11 * shelf.sizes[name]


def test_a_random_sampler_over_more_than_the_cache_holds_draws_one_warning(shelf):
    data = open_dataset(url(shelf, "small"), disk_bytes="8MB", **SMALL_BLOCKS)
    with pytest.warns(RandomAccessWarning, match="batch_sampler") as caught:
        for index in np.random.default_rng(0).permutation(1280)[:260]:
            assert number(data[index]) == index
    assert len(caught) == 1


def test_reads_that_are_kind_to_the_cache_draw_no_warning(shelf, tmp_path):
    tight = open_dataset(url(shelf, "small"), disk_bytes="8MB", **SMALL_BLOCKS)
    roomy = open_dataset(url(shelf, "small"), cache_dir=tmp_path, **SMALL_BLOCKS)
    with warnings.catch_warnings(action="error", category=RandomAccessWarning):
        for index in range(260):
            tight[index], roomy[index * 97 % 1280]
        for batch in itertools.islice(tight.batch_sampler(), 9):
            assert numbers(tight.__getitems__(batch)) == batch


def test_loose_files_cost_a_request_each_and_keep_the_version_that_was_opened(origin):
    for n in range(600):
        origin.put(f"pets/{n:03}.jpg", b"\xff%d" % n)
    data = open_dataset(origin.s3("pets"), format="files")
    origin.put("pets/599.jpg", b"\xffnew")
    origin.reset()
    seen = []
    with pytest.raises(OSError, match="599"):
        for batch in data.loader(1, shuffle=False):
            seen += batch["data"]
    assert seen == [b"\xff%d" % n for n in range(len(seen))] and len(seen) > 500
    assert origin.stats()["gets"] < 610 and origin.stats()["heads"] < 3
