"""Release 0.1.0's states and indexes keep their order where today's samples are others."""

import gzip
import itertools
import json
import pickle
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import pytest

from millpond.tensor_io import DatasetChangedError, open_dataset
from tests.support.shards import flat, llmc_bytes, shard_bytes, tar_bytes
from tests.support.store import serve

RECORD = """
import itertools, json, sys, zlib
from millpond.tensor_io import open_dataset
import millpond.tensor_io

assert not hasattr(millpond.tensor_io, "mix")
def marks(samples):
    return [zlib.crc32(repr(sample).encode()) for sample in samples]

runs = {}
for name, options in json.loads(sys.argv[1]).items():
    data = open_dataset(**options)
    for size in (1, 2):
        for rank in range(size):
            loader = data.loader(3, seed=5, rank=rank, world_size=size, collate=marks)
            batches = iter(loader)
            head, state = list(itertools.islice(batches, 2)), loader.state_dict()
            run = {"head": head, "state": state, "rest": list(batches), "next": list(loader)}
            runs.setdefault(name, []).append(run | {"place": {"rank": rank, "world_size": size}})
    data.save_index(f"{sys.argv[2]}/{name}.index")
print(json.dumps(runs))
"""


def marks(samples):
    return [zlib.crc32(repr(sample).encode()) for sample in samples]


def part(number, format="tar"):
    return shard_bytes(format, range(10 * number, 10 * number + 10), 8)


def with_metadata(number):
    members = [(f"{number}-{at}.txt", b"x") for at in range(9)]
    return tar_bytes([("__meta__/a.json", b"%d" % number), *members, ("__meta__/b.json", b"{}")])


def with_sparse_member(number):
    sparse = tarfile.TarInfo("holes.bin")
    sparse.pax_headers = {"GNU.sparse.size": "100", "GNU.sparse.map": "0,1"}
    members = [(f"{number}-{at}.txt", b"x") for at in range(9)]
    return tar_bytes([*members[:4], (sparse, b"x"), *members[4:]], tarfile.PAX_FORMAT)


FOLDERS = {
    "plain": lambda: {f"{n}.tar": part(n) for n in range(3)},
    "metadata": lambda: {"0.tar": with_metadata(0), "1.tar": with_metadata(1), "2.tar": part(2)},
    "packed-metadata": lambda: {f"{n}.tgz": gzip.compress(with_metadata(n)) for n in range(3)},
    "padded": lambda: {f"{n}.tar": part(n) + bytes(2**21) for n in range(3)},
    "hole": lambda: {"0.tar": part(0) + bytes(70 * 2**20) + part(1), "2.tar": part(2)},
    "sparse": lambda: {f"{n}.tar": with_sparse_member(n) for n in range(3)},
    "underscores": lambda: {"_0.tar": part(0), "1.tar": part(1), "_more/2.tar": part(2)},
    "globbed": lambda: {"_0.jsonl": part(0, "jsonl"), "1.jsonl": part(1, "jsonl")},
    "texts": lambda: {f"part-{n:05}.txt": b"one\ntwo %d\n" % n for n in range(20)},
    "llmc": lambda: {"a.bin": llmc_bytes(np.arange(900, dtype=np.uint16))},
}
OPTIONS = {"llmc": {"dtype": "uint16", "window": 32}}


@pytest.fixture(scope="module")
def world(released_code, tmp_path_factory):
    """By dataset, its arguments and what the release made of it. Both use one cache folder."""
    folder = tmp_path_factory.mktemp("numbering")
    with serve(folder / "store") as store, pytest.MonkeyPatch.context() as patch:
        for name, value in store.environment.items():
            patch.setenv(name, value)
        arguments = {}
        for name, files in FOLDERS.items():
            for file, content in files().items():
                store.put(f"{name}/{file}", content)
            url = store.s3(f"{name}/*.jsonl" if name == "globbed" else name)
            shared = {"url": url, "on_damage": "skip", "cache_dir": str(folder / "cache")}
            arguments[name] = shared | OPTIONS.get(name, {})
        command = [sys.executable, "-c", RECORD, json.dumps(arguments), folder]
        runs = json.loads(subprocess.check_output(command, cwd=released_code))
        yield {
            name: (arguments[name], runs[name], folder / f"{name}.index", store) for name in FOLDERS
        }


@pytest.mark.parametrize("name", FOLDERS)
def test_a_state_resumes_exactly_and_so_do_the_states_after_it(world, name):
    arguments, runs, *_ = world[name]
    for run in runs:
        first, second = (
            open_dataset(**arguments).loader(3, collate=marks, **run["place"]) for _ in range(2)
        )
        first.load_state_dict(run["state"])
        batch = next(iter(first))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert [[batch, *second], list(second)] == [run["rest"], run["next"]]


@pytest.mark.parametrize("name", FOLDERS)
def test_an_index_gives_the_same_order_with_no_scan(world, name, tmp_path):
    arguments, runs, index, store = world[name]
    store.reset()
    len(open_dataset(**arguments | {"cache_dir": tmp_path}, index=index))
    assert store.stats()["bytes"] == 0
    data = open_dataset(**arguments, index=index)
    for run in runs:
        assert list(data.loader(3, seed=5, collate=marks, **run["place"])) == [
            *run["head"],
            *run["rest"],
        ]


@pytest.mark.parametrize("name", ["metadata", "underscores"])
def test_a_samplers_indexes_name_the_releases_samples(world, name):
    arguments, runs, *_ = world[name]
    data = open_dataset(**arguments)
    sampler = data.batch_sampler(3, **runs[2]["place"])
    sampler.load_state_dict(runs[2]["state"])
    data, batches = pickle.loads(pickle.dumps((data, list(sampler))))
    assert [marks(data.__getitems__(batch)) for batch in batches] == runs[2]["rest"]
    assert marks(data[index] for index in flat(batches)) == flat(runs[2]["rest"])


def test_a_new_run_has_todays_samples_whatever_the_release_has_cached(world):
    arguments, _, index, _ = world["metadata"]
    data = open_dataset(**arguments)
    assert (len(data), len(open_dataset(**world["underscores"][0]))) == (28, 10)
    loader, resumed = data.loader(3, collate=marks), open_dataset(**arguments, index=index)
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    (resumed := resumed.loader(3, collate=marks)).load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches)


def test_todays_index_serves_a_releases_state_where_they_agree(world, tmp_path):
    arguments, runs, _, store = world["plain"]
    open_dataset(**arguments).save_index(index := tmp_path / "index")
    store.reset()
    data = open_dataset(**arguments | {"cache_dir": tmp_path}, index=index)
    data.batch_sampler(3, **runs[2]["place"]).load_state_dict(runs[2]["state"])
    assert store.stats()["bytes"] == 0


def test_a_state_of_other_data_is_still_refused(world):
    with pytest.raises(DatasetChangedError):
        open_dataset(**world["plain"][0]).loader().load_state_dict(world["padded"][1][0]["state"])
