"""select, map, filter, pack and mix, with any ranks and workers."""

import collections
import itertools
import json
import os
import pickle
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import DatasetChangedError, mix, open_dataset
from tests.support.shards import flat, number, numbers, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three datasets of different formats, each with samples numbered from 0."""
    root = tmp_path_factory.mktemp("sources")
    for format, lengths in {"jsonl.zst": [50, 40], "parquet": [30], "tar": [25, 0, 35]}.items():
        write_shards(root / format, format, lengths)
    return [open_dataset(root / name) for name in ("jsonl.zst", "parquet", "tar")]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.fixture(scope="module", params=["tar", "jsonl.zst", "parquet"])
def large(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_shards(folder, request.param, [70, 5, 45], sample_bytes=200_000)
    return open_dataset(folder)


@pytest.mark.parametrize(
    "chosen",
    [slice(60, None), slice(None, None, -7), [119, 3, 3, -50, 44], np.arange(2, 99, 9), []],
    ids=range(5),
)
def test_a_selection_is_a_dataset_of_those_samples_in_that_order(large, chosen):
    expected, data = np.arange(120)[chosen].tolist(), large.select(chosen)
    assert numbers(data) == numbers(data[n] for n in range(len(data))) == expected
    for shuffle in (True, False):
        batches = list(data.loader(4, shuffle=shuffle, collate=numbers))
        assert sorted(flat(batches)) == sorted(expected)
        assert [
            [expected[n] for n in it] for it in data.batch_sampler(4, shuffle=shuffle)
        ] == batches
        loader, resumed = (data.loader(4, shuffle=shuffle, collate=numbers) for _ in range(2))
        next(iter(loader), None)
        resumed.load_state_dict(saved(loader))
        assert list(resumed) == batches[1:]
    assert numbers(pickle.loads(pickle.dumps(data.select(slice(1, None, 2))))) == expected[1::2]


def test_a_selection_fetches_only_the_shards_that_it_needs(origin, tmp_path):
    total = write_shards(origin.bucket, "tar", [10] * 10, sample_bytes=10_000)
    url = origin.http("shard-{000..009}.tar")
    open_dataset(url, cache_dir=tmp_path).save_index(tmp_path / "index")
    origin.reset()
    held_out = open_dataset(url, index=tmp_path / "index").select(slice(-10, None))
    assert sorted(flat(held_out.loader(collate=numbers))) == list(range(90, 100))
    assert origin.stats()["bytes"] == total / 10


def test_a_selection_refuses_bad_indexes_and_another_selections_state(sources):
    with pytest.raises(IndexError, match="has 90"):
        sources[0].select(range(91))
    with pytest.raises(TypeError, match="mask"):
        sources[0].select(np.ones(90, bool))
    with pytest.raises(DatasetChangedError):
        sources[0].select([1]).loader().load_state_dict(saved(sources[0].select([2]).loader()))


def test_map_and_filter_are_pythons(sources):
    doubled = sources[0].map(number).map(lambda n: 2 * n)
    assert (len(doubled), doubled[7], list(doubled)) == (90, 14, list(range(0, 180, 2)))
    assert list(doubled.filter(lambda n: n % 3).map(str)) == [
        str(n) for n in range(0, 180, 2) if n % 3
    ]


def tokens_of(base):
    """Each sample becomes 0 to 12 tokens that no other sample has."""
    return lambda it: {"ids": [base + 100 * number(it) + at for at in range(number(it) % 13)]}


def test_packing_joins_the_lists_and_cuts_them_to_one_length(sources):
    data = sources[0].map(tokens_of(0))
    tokens = flat(sample["ids"] for sample in data)
    rows = [sample["ids"] for sample in data.pack("ids", length=7)]
    np.testing.assert_array_equal(
        rows, np.reshape(tokens[: len(tokens) // 7 * 7], (-1, 7)), strict=True
    )
    assert next(iter(data.pack("ids", length=7).loader(4)))["ids"].shape == (4, 7)
    for field, cause in (("pad", "not a flat list"), ("ids", "no field 'ids'.*'pad'")):
        with pytest.raises(ValueError, match=f"{cause}.*sample 0 of .*shard-000"):
            list(sources[0].pack(field, length=7))


def test_a_mix_holds_its_shares_in_every_stretch_and_ends_when_a_source_runs_out(sources):
    loader = mix(tagged(sources), weights=[3, 2, 1]).loader(collate=list)
    samples = flat(loader)
    assert len(set(samples)) == len(samples)
    assert collections.Counter(at for at, _ in samples) == {0: 46, 1: 30, 2: 15}
    for start in range(len(samples) - 12):
        assert collections.Counter(at for at, _ in samples[start : start + 12]) == {
            0: 6,
            1: 4,
            2: 2,
        }
    assert set(flat(loader)) != set(samples)
    assert {at for at, _ in mix(tagged(sources), weights=[0, 1, 0])} == {1}


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_bad_weights_are_refused(sources, weights):
    with pytest.raises(ValueError, match="give 2 numbers"):
        mix(sources[:2], weights=weights)


def noisy(sample, seed):
    return {"ids": sample["ids"][seed % 2 :]}


def everything(sources):
    first, second, third = (data.map(tokens_of(10**5 * at)) for at, data in enumerate(sources))
    kept = first.filter(lambda it: len(it["ids"]) != 5)
    mixed = mix([kept, mix([second, third.select(slice(5, None))], weights=[1, 2])])
    rows = mixed.map(noisy, with_seed=True).pack("ids", length=5)
    return rows.map(lambda it, seed: (*it["ids"].tolist(), seed), with_seed=True)


STAGES = st.lists(st.tuples(st.integers(1, 4), st.integers(2, 9), st.integers(0, 7)), max_size=3)


@pytest.mark.filterwarnings("ignore:the epoch's last")
@settings(max_examples=25)
@given(STAGES, st.integers(0, 3))
def test_a_pipeline_resumes_exactly_with_any_ranks_and_batch_size(sources, stages, seed):
    data, seen = everything(sources), []
    reference = data.loader(seed=seed, collate=list)
    state = saved(reference)
    for world_size, batch_size, steps in [*stages, (1, 32, None)]:
        ranks, states = [], []
        for rank in range(world_size):
            loader = data.loader(batch_size, rank=rank, world_size=world_size, collate=list)
            loader.load_state_dict(state)
            loader.set_epoch(0)
            ranks.append(list(itertools.islice(loader, steps)))
            states.append(saved(loader))
        seen += flat(flat(zip(*ranks, strict=True)))
        state = states[0]
        assert states == [state] * world_size
        if state["finished"]:
            break
    expected = flat(reference)
    assert seen == expected[: len(seen)] and len(expected) - len(seen) < 4 < len(seen)
    assert len(json.dumps(state)) < 3000


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [24, 25, 26, 27, 35])
def test_ranks_get_equal_batch_counts_whatever_a_filter_leaves(sources, length, drop_last):
    data, options = sources[0].filter(lambda it: number(it) < length), {"drop_last": drop_last}
    ranks = [
        list(data.loader(4, rank=at, world_size=3, collate=numbers, **options)) for at in range(3)
    ]
    seen = flat(flat(ranks))
    assert len({len(batches) for batches in ranks}) == 1 and all(flat(ranks))
    assert len(set(seen)) == len(seen) == (24 if drop_last else length)


def test_a_rank_transforms_only_its_own_samples_after_the_last_filter(sources):
    calls = []
    data = mix([each.filter(bool).map(calls.append) for each in sources])
    assert sum(data.loader(4, rank=1, world_size=3, collate=len)) == len(calls) == 30


def read_in_stages(data, stages, *, all_states=True, **options):
    """What the ranks get, as their number and the batch size change. All keep in step."""
    seen, states = [], [saved(data.loader(**options))]
    for world_size, batch_size, steps in stages:
        ranks, loaded, states = [], states if all_states else states[-1], []
        for rank in range(world_size):
            place = {"rank": rank, "world_size": world_size}
            loader = data.loader(batch_size, collate=list, **place, **options)
            loader.load_state_dict(loaded)
            loader.set_epoch(0)
            ranks.append(list(itertools.islice(loader, steps)))
            states.append(saved(loader))
        assert all(flat(ranks)) and len(json.dumps(states[0])) < 4000
        seen += flat(flat(zip(*ranks, strict=True)))
    return seen


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """Sources with several windows each."""
    root = tmp_path_factory.mktemp("chunked")
    for format in ("tar", "npy"):
        write_shards(root / format, format, [9, 14, 3] * 3, sample_bytes=40_000)
    return [open_dataset(root / name) for name in ("tar", "npy")]


def tagged(sources):
    return [data.map(lambda it, at=at: (at, number(it))) for at, data in enumerate(sources)]


@pytest.mark.filterwarnings("ignore:the epoch's last")
@settings(max_examples=25)
@given(STAGES, st.lists(st.integers(1, 5), min_size=3, max_size=3), st.booleans())
def test_a_mix_has_the_same_samples_however_the_ranks_change(
    sources, chunked, stages, weights, shuffle
):
    first, second, third = tagged([*chunked, sources[0].select(range(89, 20, -1))])
    data = mix([mix([first, second], weights=weights[:2]), third], weights=[3, weights[2]])
    seen = read_in_stages(data, [*stages, (1, 8, None)], shuffle=shuffle, all_states=False)
    assert sorted(seen) == sorted(flat(data.loader(shuffle=shuffle, collate=list)))


def test_a_mix_holds_its_shares_on_each_rank_and_resumes_exactly(sources):
    data = mix(tagged(sources), weights=[3, 1, 2])
    whole = read_in_stages(data, [(4, 6, None)])
    assert len(set(whole)) == 180
    assert read_in_stages(data, [(4, 6, 3), (4, 6, None)], all_states=False) == whole
    for rank in range(4):
        own = [at for at, _ in flat(data.loader(rank=rank, world_size=4, collate=list))]
        for start in range(len(own) - 12):
            assert np.abs(np.bincount(own[start : start + 12]) - [6, 2, 4]).max() <= 1


def test_a_damaged_record_keeps_its_place_in_a_divided_mix(sources, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id": {n or "?"}}}\n' for n in range(30)))
    data = mix(tagged([open_dataset(tmp_path, on_damage="skip"), sources[1]])).map(tuple)
    seen = read_in_stages(data, [(2, 4, 3), (3, 4, None)])
    assert len(seen) == len(set(seen)) == 59 and data.skipped == 1


@pytest.mark.parametrize("packs", [False, True])
def test_a_rank_fetches_and_decodes_only_its_share(origin, tmp_path, packs):
    total, sources, calls = 0, [], []
    for format in ("jsonl.zst", "tar"):
        total += write_shards(origin.bucket / format, format, [10] * 16, sample_bytes=20_000)
        open_dataset(origin.s3(format), cache_dir=tmp_path).save_index(tmp_path / format)
        sources.append(open_dataset(origin.s3(format), index=tmp_path / format))
    data = mix(sources).map(lambda it: calls.append(it) or {"ids": [number(it)] * 3})
    data, options = (data.pack("ids", length=4), {"epoch_samples": 240}) if packs else (data, {})
    origin.reset()
    assert sum(data.loader(4, rank=1, world_size=4, collate=len, **options)) == 80 - 20 * packs
    assert len(calls) == 80 and origin.stats()["bytes"] < 0.27 * total


@settings(max_examples=25)
@given(STAGES, st.booleans())
def test_with_a_stated_length_no_token_is_repeated_and_only_remainders_are_lost(
    sources, stages, all_states
):
    first, second = (data.map(tokens_of(10**5 * at)) for at, data in enumerate(sources[::2]))
    kept = mix([first.filter(lambda it: len(it["ids"]) != 5), second], weights=[3, 2])
    data = kept.pack("ids", length=2).map(lambda it: it["ids"].tolist())
    options = {"all_states": all_states, "epoch_samples": 200}
    tokens = flat(read_in_stages(data, [*stages, (1, 8, None)], **options))
    assert len(set(tokens)) == len(tokens) == 400
    counts = collections.Counter(token // 100 for token in tokens)
    cut = [sample for sample, count in counts.items() if count != sample % 1000 % 13]
    assert len(cut) <= sum(world_size for world_size, *_ in stages) + 1


@pytest.mark.parametrize("all_states", [False, True])
def test_with_a_stated_length_ranks_resume_exactly_and_lose_no_sample(sources, all_states):
    calls = []
    data = sources[0].map(number).filter(lambda n: calls.append(n) or n % 3)
    options = {"all_states": all_states, "epoch_samples": 45}
    whole = read_in_stages(data, [(3, 4, None)], **options)
    needed, calls[:] = len(calls), []
    assert read_in_stages(data, [(3, 4, 2), (3, 4, None)], **options) == whole
    assert (len(calls) == needed) == all_states  # a rank without its own state reads again
    options["epoch_samples"] = 60
    seen = read_in_stages(data, [(3, 4, 1), (2, 3, 2), (1, 5, None)], **options)
    assert sorted(seen) == [n for n in range(90) if n % 3]


def test_a_share_that_ends_too_early_is_an_error_that_says_how_to_go_on(sources):
    data, seen = sources[0].map(number).filter(lambda n: n < 60), []
    place = {"rank": 1, "world_size": 2, "shuffle": False, "collate": list}
    loader = data.loader(4, epoch_samples=60, **place)
    with pytest.raises(ValueError, match="after 15 of its 30 samples; set epoch_samples to 30"):
        for batch in loader:
            seen += batch
    (resumed := data.loader(4, epoch_samples=30, **place)).load_state_dict(saved(loader))
    assert seen + flat(resumed) == list(range(45, 60))
    with pytest.raises(ValueError, match="of a loader with epoch_samples"):
        data.loader().load_state_dict(saved(loader))
    with pytest.raises(ValueError, match="different steps"):
        resumed.load_state_dict([saved(loader), saved(resumed)])


def test_a_state_of_another_pipeline_is_refused(sources):
    pair = sources[:2]
    others = [mix(pair, weights=[2, 1]), mix(pair[::-1]), pair[0].pack("a", length=1), pair[0]]
    for other in others:
        with pytest.raises(ValueError, match="start the epoch anew"):
            other.loader().load_state_dict(saved(mix(pair).loader()))


def test_a_samples_seed_depends_on_the_epoch_and_on_nothing_of_the_setup(sources):
    data = sources[2].map(lambda it, seed: (number(it), seed), with_seed=True)
    loader = data.loader(7, collate=list)
    first, second = dict(flat(loader)), dict(flat(loader))
    assert len({*first.values(), *second.values()}) == 120
    halves = [
        data.loader(4, rank=rank, world_size=2, collate=list, workers=rank) for rank in range(2)
    ]
    assert dict(flat(flat(halves))) == first
    sampler = data.batch_sampler()
    sampler.set_epoch(1)
    assert dict(flat(map(data.__getitems__, sampler))) == second


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "finish", [lambda data: data, lambda data: data.filter(bool)], ids=["dataset", "pipeline"]
)
def test_a_transforms_error_names_the_sample_and_can_be_skipped(sources, finish, workers, caplog):
    def fussy(sample):
        return 1 / (number(sample) - 31) and sample

    tars, seen = open_dataset(sources[2].shards), []
    with pytest.raises(ZeroDivisionError, match=r"'0000031' of .*shard-002\.tar"):
        for batch in finish(tars.map(fussy)).loader(
            5, shuffle=False, workers=workers, collate=numbers
        ):
            seen += batch
    assert seen == list(range(30))
    data = finish(tars.map(fussy, on_error="skip"))
    assert sorted(flat(data.loader(workers=workers, collate=numbers))) == [
        *range(31),
        *range(32, 60),
    ]
    assert data.skipped == 1 and "ZeroDivisionError" in caplog.text


def test_a_transforms_stop_iteration_is_not_the_end_of_the_epoch(sources):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(sources[0].map(lambda _: next(iter(()))).loader())


def test_workers_share_the_transforms_and_do_not_change_the_order(sources):
    for data in (sources[0].map(number), everything(sources)):
        loader, resumed = (data.loader(6, collate=list, workers=count) for count in (3, 0))
        head = list(itertools.islice(loader, 4))
        resumed.load_state_dict(saved(loader))
        expected = list(data.loader(6, collate=list))
        assert head + list(resumed) == expected == list(data.loader(6, collate=list, workers=2))
    pids = set(flat(sources[0].map(lambda _: os.getpid()).loader(6, collate=list, workers=3)))
    assert len(pids - {os.getpid()}) == 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_worker_that_dies_is_an_error_after_which_the_epoch_goes_on(sources, tmp_path):
    def die_once(sample):
        if number(sample) == 40 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number(sample)

    loader, seen = sources[0].map(die_once).loader(8, workers=2, collate=list), []
    with pytest.raises(OSError, match="worker has died"):
        for batch in loader:
            seen += batch
    assert sorted(seen + flat(loader)) == list(range(90))
