"""Folders written by torch.distributed.checkpoint."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from millpond.tensor_io import FormatError, open_checkpoint
from tests.support.checkpoint_files import assert_same, torch_to_numpy, write_distributed

FOUR_RANKS = """
import multiprocessing, sys, torch
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

def save(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}.meet", rank=rank, world_size=4)
    grid, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    matrix = torch.arange(255 * 513.0).reshape(255, 513)
    model = {
        "tiles": distribute_tensor(matrix, grid, [Shard(0), Shard(1)]),
        "rows": distribute_tensor(matrix, line, [Shard(0)]),
        "columns": distribute_tensor(matrix.bfloat16(), grid, [Replicate(), Shard(1)]),
        "short": distribute_tensor(torch.arange(3), line, [Shard(0)]),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 2),
    }
    dcp.save({"model": model, "step": 12, "config": {"name": "tiny"}}, checkpoint_id=folder)
    own = {"model": model, f"only{rank}": rank}
    dcp.save(own, checkpoint_id=f"{folder}.apart", use_collectives=False)
    kind = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(f"{folder}.safe", serialization_format=kind)
    dcp.save({"model": model, "step": 12}, storage_writer=writer)
    dist.destroy_process_group()

fork = multiprocessing.get_context("fork")
ranks = [fork.Process(target=save, args=(rank, sys.argv[1])) for rank in range(4)]
[rank.start() for rank in ranks]
[rank.join() for rank in ranks]
sys.exit(any(rank.exitcode for rank in ranks))
"""
MATRIX = np.arange(255 * 513, dtype=np.float32).reshape(255, 513)
EXPECTED = {
    "model.tiles": MATRIX,
    "model.rows": MATRIX,
    "model.columns": torch_to_numpy(torch.from_numpy(MATRIX).bfloat16()),
    "model.short": np.arange(3),
    "model.scalar": np.array(1.5, np.float32),
    "model.empty": np.zeros((0, 2), np.float32),
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "step-12"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, "-c", FOUR_RANKS, folder], check=True, env=os.environ | loopback
    )
    assert len(list(folder.glob("*.distcp"))) == 4
    return folder


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_shards_of_four_ranks_are_joined(sharded):
    checkpoint = open_checkpoint(sharded)
    assert_same(checkpoint, EXPECTED)
    assert checkpoint.metadata == {"step": 12, "config.name": "tiny"}


def test_safetensors_serialization(sharded):
    checkpoint = open_checkpoint(f"{sharded}.safe")
    assert_same(checkpoint, EXPECTED)
    assert checkpoint.metadata == {"step": 12}


def test_each_ranks_own_metadata_is_joined_and_none_may_be_missing(sharded, tmp_path, caplog):
    folder = shutil.copytree(f"{sharded}.apart", tmp_path / "copy")
    for url in (folder, folder / "__2.metadata"):
        checkpoint = open_checkpoint(url)
        assert_same(checkpoint, EXPECTED)
        assert checkpoint.metadata == {f"only{rank}": rank for rank in range(4)}
    assert "other copies of model.scalar" in caplog.text
    (folder / "__3.metadata").unlink()
    with pytest.raises(FileNotFoundError, match=r"__3\.metadata is missing"):
        open_checkpoint(folder)


def test_another_number_of_ranks_can_load_it(sharded):
    checkpoint = open_checkpoint(sharded)
    parts = [checkpoint.load("model.tiles", rank=n, world_size=3) for n in range(3)]
    assert np.array_equal(np.concatenate([part["model.tiles"] for part in parts]), MATRIX)
    assert np.array_equal(checkpoint.slice("model.tiles")[99::7, ::-50], MATRIX[99::7, ::-50])


def test_one_ranks_rows_fetch_only_its_shard(sharded, origin):
    shutil.copytree(sharded, origin.bucket / "step")
    checkpoint = open_checkpoint(origin.http("step"), block_size="16KiB")
    origin.reset()
    part = checkpoint.load("model.rows", rank=1, world_size=4)["model.rows"]
    assert np.array_equal(part, MATRIX[64:128])
    assert origin.stats()["bytes"] <= part.nbytes + 3 * 2**14


@pytest.mark.parametrize("change", ["lost", "moved"])
def test_gap_between_shards_is_an_error_and_never_zeros(sharded, tmp_path, change):
    def edit(metadata):
        chunks = metadata.state_dict_metadata["model.rows"].chunks
        chunks[1:2] = [] if change == "lost" else chunks[:1]

    edit_metadata(shutil.copytree(sharded, tmp_path / "copy"), edit)
    with pytest.raises(FormatError, match=r"'model\.rows' leave a gap"):
        open_checkpoint(tmp_path / "copy")


def test_missing_rank_file_is_named(sharded, tmp_path):
    (shutil.copytree(sharded, tmp_path / "copy") / "__2_0.distcp").unlink()
    with pytest.raises(FileNotFoundError, match=r"__2_0\.distcp"):
        open_checkpoint(tmp_path / "copy")


def test_file_name_cannot_leave_the_folder(tmp_path):
    def edit(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = f"../{tmp_path.name}/{place.relative_path}"

    write_distributed(tmp_path, {"w": MATRIX})
    edit_metadata(tmp_path, edit)
    with pytest.raises(FormatError, match="outside its folder"):
        open_checkpoint(tmp_path)


def test_neither_the_metadata_nor_a_value_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_distributed(tmp_path, {"w": MATRIX}, trap=Trap())
    edit_metadata(tmp_path, lambda metadata: setattr(metadata, "planner_data", Trap()))
    checkpoint = open_checkpoint(tmp_path)
    assert_same(checkpoint, {"w": MATRIX})
    assert checkpoint.metadata["trap"].name == "posix.mkdir"
    assert not (tmp_path / "made").exists()
