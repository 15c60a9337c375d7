"""Whatever a release stored, today's code opens. write_fixtures.py says how each file was made."""

import json
import math
import pickle
import shutil
import tarfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

import millpond.engine as mp
from millpond.cache import BlockCache, CacheConfig
from millpond.engine.models import load_encoder, load_model
from millpond.fs import CachedFileSystem, local_path
from millpond.tensor_io import CheckpointManager, open_checkpoint, open_dataset
from tests.compatibility import scene
from tests.support.commands import run_command

WEB_URL = f"{scene.ENDPOINT}/bucket/web.bin"
RELEASES = sorted(scene.RELEASES.iterdir())
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:], indirect=True, ids=lambda it: it.name)


@pytest.fixture(scope="module", params=RELEASES, ids=lambda it: it.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def running_store(release, tmp_path_factory):
    with scene.stable_store(tmp_path_factory.mktemp("store"), release / "model") as store:
        yield store


@pytest.fixture
def store(running_store):
    running_store.reset()
    return running_store


def read_json(path):
    return json.loads(path.read_text())


def unpack(archive, folder):
    with tarfile.open(archive) as members:
        members.extractall(folder, filter="tar")


def command_json(*arguments):
    return json.loads(run_command(*arguments, "--json"))


@pytest.fixture
def old_cache(release, tmp_path, monkeypatch):
    unpack(release / "cache.tar.gz", tmp_path)
    monkeypatch.setenv("MILLPOND_CACHE_DIR", str(tmp_path / "folder"))
    monkeypatch.setenv("MILLPOND_BLOCK_SIZE", str(scene.BLOCK_SIZE))
    return tmp_path / "folder"


def test_cache_folder_keeps_its_counts_and_contents(release, old_cache):
    expected = read_json(release / "cache.json")
    stats = command_json("cache", "stats")
    del expected["stats"]["disk_bytes"]  # folders' sizes depend on the volume
    assert {name: stats[name] for name in expected["stats"]} == pytest.approx(expected["stats"])

    def holdings(rows):
        return [[row[name] for name in ("url", "version", "size", "is_copy")] for row in rows]

    assert holdings(command_json("cache", "ls")) == holdings(expected["ls"])
    entries = stats["blocks"] + stats["records"] + stats["local_copies"]
    entries += len(list(old_cache.rglob("sums")))  # one for each whole file
    assert command_json("cache", "verify") == {"checked": entries, "damaged": 0}


@pytest.mark.parametrize("settings", [{"offline": True}, {"max_staleness": 0}], ids=str)
@pytest.mark.parametrize(
    ("url", "name"), [("s3://bucket/files/a.bin", "files/a.bin"), (WEB_URL, "web.bin")]
)
def test_cached_blocks_are_hits(old_cache, store, url, name, settings):
    fs, path = fsspec.url_to_fs(f"millpond::{url}", millpond=settings)
    assert fs.cat_file(path) == scene.FILES[name]
    assert (fs.stats().hits, fs.stats().misses) == (3, 0)
    assert bool(store.requests()) == ("offline" not in settings)


def test_plain_function_s_blocks_are_hits(old_cache):
    def fetch(path, offset, count):
        pytest.fail("it fetched")

    config = CacheConfig.load(max_staleness=0)
    cache = BlockCache(fetch, config, signature=lambda path: "v1", namespace="plain")
    assert cache.read("files/a.bin", 0, 10_000) == scene.FILES["files/a.bin"]


def test_records_answer_offline(old_cache, store):
    fs = CachedFileSystem(fsspec.filesystem("s3"), offline=True)
    assert fs.ls("bucket/files", detail=False) == ["bucket/files/a.bin", "bucket/files/deep"]
    assert fs.find("bucket/files") == ["bucket/files/a.bin", "bucket/files/deep/b.bin"]
    assert fs.info("bucket/files/a.bin")["ETag"] == '"size-10000"'
    assert not fs.exists("bucket/absent")
    # A loader has no length until its shards are indexed.
    assert len(open_dataset("s3://bucket/texts.jsonl", offline=True).loader(1)) == 9
    assert store.requests() == 0


def test_local_copy_is_used_again(old_cache, store):
    (before,) = old_cache.rglob("b.bin")
    inode = before.stat().st_ino
    folder = Path(local_path("s3://bucket/files", max_staleness=0))
    assert (folder / "deep/b.bin").resolve() == before.resolve()
    assert before.stat().st_ino == inode
    for name in ("a.bin", "deep/b.bin"):
        assert (folder / name).read_bytes() == scene.FILES[f"files/{name}"]
    assert store.stats()["bytes"] == 0


def test_config_files_mean_the_same(release, monkeypatch):
    monkeypatch.delenv("MILLPOND_CACHE_DIR")
    assert CacheConfig.load(release / "initial.toml") == CacheConfig()
    assert CacheConfig.load(release / "filled.toml") == CacheConfig(
        cache_dir=release / "relative",
        block_size=65_536,
        memory_bytes=1_500_000_000,
        disk_bytes=10**10,
        max_staleness=5400,
        concurrency=7,
        offline=True,
        stale_on_error=True,
        trace=release / "reads.trace",
        prefix={"s3://bucket/releases/": {"max_staleness": math.inf, "block_size": 2**21}},
    )


def test_trace_tells_of_the_same_reads(release, tmp_path):
    unpack(release / "trace.tar.gz", tmp_path)
    expected = read_json(release / "trace.json")
    report = command_json("tune", tmp_path / "reads.trace", "--exact", "--max-disk", "1GB")
    for part in ("trace", "link"):
        assert {name: report[part][name] for name in expected[part]} == expected[part]
    for name in ("block_size", "bytes_fetched"):
        assert report["current"][name] == expected["current"][name]


@pytest.mark.parametrize("format", scene.DATASETS)
def test_index_locates_every_sample_without_a_scan(release, store, format):
    data = open_dataset(**scene.DATASETS[format], index=release / f"datasets/{format}.index")
    assert len(data) == scene.SHARDS * scene.SHARD_SAMPLES
    assert store.stats()["bytes"] == 0
    assert [scene.sample_number(data[n]) for n in range(len(data))] == list(range(len(data)))


@pytest.mark.parametrize("format", scene.DATASETS)
def test_loader_state_resumes_in_the_recorded_order(release, store, format):
    data = open_dataset(**scene.DATASETS[format])
    for run in read_json(release / f"datasets/{format}.json"):
        for rank, expected in enumerate(run["ranks"]):
            options = {"rank": rank, "world_size": len(run["ranks"])}
            loader = data.loader(4, collate=scene.batch_numbers, **options)
            loader.load_state_dict(run["state"])
            assert {"rest": list(loader), "next_epoch": list(loader)} == expected


def test_graph_runs_and_keeps_its_library_s_gradient(release):
    import torch

    graph = mp.Graph.from_bytes((release / "graph.mpgraph").read_bytes())
    (slope,) = mp.gradients(graph["y:0"], graph["x:0"])
    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    value, gradient = mp.Session(graph).run(["y:0", slope], {"x:0": x.detach().numpy()})

    product = x @ torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    total = ((product / 10).softmax(-1)[:, 1:] * x[:, :1].tanh()).sum()
    total.backward()
    assert value == pytest.approx(-total.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, 5 * x.grad.numpy(), rtol=1e-4)


def test_function_runs_its_loop_and_both_branches(release):
    function = mp.Function.from_bytes((release / "function.mpgraph").read_bytes())
    for x, expected in [([8, 8], [[16, 16], 4]), ([1, 1], [[-1, -1], 1])]:
        assert [it.numpy().tolist() for it in function(np.float32(x))] == expected


@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_fine_tuned_weights_give_the_same_logits(release, kind):
    url, adapter = (
        (release / "model", release / kind) if kind == "adapter" else (release / kind, None)
    )
    logits = load_model(url, adapter=adapter).logits(scene.PROMPT)[-1, :16]
    np.testing.assert_allclose(
        logits, read_json(release / "training.json")[kind]["logits"], atol=1e-4
    )


@pytest.mark.parametrize("kind", ["adapter", "full"])
def test_training_resumes_as_if_never_stopped(release, store, tmp_path, kind):
    shutil.copy(release / kind / "training_state.safetensors", tmp_path)
    options = ["--output", tmp_path, "--steps", 7] + ["--full"] * (kind == "full")
    result = command_json("finetune", *scene.TRAINING, *options)
    assert result["resumed_from"] == 2
    losses = read_json(release / "training.json")[kind]["losses"]
    assert result["losses"] == pytest.approx(losses[2:], rel=1e-3)


@pytest.mark.parametrize("name", ["single.safetensors", "sharded"])
def test_saved_checkpoint_has_its_tensors_and_metadata(release, name):
    checkpoint = open_checkpoint(release / "checkpoints" / name)
    assert (checkpoint.metadata["step"], checkpoint.metadata["note"]) == ("100", "text")
    assert checkpoint.keys() == scene.TENSORS.keys()
    for key, array in checkpoint.load().items():
        np.testing.assert_array_equal(array, scene.TENSORS[key], strict=True)


def revive(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return fsspec.AbstractFileSystem.from_json(path.read_text())


@pytest.mark.parametrize("suffix", ["pickle", "json"])
@pytest.mark.parametrize(
    ("name", "protocol", "path"),
    [
        ("cached", "millpond", "bucket/web.bin"),
        ("chained", "millpond", "bucket/web.bin"),
        ("scheme", "millpond+s3", "millpond+s3://bucket/web.bin"),
        ("http", "millpond+http", f"millpond+{WEB_URL}"),
    ],
)
def test_filesystem_comes_back_with_its_settings(release, store, name, protocol, path, suffix):
    fs = revive(release / f"filesystems/{name}.{suffix}")
    assert isinstance(fs, CachedFileSystem)
    assert (fs.protocol, fs.config) == (protocol, CacheConfig(**scene.PICKLED_SETTINGS))
    for each in (fs, pickle.loads(pickle.dumps(fs)), fs.from_json(fs.to_json())):
        assert each.cat_file(path) == scene.FILES["web.bin"]


def test_snapshot_comes_back_with_its_listing_and_versions(release, store):
    snapshot = revive(release / "filesystems/snapshot.pickle")
    assert snapshot.find("bucket/files") == ["bucket/files/a.bin", "bucket/files/deep/b.bin"]
    assert store.requests() == 0
    assert snapshot.cat_file("bucket/files/deep/b.bin") == scene.FILES["files/deep/b.bin"]
    with pytest.raises(PermissionError):
        snapshot.rm("bucket/files/a.bin")


def test_config_comes_back_from_its_pickle(release):
    config = revive(release / "filesystems/config.pickle")
    assert config == CacheConfig(**scene.PICKLED_SETTINGS)
    assert config.for_url("s3://bucket/model/config.json").max_staleness == 5


@since_0_2
def test_pin_and_limit_still_hold(release, store, tmp_path, monkeypatch):
    unpack(release / "pinned.tar.gz", tmp_path)
    monkeypatch.setenv("MILLPOND_CACHE_DIR", str(tmp_path / "pinned"))
    run_command("cache", "clear")
    assert command_json("cache", "stats")["limit_bytes"] == 70_000_000
    folder = Path(local_path("s3://bucket/files", offline=True))
    for name in ("a.bin", "deep/b.bin"):
        assert (folder / name).read_bytes() == scene.FILES[f"files/{name}"]
    assert store.requests() == 0


@since_0_2
def test_shared_tier_s_blocks_are_hits(release, store, tmp_path):
    unpack(release / "fleet.tar.gz", tmp_path)
    settings = {"shared_cache": str(tmp_path / "fleet"), "block_size": scene.BLOCK_SIZE}
    fs = CachedFileSystem(fsspec.filesystem("s3"), **settings)
    assert fs.cat_file("bucket/files/a.bin") == scene.FILES["files/a.bin"]
    assert (fs.stats().shared_hits, store.stats()["bytes"]) == (3, 0)


@since_0_2
@pytest.mark.parametrize("name", scene.PIPELINES)
def test_pipeline_state_resumes_in_the_recorded_order(release, store, name):
    expected = read_json(release / "pipelines.json")[name]
    loader = scene.pipeline_loader(**scene.PIPELINES[name])
    loader.load_state_dict(expected["state"])
    assert expected["rest"]
    assert (list(loader), list(loader)) == (expected["rest"], expected["next"])


@since_0_2
def test_saved_step_has_its_nesting(release):
    saves = CheckpointManager(release / "checkpoints/steps")
    assert saves.steps() == [100]
    state = saves.restore()
    assert repr(state) == repr(scene.NEST)
    assert state["model"]["a.b"] is state["model"]["tied"]


@since_0_2
def test_unfinished_embedding_resumes(release, store, tmp_path):
    for name in ("encoder", "vectors.npy.unfinished"):
        shutil.copytree(release / name, tmp_path / name)
    model, output = tmp_path / "encoder", tmp_path / "vectors.npy"
    done = command_json("embed", model, *scene.EMBEDDING, "--output", output, "--allow-missing")
    assert (done["resumed_at"], done["records"]) == (16, 21)
    np.testing.assert_allclose(
        np.load(output)[:20], load_encoder(model).embed(scene.LINES), atol=1e-4
    )
