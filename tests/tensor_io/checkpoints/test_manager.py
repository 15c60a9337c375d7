"""CheckpointManager, and uploads to a real S3 server."""

import json
import os
import signal
import subprocess
import sys
import threading
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from millpond.cache import OfflineError
from millpond.fs import CachedFileSystem
from millpond.fs._stores._s3 import S3Backend
from millpond.tensor_io import CheckpointManager, open_checkpoint, save_checkpoint
from tests.support.caches import flip_byte

LARGE = np.random.default_rng(0).integers(0, 2**32, (9, 2**20), np.uint32)  # three parts
# Forks one trainer for each operation on the folder, which is killed just before that one.
KILLED_TRAINERS = """
import itertools, os, signal, sys
import numpy as np
from millpond.tensor_io import CheckpointManager

def save(folder, step):
    with CheckpointManager(folder, keep=1) as saves:
        saves.save(step, {"w": [np.full(9, step)]})

for moment in itertools.count():
    save(folder := f"{sys.argv[1]}/{moment:02}", 1)
    if not (trainer := os.fork()):
        moments = itertools.count()
        def die(event, arguments):
            is_one = event in ("open", "os.rename", "os.remove") and folder in str(arguments[0])
            if is_one and next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(die)
        save(folder, 2)
        os._exit(0)
    if not os.waitpid(trainer, 0)[1]:
        break
"""
LAST_SAVE = """
import json, os, signal, sys
import numpy as np, s3fs
from millpond.tensor_io import CheckpointManager

if sys.argv[3] == "killed":
    call = s3fs.S3FileSystem._call_s3
    async def dying(self, method, *arguments, **options):
        if method == "complete_multipart_upload":
            os.kill(os.getpid(), signal.SIGKILL)
        return await call(self, method, *arguments, **options)
    s3fs.S3FileSystem._call_s3 = dying
    s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(dying)
saves = CheckpointManager(sys.argv[1], storage_options=json.loads(sys.argv[2]))
saves.save(2, {"w": np.ones(2**21 + 9)})
"""


@pytest.fixture
def s3(seaweedfs):
    """A URL of its own, the options for it, and the store's own client."""
    client = fsspec.filesystem("s3", use_listings_cache=False, **seaweedfs)
    return f"s3://bucket/{uuid.uuid4().hex}", {"storage_options": seaweedfs}, client


@pytest.fixture(params=["local", "memory", "s3"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3")[:2]
    return {"local": tmp_path / "run", "memory": f"memory://{uuid.uuid4().hex}"}[request.param], {}


@pytest.fixture
def gate(monkeypatch):
    """Holds each local save just before it becomes whole, until it is set."""
    gate, replace = threading.Event(), os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: gate.wait(60) and replace(*paths))
    yield gate
    gate.set()


def state_at(step):
    return {"w": np.full(3, step), "step": step}


def fetched_bytes():
    return CachedFileSystem(target_protocol="memory").stats().bytes_fetched


def unfinished(client, url):
    prefix = url.removeprefix("s3://bucket/")
    return client.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=prefix).get(
        "Uploads", []
    )


def test_the_newest_steps_are_kept_and_another_host_sees_each_at_once(place, tmp_path):
    url, options = place
    other = CheckpointManager(url, cache_dir=tmp_path / "other", max_staleness="inf", **options)
    with pytest.raises(FileNotFoundError, match="no saved step"):
        other.restore()
    saves, followed = CheckpointManager(url, keep=2, **options), other.follow(poll_seconds=0.01)
    for step, kept in [(0, [0]), (9, [0, 9]), (10, [9, 10]), (10**11, [10, 10**11])]:
        saves.save(step, state_at(step))
        saves.wait()
        assert other.steps() == kept and next(followed) == step
        assert repr(other.restore()) == repr(state_at(step))
    saves.save(10, {"again": True})
    assert saves.restore(10) == other.restore(10) == {"again": True}
    with pytest.raises(FileNotFoundError, match=r"no step 9; its newest are \[10, "):
        other.restore(9)
    assert list(other.follow(after=10, timeout=0)) == [10**11]


