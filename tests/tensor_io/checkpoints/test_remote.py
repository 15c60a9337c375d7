"""Checkpoints in a store: what is fetched, and what happens when the store or the cache changes."""

import gc
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from millpond.fs import ObjectChangedError
from millpond.tensor_io import FormatError, open_checkpoint
from millpond.tensor_io.checkpoints._loading import CheckpointInternals
from tests.support.checkpoint_files import (
    WRITERS,
    assert_same,
    random_tensors,
    write_safetensors,
    write_sharded,
)

BLOCK = 2**16
TENSORS = random_tensors(8, (256, 256))  # four blocks each
TENSOR_BYTES = 4 * BLOCK
REPLACEMENT = random_tensors(8, (256, 256), seed=1)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setenv("MILLPOND_BLOCK_SIZE", str(BLOCK))


@pytest.fixture
def folder(origin):
    (origin.bucket / "model").mkdir()
    return origin.bucket / "model"


def replace_files(origin, write, tmp_path):
    write(tmp_path, REPLACEMENT)
    for file in tmp_path.iterdir():
        origin.put(f"model/{file.name}", file.read_bytes())


@pytest.mark.parametrize("kind", WRITERS)
def test_folder_loads_once_and_then_moves_no_data(origin, folder, kind):
    WRITERS[kind](folder, TENSORS)
    stored_bytes = sum(file.stat().st_size for file in folder.iterdir())
    assert_same(open_checkpoint(origin.s3("model")).load(), TENSORS)
    assert origin.stats()["bytes"] <= stored_bytes
    origin.reset()
    assert_same(open_checkpoint(origin.s3("model")).load(), TENSORS)
    assert origin.requests() == 0


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "torch", "distributed", "tensorflow"])
def test_folder_on_plain_http_is_found_without_a_listing(origin, folder, kind):
    WRITERS[kind](folder, TENSORS)
    assert_same(open_checkpoint(origin.http("model/")).load(), TENSORS)
    assert_same(open_checkpoint(origin.http("model?signature=a")).load(), TENSORS)


def test_web_server_with_folder_pages_and_403_for_absent_files(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def send_error(self, code, *details):
            super().send_error(403)

    for name in ("model", "partial"):
        (tmp_path / name).mkdir()
        write_sharded(tmp_path / name, TENSORS)
    (tmp_path / "partial" / "model-00002-of-00002.safetensors").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert_same(open_checkpoint(f"{url}/model").load(), TENSORS)
            with pytest.raises(PermissionError, match="modle"):
                open_checkpoint(f"{url}/modle")
            with pytest.raises(PermissionError, match="00002-of-00002"):
                open_checkpoint(f"{url}/partial")
        finally:
            server.shutdown()


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_mistyped_url_missing_shard_and_truncated_shard_are_named(origin, folder, scheme):
    url = getattr(origin, scheme)
    write_sharded(folder, TENSORS)
    shard = folder / "model-00002-of-00002.safetensors"
    data = shard.read_bytes()
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="modle does not exist"):
        open_checkpoint(url("modle"))
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        open_checkpoint(url("model"))
    shard.write_bytes(data[:-1])
    with pytest.raises(FormatError, match=f"{shard.name} is a truncated"):
        open_checkpoint(url("model")).load()


@pytest.mark.parametrize("key", ["modle", "model/page.pt", "model"])
def test_errors_hold_no_credentials(origin, folder, key):
    write_sharded(folder, TENSORS)
    (folder / "model-00002-of-00002.safetensors").unlink()
    (folder / "page.pt").write_text("<html></html>")
    url = origin.http(f"{key}?X-Amz-Signature=hunter2").replace("://", "://user:hunter2@")
    with pytest.raises((FileNotFoundError, FormatError)) as caught:
        open_checkpoint(url)
    assert "hunter2" not in str(caught.value)


