"""S3, Azure and GCS against servers that we did not write."""

import json
import uuid

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from millpond.fs import ObjectChangedError, local_path
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.reading import BLOCK, cached, contents, noise
from tests.support.servers import gcs_options
from tests.support.web import ranged

STORES = {
    "s3": ("s3", "seaweedfs", {}),
    "s3 through s3fs": ("s3", "seaweedfs", {"config_kwargs": {"user_agent_extra": "tests"}}),
    "azure": ("az", "azurite", {}),
    "gcs": ("gs", "gcs_emulator", {}),
}
OLD, NEW = noise(9 * BLOCK + 7), noise(9 * BLOCK + 7, 1)


class Bucket:
    def __init__(self, protocol, options):
        self.protocol, self.options = protocol, options
        self.bare = fsspec.filesystem(protocol, use_listings_cache=False, **options)
        self.fs, self.root = cached(protocol, options), f"bucket/{uuid.uuid4().hex}"
        self.url = f"{protocol}://{self.root}"

    def put(self, name, data):
        self.bare.pipe_file(f"{self.root}/{name}", data)
        return f"{self.root}/{name}"


@pytest.fixture(params=STORES)
def bucket(request):
    protocol, server, options = STORES[request.param]
    return Bucket(protocol, request.getfixturevalue(server) | options)


def test_reads_are_exact_then_cached_then_rechecked(bucket, wait, cache_dir):
    fs, path = bucket.fs, bucket.put("a", OLD)
    assert fs.cat_file(path, BLOCK + 5, 2 * BLOCK + 9) == OLD[BLOCK + 5 : 2 * BLOCK + 9]
    assert fs.cat(bucket.put("empty", b"")) == b""
    assert fs.cat(path) == OLD
    wait(61)
    assert (fs.cat(path), fs.stats().bytes_fetched) == (OLD, len(OLD))
    bucket.put("a", NEW)
    wait(61)
    assert fs.cat(path) == NEW
    for prefix, options in [("::", {bucket.protocol: dict(bucket.options)}), ("+", bucket.options)]:
        with fsspec.open(f"millpond{prefix}{bucket.url}/a", **options) as file:
            assert file.read() == NEW
    assert not any(b"s3cret" in it or b"AccountKey" in it for it in contents(cache_dir).values())


@pytest.mark.parametrize("change", ["overwrite", "remove"])
def test_a_change_while_open_is_an_error(bucket, change):
    if bucket.protocol == "gs" and change == "overwrite":
        pytest.skip("the emulator serves the newest generation, whichever is asked for")
    with bucket.fs.open(path := bucket.put("a", OLD)) as file:
        assert file.read(9) == OLD[:9]
        bucket.put("a", NEW) if change == "overwrite" else bucket.bare.rm_file(path)
        with pytest.raises(ObjectChangedError):
            file.read()


def test_gcs_reads_name_the_generation_that_was_opened(site):
    def answer(request):
        if not request.path.startswith("/download/"):
            info = {"kind": "storage#object", "name": "a", "size": len(OLD), "generation": latest}
            return 200, {"Content-Type": "application/json"}, json.dumps(info).encode()
        if request.query.get("generation", latest) != latest:
            return 404, {}, b""
        return ranged(request, {}, OLD if latest == "1" else NEW)

    site.intercept, latest = answer, "1"
    with cached("gs", gcs_options(site.endpoint)).open("bucket/a") as file:
        assert file.read(9) == OLD[:9]
        latest = "2"
        with pytest.raises(ObjectChangedError):
            file.read()


def test_listings_are_the_bare_ones_and_name_the_same_versions(bucket):
    files = {"a.bin": OLD, "b.txt": b"b", "sub/c.bin": b"c", "sub/deep/d": b"d"}
    for name, data in files.items():
        bucket.put(name, data)
    fs, bare, root = bucket.fs, bucket.bare, bucket.root
    fs.info(f"{root}/a.bin")  # the GCS emulator's downloads do not name their generation
    fs.cat(f"{root}/a.bin")
    assert sorted(fs.ls(root, detail=False)) == sorted(bare.ls(root, detail=False))
    assert fs.find(root) == sorted(bare.find(root)) == [f"{root}/{name}" for name in files]
    assert fs.glob(f"{root}/*/*") == [f"{root}/sub/c.bin", f"{root}/sub/deep"]
    assert fs.glob(f"{root}/**/*.bin") == [f"{root}/a.bin", f"{root}/sub/c.bin"]
    assert (fs.find(f"{root}/su"), fs.find(f"{root}/b.txt")) == ([], [f"{root}/b.txt"])
    assert fs.isdir(f"{root}/sub") and fs.isdir("bucket") and not fs.exists(f"{root}/su")
    assert fs.modified(f"{root}/a.bin").year >= 2025
    copy = local_path(bucket.url, storage_options=bucket.options, block_size=BLOCK)
    assert contents(copy) == files
    assert fs.stats().bytes_fetched == sum(map(len, files.values()))