def test_the_state_may_change_as_soon_as_save_returns_and_the_step_shows_only_when_whole(
    tmp_path, gate
):
    import torch

    saves = CheckpointManager(tmp_path, keep=1)
    gate.set()
    saves.save(1, state_at(1))
    saves.wait()
    gate.clear()
    state = {"large": LARGE.copy().T, "torch": torch.ones(3, dtype=torch.bfloat16), "log": [1]}
    saves.save(2, state)
    state["large"][:], state["torch"][:], state["log"][0] = 0, 0, 0
    assert saves.steps() == [1] and CheckpointManager(tmp_path).restore()["step"] == 1
    gate.set()
    restored = saves.restore()
    assert np.array_equal(restored["large"], LARGE.T)
    assert (restored["torch"].tolist(), restored["log"], saves.steps()) == ([1, 1, 1], [1], [2])


def test_a_step_below_those_kept_is_not_dropped_at_once(tmp_path):
    with CheckpointManager(tmp_path, keep=1) as saves:
        saves.save(5, None)
        saves.save(2, None)
    assert saves.steps() == [2, 5]


@pytest.mark.parametrize("call", ["wait", "restore", "save"])
def test_a_failed_save_is_raised_once_by_the_next_call_and_drops_nothing(
    tmp_path, monkeypatch, call
):
    def full(_):
        raise OSError("No space left on device")

    saves = CheckpointManager(tmp_path, keep=1)
    saves.save(1, state_at(1))
    saves.wait()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        saves.save(2, state_at(2))
        with pytest.raises(OSError, match="No space left") as caught:
            getattr(saves, call)(*[3, None] * (call == "save"))
    assert "step 2 was not saved" in caught.value.__notes__[0]
    assert (saves.restore()["step"], len(os.listdir(tmp_path))) == (1, 1)


def test_a_kill_at_any_moment_leaves_a_whole_step_and_the_next_save_clears_its_litter(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_TRAINERS, tmp_path], check=True)
    found, littered = [], 0
    for folder in sorted(tmp_path.iterdir()):
        (folder / "notes.txt").touch()
        littered += any(folder.glob(".*.tmp"))
        with CheckpointManager(folder, keep=1) as saves:
            found.append(saves.steps()[-1])
            assert saves.restore()["w"][0].tolist() == [found[-1]] * 9
            saves.save(3, None)
        assert sorted(os.listdir(folder)) == ["notes.txt", "step-0000000003.safetensors"]
    assert (found == sorted(found), set(found), littered > 0) == (True, {1, 2}, True)


@pytest.mark.parametrize(
    ("keep", "step", "complaint"), [(0, 1, "keep is 0"), (1, -1, "step is -1"), (1, 1.5, "step is")]
)
def test_bad_arguments_are_named(tmp_path, keep, step, complaint):
    with pytest.raises(ValueError, match=complaint):
        CheckpointManager(tmp_path, keep=keep).save(step, {})


@pytest.mark.parametrize("how", ["mapping", "shards", "stream", "manager"])
def test_an_upload_is_in_parts_with_no_copy_and_reading_it_back_moves_nothing(s3, how, monkeypatch):
    url, options, client = s3
    tensors = {"large": LARGE, "small": np.ones(3)}
    monkeypatch.setattr(type(client), "_cp_file", None)
    if how == "manager":
        with CheckpointManager(url, **options) as saves:
            saves.save(1, tensors)
    else:
        given = iter(tensors.items()) if how == "stream" else tensors
        save_checkpoint(url, given, max_shard_bytes="1MB" if how == "shards" else None, **options)
    before = fetched_bytes()
    restored = open_checkpoint(url, **options).restore()
    assert np.array_equal(restored["large"], LARGE) and fetched_bytes() == before
    path, info = max(client.find(url, detail=True).items(), key=lambda it: it[1]["size"])
    assert info["ETag"].endswith('-3"')
    assert np.array_equal(safetensors.numpy.load(client.cat_file(path))["large"], LARGE)


