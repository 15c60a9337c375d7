"""save_checkpoint: files that other tools open, published whole or not at all."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tracemalloc
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem

from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.checkpoint_files import (
    assert_same,
    random_tensors,
    torch_to_numpy,
    write_sharded,
    write_torch,
)
from tests.support.web import Hub, Site, running

OLD, NEW = random_tensors(seed=1), random_tensors(seed=2)
TWO_SHARDS = 2 * OLD["layer00.weight"].nbytes
LAYOUTS = list(itertools.product([None, TWO_SHARDS], repeat=2))


@pytest.fixture
def memory_folder():
    yield f"memory://{uuid.uuid4().hex}"
    MemoryFileSystem.store.clear()


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path, memory_folder):
    return f"{tmp_path}/new/folder" if request.param == "local" else memory_folder


def files_in(folder):
    fs, path = fsspec.url_to_fs(folder)
    return sorted(name.rpartition("/")[2] for name in fs.find(path))


def which(folder):
    """Whether the folder holds all of OLD or all of NEW. Anything else fails."""
    loaded = open_checkpoint(folder, max_staleness=0).load()
    is_old = np.array_equal(loaded["layer00.weight"], OLD["layer00.weight"])
    assert_same(loaded, OLD if is_old else NEW)
    return "old" if is_old else "new"


@pytest.mark.parametrize("as_given", [dict, lambda tensors: iter(tensors.items())])
def test_safetensors_library_reads_what_any_framework_gave(tmp_path, as_given):
    import jax.numpy as jnp

    grid = np.arange(6).reshape(2, 3)
    tensors = {
        "odd": np.ones(3, bool),
        "swapped": grid.astype(">f8").T,
        "层": torch.nn.Parameter(torch.ones(3, 2, dtype=torch.bfloat16)).T,
        "float8": torch.ones(1).to(torch.float8_e4m3fn),
        "jax": jnp.arange(3, dtype=jnp.bfloat16),
        "scalar": 7,
        "empty": np.zeros((0, 2), np.float32),
    }
    metadata = {"note": "é", "step": np.int64(3), "sizes": [1, 2]}
    save_checkpoint(path := tmp_path / "a.safetensors", as_given(tensors), metadata=metadata)
    expected = {
        name: torch_to_numpy(value) if torch.is_tensor(value) else np.asarray(value)
        for name, value in (tensors | {"swapped": grid.astype("f8").T}).items()
    }
    loaded = safetensors.torch.load_file(path)
    assert_same({name: torch_to_numpy(tensor) for name, tensor in loaded.items()}, expected)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"note": "é", "step": "3", "sizes": "[1, 2]"}
    header = json.loads(path.read_bytes()[8 : 8 + int.from_bytes(path.read_bytes()[:8], "little")])
    assert all(header[n]["data_offsets"][0] % a.itemsize == 0 for n, a in expected.items())


@pytest.mark.parametrize("max_shard_bytes", [None, "4kB"])
def test_transformers_loads_a_saved_folder(tmp_path, max_shard_bytes):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config)
    config.save_pretrained(tmp_path)
    save_checkpoint(tmp_path, model.state_dict(), max_shard_bytes=max_shard_bytes)
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["mapping", "checkpoint", "stream"])
def test_shards_keep_to_the_limit_but_for_a_larger_tensor(tmp_path, source):
    tensors = OLD | {"large": np.ones(TWO_SHARDS, np.float32)} | {"last": np.ones(1)}
    checkpoint = open_checkpoint(write_torch(tmp_path, tensors))
    given = {"mapping": tensors, "checkpoint": checkpoint, "stream": checkpoint.stream()}[source]
    save_checkpoint(tmp_path / "out", given, metadata={"step": 5}, max_shard_bytes=TWO_SHARDS)
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    assert [len(safetensors.numpy.load_file(shard)) for shard in shards] == [2, 2, 1, 1]
    saved = open_checkpoint(tmp_path / "out")
    assert_same(saved, tensors)
    assert saved.metadata["step"] == "5"


@pytest.mark.parametrize("name", ["", "/a.safetensors", "/a.safetensors.index.json"])
@pytest.mark.parametrize(("before", "after"), LAYOUTS)
def test_saving_again_replaces_the_checkpoint_at_once_and_leaves_nothing(
    folder, name, before, after
):
    save_checkpoint(folder + name, OLD, max_shard_bytes=before)
    assert_same(open_checkpoint(folder + name), OLD)
    save_checkpoint(folder + name, NEW, max_shard_bytes=after)
    assert_same(open_checkpoint(folder + name), NEW)
    assert len(files_in(folder)) == (3 if after else 2 if name.endswith(".json") else 1)


def test_checkpoint_can_be_saved_over_itself(folder):
    save_checkpoint(folder, OLD, max_shard_bytes=TWO_SHARDS)
    save_checkpoint(folder, open_checkpoint(folder), max_shard_bytes=1)
    assert which(folder) == "old"


def test_other_tools_shards_are_not_deleted(tmp_path):
    write_sharded(tmp_path, OLD)
    save_checkpoint(tmp_path, NEW, max_shard_bytes=TWO_SHARDS)
    assert which(tmp_path) == "new"
    assert len(list(tmp_path.glob("*-of-00002.safetensors"))) == 2


@pytest.mark.parametrize("max_shard_bytes", [None, TWO_SHARDS])
def test_failed_save_leaves_only_the_old_checkpoint(folder, max_shard_bytes):
    def failing():
        yield from NEW.items()
        raise KeyboardInterrupt

    save_checkpoint(folder, OLD)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(folder, failing(), max_shard_bytes=max_shard_bytes)
    assert (which(folder), files_in(folder)) == ("old", ["model.safetensors"])


# Forks one writer for each step, which is killed just before its Nth operation on the folder.
KILLED_WRITERS = """
import itertools, json, os, signal, sys
from millpond.tensor_io import save_checkpoint
from tests.support.checkpoint_files import random_tensors

