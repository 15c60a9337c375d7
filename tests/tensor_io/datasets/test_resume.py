import itertools
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DatasetChangedError, open_dataset
from tests.support.shards import FORMATS, MORE_FORMATS, flat, numbers, shard_bytes, write_shards


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def restored(data, state, **options):
    loader = data.loader(collate=numbers, **options)
    loader.load_state_dict(state)
    return loader


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    """Uneven shards of up to three chunks, with 503 samples in all."""
    folder = tmp_path_factory.mktemp("tars")
    write_shards(folder, "tar", [120, 3, 100, 0, 90, 70, 120], sample_bytes=80_000)
    return folder


@pytest.mark.parametrize(
    ("format", "shuffle"),
    [*itertools.product(FORMATS, [True, False]), *itertools.product(MORE_FORMATS, [True])],
)
def test_a_state_from_any_batch_gives_the_rest_of_the_run(tmp_path, format, shuffle):
    write_shards(tmp_path, format, [45, 45, 30, 45], sample_bytes=200_000)
    loader = open_dataset(tmp_path).loader(30, shuffle=shuffle, seed=3, collate=numbers)
    states, batches = [saved(loader)], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader))
    for done, state in enumerate(states):
        resumed = restored(open_dataset(tmp_path), state, batch_size=30)
        assert list(resumed) == batches[done:]
    assert list(resumed) == list(loader)


def test_a_state_taken_between_epochs_starts_the_next(tars):
    data = open_dataset(tars)
    loader = data.loader(collate=numbers)
    list(loader)
    resumed = restored(data, saved(loader))
    assert resumed.epoch == 1
    assert list(resumed) == list(loader)


def test_setting_the_saved_epoch_keeps_the_place_and_another_drops_it(tars):
    data = open_dataset(tars)
    loader = data.loader(collate=numbers)
    loader.set_epoch(4)
    batches = iter(loader)
    next(batches)
    same, other = restored(data, saved(loader)), restored(data, saved(loader))
    same.set_epoch(4)
    other.set_epoch(5)
    assert saved(same) == saved(loader)
    assert list(same) == list(batches)
    assert list(other) == list(loader)


def test_a_batch_whose_transform_failed_is_not_counted_as_read(tars):
    calls = itertools.count()
    failing = open_dataset(tars, transform=lambda sample: 1 / (next(calls) - 40)).loader()
    with pytest.raises(ZeroDivisionError):
        list(failing)
    data = open_dataset(tars)
    assert list(restored(data, saved(failing))) == list(data.loader(collate=numbers))[1:]


def test_one_ranks_state_resumes_them_all_exactly(tars):
    data = open_dataset(tars)
    loaders = [data.loader(8, rank=rank, world_size=3, collate=numbers) for rank in range(3)]
    runs = [iter(loader) for loader in loaders]
    for run in runs * 9:
        next(run)
    state = saved(loaders[0])
    assert saved(loaders[2]) == state
    for rank, run in enumerate(runs):
        assert list(restored(data, state, batch_size=8, rank=rank, world_size=3)) == list(run)


STAGES = st.lists(st.tuples(st.integers(1, 5), st.integers(2, 40), st.integers(0, 12)), max_size=4)


@pytest.mark.filterwarnings("ignore:the epoch's last")
@settings(max_examples=120)
@given(STAGES, st.integers(0, 3), st.booleans())
def test_ranks_and_batch_size_may_change_any_number_of_times(tars, stages, seed, shuffle):
    data, seen = open_indexed(tars), []
    state = data.loader(seed=seed, shuffle=shuffle).state_dict()
    for world_size, batch_size, steps in [*stages, (1, 32, None)]:
        counts = set()
        for rank in range(world_size):
            sampler = data.batch_sampler(batch_size, rank=rank, world_size=world_size)
            sampler.load_state_dict(state)
            sampler.set_epoch(0)
            batches = list(itertools.islice(sampler, steps))
            counts.add(len(batches))
            seen += flat(batches)
        assert len(counts) == 1
        state = saved(sampler)
    assert sorted(seen) == list(range(503))


def open_indexed(folder, opened={}):  # noqa: B006 - scanning once keeps the property test quick
    return opened.get(folder) or opened.setdefault(folder, open_dataset(folder))


