"""Pins and leases, and what can be read without the store after an update has failed."""

import gc
import os
from pathlib import Path

import pytest

from millpond.cache._disk import _holds
from millpond.cache._disk._copies import _holding
from millpond.fs import StoreUnreachableError, local_path, release_path
from millpond.fs._access import open_store
from tests.support.commands import run_command
from tests.support.reading import cached, contents, noise
from tests.support.web import Hub, running


def seen_by_every_reader(url, **settings):
    """The folder's files by `local_path`, once the other ways to read it are found to agree."""
    files = contents(path := local_path(url, **settings))
    release_path(path)
    fs = cached(url.partition("://")[0], block_size="4MiB", **settings)
    root = fs._strip_protocol(url)
    assert {it[len(root) + 1 :]: fs.cat(it) for it in fs.find(url)} == files
    assert {it[len(root) + 1 :].strip("/") for it in fs.ls(url, detail=False)} == {
        name.partition("/")[0] for name in files
    }
    store, folder = open_store(url, **settings)
    names = [*files, "added.txt"]
    blobs = store.open_together(store.join(folder, name) for name in names)
    assert [it.read(0, it.size) for it in blobs.values()] == list(files.values())
    return files


@pytest.fixture
def fail_update(origin, quick_retries, monkeypatch):
    """Runs a job that gets the new listing and the new config, but no weights."""

    def run(model, job):
        before = model.update()
        cached("s3", max_staleness=0, block_size="4MiB").cat(f"{model.url}/config.json")
        origin.set(error_rate=1)
        with monkeypatch.context() as patch, pytest.raises(StoreUnreachableError):
            patch.setenv("MILLPOND_MAX_STALENESS", "0")
            job()
        origin.set(error_rate=0)
        return before

    return run


def test_a_pin_outlasts_floods_and_clearing_with_its_listings(
    model, origin, command, flood, monkeypatch
):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "3MB")
    pinned = command("pin", model.url)
    assert (pinned["files"], pinned["bytes"]) == (5, model.size)
    flood()
    command("cache", "prune", "--max-size", "0", "--unused-for", "0")
    command("cache", "clear")
    cached("s3").invalidate_cache()
    origin.reset()
    assert seen_by_every_reader(model.url, offline=True) == model.files == contents(pinned["path"])
    assert cached("s3", offline=True).glob(f"{model.url}/*/3*") == ["bucket/llama-7b/weights/3.bin"]
    assert not cached("s3", offline=True).exists(f"{model.url}/absent")
    assert origin.requests() == 0


def test_a_pin_does_not_keep_readers_from_the_stores_new_version(model, command):
    command("pin", model.url)
    model.update()
    assert seen_by_every_reader(model.url, max_staleness=0) == model.files
    assert seen_by_every_reader(model.url, offline=True) == model.files  # which is whole too


def test_a_link_follows_the_newest_whole_version(model, command, tmp_path, fail_update):
    link = tmp_path / "models/current"
    old = command("pin", model.url, "--link", link)["path"]
    before = fail_update(model, lambda: command("pin", model.url))
    command("cache", "clear")
    assert contents(link) == before
    assert command("pin", model.url)["links"] == [str(link)]
    command("cache", "clear")
    assert (contents(link), os.path.exists(old)) == (model.files, False)
    assert command("unpin", f"{model.url}/") == {"ended": [{"url": model.url, "kind": "pin"}]}
    assert list(link.parent.iterdir()) == []
    assert command("cache", "clear")["in_use"] == 0


def test_a_link_never_replaces_a_users_file(model, command, origin, tmp_path):
    (link := tmp_path / "mine").write_text("mine")
    with pytest.raises(FileExistsError, match="not a symlink"):
        command("pin", model.url, "--link", link)
    assert origin.requests() == 0
    command("pin", model.url, "--link", moved := tmp_path / "moved")
    link.replace(moved)
    command("pin", model.url), command("unpin", model.url)
    assert moved.read_text() == "mine"


