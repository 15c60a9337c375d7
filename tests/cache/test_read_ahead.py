"""The one read-ahead: what it asks for, and that the cache keeps it until it is read."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache._blocks import ReadAhead
from millpond.fs._access import open_store
from tests.support.caches import KIB, finish, noise, start_reader, wait_until

BLOCK = 128 * KIB


class Noting:
    """An object that notes what is asked of it."""

    def __init__(self, size, block_size):
        self.size, self.block_size, self.asked, self.cancels = size, block_size, [], 0

    def block_name(self, index):
        return f"{id(self)}-{index}"

    def prefetch(self, start, stop, *, progress=None):
        self.asked.append((start, stop))
        for _ in range(start, stop) if progress else ():
            progress(1)

    def cancel_prefetch(self):
        self.cancels += 1

    def blocks_of(self, ranges):
        return {at // self.block_size for start, stop in ranges for at in range(start, stop)}


def test_the_window_counts_distinct_blocks_and_neighbours_share_a_prefetch():
    blob = Noting(1000, 100)
    ahead = ReadAhead(([(blob, at, at + 5)] for at in itertools.count(0, 10)), 200)
    ahead.reach(0)
    assert blob.asked == [(0, 195)]
    ahead.reach(9)
    assert blob.asked == [(0, 195)]
    ahead.reach(10)
    assert blob.asked == [(0, 195), (200, 295)]


def test_a_wide_gap_is_not_fetched():
    blob = Noting(2**22, 2**22)
    ReadAhead([[(blob, 0, 1), (blob, 2**16, 2**16 + 1), (blob, 2**18, 2**19)]], 2**22).reach(0)
    assert blob.asked == [(0, 2**16 + 1), (2**18, 2**19)]


@pytest.mark.parametrize(("window", "asked"), [(0, []), (1, [(50, 100)]), (250, [(50, 200)])])
def test_a_step_larger_than_the_window_is_fetched_in_part(window, asked):
    blob = Noting(1000, 100)
    ReadAhead([[(blob, 50, 1000)]], window).reach(0)
    assert blob.asked == asked


def test_passed_steps_are_skipped_and_endless_empty_ones_are_not_drawn():
    blob = Noting(1000, 100)
    steps = itertools.chain(([(blob, at, at + 100)] for at in (0, 100, 200)), itertools.repeat([]))
    with ReadAhead(steps, 1000, max_steps=5) as ahead:
        ahead.reach(2)
    assert (blob.asked, blob.cancels) == ([(200, 300)], 1)


spans = st.tuples(st.integers(0, 95), st.integers(0, 40)).map(lambda it: (it[0], min(sum(it), 95)))


@given(st.lists(st.lists(spans, max_size=3), max_size=8), st.integers(0, 110), st.integers(1, 3))
def test_any_order_stays_in_its_window_and_reports_every_byte(steps, window, stride):
    blob, counts = Noting(95, 10), []
    ahead = ReadAhead(
        ([(blob, *it) for it in step] for step in steps), window, progress=counts.append
    )
    for step in range(0, len(steps) + stride, stride):
        blob.asked.clear()
        ahead.reach(step)
        asked = blob.blocks_of(blob.asked)
        assert asked <= blob.blocks_of(itertools.chain(*steps[step:]))
        assert len(asked) <= math.ceil(window / 10) + bool(window)
        if window >= 95 and not step:
            assert asked == blob.blocks_of(itertools.chain(*steps))
    assert sum(counts) == sum(stop - start for start, stop in itertools.chain(*steps))


def await_four_blocks(origin, **settings):
    origin.put("wanted", noise(4 * BLOCK))
    origin.put("other", noise(24 * BLOCK))
    store, folder = open_store(origin.http(), block_size=BLOCK, max_staleness="inf", **settings)
    wanted, other = (store.open(store.join(folder, name)) for name in ("wanted", "other"))
    counts = []
    ahead = ReadAhead([[(wanted, 0, wanted.size)]], wanted.size, progress=counts.append)
    ahead.reach(0)
    wait_until(lambda: sum(counts) == wanted.size)
    return wanted, other, ahead


def costs_a_fetch(origin, blob):
    origin.reset()
    blob.read(0, blob.size)
    return origin.stats()["gets"] > 0


ON_DISK = {"memory_bytes": 0, "disk_bytes": 10 * BLOCK}


@pytest.mark.parametrize("tier", [ON_DISK, {"memory_bytes": 9 * BLOCK, "disk_bytes": 0}])
@pytest.mark.parametrize("end", ["passed", "closed", "collected"])
def test_blocks_outlast_later_reads_until_their_reader_is_done_with_them(origin, tier, end):
    wanted, other, ahead = await_four_blocks(origin, **tier)

    def read_other():
        for start in range(0, other.size, BLOCK):
            other.read(start, start + 1)

    read_other()
    assert not costs_a_fetch(origin, wanted)
    if end == "collected":
        del ahead
    else:
        ahead.reach(1) if end == "passed" else ahead.close()
    read_other()
    assert costs_a_fetch(origin, wanted)


SCAN = f"for at in range(0, {24 * BLOCK}, {BLOCK}): fs.cat_file(path, at, at + 1)"


def test_another_process_evicts_awaited_blocks_last(origin):
    wanted, _, _ahead = await_four_blocks(origin, **ON_DISK)
    finish(start_reader(origin.http("other"), SCAN, block_size=BLOCK, **ON_DISK))
    assert not costs_a_fetch(origin, wanted)


def test_a_dead_readers_blocks_lose_their_protection(origin):
    origin.put("wanted", noise(4 * BLOCK))
    origin.put("other", noise(24 * BLOCK))
    script = """
        from millpond.cache._blocks import ReadAhead
        from millpond.cache._disk import _recency
        _recency.LEASE_SECONDS, blob = 0.05, fs._blob(path)
        ahead = ReadAhead([[(blob, 0, blob.size)]], blob.size)
        ahead.reach(0), blob.read(0, blob.size), os._exit(0)
    """
    finish(start_reader(origin.http("wanted"), script, block_size=BLOCK, **ON_DISK))
    finish(start_reader(origin.http("other"), SCAN, block_size=BLOCK, **ON_DISK))
    store, path = open_store(origin.http("wanted"), block_size=BLOCK, **ON_DISK)
    assert costs_a_fetch(origin, store.open(path))