def test_specs_fetch_the_header_and_one_tensor_little_more_than_itself(origin, folder):
    write_safetensors(folder, TENSORS)
    checkpoint = open_checkpoint(origin.s3("model/model.safetensors"))
    assert len(checkpoint.specs) == len(TENSORS)
    assert "layer05.weight" in checkpoint
    assert origin.stats()["bytes"] == BLOCK
    origin.reset()
    assert np.array_equal(checkpoint["layer05.weight"], TENSORS["layer05.weight"])
    assert origin.stats()["bytes"] <= TENSOR_BYTES + BLOCK


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "torch", "legacy_torch", "gguf"])
def test_one_small_tensor_moves_at_most_four_blocks(origin, folder, kind):
    small = {"layer03.zbias": np.arange(9, dtype=np.float32)}
    root = WRITERS[kind](folder, dict(sorted((TENSORS | small).items())))
    assert_same(open_checkpoint(origin.s3(f"model/{root.name}")).load(small), small)
    assert origin.stats()["bytes"] <= 4 * BLOCK


@pytest.mark.parametrize("kind", ["safetensors", "torch"])
def test_many_small_tensors_cost_requests_by_the_block(origin, folder, kind):
    root = WRITERS[kind](folder, tensors := random_tensors(400, (16, 16)))
    assert_same(open_checkpoint(origin.s3(f"model/{root.name}")).load(), tensors)
    assert origin.stats()["gets"] <= root.stat().st_size // BLOCK + 1