@pytest.mark.parametrize("format", ["tar", "tfrecord.gz", "jsonl", "parquet", "npy"])
def test_loaders_hand_over_from_one_rank_to_three_to_two(tmp_path, format):
    write_shards(tmp_path, format, [45, 45, 30, 45], sample_bytes=200_000)
    data, seen = open_dataset(tmp_path), []
    state = data.loader().state_dict()
    for world_size, steps in [(1, 3), (3, 2), (2, None)]:
        for rank in range(world_size):
            loader = restored(data, state, batch_size=7, rank=rank, world_size=world_size)
            seen += flat(itertools.islice(loader, steps))
        state = saved(loader)
    assert sorted(seen) == list(range(165))


def test_loader_and_sampler_take_each_others_states(tars):
    data = open_dataset(tars)
    expected, loader, sampler = list(data.batch_sampler()), data.loader(), data.batch_sampler()
    list(itertools.islice(loader, 4))
    sampler.load_state_dict(saved(loader))
    assert list(itertools.islice(sampler, 5)) == expected[4:9]
    assert list(restored(data, saved(sampler))) == expected[9:]


@pytest.fixture
def crowd(tmp_path):
    """Three hundred shards, and a state saved from them."""
    write_shards(tmp_path / "data", "jsonl", [2] * 300)
    loader = open_dataset(tmp_path / "data").loader()
    next(iter(loader))
    return tmp_path / "data", saved(loader)


def test_the_state_is_small_however_many_shards_there_are(crowd):
    assert len(json.dumps(crowd[1])) < 1000


@pytest.mark.parametrize("change", ["rewritten", "added", "removed"])
def test_a_changed_dataset_is_an_error_naming_the_shard(crowd, change):
    folder, state = crowd
    name = "shard-1234.jsonl" if change == "added" else "shard-123.jsonl"
    if change == "removed":
        (folder / name).unlink()
    else:
        (folder / ".draft").write_bytes(shard_bytes("jsonl", [247, 246], 8))
        (folder / ".draft").replace(folder / name)
    with pytest.raises(DatasetChangedError, match=name) as error:
        restored(open_dataset(folder), state)
    assert str(error.value).count("shard-") == 1


def test_shards_in_another_order_are_another_dataset(crowd):
    folder, state = crowd
    with pytest.raises(DatasetChangedError, match="another order"):
        restored(open_dataset(folder / "shard-{299..000}.jsonl"), state)


def test_a_copy_of_the_dataset_is_accepted_on_request(crowd, tmp_path):
    folder, state = crowd
    loader = open_dataset(shutil.copytree(folder, tmp_path / "copy")).loader(collate=numbers)
    with pytest.raises(DatasetChangedError, match="check_versions=False"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, check_versions=False)
    assert list(loader) == list(restored(open_dataset(folder), state))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"version": 2}, "upgrade millpond"),
        ({"format": "other"}, "not a millpond loader's state"),
        ({"epoch": "1"}, "damaged"),
        ({"stages": [[0, 1, 1]]}, "damaged"),
        ({"dataset": {}}, "damaged"),
        ({"stages": [[10**9, 1, 1]]}, "ranks"),
        ({"stages": [[2, 5, 900]]}, "keep in step"),
        ({"stages": [[2, 252, 252]]}, "past the end"),
        ({"stages": [[1, 500, 500], [3, 2, 2]]}, "past the end"),
        ({"stages": [[2, 1, 1]], "place": [0, 1, []]}, "single rank"),
        ({"stages": [[1, 1, 1]], "place": [0, 1, [[7, 1, 0]]]}, "no chunk"),
        ({"stages": [[1, 1, 1]], "place": [0, 1, [[0, 1, 2**40]]]}, "no chunk"),
        ({"stages": [[1, 1, 1]], "place": [99, 0, []]}, "past the end"),
        ({"stages": [[1, 1, 1]], "place": [0, 10**30, []]}, "past the end"),
    ],
)
def test_a_state_that_is_not_ours_is_refused(tars, edit, cause):
    loader = open_dataset(tars).loader()
    with pytest.raises(ValueError, match=cause):
        loader.load_state_dict(loader.state_dict() | edit)
        list(loader)
