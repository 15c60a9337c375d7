"""A replay's predictions, against real reruns and against the textbook."""

import functools
import itertools
import math
import random
import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from millpond.cache import CacheConfig
from millpond.cache._disk import _eviction
from millpond.cache._disk._ledger import _SCHEMA, Transaction
from millpond.cache._records import is_fresh
from millpond.cache._tuning import _trace_format as form
from millpond.cache._tuning.analysis import read_trace
from millpond.cache._tuning.analysis._events import Questions
from millpond.cache._tuning.analysis._link import ASSUMED
from millpond.cache._tuning.analysis._optimum import best_possible
from millpond.cache._tuning.analysis._outcomes import Predictor
from millpond.cache._tuning.analysis._replay import Replay
from millpond.cache._tuning.analysis._staleness import replay_questions
from millpond.cache._tuning.analysis._steps import Layout, steps_of
from millpond.tensor_io import open_checkpoint, open_dataset
from tests.fuzz.documents import cache_files
from tests.support.caches import KIB, MIB, cached, noise
from tests.support.shards import tar_bytes
from tests.support.traces import write_trace

BLOCK = 64 * KIB


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "records").write_bytes(noise(8 * MIB))
    for part in range(4):
        tensors = {f"t{at}": np.full(2**17, part, np.float32) for at in range(4)}
        save_file(tensors, folder / f"{part}.safetensors")
        members = [(f"{part}-{at:03}.bin", noise(15_000, at)) for at in range(128)]
        (folder / f"{part}.tar").write_bytes(tar_bytes(members))
    return folder


def skewed(folder, options):
    fs, path = cached(folder / "records", **options)
    dice = random.Random(0)
    for _ in range(500):
        start = int(2048 ** dice.random()) * 1021 % 2048 * 4096
        fs.cat_file(path, start, start + 4096)


def scans(folder, options):
    fs, path = cached(folder / "records", **options)
    for _ in range(2):
        with fs.open(path) as file:
            while file.read(BLOCK):
                pass


def checkpoints(folder, options):
    for part in (0, 1, 0, 2, 3, 0, 1):
        with open_checkpoint(f"millpond::{folder}/{part}.safetensors", **options) as checkpoint:
            checkpoint.load()


def epochs(folder, options):
    loader = open_dataset(f"millpond::{folder}/*.tar", **options).loader(batch_size=8, shuffle=True)
    for _ in range(3):
        sum(1 for _ in loader)


@pytest.mark.parametrize("workload", [skewed, scans, checkpoints, epochs])
def test_a_prediction_is_within_three_points_of_a_real_rerun(workload, inputs, tmp_path):
    """The trace is made with another block size, and with room for everything."""
    workload(inputs, {"trace": tmp_path / "trace", "block_size": 4 * BLOCK, "memory_bytes": 0})
    config = CacheConfig(memory_bytes=0, concurrency=4)
    predictor = Predictor(read_trace(tmp_path / "trace"), config, ASSUMED, exact=False)
    for disk_bytes in (5 * MIB, 12 * MIB):
        options = {"cache_dir": tmp_path / str(disk_bytes), "disk_bytes": disk_bytes}
        options |= {"block_size": BLOCK, "memory_bytes": 0, "concurrency": 4}
        fs, _ = cached(inputs, **options)
        workload(inputs, options)
        real, predicted = fs.stats(), predictor.outcome(BLOCK, disk_bytes)
        assert predicted.bytes_fetched == pytest.approx(real.bytes_fetched, rel=0.03)
        if workload is not scans:  # whose reader races the fetches, and so decides what is a hit
            hit_rate = real.hits / (real.hits + real.misses)
            assert predicted.hit_rate == pytest.approx(hit_rate, abs=0.03)
        assert predicted.optimal_bytes_fetched <= real.bytes_fetched


def test_a_checkpoint_that_is_loaded_again_outlasts_one_that_was_fetched_since(inputs, tmp_path):
    options = {"cache_dir": tmp_path, "disk_bytes": 5 * MIB, "block_size": BLOCK}
    options |= {"memory_bytes": 0, "concurrency": 1}
    fs, _ = cached(inputs, **options)
    for part in (0, 1, 0, 2, 0):
        with open_checkpoint(f"millpond::{inputs}/{part}.safetensors", **options) as checkpoint:
            checkpoint.load()
    assert fs.stats().bytes_fetched == 3 * (inputs / "0.safetensors").stat().st_size


def test_a_short_range_in_a_small_cache_leaves_the_memory_tier_alone(inputs, tmp_path):
    """Otherwise it displaces what is there, and its blocks age in the order that they arrived."""
    options = {"cache_dir": tmp_path, "disk_bytes": 5 * MIB, "memory_bytes": 4 * BLOCK}
    fs, path = cached(inputs / "records", block_size=BLOCK, **options)
    first = fs.cat_file(path, 0, 100)
    assert fs.cat_file(path, MIB, 2 * MIB) == (inputs / "records").read_bytes()[MIB : 2 * MIB]
    before = fs.stats().memory_hits
    assert fs.cat_file(path, 0, 100) == first
    assert fs.stats().memory_hits == before + 1


def trace_of(folder, blocks, **options):
    blocks = np.asarray(blocks)
    size = (int(blocks.max()) + 1) * BLOCK
    return read_trace(write_trace(folder / "trace", [size], 0, blocks * BLOCK, 100, **options))


