"""`snapshot`, and its form as ordinary files: `local_path` and `fsspec.open_local`."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

from millpond.fs import ObjectChangedError, local_path
from tests.support.caches import statuses
from tests.support.reading import BLOCK, cached, contents, in_new_process, noise

FILES = {"config.json": b"{}", "sub/é x.bin": noise(9 * BLOCK), "sub/empty": b"", "[1].txt": b"1"}
PRINT_PATH = "import sys; from millpond.fs import local_path; print(local_path(sys.argv[1]))"


@pytest.fixture
def folder(origin):
    for name, data in FILES.items():
        origin.put(f"m/{name}", data)
    origin.put("m2/beside", b"")
    return origin.s3("m")


def test_a_snapshot_is_fixed_by_one_fresh_listing(origin, folder, wait):
    fs = cached("s3")
    fs.find(folder)
    origin.put("m/config.json", b"[1]")
    origin.reset()
    snapshot = fs.snapshot(folder)
    assert origin.stats()["lists"] == 1
    assert snapshot.cat(f"{folder}/config.json") == b"[1]"
    for name in ("config.json", "sub/é x.bin", "later"):
        origin.put(f"m/{name}", b"later")
    wait(61)
    for view in (snapshot, pickle.loads(pickle.dumps(snapshot))):
        assert view.find(folder) == sorted(f"bucket/m/{name}" for name in FILES)
        assert view.glob(f"{folder}/*/e*") == ["bucket/m/sub/empty"]
        assert [at for at, _, _ in view.walk(folder)] == ["bucket/m", "bucket/m/sub"]
        assert not view.exists(f"{folder}/later")
        assert view.cat(f"{folder}/config.json") == b"[1]"
        with pytest.raises(ObjectChangedError):
            view.cat(f"{folder}/sub/é x.bin")


def test_a_snapshot_of_a_file_or_a_glob(folder):
    for prefix in (f"{folder}/config.json", f"{folder}/*.json", f"{folder}*/c*"):
        assert cached("s3").snapshot(prefix).cat(f"{folder}/*") == {"bucket/m/config.json": b"{}"}
    with pytest.raises(FileNotFoundError, match="s3://bucket/none"):
        cached("s3").snapshot("bucket/none")


def test_a_snapshot_refuses_every_write(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    snapshot, a, b = cached("file").snapshot(tmp_path), f"{tmp_path}/a", f"{tmp_path}/b"
    calls = [("pipe", a, b""), ("touch", b), ("rm", a), ("mv", a, b), ("copy", a, b)]
    for method, *arguments in [*calls, ("open", a, "ab"), ("put", __file__, b), ("mkdir", b)]:
        with pytest.raises(PermissionError, match="read-only"):
            getattr(snapshot, method)(*arguments)
    assert contents(tmp_path) == {"a": b"a"}


def test_local_path_gives_read_only_files_counted_in_the_cache(origin, folder, cache_dir):
    path = Path(local_path(folder))
    assert contents(path) == FILES
    assert path.is_relative_to(cache_dir)
    assert not any((path / name).stat().st_mode & 0o222 for name in FILES)
    assert cached("s3").stats().disk_bytes >= sum(map(len, FILES.values()))
    origin.reset()
    assert local_path(f"{folder}/") == local_path(f"millpond::{folder}") == str(path)
    assert origin.requests() == 0


def test_local_path_of_a_file_a_glob_or_some_names(folder, tmp_path):
    for name in ("config.json", "[1].txt", "sub/empty"):
        path = Path(local_path(f"{folder}/{name}"))
        assert (path.name, path.read_bytes()) == (Path(name).name, FILES[name])
    assert contents(local_path(f"{folder}/*/e*")) == {"sub/empty": b""}
    chosen = contents(local_path(folder, include=["*.json", "*.bin"]))
    assert chosen.keys() == {"config.json", "sub/é x.bin"}
    assert local_path(tmp_path) == str(tmp_path)
    for url, include in [(f"{folder}/no", None), (folder, "*.no"), (tmp_path / "no", None)]:
        with pytest.raises(FileNotFoundError, match=r"[/.]no\b"):
            local_path(url, include=include)


def test_a_new_version_gets_a_new_path_and_the_old_one_stays(origin, folder, wait):
    old = local_path(folder)
    origin.put("m/config.json", b"[]")
    wait(61)
    origin.reset()
    assert contents(local_path(folder)) == FILES | {"config.json": b"[]"}
    assert contents(old) == FILES
    assert origin.stats()["bytes"] == 2


def test_a_file_replaced_since_the_listing_is_listed_again(origin, folder):
    cached("s3").find(folder)
    origin.put("m/config.json", b"[]")
    assert contents(local_path(folder)) == FILES | {"config.json": b"[]"}


def test_a_copy_that_fails_leaves_nothing(origin, folder, cache_dir, quick_retries):
    origin.set(error_rate=1)
    with pytest.raises(ConnectionError):
        local_path(folder)
    assert "files" not in {path.name for path in statuses(cache_dir)}
    origin.set(error_rate=0)
    assert contents(local_path(folder)) == FILES


def test_processes_share_one_copy_and_one_download(origin):
    data = origin.put("a", noise(2**20))
    origin.set(latency_ms=100)
    command = [sys.executable, "-c", PRINT_PATH, origin.http("a")]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    (path,) = {process.communicate()[0].strip() for process in processes}
    assert (Path(path).read_bytes(), origin.stats()["bytes"]) == (data, len(data))


def test_a_copy_is_pinned_until_its_process_exits(origin, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "1MiB")
    for name, size in [("ours", 10**5), ("theirs", 10**5), ("flood", 3 * 2**20)]:
        origin.put(name, noise(size))
    ours = local_path(origin.http("ours"))
    theirs = in_new_process(PRINT_PATH, origin.http("theirs"))
    assert os.path.exists(theirs)
    cached("http", block_size="64KiB").cat(origin.http("flood"))
    assert (Path(ours).read_bytes(), os.path.exists(theirs)) == (noise(10**5), False)
    with pytest.raises(OSError, match=r"no room.*raise disk_bytes"):
        local_path(origin.http("flood"))


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"[]"), Path.unlink])
def test_a_damaged_copy_is_made_again(origin, folder, damage):
    damaged = Path(local_path(folder), "config.json")
    damaged.chmod(0o644)
    damage(damaged)
    origin.reset()
    assert contents(local_path(folder)) == FILES
    assert origin.stats()["bytes"] <= len(FILES["config.json"])


def test_without_a_disk_tier_the_copy_goes_at_exit(origin, monkeypatch):
    origin.put("a", b"abc")
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "0")
    assert Path(local_path(origin.http("a"))).read_bytes() == b"abc"
    assert not os.path.exists(in_new_process(PRINT_PATH, origin.http("a")))


@pytest.mark.parametrize("prefix", ["millpond::", "millpond+"])
def test_open_local(folder, prefix):
    assert Path(fsspec.open_local(f"{prefix}{folder}/config.json")).read_bytes() == b"{}"
    paths = fsspec.open_local(f"{prefix}{folder}/sub/*")
    assert [Path(path).read_bytes() for path in paths] == [b"", FILES["sub/é x.bin"]]