def test_writes_pass_through(bucket):
    fs, path = bucket.fs, f"{bucket.root}/a"
    assert not fs.exists(path)
    fs.pipe(path, OLD)
    assert (fs.cat(path), fs.ls(bucket.root, detail=False)) == (OLD, [path])
    with fs.open(path, "wb") as file:
        file.write(NEW)
    assert fs.cat(path) == bucket.bare.cat(path) == NEW
    fs.rm_file(path)
    assert (fs.exists(path), fs.find(bucket.root)) == (False, [])


def test_a_checkpoint_is_saved_and_opened_again(bucket):
    for seed in (0, 1):
        tensors = {name: np.random.default_rng(seed).random((40, 40)) for name in "abc"}
        save_checkpoint(bucket.url, tensors, max_shard_bytes=20_000, storage_options=bucket.options)
        with open_checkpoint(bucket.url, storage_options=bucket.options) as checkpoint:
            np.testing.assert_equal(checkpoint.load(), tensors)


@pytest.mark.parametrize("megabytes", [1, 35])
def test_a_save_makes_no_copy_in_the_store_and_is_read_back_from_the_cache(
    bucket, megabytes, monkeypatch
):
    monkeypatch.setattr(type(bucket.bare), "_cp_file", None)
    tensors = {"w": np.frombuffer(noise(megabytes * 10**6), np.uint8)}
    options = {"storage_options": bucket.options, "block_size": 3_000_000}
    save_checkpoint(bucket.url, iter(tensors.items()), **options)
    assert np.array_equal(open_checkpoint(bucket.url, offline=True, **options)["w"], tensors["w"])
    (path,) = bucket.bare.find(bucket.root)
    assert np.array_equal(safetensors.numpy.load(bucket.bare.cat_file(path))["w"], tensors["w"])


@pytest.mark.parametrize("bucket", ["s3", "s3 through s3fs"], indirect=True)
def test_odd_keys_are_signed_as_the_server_expects(bucket):
    names = ["a b", "a+b", "a%20b", "é/中", "q?x=1&y", "#1", "~!$'(),;=@:", "[1]", "*", 'x"<>|^`']
    for name in names:
        path, requests = bucket.put(name, name.encode()), bucket.fs.stats().requests
        assert bucket.fs.cat_file(path) == name.encode()
        assert bucket.fs.stats().requests - requests == 1  # so none was refused
    copy = local_path(bucket.url, storage_options=bucket.options)
    assert contents(copy) == {name: name.encode() for name in names}


@pytest.mark.parametrize("bucket", ["s3", "s3 through s3fs"], indirect=True)
def test_a_wrong_secret_is_refused(bucket):
    fs = cached("s3", bucket.options | {"secret": "wrong"})
    for ask in (fs.cat, fs.exists, fs.ls):
        with pytest.raises(PermissionError, match="check your credentials"):
            ask(bucket.put("a", b"a"))


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_removing_a_glob_shows_at_once(bucket):
    fs, paths = bucket.fs, [bucket.put(name, b"") for name in ("a/x.tmp", "b/x.tmp", "b/x")]
    assert all(map(fs.exists, paths))
    fs.rm(f"{bucket.root}/*/*.tmp")
    assert list(map(fs.exists, paths)) == [False, False, True]


def test_a_version_id_reads_that_version(seaweedfs):
    options = seaweedfs | {"version_aware": True}
    bare = fsspec.filesystem("s3", **options)
    bare.mkdir("versioned")
    bare.make_bucket_versioned("versioned")
    bare.pipe_file("versioned/a", OLD)
    version = bare.info("versioned/a", refresh=True)["VersionId"]
    bare.pipe_file("versioned/a", NEW)
    assert cached("s3", options).cat(f"versioned/a?versionId={version}") == OLD
    assert cached("s3", options).cat("versioned/a") == NEW
    for name in ("d/b", "gone"):
        bare.pipe_file(f"versioned/{name}", b"x")
    bare.rm_file("versioned/gone")
    ours, theirs = (
        {it["name"]: (it["size"], it.get("VersionId")) for it in fs.ls("versioned", detail=True)}
        for fs in (cached("s3", options), bare)
    )
    assert ours == theirs and ours.keys() == {"versioned/a", "versioned/d"}