def predict(trace, disk_bytes, *, exact=False, memory_bytes=0):
    predictor = Predictor(trace, CacheConfig(memory_bytes=memory_bytes), ASSUMED, exact=exact)
    return predictor.outcome(BLOCK, disk_bytes), predictor.is_sampled


def test_the_caches_own_rule_decides_what_is_evicted(tmp_path, monkeypatch):
    trace = trace_of(tmp_path, list(range(64)) * 4)
    assert predict(trace, 2 * MIB)[0].hit_rate == 0  # a loop defeats LRU

    def evict_nothing(book, *, limit, **_):
        return limit - book.totals().bytes, 0, 0

    monkeypatch.setattr(_eviction, "make_room", evict_nothing)
    assert predict(trace, 2 * MIB)[0].hit_rate > 0.25


class BookWithoutTies(Transaction):
    """Rows that are put back together have one time, and SQLite may give them in any order."""

    def put(self, rows):
        super().put([it._replace(used_at=it.used_at + at / 1e4) for at, it in enumerate(rows)])


def test_the_book_in_memory_agrees_with_the_real_ledger(inputs, tmp_path):
    for workload in (skewed, epochs, checkpoints):
        workload(inputs, {"trace": tmp_path / "trace"})
    trace, connection = read_trace(tmp_path / "trace"), sqlite3.connect(":memory:")
    connection.executescript(_SCHEMA)
    config = CacheConfig(disk_bytes=4 * MIB, memory_bytes=0)
    steps = steps_of(trace, BLOCK)
    replay = functools.partial(Replay, trace, steps, config, ASSUMED, record_bytes=0)
    assert replay().run() == replay(book=BookWithoutTies(connection)).run()
    connection.close()


def test_each_process_has_a_memory_tier_of_its_own(tmp_path):
    for processes in (1, 3):
        trace = trace_of(tmp_path, np.repeat(list(range(8)) * 2, 3), processes=processes)
        assert predict(trace, 0, memory_bytes=MIB)[0].bytes_fetched == 8 * BLOCK * processes


@settings(max_examples=60)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=14), st.integers(0, 4))
def test_the_optimum_is_the_best_of_all_possible_choices(tmp_path, blocks, room):
    @functools.cache
    def fewest(at, held):
        if at == len(blocks):
            return 0
        now = held | {blocks[at]}
        choices = [now - {victim} for victim in now] if len(now) > room else [now]
        return (blocks[at] not in held) + min(fewest(at + 1, it) for it in choices)

    blocks = [it for at, it in enumerate(blocks) if blocks[at - 1 : at] != [it]]
    misses = fewest(0, frozenset())
    found = best_possible(steps_of(trace_of(tmp_path, blocks), BLOCK), room * BLOCK)
    assert found == (misses * BLOCK, misses)


@pytest.mark.parametrize("distinct", [500, 40_000], ids=["by time", "by block"])
def test_a_sample_predicts_what_the_whole_trace_does(tmp_path, distinct):
    dice = np.random.default_rng(0)
    ranks = (distinct ** dice.random(120_000)).astype(int)
    trace = trace_of(tmp_path, dice.permutation(distinct)[ranks])
    disk_bytes = distinct * BLOCK // 5
    (sampled, is_sampled), (exact, _) = (
        predict(trace, disk_bytes, exact=it) for it in (False, True)
    )
    assert is_sampled
    assert sampled.hit_rate == pytest.approx(exact.hit_rate, abs=0.01)
    assert sampled.optimal_hit_rate == pytest.approx(exact.optimal_hit_rate, abs=0.01)
    assert sampled.bytes_fetched == pytest.approx(exact.bytes_fetched, rel=0.03)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(0, 1)), max_size=20),
    st.sampled_from([0, 1, 10, 39, math.inf]),
)
def test_staleness_is_replayed_by_the_caches_own_rule(questions, limit):
    known, revalidations, outdated = {}, 0, 0
    for topic, now, version in (questions := sorted(questions, key=lambda it: it[1])):
        if topic in known and is_fresh(known[topic][0], now=now, max_staleness=limit):
            outdated += known[topic][1] != version
        else:
            revalidations += topic in known
            known[topic] = now, version
    columns = np.array(questions, float).reshape(-1, 3).T
    (found,) = replay_questions(Questions(*columns, np.zeros(len(questions))), [limit], ASSUMED)
    assert (found.revalidations, found.outdated_answers) == (revalidations, outdated)


@pytest.mark.parametrize(
    ("settings", "events"),
    [
        ({"block_size": 1}, [[1, form.READ, 2**30, 10, 0, 0, 1]]),
        ({}, [[2, form.LOOP, 0, 0, 0, 0, 1], [1, form.READ, 0, 10, 0, 1, 1]]),
    ],
    ids=["read-ahead in tiny blocks", "a loop over terabytes"],
)
def test_a_few_events_cannot_involve_countless_blocks(monkeypatch, settings, events):
    made, make = itertools.count(), Layout._make

    def counted(*arguments):
        assert next(made) < 500_000
        return make(*arguments)

    monkeypatch.setattr(Layout, "_make", counted)
    notes = [
        ["settings", cache_files.SETTINGS | {"disk_bytes": 2**40} | settings],
        ["object", "a", "s3://bucket/a", 10 * 2**40, None],
        ["loop", [1], [[2**20, 2**20]]],
    ]
    assert "block_size" in cache_files.tune(cache_files.trace_bytes(notes, events))
