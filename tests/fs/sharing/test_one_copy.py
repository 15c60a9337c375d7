"""A file that is kept whole is on disk once, whoever reads it and however."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from millpond.cache._disk import Maintenance
from millpond.cache._settings import resolve_config
from millpond.fs import local_path, release_path
from millpond.fs._access import open_store
from tests.support.caches import block_files, flip_byte, wait_until
from tests.support.interrupts import at_every_step, ctrl_c
from tests.support.reading import cached, contents, in_new_process, noise


def test_a_local_path_takes_little_more_than_its_size(make_model, on_disk, cache_dir):
    model = make_model("big", size=2**21)
    assert contents(local_path(model.url)) == model.files
    assert model.size < on_disk() <= 1.1 * model.size
    assert on_disk() <= cached("s3").stats().disk_bytes + 44 * 2**10 <= 1.1 * model.size
    assert block_files(cache_dir) == []


def test_choices_and_versions_share_their_files(model, origin, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", str(int(1.6 * model.size)))
    everything, first = Path(local_path(model.url)), model.files
    origin.reset()
    weights = Path(local_path(model.url, include="weights/", exclude=["*3.bin", "*2.bin"]))
    single = Path(local_path(f"{model.url}/weights/1.bin"))
    assert sorted(contents(weights)) == ["weights/0.bin", "weights/1.bin"]
    assert origin.stats()["bytes"] == 0
    model.update()
    updated = Path(local_path(model.url, max_staleness=0))
    assert origin.stats()["bytes"] == 300_000 + 14 + 3
    assert (contents(everything), contents(updated)) == (first, model.files)
    assert all(single.samefile(it / "weights/1.bin") for it in (everything, weights, updated))


@pytest.mark.parametrize("block_size", [1000, 2**16, 100_000, 2**18, 2**22])
def test_a_whole_file_serves_reads_of_any_block_size(origin, cache_dir, block_size):
    data = origin.put("a", noise(700_001))
    local_path(origin.s3("a"))
    settings = {"block_size": block_size, "memory_bytes": 0}
    origin.reset()
    fs, random = cached("s3", **settings), np.random.default_rng(0)
    with fs.open("bucket/a") as file:
        assert b"".join(iter(lambda: file.read(2**16), b"")) == data
        for start in random.integers(0, len(data), 40).tolist():
            file.seek(start)
            assert file.read(999) == data[start : start + 999]
    for start, stop in np.sort(random.integers(0, len(data) + 9, (20, 2))).tolist():
        assert fs.cat_file("bucket/a", start, stop) == data[start:stop]
    store, path = open_store(origin.s3("a"), **settings)
    assert store.open(path).map(70_000, 700_001) == data[70_000:]
    assert (origin.requests(), block_files(cache_dir), fs.stats().repairs) == (0, [], 0)


def test_a_mapping_keeps_a_whole_file_whose_path_was_released(origin, command):
    data = origin.put("a", noise(2**20))
    release_path(path := local_path(origin.s3("a")))
    store, name = open_store(origin.s3("a"), block_size="256KiB")
    view = store.open(name).map(2**18, 2**20)
    assert command("cache", "clear")["in_use"] == 1
    assert (os.path.exists(path), view) == (False, data[2**18 :])
    del view
    assert command("cache", "clear")["in_use"] == 0


def test_cached_blocks_become_the_file_without_room_for_both(make_model, origin):
    model = make_model("m", shards=1, size=3 * 2**22)
    settings = {"disk_bytes": int(1.1 * model.size), "block_size": "1MiB", "memory_bytes": 0}
    cached("s3", **settings).prefetch(model.url)
    assert contents(local_path(model.url, **settings)) == model.files
    assert origin.stats()["bytes"] == model.size


def test_damage_costs_one_block_and_is_mended_for_every_path(origin, command):
    data, settings = origin.put("m/a", noise(2**20)), {"block_size": "64KiB", "memory_bytes": 0}
    paths = Path(local_path(origin.s3("m"), **settings), "a"), Path(local_path(origin.s3("m/a")))
    paths[0].chmod(0o644)
    flip_byte(paths[0], 200_000)
    origin.reset()
    assert cached("s3", **settings).cat("bucket/m/a") == data
    assert command("cache", "verify")["damaged"] == 3  # the file, and both copies
    assert Path(local_path(origin.s3("m"), **settings), "a") == paths[0]
    assert [path.read_bytes() for path in paths] == [data, data]
    assert (origin.stats()["bytes"], paths[1].stat().st_mode & 0o222) == (2**16, 0)


@pytest.mark.parametrize("part", ["data", "sums", "manifest", f"../t-{'?' * 32}/manifest"])
@pytest.mark.parametrize("damage", [b"", b"other", bytes(2**19), None], ids=lambda it: str(it)[:9])
def test_no_damage_to_a_part_of_a_copy_gives_a_wrong_byte(origin, cache_dir, part, damage):
    data = origin.put("a", noise(300_000))
    path = local_path(origin.http("a"))
    (file,) = cache_dir.glob(f"v1/entries/t-*-file/{part}")
    file.chmod(0o600)
    file.unlink() if damage is None else file.write_bytes(damage)
    store, name = open_store(origin.http("a"), block_size="128KiB", memory_bytes=0)
    assert store.open(name).map(0, 300_000) == data
    assert (local_path(origin.http("a")), Path(path).read_bytes()) == (path, data)


def test_a_path_is_evicted_once_every_call_that_gave_it_is_released(model, flood, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "3MB")
    path, _ = local_path(model.url), local_path(model.url)
    release_path(path)
    flood()
    assert contents(path) == model.files
    for spelling in (Path(path), path, "/no/such/path"):
        release_path(spelling)
    flood()
    assert not os.path.exists(path)


def test_a_server_can_go_through_more_models_than_fit(make_model, monkeypatch, on_disk):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "2MB")
    first, second = make_model("first"), make_model("second")
    path = local_path(first.url)
    with pytest.raises(
        OSError, match=r"no room for it beside 1\.\d MB that is pinned, leased or in use"
    ):
        local_path(second.url)
    release_path(path)
    assert contents(local_path(second.url)) == second.files
    assert on_disk() <= 2 * 10**6


def test_a_temporary_copy_is_deleted_when_it_is_released(model):
    path = local_path(model.url, disk_bytes=0)
    assert (Path(path).name, contents(path)) == ("llama-7b", model.files)
    release_path(path)
    wait_until(lambda: not os.path.exists(path))


def test_a_path_has_its_folders_own_name(model, origin):
    for url in (model.url, f"{model.url}/", f"{model.url}/*.json"):
        assert Path(local_path(url)).resolve().name == "llama-7b"
    assert Path(local_path(f"{model.url}/weights")).name == "weights"
    assert Path(local_path(origin.s3())).name == "bucket"


def test_patterns_that_leave_nothing_are_named(model):
    with pytest.raises(FileNotFoundError, match=r"is left by exclude=\['\*'\]"):
        local_path(model.url, exclude="*")


def test_without_hard_links_files_are_still_shared(model, monkeypatch, on_disk):
    def refuse(*_):
        raise PermissionError("operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert contents(local_path(model.url)) == model.files
    assert len(contents(local_path(model.url, include="*.bin"))) == 4
    assert on_disk() < 1.2 * model.size


def test_a_killed_copy_goes_on_from_where_it_was(origin, cache_dir, on_disk, command):
    data = origin.put("a", noise(3 * 2**22))
    origin.set(total_mbs=6)
    code = f"from millpond.fs import local_path; local_path({origin.http('a')!r}, concurrency=1)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        wait_until(lambda: any(it.stat().st_size > 500 for it in cache_dir.glob("*/*/*/sums")))
        process.send_signal(signal.SIGKILL)
    origin.set(total_mbs=0)
    command("cache", "prune")
    stats = command("cache", "stats")
    assert (stats["pinned_bytes"], list(cache_dir.glob("v1/drafts/*"))) == (0, [])
    assert stats["disk_bytes"] == pytest.approx(on_disk(), abs=2**16)
    origin.reset()
    assert Path(local_path(origin.http("a"))).read_bytes() == data
    assert origin.stats()["bytes"] < 2.5 * 2**22


def test_ctrl_c_at_any_point_leaves_no_claim(tmp_path, cache_dir):
    (folder := tmp_path / "m").mkdir()
    maintenance = Maintenance(resolve_config(None, {}))

    def copy(step):
        (folder / "a").write_bytes(b"%d" % step)
        release_path(local_path(f"millpond::{folder}", max_staleness=0))

    copy(0)
    steps = []
    for step in at_every_step(copy, ctrl_c, stride=41):
        steps.append(step)
        wait_until(lambda: not list(cache_dir.glob("v1/drafts/*")), 10)
    assert len(steps) > 10
    code = "import sys; from millpond.fs import local_path as p; print(p(sys.argv[1]))"
    assert contents(in_new_process(code, f"millpond::{folder}")) == contents(folder)
    assert maintenance.verify()[1] == 0
