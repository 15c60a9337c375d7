"""Finding a checkpoint from a URL, and saying what is wrong when there is none."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile
import zipfile

import pytest

from millpond.fs._access import open_store
from millpond.tensor_io import FormatError, open_checkpoint, save_checkpoint
from millpond.tensor_io.checkpoints._opening import open_with_companions
from tests.support.checkpoint_files import (
    WRITERS,
    assert_same,
    random_tensors,
    write_npz,
    write_safetensors,
    write_sharded,
    write_torch,
)

TENSORS = random_tensors()


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_opens_by_its_file_and_by_its_folder(tmp_path, kind):
    root = WRITERS[kind](tmp_path, TENSORS)
    for url in (root, tmp_path, f"{tmp_path}/", tmp_path.as_uri()):
        assert_same(open_checkpoint(url).load(), TENSORS)


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy_torch", "npz", "gguf"])
def test_format_is_told_by_content_and_not_by_name(tmp_path, kind):
    misnamed = WRITERS[kind](tmp_path, TENSORS).rename(tmp_path / "weights.npy")
    assert_same(open_checkpoint(misnamed), TENSORS)


def test_no_framework_and_no_unused_code_is_imported(tmp_path):
    for kind, write in WRITERS.items():
        (tmp_path / kind).mkdir()
        write(tmp_path / kind, TENSORS)
    script = """if True:
        import pathlib, sys
        from millpond.tensor_io import open_checkpoint
        open_checkpoint("safetensors").load()
        print(*(name for name in sys.modules if "._formats." in name))
        assert all(len(open_checkpoint(path).load()) == 4 for path in pathlib.Path().iterdir())
        print(*sys.modules)
    """
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr
    formats, modules = run.stdout.decode().splitlines()
    loaded = {name.partition("._formats.")[2] for name in formats.split()}
    assert loaded == {"_registry", "_sniff", "_names", "_sharded", "_safetensors"}
    unwanted = {
        "torch",
        "tensorflow",
        "safetensors",
        "gguf",
        "numba",
        "millpond.tensor_io.datasets",
    }
    assert not unwanted & set(modules.split())


def test_folder_prefers_safetensors(tmp_path):
    write_torch(tmp_path, random_tensors(seed=1))
    write_sharded(tmp_path, TENSORS)
    assert_same(open_checkpoint(tmp_path), TENSORS)


def test_numbered_shards_without_an_index_are_joined_but_one_opens_alone(tmp_path):
    write_sharded(tmp_path, TENSORS).unlink()
    assert_same(open_checkpoint(tmp_path), TENSORS)
    assert len(open_checkpoint(tmp_path / "model-00001-of-00002.safetensors")) == 2
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "first", "total"),
    [
        ("model-{:05}-of-{:05}.safetensors", 0, 4),
        ("model-{:05}-of-{:05}.safetensors", 0, 3),
        ("model-{:05}-of-{:06}.safetensors", 1, 4),
        ("unet-{:05}-of-{:05}.fp16.safetensors", 1, 4),
        ("model.safetensors-{:05}-of-{:05}.safetensors", 1, 4),
        ("w[0]_{}_of_{}.safetensors", 0, 4),
        ("{}of{}.SAFETENSORS", 1, 4),
    ],
)
def test_shards_numbered_in_any_usual_way_load_whole_or_say_so(
    tmp_path, caplog, pattern, first, total
):
    shards = [tmp_path / pattern.format(first + n, total) for n in range(4)]
    for shard, (name, array) in zip(shards, TENSORS.items(), strict=True):
        write_safetensors(tmp_path, {name: array}).rename(shard)
    assert_same(open_checkpoint(tmp_path), TENSORS)
    assert not caplog.records
    assert len(open_checkpoint(shards[2])) == 1
    assert "without the other shards" in caplog.text
    shards[2].unlink()
    with pytest.raises(FileNotFoundError, match="is missing"):
        open_checkpoint(tmp_path)


def test_an_epoch_of_a_run_is_not_a_shard(tmp_path, caplog):
    write_torch(tmp_path, TENSORS).rename(tmp_path / "epoch_3_of_10.pt")
    assert_same(open_checkpoint(tmp_path), TENSORS)
    assert not caplog.records


def test_tensors_and_shards_that_an_index_leaves_out_are_named(tmp_path, caplog):
    index = write_sharded(tmp_path, TENSORS)
    homes = {"layer00.weight": "model-00001-of-00002.safetensors"}
    index.write_text(json.dumps({"weight_map": homes}))
    assert list(open_checkpoint(index)) == list(homes)
    assert "without layer01.weight" in caplog.text
    assert "without model-00002-of-00002.safetensors" in caplog.text


@pytest.mark.parametrize("store", ["memory", "local"])
def test_a_name_with_brackets_is_a_name(tmp_path, store):
    base = f"memory://{tmp_path.name}" if store == "memory" else tmp_path
    others = random_tensors(seed=1)
    for name in ("run{}", "w{}.safetensors"):
        for options in ({}, {"max_shard_bytes": 1000}, {}):
            save_checkpoint(decoy := f"{base}/{name.format('1')}", others, **options)
            save_checkpoint(url := f"{base}/{name.format('[1]')}", TENSORS, **options)
            assert_same(open_checkpoint(url), TENSORS)
            assert_same(open_checkpoint(decoy), others)


def test_folder_of_several_checkpoints_lists_them(tmp_path):
    write_npz(tmp_path, TENSORS).rename(tmp_path / "best.npz")
    write_npz(tmp_path, TENSORS).rename(tmp_path / "last.npz")
    with pytest.raises(ValueError, match=r"several checkpoints \(best.npz, last.npz\)"):
        open_checkpoint(tmp_path)


def test_mistyped_path_and_folder_of_other_files_are_told_apart(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"modle\.safetensors does not exist"):
        open_checkpoint(tmp_path / "modle.safetensors")
    with pytest.raises(FileNotFoundError, match=r"holds no checkpoint, only config\.json"):
        open_checkpoint(tmp_path)


def test_missing_shard_is_named(tmp_path):
    write_sharded(tmp_path, TENSORS)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors is missing"):
        open_checkpoint(tmp_path)


def test_index_that_does_not_match_its_shards_is_refused(tmp_path):
    index = write_sharded(tmp_path, TENSORS)
    index.write_text(index.read_text().replace("layer00", "layer99"))
    with pytest.raises(FormatError, match="layer99"):
        open_checkpoint(index)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_index_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    index = write_sharded(tmp_path, TENSORS)
    index.write_text(index.read_text(), encoding=encoding, newline="\r\n")
    assert_same(open_checkpoint(index), TENSORS)


@pytest.mark.parametrize(
    "name",
    ["../{}", "{folder}/{}", "a/../../{}", "..\\{}", "%2e%2e/{}", "file://{folder}/{}", "{}?a", ""],
)
def test_shard_name_cannot_leave_its_folder(tmp_path, name):
    outside = write_safetensors(tmp_path, TENSORS)
    (index := tmp_path / "inner" / "model.safetensors.index.json").parent.mkdir()
    homes = dict.fromkeys(TENSORS, name.format(outside.name, folder=tmp_path))
    index.write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(FormatError, match="outside its folder"):
        open_checkpoint(index)


def archived(opener, add):
    with opener(buffer := io.BytesIO()) as archive:
        add(archive)
    return buffer.getvalue()


IMPOSTORS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n",
    "HTML page": b"\n<!DOCTYPE html><html><title>404</title></html>",
    "XML document": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "JSON with no weight_map": b'{"error": "Repository not found"}',
    "text, not": b"Entry not found",
    "gzip": gzip.compress(b"weights"),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(64),
    "zeros": bytes(4096),
    "plain Python pickle": pickle.dumps({"a": 1}),
    "tar archive": archived(
        lambda file: tarfile.open(fileobj=file, mode="w"),  # noqa: SIM115
        lambda archive: archive.addfile(tarfile.TarInfo("a")),
    ),
    "zip archive holding notes.txt": archived(
        lambda file: zipfile.ZipFile(file, "w"), lambda archive: archive.writestr("notes.txt", "")
    ),
}


@pytest.mark.parametrize("really", IMPOSTORS)
def test_error_says_what_a_file_really_is(tmp_path, really):
    (tmp_path / "model.safetensors").write_bytes(IMPOSTORS[really])
    for url in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(FormatError, match=f"model.safetensors is .*{really}"):
            open_checkpoint(url)


def test_version_changes_with_any_shard(tmp_path):
    write_sharded(tmp_path, TENSORS)
    before = open_checkpoint(tmp_path).version
    assert open_checkpoint(tmp_path).version == before
    shard = tmp_path / "model-00002-of-00002.safetensors"
    (tmp_path / "draft").write_bytes(shard.read_bytes()[:-1] + b"\1")
    (tmp_path / "draft").replace(shard)
    assert open_checkpoint(tmp_path).version != before


@pytest.mark.parametrize("kind", ["safetensors", "sharded", "torch"])
def test_companions_are_found_beside_the_weights(tmp_path, kind):
    root = WRITERS[kind](tmp_path, TENSORS)
    (tmp_path / "config.json").write_text("{}")
    for url in (tmp_path, root):
        checkpoint, files = open_with_companions(*open_store(url), ["config.json", "absent.json"])
        assert {name: blob.read(0, 9) for name, blob in files.items()} == {"config.json": b"{}"}
        assert_same(checkpoint, TENSORS)
