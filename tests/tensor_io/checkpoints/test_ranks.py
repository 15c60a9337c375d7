"""Ranks that open a checkpoint together get one version of it, from one copy sent by the store."""

import hashlib
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.checkpoint_samples import expected_of, unpack
from tests.support.mpi import run_ranks
from tests.support.store import serve


def tensors(seed):
    random = np.random.default_rng(seed)
    return {f"layer{n}": random.random((250, 500), np.float32) for n in range(8)}


def digest(arrays):
    return hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).hexdigest()


OLD, NEW = tensors(0), tensors(1)
COPY_BYTES = sum(array.nbytes for array in OLD.values())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")
    with serve(scratch / "origin") as store, mock.patch.dict(os.environ, store.environment):
        for name, arrays in (("single", OLD), ("copy", OLD), ("newer", NEW)):
            save_file(arrays, store.bucket / f"{name}.safetensors")
        save_checkpoint(store.bucket / "sharded", OLD, max_shard_bytes=COPY_BYTES // 3)
        np.savez(store.bucket / "arrays.npz", **OLD)
        unpack("orbax", "items/5", store.bucket / "orbax")
        program = Path(__file__).with_name("ranks_program.py"), store.bucket, scratch
        done = run_ranks([program] * 4, caches=[scratch / "unused"] * 4)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def assert_all_read(case, arrays):
    assert [rank.get("digest", rank) for rank in case["ranks"]] == [digest(arrays)] * 4


def copies_sent(case):
    return case["store"]["bytes"] / COPY_BYTES


@pytest.mark.parametrize(
    "name", ["separate", "shared", "pairs", "memory", "one block", "sharded", "zip"]
)
def test_the_store_sends_one_copy_for_all_ranks(job, name):
    assert_all_read(job[name], OLD)
    assert 1 <= copies_sent(job[name]) <= 1.1
    assert len({rank["version"] for rank in job[name]["ranks"]}) == 1


@pytest.mark.parametrize("name", ["warm", "one warm"])
def test_what_any_rank_has_is_not_fetched(job, name):
    assert_all_read(job[name], OLD)
    assert job[name]["store"]["gets"] <= (name == "one warm")  # rank 0's look at the header


def test_a_store_that_ignores_ranges_is_asked_by_one_rank(job):
    assert_all_read(job["no ranges"], OLD)
    assert job["no ranges"]["store"]["gets"] == 2  # the first finds that out, and is hung up on


def test_each_communicator_gets_a_copy_of_its_own(job):
    assert_all_read(job["halves"], OLD)
    assert 2 <= copies_sent(job["halves"]) <= 2.1


def test_a_small_cache_costs_traffic_and_a_warning(job):
    assert_all_read(job["small"], OLD)
    assert job["stderr"].count("a rank's cache is too small") == 1


@pytest.mark.parametrize("name", ["local", "local copies"])
def test_local_files_are_read_in_place(job, name):
    assert_all_read(job[name], OLD)


@pytest.mark.parametrize("name", ["replaced", "others stale"])
def test_ranks_that_remember_an_old_version_agree_on_the_new_one(job, name):
    assert_all_read(job[name], NEW)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("local others", "on rank 3 are different checkpoints"),
        ("other url", "ValueError: the ranks were given different checkpoints"),
        ("other blocks", "ValueError: rank 2: block_size is 65,536 here"),
        ("bad setting", "ValueError: rank 3: disk_bytes is 'lots'"),
        ("offline rank", "OfflineError: rank 1: "),
        ("missing", "FileNotFoundError: rank 0: "),
    ],
)
def test_one_ranks_error_is_raised_on_all(job, name, message):
    (error,) = {rank["error"] for rank in job[name]["ranks"]}
    assert message in error


def test_without_mpi4py_the_extra_is_named(tmp_path):
    with (
        mock.patch.dict("sys.modules", {"mpi4py.MPI": None}),
        pytest.raises(ImportError, match=r"\[mpi\] extra"),
    ):
        open_checkpoint(tmp_path, comm=object())


def test_files_that_other_files_name_reach_every_rank(job):
    digests = [seen.get("digest", seen) for seen in job["orbax"]["ranks"]]
    assert digests == [digest(expected_of("orbax", "items/5"))] * 4
