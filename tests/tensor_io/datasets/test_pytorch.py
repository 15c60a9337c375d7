import itertools
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from millpond.tensor_io import open_dataset
from tests.support.servers import free_ports
from tests.support.shards import flat, number, numbers, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def data_loader(data, sampler, workers, **options):
    from torch.utils.data import DataLoader

    options.setdefault("collate_fn", numbers)
    return DataLoader(data, batch_sampler=sampler, num_workers=workers, **options)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_started_after_first_use_deliver_every_sample_once(origin, method):
    total = write_shards(origin.bucket, "npy", [20] * 16, sample_bytes=50_000)
    origin.set(latency_ms=50)
    data = open_dataset(origin.s3("*.npy"), block_size="64KiB")
    in_parent = iter(data.loader(4))
    next(in_parent)  # its prefetches are still running when the workers start
    context = multiprocessing.get_context(method)
    batches = list(data_loader(data, data.batch_sampler(), 2, multiprocessing_context=context))
    assert batches == list(data.batch_sampler())
    assert sorted(flat(batches)) == list(range(320))
    assert len(list(in_parent)) == 79
    assert origin.stats()["bytes"] < 1.1 * total


class Wrapped:
    """A user's own dataset around ours."""

    def __init__(self, data):
        self.data = data

    def __getitem__(self, index):
        return self.data[index]


@pytest.mark.filterwarnings("ignore::millpond.tensor_io.RandomAccessWarning")
@pytest.mark.parametrize("wrap", [lambda data: data, Wrapped], ids=["plain", "wrapped"])
def test_workers_keep_the_locality_when_the_data_is_twice_the_cache(origin, tmp_path, wrap):
    total = write_shards(origin.bucket, "tar", [20] * 64, sample_bytes=20_000)
    url = origin.http("shard-{000..063}.tar")
    open_dataset(url, cache_dir=tmp_path).save_index(tmp_path / "index")
    settings = {"disk_bytes": total // 2, "memory_bytes": 0, "block_size": "64KiB"}
    data = open_dataset(url, index=tmp_path / "index", **settings)
    batches, sent = data_loader(wrap(data), data.batch_sampler(8), 2), []
    for _ in range(2):
        origin.reset()
        assert sorted(flat(batches)) == list(range(1280))
        sent.append(origin.stats()["bytes"] / total)
    assert sent[0] < 1.1
    # Workers that read by index need 31% of the data in passing, which leaves 19% resident.
    assert sent[1] < (0.87 if wrap is Wrapped else 0.64)


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_need_not_unpack_shards_and_the_order_stays(tmp_path, shuffle):
    write_shards(tmp_path / "shards", "jsonl.gz", [30, 20, 25])
    data = open_dataset(tmp_path / "shards").select(range(70, 3, -1))
    expected = [[70 - index for index in it] for it in data.batch_sampler(8, shuffle=shuffle)]

    def hide_the_shards(_):
        for shard in data._catalog.shards:
            shard.read = None

    sampler, resumed = (data.batch_sampler(8, shuffle=shuffle) for _ in range(2))
    batches = data_loader(
        data.map(number), sampler, 2, collate_fn=list, worker_init_fn=hide_the_shards
    )
    head = list(itertools.islice(batches, 3))
    resumed.load_state_dict(sampler.state_dict())
    assert head + list(data_loader(data, resumed, 0)) == expected


@pytest.fixture
def data(tmp_path):
    write_shards(tmp_path, "tfrecord", [50] * 4)
    return open_dataset(tmp_path)


@pytest.mark.parametrize("done", [3, 19])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 3)])
def test_a_state_counts_batches_delivered_not_batches_drawn(data, before, after, done):
    sampler = data.batch_sampler(10)
    seen = list(itertools.islice(data_loader(data, sampler, before), done))
    assert sampler.epoch == 0
    resumed = data.batch_sampler(10)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert seen + list(data_loader(data, resumed, after)) == list(data.batch_sampler(10))


@pytest.mark.parametrize("persistent", [False, True])
def test_each_pass_is_the_next_epoch_unless_one_is_set(data, persistent):
    reference, sampler = data.batch_sampler(), data.batch_sampler()
    epochs = [list(reference) for _ in range(3)]
    batches = data_loader(data, sampler, 2, persistent_workers=persistent)
    assert [list(batches), list(batches)] == epochs[:2]
    resumed = data.batch_sampler()
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == epochs[2]
    sampler.set_epoch(0)
    assert list(batches) == epochs[0]


@pytest.mark.usefixtures("failing_workers")
def test_a_state_returns_to_the_first_of_several_batches_that_failed(data, tmp_path):
    def fail_in_an_outage(sample):
        if number(sample) >= 30 and not (tmp_path / "over").exists():
            raise OSError
        return sample

    data, seen = data.map(fail_in_an_outage), []
    batches = data_loader(data, data.batch_sampler(10, shuffle=False), 2)
    with pytest.raises(OSError):
        for batch in batches:
            seen += batch
    (tmp_path / "over").touch()
    assert seen + flat(batches) == list(range(200))


