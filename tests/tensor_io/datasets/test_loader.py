import hashlib
import json
import time

import numpy as np
import pytest

from millpond.tensor_io import collate_samples, open_dataset
from tests.support.shards import flat, numbers, write_shards


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    """Twelve shards of 100 samples, 2 MB each."""
    folder = tmp_path_factory.mktemp("tars")
    write_shards(folder, "tar", [100] * 12, sample_bytes=18_000)
    return folder


def epoch(data, **options):
    return flat(data.loader(collate=numbers, **options))


def test_the_seed_and_the_epoch_decide_the_order(tars):
    data = open_dataset(tars)
    loader = data.loader(seed=1, collate=numbers)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(1200))
    assert first == epoch(open_dataset(tars), seed=1, batch_size=7)
    assert len({tuple(each) for each in (first, second, epoch(data), epoch(data, seed=2))}) == 4
    assert loader.epoch == 2
    loader.set_epoch(1)
    assert flat(loader) == second


def test_leaving_an_epoch_early_starts_the_next_one_whole(tars):
    loader, other = (open_dataset(tars).loader(collate=numbers) for _ in range(2))
    next(iter(loader))
    other.set_epoch(1)
    assert flat(loader) == flat(other)


def test_batches_mix_shards_and_positions(tars):
    batches = list(open_dataset(tars).loader(collate=numbers))
    assert min(len({n // 100 for n in batch}) for batch in batches[:-1]) >= 3
    order = np.array(flat(batches))
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.02
    assert abs(np.corrcoef(np.arange(1200), order % 100)[0, 1]) < 0.1


def test_shuffle_bytes_widens_the_mix(tars):
    batches = open_dataset(tars).loader(100, shuffle_bytes="1GB", collate=numbers)
    assert len({n // 100 for n in next(iter(batches))}) == 12


def test_one_large_file_is_not_read_from_front_to_back(tmp_path):
    np.arange(2**23).tofile(tmp_path / "a.bin")
    loader = open_dataset(tmp_path, dtype="int64", window=2**10).loader(256)
    eighths = [set(next(iter(loader))["data"][:, 0] >> 20) for _ in range(12)]
    assert min(map(len, eighths)) >= 3
    assert len(set.union(*eighths)) >= 7


def test_a_window_of_very_many_samples_is_a_fair_permutation(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(70_001))
    order = np.concatenate([batch["data"] for batch in open_dataset(tmp_path).loader(4096)])
    np.testing.assert_array_equal(np.sort(order), np.arange(70_001))
    for other in (np.arange(70_001), np.roll(order, 1)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("format", "lengths", "sample_bytes", "world_size", "digest"),
    [
        ("tar", [60, 130, 10, 90, 50], 100_000, 1, "bdca41f81c2c"),
        ("tfrecord.gz", [100, 60], 100_000, 2, "1c4a78184f84"),
        ("jsonl", [400], 100_000, 1, "98b54c635730"),
        ("npy", [150_000], 0, 3, "629636e87d08"),
    ],
)
def test_the_order_that_saved_states_refer_to_never_changes(
    tmp_path, format, lengths, sample_bytes, world_size, digest
):
    write_shards(tmp_path, format, lengths, sample_bytes)
    sampler = open_dataset(tmp_path).batch_sampler(1000, seed=5, world_size=world_size)
    sampler.set_epoch(3)
    assert hashlib.sha256(json.dumps(flat(sampler)).encode()).hexdigest()[:12] == digest


def test_without_shuffling_the_order_is_the_stored_one(tars):
    assert epoch(open_dataset(tars), shuffle=False) == list(range(1200))


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [500, 500, 200]), (True, [500, 500])])
def test_the_last_batch_is_short_or_dropped(tars, drop_last, sizes):
    loader = open_dataset(tars).loader(500, drop_last=drop_last, collate=len)
    assert list(loader) == sizes
    assert len(loader) == len(sizes)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "world_size"), [(24, 3), (25, 3), (26, 3), (9, 2), (5, 4)])
def test_ranks_get_disjoint_samples_and_equal_batch_counts(tmp_path, length, world_size, drop_last):
    write_shards(tmp_path, "tar", [length - 2, 2])
    options = {"batch_size": 4, "world_size": world_size, "drop_last": drop_last}
    data = open_dataset(tmp_path)
    loaders = [data.loader(rank=rank, collate=numbers, **options) for rank in range(world_size)]
    ranks = [list(loader) for loader in loaders]
    seen = flat(flat(ranks))
    assert {len(batches) for batches in ranks} == {len(loaders[0])}
    assert len(set(seen)) == len(seen)
    assert len(seen) == (length - length % (4 * world_size) if drop_last else length)
    assert {len(batch) for batch in flat(ranks)} <= ({4} if drop_last else {1, 2, 3, 4})


def test_samples_that_cannot_go_round_the_ranks_are_announced(tmp_path):
    write_shards(tmp_path, "jsonl", [8])
    with pytest.warns(UserWarning, match="last 2 samples are left out"):
        assert len(list(open_dataset(tmp_path).loader(1, rank=2, world_size=3))) == 2


@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 3}, {"shuffle": False}])
def test_the_batch_sampler_has_the_loaders_order(tars, options):
    data = open_dataset(tars)
    loader, sampler = data.loader(collate=numbers, **options), data.batch_sampler(**options)
    for _ in range(2):
        assert list(sampler) == list(loader)


def test_numbers_of_one_shape_stack_and_the_rest_are_lists():
    batch = collate_samples(
        [
            {"n": 1, "row": np.float32([1]), "ids": [1, 2], "ragged": [1], "text": "a", "some": 1},
            {"n": 2, "row": np.float32([2]), "ids": [3, 4], "ragged": [1, 2], "text": "b"},
        ]
    )
    np.testing.assert_array_equal(batch.pop("n"), np.array([1, 2]), strict=True)
    np.testing.assert_array_equal(batch.pop("row"), np.float32([[1], [2]]), strict=True)
    np.testing.assert_array_equal(batch.pop("ids"), np.array([[1, 2], [3, 4]]), strict=True)
    assert batch == {"ragged": [[1], [1, 2]], "text": ["a", "b"], "some": [1, None]}


@pytest.mark.parametrize(
    "values", [[2**63, -1], [2**70, 1], [b"a", b"b"], [1, "1"], [np.zeros(1), np.zeros(2)]]
)
def test_stacking_never_alters_a_value(values):
    assert type(collate_samples([{"x": value} for value in values])["x"]) is list


def test_a_transform_may_return_a_tuple(tars):
    data = open_dataset(tars, transform=lambda sample: (int(sample["id"]), sample["__key__"]))
    ids, keys = next(iter(data.loader(2, shuffle=False)))
    assert (ids.tolist(), keys) == ([0, 1], ["0000000", "0000001"])


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"rank": 1}, {"world_size": 0}, {"seed": -1}, {"shuffle_bytes": "lots"}],
)
def test_bad_arguments_are_named(tars, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        open_dataset(tars).loader(**options)


def test_an_abandoned_epoch_stops_fetching(origin):
    total = write_shards(origin.bucket, "tar", [10] * 64, sample_bytes=20_000)
    origin.set(latency_ms=20)
    next(iter(open_dataset(origin.http("shard-{000..063}.tar"), concurrency=2).loader(4)))
    time.sleep(1)
    assert origin.stats()["bytes"] < total / 2
