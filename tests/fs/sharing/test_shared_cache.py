"""Each `host` has a cache folder of its own, and all have one shared tier."""

import errno
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from millpond.cache import CacheConfig
from millpond.cache._shared import FolderStore, _claims, _guard
from millpond.fs import local_path
from tests.support.reading import cached, contents, noise
from tests.support.servers import free_ports

BLOCK = 2**16
DATA = noise(12 * BLOCK + 5)


class Tier:
    """The shared tier, as a client that is not ours sees it."""

    def __init__(self, setting, fs, root):
        self.setting, self.fs, self.root = setting, fs, root

    def files(self):
        self.fs.invalidate_cache()
        return self.fs.find(self.root)


@pytest.fixture
def folder(tmp_path):
    return Tier(str(tmp_path / "shared"), fsspec.filesystem("file"), str(tmp_path / "shared"))


@pytest.fixture
def bucket(seaweedfs, tmp_path, monkeypatch):
    """With an endpoint and credentials that differ from the origin's."""
    keys = f"aws_access_key_id = {seaweedfs['key']}\naws_secret_access_key = {seaweedfs['secret']}"
    (tmp_path / "credentials").write_text(f"[fleet]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setattr(_guard, "_PROBE_SECONDS", 60)  # for a busy machine
    root = f"bucket/{uuid.uuid4().hex}"
    setting = f"s3://{root}?endpoint_url={seaweedfs['endpoint_url']}&profile=fleet"
    return Tier(setting, fsspec.filesystem("s3", **seaweedfs), root)


@pytest.fixture(params=["folder", "bucket"])
def tier(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def host(new_folder):
    def new(shared_cache, protocol="s3", **settings):
        place = {"cache_dir": new_folder("host"), "shared_cache": shared_cache}
        return cached(protocol, **{"block_size": BLOCK, "concurrency": 4} | place | settings)

    return new


@pytest.fixture(autouse=True)
def data(origin):
    origin.put("a", DATA)


def test_hosts_that_start_together_divide_the_work_and_a_later_one_has_none(tier, host, origin):
    origin.set(latency_ms=30)
    hosts = [host(tier.setting) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda fs: fs.cat("bucket/a"), hosts)) == [DATA] * 4
    assert origin.reset()["bytes"] == len(DATA)
    assert len(tier.files()) == 13
    later = host(tier.setting)
    assert later.cat("bucket/a") == DATA
    assert (origin.stats()["gets"], origin.stats()["heads"]) == (0, 1)
    assert (later.stats().shared_hits, later.stats().bytes_fetched) == (13, 0)


def test_a_host_gives_its_claims_back(tier, host):
    assert host(tier.setting).cat("bucket/a") == DATA
    assert len(tier.files()) == 13


def test_the_version_is_the_stores_word(folder, host, origin):
    host(folder.setting).cat("bucket/a")
    new = origin.put("a", DATA[::-1])
    assert host(folder.setting).cat("bucket/a") == new
    (origin.bucket / "a").unlink()
    with pytest.raises(FileNotFoundError):
        host(folder.setting).cat("bucket/a")


def test_damaged_entries_are_fetched_and_written_again(tier, host, origin):
    host(tier.setting).cat("bucket/a")
    names = tier.files()
    stored = [tier.fs.cat(name) for name in names[:4]]
    flipped = bytes([stored[0][0] ^ 1]) + stored[0][1:]
    for name, damaged in zip(
        names, [flipped, stored[2], stored[2][:-1], stored[3] + b"x", b""], strict=False
    ):
        tier.fs.pipe(name, damaged)
    origin.reset()
    for _ in range(2):
        assert host(tier.setting).cat("bucket/a") == DATA
        assert origin.stats()["gets"] == 5


def test_pruning_drops_the_oldest_and_only_what_is_ours(tier, host, command, monkeypatch):
    host(tier.setting).cat("bucket/a")
    tier.fs.pipe(foreign := f"{tier.files()[0]}.txt", b"somebody's")
    monkeypatch.setenv("MILLPOND_SHARED_CACHE", tier.setting)
    assert command("cache", "prune", "--max-size", "0")["removed"] == 0
    assert command("cache", "prune", "--shared", "--unused-for", "1h")["removed"] == 0
    command("cache", "prune", "--shared", "--max-size", 5 * BLOCK)
    assert 4 * BLOCK < sum(map(tier.fs.size, tier.files())) <= 5 * BLOCK
    command("cache", "prune", "--shared", "--max-size", "0")
    assert tier.files() == [foreign]


def test_reading_renews_an_entry_in_a_folder(folder, host, command, monkeypatch):
    host(folder.setting).cat("bucket/a")
    Path(f"{folder.files()[5]}.claim0").write_text("left by a dead host")
    for name in folder.files():
        os.utime(name, (0, 0))
    host(folder.setting).cat_file("bucket/a", 0, BLOCK)
    monkeypatch.setenv("MILLPOND_SHARED_CACHE", folder.setting)
    command("cache", "prune", "--shared", "--unused-for", "1d")
    assert [name[-2:] for name in folder.files()] == ["-0"]


def test_a_dead_hosts_claims_are_taken_over(folder, host, origin, monkeypatch):
    monkeypatch.setattr(_claims, "_DEAD_SECONDS", 0.3)
    host(folder.setting).cat("bucket/a")
    for name in (names := folder.files()):
        os.rename(name, f"{name}.claim0")
        Path(f"{name}.claim0").write_text("dead 1")
    origin.reset()
    assert host(folder.setting).cat("bucket/a") == DATA
    assert (folder.files(), origin.stats()["bytes"]) == (names, len(DATA))


def test_a_slow_holder_is_waited_for(folder, host, origin, monkeypatch):
    monkeypatch.setattr(_claims, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(_claims, "_DEAD_SECONDS", 1.0)
    origin.set(stream_mbs=BLOCK / 2e6)  # two seconds for a block
    with ThreadPoolExecutor(2) as pool:
        hosts = [host(folder.setting) for _ in range(2)]
        list(pool.map(lambda fs: fs.cat_file("bucket/a", 0, BLOCK), hosts))
    assert sorted(fs.stats().shared_hits for fs in hosts) == [0, 1]


def test_a_failed_fetch_gives_its_claim_back(folder, host, origin, quick_retries):
    origin.set(error_rate=1)
    with pytest.raises(ConnectionError):
        host(folder.setting).cat_file("bucket/a", 0, BLOCK)
    assert folder.files() == []


def test_a_full_tier_still_serves_what_it_has(folder, host, origin, monkeypatch, caplog):
    host(folder.setting).cat_file("bucket/a", 8 * BLOCK, len(DATA))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FolderStore, "create", full)
    origin.reset()
    assert host(folder.setting).cat("bucket/a") == DATA
    assert origin.stats()["bytes"] == 8 * BLOCK
    assert ["No space left" in it for it in caplog.messages] == [True]


def test_a_tier_that_hangs_is_left_alone(folder, host, monkeypatch, caplog):
    calls, never = [], threading.Event()
    for name in ("_QUIET_SECONDS", "_PROBE_SECONDS"):
        monkeypatch.setattr(_guard, name, 0.1)
    monkeypatch.setattr(FolderStore, "get", lambda *_: calls.append(time.time()) or never.wait())
    assert host(folder.setting).cat("bucket/a") == DATA
    never.set()
    assert 1 <= len(calls) <= 5  # one for each request in flight, and a probe
    assert ["no answer" in it for it in caplog.messages] == [True]


def test_a_tier_that_is_only_busy_is_waited_for(folder, host, monkeypatch, caplog):
    monkeypatch.setattr(_guard, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(
        FolderStore, "put", lambda *it, put=FolderStore.put: time.sleep(0.4) or put(*it)
    )
    host(folder.setting).cat_file("bucket/a", 0, BLOCK)
    assert (len(folder.files()), caplog.messages) == (1, [])


@pytest.mark.parametrize("place", ["{file}/below", "s3://b?endpoint_url={closed}", "nosuch://b"])
def test_a_tier_that_is_gone_costs_one_warning(host, origin, place, caplog):
    place = place.format(file=origin.bucket / "a", closed=f"http://127.0.0.1:{free_ports(1)[0]}")
    assert host(place).cat("bucket/a") == DATA
    assert ["shared cache" in it for it in caplog.messages] == [True]


def test_small_objects_local_paths_and_stores_without_ranges_are_shared_too(
    folder, host, origin, model, tmp_path
):
    origin.set(ignore_range=1)
    for number in range(2):
        origin.reset()
        assert host(folder.setting, "http").cat(origin.http("a")) == DATA
        settings = {"cache_dir": tmp_path / str(number), "shared_cache": folder.setting}
        assert contents(local_path(model.url, **settings)) == model.files
    assert host(folder.setting, block_size="4MiB").cat(f"{model.url}/config.json")
    assert origin.stats()["gets"] == 0


def test_entries_are_as_open_as_the_folder_is(folder, host):
    os.mkdir(folder.root)
    os.chmod(folder.root, 0o770)
    host(folder.setting).cat_file("bucket/a", 0, BLOCK)
    (entry,) = map(Path, folder.files())
    assert [it.stat().st_mode & 0o777 for it in (entry, *entry.parents[:2])] == [
        0o660,
        0o770,
        0o770,
    ]


def test_the_setting_takes_a_folder_or_a_url_but_no_secret(tmp_path):
    (file := tmp_path / "millpond.toml").write_text('shared_cache = "fleet"')
    assert CacheConfig.load(file).shared_cache == tmp_path / "fleet"
    assert CacheConfig(shared_cache="file:///mnt/x").shared_cache == Path("/mnt/x")
    assert CacheConfig.load(file, shared_cache="off").shared_cache is None
    for value in ("s3://key:s3cret@b", "s3://b?secret=s3cret", True, "s3://"):
        with pytest.raises(ValueError, match="shared_cache") as caught:
            CacheConfig(shared_cache=value)
        assert "s3cret" not in str(caught.value)