def test_other_readers_say_how_many_batches_they_consumed(data):
    sampler, resumed = data.batch_sampler(), data.batch_sampler()
    drawn = list(sampler)
    resumed.load_state_dict(sampler.state_dict(consumed=2))
    assert list(resumed) == drawn[2:]
    with pytest.raises(ValueError, match="drawn 7 batches"):
        sampler.state_dict(consumed=8)


def test_records_that_workers_skip_are_counted_in_the_parent(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\nbroken\n{"id": 2}\n{"id": 3}\n')
    data = open_dataset(tmp_path, on_damage="skip", transform=number)
    batches = data_loader(data, data.batch_sampler(2), 2, collate_fn=None)
    assert sorted(flat(batch.tolist() for batch in batches)) == [0, 2, 3]
    assert data.skipped == 1


def test_the_example_learns_under_torchrun_and_resumes_alone(origin, tmp_path):
    example = Path(__file__).parents[3] / "examples/train_from_shards.py"
    write = [sys.executable, example.with_name("write_shards.py"), origin.bucket / "blobs"]
    subprocess.run(write, check=True)
    train = [example, origin.s3("blobs/*.tar"), "--checkpoint", tmp_path / "run.pt"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    port = f"--master-port={free_ports(1)[0]}"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *torchrun, port, *train, "--stop-after", "10"]
    subprocess.run(command, check=True, env=loopback)
    lines = subprocess.check_output([sys.executable, *train], text=True).splitlines()
    first, second = map(json.loads, lines)
    assert (first["samples"], second["samples"]) == (4000 - 10 * 2 * 32, 4000)
    assert second["accuracy"] > 0.9


def batches_of(dataset, workers, kind=None, **options):
    from torch.utils.data import DataLoader

    return (kind or DataLoader)(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 2},
        {"workers": 2, "persistent_workers": True},
        {"workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["here", "forked", "persistent", "spawned"],
)
def test_to_torch_has_the_loaders_epochs_under_any_workers(data, monkeypatch, options):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    reference = data.loader(10, rank=1, world_size=3, collate=numbers)
    epochs = [list(reference) for _ in range(4)]
    batches = batches_of(dataset := data.to_torch(10, collate=numbers), **options)
    assert len(batches) == len(epochs[0])
    assert [list(batches), list(batches)] == epochs[:2]
    assert next(iter(batches)) == epochs[2][0]
    assert list(batches) == epochs[3]
    dataset.set_epoch(1)
    assert list(batches) == epochs[1]


def test_to_torch_needs_to_be_told_what_its_workers_have_delivered(data):
    kept = data.filter(lambda sample: number(sample) % 3)
    first, second = (kept.to_torch(10, collate=numbers) for _ in range(2))
    seen = list(itertools.islice(batches_of(first, 2), 4))
    with pytest.raises(RuntimeError, match="consumed="):
        first.state_dict()
    second.load_state_dict(first.state_dict(consumed=4))
    assert seen + list(batches_of(second, 0)) == list(kept.loader(10, collate=numbers))


@pytest.fixture
def fail_once(tmp_path):
    def transform(sample):
        if number(sample) == 77 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError
        return number(sample)

    return transform


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("failing_workers")
def test_to_torch_goes_on_after_an_error(data, fail_once, workers):
    batches, seen = batches_of(data.map(fail_once).to_torch(10, collate=list), workers), []
    with pytest.raises(OSError, match=r"sample 27 of .*shard-001"):
        for batch in batches:
            seen.append(batch)
    assert seen + list(batches) == list(data.loader(10, collate=numbers))


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [7, 20, "after the loop"])
@pytest.mark.parametrize("way", ["to_torch", "batch_sampler"])
def test_a_stateful_data_loader_resumes_exactly(data, way, done, workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def new():
        if way == "to_torch":
            return batches_of(data.to_torch(10, collate=numbers), workers, kind)
        return kind(
            data, batch_sampler=data.batch_sampler(10), num_workers=workers, collate_fn=numbers
        )

    reference, first, second = data.batch_sampler(10), new(), new()
    seen = list(itertools.islice(first, done if isinstance(done, int) else None))
    second.load_state_dict(first.state_dict())
    seen += [*second, *second] if isinstance(done, int) else second
    assert seen == [*reference, *reference]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("failing_workers")
def test_single_samples_are_counted_in_the_data_loaders_batches(data, fail_once, workers):
    from torch.utils.data import DataLoader

    def new(transform):
        samples = data.map(transform).to_torch(None)
        return samples, DataLoader(samples, 40, num_workers=workers, collate_fn=list)

    expected, seen = list(data.loader(40, collate=numbers)), []
    (samples, batches), (resumed, rest) = new(number), new(number)
    head = list(itertools.islice(batches, 2))
    resumed.load_state_dict(samples.state_dict(consumed=2))
    assert head + list(rest) == expected

    _, batches = new(fail_once)
    with pytest.raises(OSError):
        for batch in batches:
            seen.append(batch)
    assert seen + list(batches) == expected


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_stateful_data_loader_may_be_asked_for_its_state_before_set_epoch(data):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (batches_of(data.to_torch(10, collate=numbers), 0, kind) for _ in range(2))
    first.state_dict()
    first.dataset.set_epoch(0)
    seen = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == list(data.loader(10, collate=numbers))