@pytest.mark.parametrize("kind", ["safetensors", "torch", "distributed", "tensorflow", "gguf"])
@pytest.mark.parametrize(
    ("index", "blocks"),
    [(np.s_[16:32], 16), (np.s_[[60, 3, 4]], 3), (np.s_[::16], 4)],
    ids=["quarter", "list", "stepped"],
)
def test_rows_fetch_only_the_blocks_that_hold_them(origin, folder, kind, index, blocks):
    tensors = random_tensors(1, (64, BLOCK // 4))  # a row is a block
    root = WRITERS[kind](folder, tensors)
    rows = open_checkpoint(origin.s3(f"model/{root.name}")).slice("layer00.weight")
    origin.reset()
    assert np.array_equal(rows[index], tensors["layer00.weight"][index])
    allowed = blocks + min(blocks, 4) + 2
    assert (
        origin.stats()["bytes"]
        <= (64 if kind == "distributed" and blocks == 4 else allowed) * BLOCK
    )


def test_four_ranks_on_one_host_fetch_one_copy(origin, folder):
    write_sharded(folder, TENSORS)
    origin.set(latency_ms=30)
    script = """if True:
        import sys
        from millpond.tensor_io import open_checkpoint
        print(flush=True), input()
        print(sum(a.sum(dtype="f8") for a in open_checkpoint(sys.argv[1]).load().values()))
    """
    command = [sys.executable, "-c", script, origin.http("model")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    totals = [float(rank.communicate()[0]) for rank in ranks]
    assert totals == pytest.approx(
        [sum(a.sum(dtype="f8") for a in TENSORS.values())] * 4, rel=1e-12
    )
    assert origin.stats()["bytes"] <= 1.1 * len(TENSORS) * TENSOR_BYTES


def test_stream_through_a_small_cache_fetches_each_block_about_once(origin, folder):
    root = write_safetensors(folder, tensors := random_tensors(32, (256, 256)))
    checkpoint = open_checkpoint(origin.s3("model"), disk_bytes=32 * BLOCK, memory_bytes=0)
    for name, array in checkpoint.stream():
        assert np.array_equal(array, tensors[name])
    assert origin.stats()["bytes"] <= 1.1 * root.stat().st_size


def test_prefetch_reports_every_byte_and_leaves_nothing_to_fetch(origin, folder):
    write_sharded(folder, TENSORS)
    checkpoint, finished = open_checkpoint(origin.s3("model")), threading.Event()
    total = CheckpointInternals(checkpoint).prefetch(
        TENSORS, progress=lambda done, all_: done == all_ and finished.set()
    )
    assert total == len(TENSORS) * TENSOR_BYTES
    assert finished.wait(30)
    origin.reset()
    assert_same(checkpoint, TENSORS)
    assert origin.requests() == 0


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "torch", "distributed", "tensorflow"])
def test_replaced_during_a_load_is_an_error_and_reopening_gives_the_new_one(
    origin, folder, tmp_path, kind
):
    WRITERS[kind](folder, TENSORS)
    checkpoint = open_checkpoint(origin.s3("model"))
    first_half = {name: TENSORS[name] for name in list(TENSORS)[:4]}
    loaded = checkpoint.load(first_half)
    replace_files(origin, WRITERS[kind], tmp_path)
    with pytest.raises(ObjectChangedError):
        checkpoint.load()
    assert_same(loaded, first_half)
    reopened = open_checkpoint(origin.s3("model"))
    assert_same(reopened.load(), REPLACEMENT)
    assert reopened.version != checkpoint.version


def test_shards_confirmed_at_different_times_are_never_mixed(origin, folder, tmp_path):
    write_sharded(folder, TENSORS)
    open_checkpoint(origin.s3("model/model-00001-of-00002.safetensors")).load()
    replace_files(origin, write_sharded, tmp_path)
    assert_same(open_checkpoint(origin.s3("model")).load(), REPLACEMENT)


def test_open_checkpoint_keeps_its_version_while_it_is_cached(origin, folder):
    write_safetensors(folder, TENSORS)
    checkpoint = open_checkpoint(origin.s3("model"), max_staleness=0)
    checkpoint.load()
    origin.put("model/model.safetensors", safetensors.numpy.save(REPLACEMENT))
    assert_same(checkpoint, TENSORS)
    assert_same(open_checkpoint(origin.s3("model"), max_staleness=0), REPLACEMENT)


def test_warm_checkpoint_loads_offline(origin, folder):
    write_sharded(folder, TENSORS)
    open_checkpoint(origin.s3("model")).load()
    origin.set(down=1)
    assert_same(open_checkpoint(origin.s3("model"), offline=True, max_staleness=0).load(), TENSORS)


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "tensorflow", "gguf"])
def test_folder_that_was_only_prefetched_opens_offline(origin, folder, kind):
    root = WRITERS[kind](folder, TENSORS)
    fs, path = fsspec.url_to_fs("millpond::" + origin.s3("model"))
    fs.prefetch(fs.find(path))
    origin.set(down=1)
    for key in ("model", f"model/{root.name.removesuffix('.index')}"):
        assert_same(open_checkpoint(origin.s3(key), offline=True).load(), TENSORS)
    with pytest.raises(OSError, match="other is not cached"):
        open_checkpoint(origin.s3("other"), offline=True)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_arrays_survive_eviction_and_a_wiped_cache(origin, folder, cache_dir, framework):
    write_safetensors(folder, TENSORS)
    origin.put("other.safetensors", safetensors.numpy.save(REPLACEMENT))
    settings = {"disk_bytes": 24 * BLOCK, "memory_bytes": 0}
    with open_checkpoint(origin.s3("model"), **settings) as checkpoint:
        loaded = checkpoint.load(framework=framework)
    assert_same(open_checkpoint(origin.s3("other.safetensors"), **settings), REPLACEMENT)
    shutil.rmtree(cache_dir)
    gc.collect()
    assert_same(loaded, TENSORS)


@pytest.mark.parametrize(
    "settings", [{}, {"disk_bytes": 0}, {"block_size": 5000}, {"block_size": 0}]
)
def test_writing_to_torch_tensors_never_reaches_the_cache(origin, folder, settings):
    write_safetensors(folder, tensors := TENSORS | {"small": np.ones(3)})
    checkpoint = open_checkpoint(origin.s3("model"), **settings)
    for tensor in checkpoint.load(framework="torch").values():
        assert not tensor.zero_().any()
    assert_same(checkpoint, tensors)