@pytest.mark.parametrize("is_refused", [False, True])
def test_parts_go_by_our_own_requests_and_through_s3fs_once_the_store_refuses_one(
    s3, is_refused, monkeypatch
):
    url, options, client = s3
    operations, call = [], type(client)._call_s3

    async def noted(self, operation, *arguments, **fields):
        operations.append(operation)
        return await call(self, operation, *arguments, **fields)

    monkeypatch.setattr(type(client), "_call_s3", noted)
    monkeypatch.setattr(type(client), "call_s3", fsspec.asyn.sync_wrapper(noted))
    if is_refused:
        signed = S3Backend.part_request
        monkeypatch.setattr(S3Backend, "part_request", lambda *it: signed(*it)._replace(headers={}))
    save_checkpoint(url, {"large": LARGE}, **options)
    assert operations.count("upload_part") == 3 * is_refused
    stored = safetensors.numpy.load(client.cat_file(f"{url}/model.safetensors"))
    assert np.array_equal(stored["large"], LARGE)


def test_a_block_that_is_damaged_during_an_upload_is_fetched_again(s3, tmp_path):
    class Damaging:
        dtype, shape = np.dtype("u1"), (1,)

        def __array__(self, *_, **__):
            for block in tmp_path.glob("v1/entries/b-*-1"):
                flip_byte(block, 70_000)
            return np.zeros(1, "u1")

    url, options, _ = s3
    save_checkpoint(url, {"large": LARGE, "last": Damaging()}, cache_dir=tmp_path, **options)
    assert len(list(tmp_path.glob("v1/entries/b-*"))) == LARGE.nbytes // 2**22  # of one more
    assert np.array_equal(open_checkpoint(url, cache_dir=tmp_path, **options)["large"], LARGE)


def test_a_tensor_that_changes_during_a_save_is_never_cached_as_other_bytes(s3):
    class Drifting:
        dtype, shape, reads = np.dtype("i8"), (1,), 0

        def __array__(self, *_, **__):
            self.reads += 1
            return np.array([self.reads])

    url, options, client = s3
    save_checkpoint(url, {"w": Drifting()}, **options)
    stored = safetensors.numpy.load(client.cat_file(f"{url}/model.safetensors"))
    assert open_checkpoint(url, **options)["w"] == stored["w"]


def test_a_failed_upload_leaves_the_old_checkpoint_and_no_parts(s3):
    class Failing:
        dtype, shape = np.dtype("u1"), (1,)

        def __array__(self, *_, **__):
            raise KeyboardInterrupt

    url, options, client = s3
    save_checkpoint(url, {"old": np.ones(1)}, **options)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(url, {"large": LARGE, "last": Failing()}, **options)
    with pytest.raises(OfflineError):
        save_checkpoint(url, {}, offline=True, **options)
    with pytest.raises(PermissionError, match=r"model\.safetensors"):
        save_checkpoint(url, {}, storage_options=options["storage_options"] | {"secret": "wrong"})
    assert (list(open_checkpoint(url, **options)), unfinished(client, url)) == (["old"], [])


def test_a_killed_upload_is_cleared_and_one_under_way_at_exit_is_finished(s3):
    url, options, client = s3
    by_name = json.dumps(options["storage_options"]).replace("127.0.0.1", "localhost")
    command = [sys.executable, "-c", LAST_SAVE, url, by_name]
    assert subprocess.run([*command, "killed"]).returncode == -signal.SIGKILL
    saves = CheckpointManager(url, **options)
    assert (saves.steps(), len(unfinished(client, url))) == ([], 1)
    subprocess.run([*command, "exits"], check=True)
    assert (saves.restore(2)["w"].sum(), unfinished(client, url)) == (2**21 + 9, [])