JOBS = {
    "pin": ["pin"],
    "fetch": ["fetch"],
    "lease": ["fetch", "--print-path"],
    "local_path": None,
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("cut_off", ["offline", "stale_on_error"])
def test_a_failed_update_leaves_the_last_whole_version(
    model, origin, command, fail_update, job, cut_off
):
    def run():
        command(*JOBS[job], model.url) if JOBS[job] else release_path(local_path(model.url))

    run()
    before = fail_update(model, run)
    origin.set(down=1)
    assert seen_by_every_reader(model.url, max_staleness=0, **{cut_off: True}) == before


def test_an_outage_in_the_middle_of_an_update_gives_the_last_path(model, origin, quick_retries):
    path = local_path(model.url)
    model.update()
    origin.set(error_rate=1)  # listings still answer
    assert local_path(model.url, max_staleness=0, stale_on_error=True) == path


def test_a_pin_answers_in_an_outage_although_its_records_are_gone(
    model, origin, command, quick_retries
):
    command("pin", model.url), command("cache", "clear")
    origin.set(down=1)
    fs = cached("s3", stale_on_error=True)
    assert fs.cat(f"{model.url}/config.json") == model.files["config.json"]


def test_a_new_version_that_was_read_whole_replaces_a_fetched_one(model, command):
    command("fetch", model.url)
    model.update()
    fs = cached("s3", max_staleness=0, block_size="4MiB")
    fs.cat(fs.find(model.url)), fs.find(model.url)
    assert seen_by_every_reader(model.url, offline=True) == model.files


def test_a_newer_part_does_not_hide_an_older_whole(model, command):
    command("fetch", model.url)
    before = model.update()
    assert len(contents(local_path(model.url, include="*.json", max_staleness=0))) == 1
    assert contents(local_path(model.url, include="*.json", offline=True)) == {
        "config.json": model.files["config.json"]
    }
    assert seen_by_every_reader(model.url, offline=True) == before


def test_what_was_removed_through_us_is_not_brought_back_by_an_old_fetch(tmp_path, command):
    (tmp_path / "a").write_bytes(b"a"), (tmp_path / "b").write_bytes(b"b")
    command("fetch", tmp_path)
    (fs := cached("file")).rm(f"{tmp_path}/a")
    fs.find(tmp_path)
    assert cached("file", offline=True).find(tmp_path) == [f"{tmp_path}/b"]


def test_a_lease_is_found_offline_after_a_flood_until_it_is_ended(
    model, command, flood, monkeypatch
):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "3MB")
    (path,) = command("fetch", model.url, "--print-path", "--exclude", "*3.bin")["paths"]
    flood()
    assert local_path(model.url, exclude="*3.bin", offline=True) == path
    release_path(path)
    assert [it["held_by"] for it in command("cache", "ls", model.url)] == ["lease"] * 5
    assert command("unpin", path) == {"ended": [{"url": model.url, "kind": "lease"}]}
    flood()
    assert not os.path.exists(path)


def test_ending_one_hold_spares_the_files_of_another(model, command):
    command("pin", model.url)
    path = command("pin", f"{model.url}/weights", "--include", "[01]*")["path"]
    command("unpin", model.url), command("cache", "clear")
    assert sorted(contents(path)) == ["0.bin", "1.bin"]
    assert command("cache", "du")["objects"] == 2
    with pytest.raises(
        FileNotFoundError, match=f"neither pinned nor leased; give one of {model.url}/weights"
    ):
        command("unpin", model.url)


@pytest.mark.parametrize("step", range(1, 5))
def test_a_pin_that_dies_at_any_step_leaves_its_link_on_a_kept_version(
    model, command, tmp_path, monkeypatch, step
):
    command("pin", model.url, "--link", link := tmp_path / "link")
    before, steps = model.update(), iter(range(1, 99))

    def dying(call):
        def die_or_call(*arguments):
            if next(steps) == step:
                raise SystemExit
            return call(*arguments)

        return die_or_call

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(_holds.Holds, "put", dying(_holds.Holds.put))
        for name in ("_point", "_settle"):
            patch.setattr(_holding, name, dying(getattr(_holding, name)))
        run_command("pin", model.url)
    gc.collect()  # a traceback holds the copy that was being pinned
    command("cache", "clear")
    assert contents(link) in (before, model.files)
    command("unpin", model.url)
    assert command("cache", "clear")["in_use"] == 0


@pytest.mark.parametrize("validator", ["etag", None])
def test_a_web_folder_is_pinned_with_or_without_versions(site, command, validator):
    site.validator = validator
    files = {"a.bin": noise(9000), "sub/b c": b"b"}
    for name, data in files.items():
        site.put(f"my model/{name}", data)
    assert Path(command("pin", site.url("my%20model/"))["path"]).name == "my model"
    command("cache", "clear")
    site.log.clear()
    assert contents(local_path(site.url("my%20model/"), offline=True)) == files
    assert cached("http", offline=True).cat(site.url("my%20model/a.bin")) == files["a.bin"]
    assert site.log == []


def test_a_signature_stays_out_of_a_pin(site, command, cache_dir):
    site.put("a", b"data")
    command("pin", url := site.url("a?X-Amz-Signature=s3cret&X-Amz-Credential=s3cret"))
    assert not any(b"s3cret" in it for it in contents(cache_dir).values())
    command("cache", "clear")
    assert cached("http", offline=True).cat(url) == b"data"
    assert command("unpin", url)["ended"]


def test_a_pinned_branch_stays_at_its_commit_offline(site, command, monkeypatch, tmp_path):
    files = {"config.json": b"{}", "sub/weights": noise(9000)}
    with running(Hub(site)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        hub.commit("org/tiny", files)
        assert Path(command("pin", "hf://org/tiny")["path"]).name == "tiny"
        command("cache", "clear")
        hub.commit("org/tiny", files | {"sub/weights": b"new"})
        assert cached("hf").size("org/tiny/sub/weights") == 3
    assert seen_by_every_reader("hf://org/tiny", offline=True) == files
    assert command("unpin", "hf://org/tiny@main")["ended"]


def test_fetch_refuses_what_cannot_stay_beside_a_pin(make_model, origin, command, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "2MB")
    command("pin", make_model("production").url)
    other = make_model("next")
    origin.reset()
    with pytest.raises(OSError, match=r"room for \d+\.\d kB beside 1\.\d MB that is pinned"):
        command("fetch", other.url)
    assert origin.stats()["bytes"] == 0
    assert command("fetch", other.url, "--include", "*[01].bin")["bytes"] == 600_000