def save_until(step, folder, limit):
    steps = itertools.count()
    def die(event, arguments):
        is_step = event in ("open", "os.rename", "os.remove") and folder in str(arguments[0])
        if is_step and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(die)
    save_checkpoint(folder, random_tensors(seed=2), max_shard_bytes=limit)
    os._exit(0)

for before, after in json.loads(sys.argv[2]):
    for step in itertools.count():
        folder = f"{sys.argv[1]}/{before}-{after}/{step:02}"
        if before != "nothing":
            save_checkpoint(folder, random_tensors(seed=1), max_shard_bytes=before)
        os.makedirs(folder, exist_ok=True)
        if not (writer := os.fork()):
            save_until(step, folder, after)
        status = os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1])
        print(status, flush=True)
        if status != -signal.SIGKILL:
            break
"""


def test_writer_killed_at_any_step_leaves_the_old_checkpoint_or_the_new(tmp_path, request):
    layouts = [*LAYOUTS, ("nothing", TWO_SHARDS)]
    command = [sys.executable, "-c", KILLED_WRITERS, tmp_path, json.dumps(layouts)]
    statuses = subprocess.check_output(command, cwd=request.config.rootpath).split()
    assert set(map(int, statuses)) == {0, -signal.SIGKILL}

    def outcome(folder):
        try:
            return which(folder)
        except FileNotFoundError:
            return "nothing"

    for before, after in layouts:
        outcomes = map(outcome, sorted((tmp_path / f"{before}-{after}").iterdir()))
        changes = [state for state, _ in itertools.groupby(outcomes)]
        assert changes == ["nothing" if before == "nothing" else "old", "new"]


@pytest.mark.parametrize(("before", "after"), LAYOUTS)
def test_remote_store_is_whole_around_every_operation(memory_folder, monkeypatch, before, after):
    """Each state that a killed writer could leave is copied aside, and opened afterwards."""
    states = []

    def recorded(operation):
        def run(*arguments, **options):
            try:
                return operation(*arguments, **options)
            finally:
                states.append({path: f.getvalue() for path, f in MemoryFileSystem.store.items()})

        return run

    save_checkpoint(memory_folder, OLD, max_shard_bytes=before)
    with monkeypatch.context() as patch:
        for name in ("_open", "cp_file", "rm_file"):
            patch.setattr(MemoryFileSystem, name, recorded(getattr(MemoryFileSystem, name)))
        save_checkpoint(memory_folder, NEW, max_shard_bytes=after)
    outcomes = []
    for number, state in enumerate(states):
        MemoryFileSystem().pipe({f"/{number}{path}": data for path, data in state.items()})
        outcomes.append(which(memory_folder.replace("://", f"://{number}/")))
    assert [state for state, _ in itertools.groupby(outcomes)] == ["old", "new"]


@pytest.mark.parametrize("is_stream", [False, True])
def test_memory_does_not_grow_with_the_checkpoint(tmp_path, is_stream):
    strided = np.broadcast_to(np.arange(2**10, dtype=np.float32), (1, 2**14, 2**10))  # 64 MiB
    tensors = {"a": strided, "b": strided}
    tracemalloc.start()
    try:
        save_checkpoint(tmp_path, iter(tensors.items()) if is_stream else tensors)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
    assert_same(open_checkpoint(tmp_path), tensors)
    os.remove(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensors", "options", "culprit"),
    [
        ("a", {"w": np.ones(1, np.complex128)}, {}, "'w' has dtype complex128"),
        ("a", {"model": {"w": print}}, {}, r"state\['model'\]\['w'\] holds a builtin"),
        ("a", {"__metadata__": np.ones(1)}, {}, "__metadata__"),
        ("a", [("w", 1), ("w", 2)], {}, "'w' was given twice"),
        ("a", OLD, {"metadata": {"hook": print}}, "hook"),
        ("a", {"caf\udce9": np.ones(1)}, {}, r"name 'caf\\udce9' .* not valid Unicode"),
        ("a", OLD, {"metadata": {"by": "caf\udce9"}}, r"metadata\['by'\] .* not valid Unicode"),
        ("a", OLD, {"max_shard_bytes": 0}, "max_shard_bytes"),
        ("a.pt", OLD, {}, "only safetensors"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, name, tensors, options, culprit):
    with pytest.raises(ValueError, match=culprit):
        save_checkpoint(tmp_path / name, tensors, **options)
    assert not list(tmp_path.iterdir())


def test_a_save_to_the_hub_goes_to_the_branch_and_not_to_its_commit(monkeypatch):
    from huggingface_hub import HfFileSystem

    def refuse(_, path, **__):
        written.append(path)
        raise PermissionError

    written = []
    monkeypatch.setattr(HfFileSystem, "_open", refuse)
    monkeypatch.setattr(HfFileSystem, "rm_file", lambda *_, **__: None)
    with running(Site()) as storage, running(Hub(storage)) as hub:
        hub.commit("team/model", {"README.md": b""})
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        with pytest.raises(PermissionError):
            save_checkpoint("hf://team/model", OLD, storage_options={"endpoint": hub.endpoint})
    assert [path.rpartition("/")[0] for path in written] == ["team/model"]


@pytest.mark.parametrize("name", ["run.h5", "run.onnx"])
def test_a_name_that_ends_like_a_format_read_later_is_still_a_folder(tmp_path, name):
    save_checkpoint(tmp_path / name, {"a": np.arange(3)})
    assert (tmp_path / name / "model.safetensors").is_file()
    assert open_checkpoint(tmp_path / name)["a"].tolist() == [0, 1, 2]
