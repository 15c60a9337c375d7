"""StorageReader and StorageWriter, beside torch's own."""

import json
import os
import pickle
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadPlan

from millpond.fs import ObjectChangedError
from millpond.tensor_io import open_checkpoint
from millpond.tensor_io.pytorch import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(number):
    grid = torch.arange(24.0).reshape(4, 6) + number
    tensors = {"view": grid[1:3].T, "half": grid.bfloat16(), "one": grid[0, 0], "none": grid[:0]}
    return {"model": tensors, "groups": [{"lr": number / 2}], "pair": (number, None)}


def loaded(reader, **options):
    state = state_of(-1)
    state["model"] = {name: it.clone() for name, it in state["model"].items()}
    dcp.load(state, storage_reader=reader, **options)
    return state


@pytest.mark.parametrize(
    ("writer", "reader"),
    [(StorageWriter, dcp.FileSystemReader), (dcp.FileSystemWriter, StorageReader)],
)
def test_each_reads_what_the_other_wrote(tmp_path, writer, reader):
    dcp.save(state_of(1), storage_writer=writer(tmp_path / "last.ckpt"))
    assert repr(loaded(reader(tmp_path / "last.ckpt"))) == repr(state_of(1))


def test_saving_again_replaces_it_whole_and_a_failed_save_changes_nothing(tmp_path, monkeypatch):
    writer = pickle.loads(pickle.dumps(StorageWriter("elsewhere")))
    dcp.save(state_of(1), storage_writer=writer, checkpoint_id=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(dcp.CheckpointException):
        patch.setattr(os, "replace", None)
        dcp.save(state_of(2), storage_writer=writer)
    assert repr(loaded(StorageReader(tmp_path))) == repr(state_of(1))
    (tmp_path / "notes").touch()
    dcp.async_save(state_of(3), storage_writer=writer).result()
    assert repr(open_checkpoint(tmp_path).restore()) == repr(state_of(3))
    assert len(os.listdir(tmp_path)) == 3


def test_safetensors_load_by_name(tmp_path):
    safetensors.torch.save_file({"model.w": torch.arange(3.0)}, tmp_path / "model.safetensors")
    dcp.load(state := {"model": {"w": torch.zeros(3)}}, storage_reader=StorageReader(tmp_path))
    assert state["model"]["w"].tolist() == [0, 1, 2]


def test_a_saved_value_runs_no_code(tmp_path):
    class Hook:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"hook": Hook()}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="add_safe_globals"):
        dcp.load({"hook": None}, storage_reader=StorageReader(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_ranks_that_opened_different_saves_do_not_load():
    url, plans = f"memory://{uuid.uuid4().hex}", []
    for number in range(2):
        dcp.save(state_of(number), storage_writer=StorageWriter(url))
        (reader := StorageReader(url)).read_metadata()
        plans.append(reader.prepare_local_plan(LoadPlan([])))
    with pytest.raises(ObjectChangedError, match="not the same checkpoint on all ranks"):
        reader.prepare_global_plan(plans)


def test_two_fsdp_ranks_with_separate_caches_each_fetch_their_own_half(seaweedfs, tmp_path):
    url, program = f"s3://bucket/{uuid.uuid4().hex}", Path(__file__).with_name("fsdp_program.py")
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    arguments = [tmp_path, url, json.dumps(seaweedfs)]
    ranks = [
        subprocess.Popen([sys.executable, program, rank, *arguments], stdout=-1, env=variables)
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    client = fsspec.filesystem("s3", use_listings_cache=False, **seaweedfs)
    for traffic in map(json.loads, printed):
        assert 0.45 < traffic["cold"] / client.du(url) < 0.6
        assert traffic["written"] / client.du(url) < 0.1
    client.get(url, str(tmp_path / "copy"), recursive=True)
    saved = torch.load(tmp_path / "saved.pt")
    state = {"model": {name: torch.zeros_like(it) for name, it in saved.items()}}
    dcp.load(state, checkpoint_id=tmp_path / "copy")
    torch.testing.assert_close(state["model"], saved, rtol=0, atol=0)
