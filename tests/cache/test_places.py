"""The cache folder where users really have it: on NFS, with no home, on a small volume."""

import errno
import fcntl
import os
import pwd
from types import SimpleNamespace

import pytest

from millpond.cache import CacheConfig
from millpond.cache._disk import _folder
from millpond.cache._settings import _places
from millpond.fs import local_path, release_path
from tests.support.caches import KIB, MIB, block_files, cached, noise
from tests.support.commands import run_command

SMALL = {"disk_bytes": "512KiB", "block_size": "128KiB", "memory_bytes": 0}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With no cache_dir set, and a scratch folder of the test's own."""
    for name in ("MILLPOND_CACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("my home", "scratch", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    monkeypatch.setattr(_places, "_SCRATCH_FOLDERS", (tmp_path / "scratch", tmp_path / "tmp"))
    _places._choose_cache_dir.cache_clear()
    yield tmp_path / "my home"
    _places._choose_cache_dir.cache_clear()


@pytest.fixture
def nfs_home(home, tmp_path, monkeypatch):
    point = str(home).replace(" ", r"\040")
    (tmp_path / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\nnas:/home {point} nfs4 rw 0 0\n")
    monkeypatch.setattr(_places, "_MOUNTS", tmp_path / "mounts")
    return home


def test_the_default_folder_moves_off_the_network_and_says_so_once(nfs_home, tmp_path, caplog):
    folder = tmp_path / f"scratch/millpond-{os.geteuid()}"
    assert [CacheConfig.load().cache_dir for _ in range(2)] == [folder, folder]
    (message,) = caplog.messages
    assert "network filesystem (nfs4)" in message and str(folder) in message
    assert CacheConfig.load(cache_dir="~/mine").cache_dir == nfs_home / "mine"


def test_a_cache_that_is_already_on_the_network_stays_in_use(nfs_home, caplog):
    usual = _places.user_cache_path("millpond")
    (usual / "v1").mkdir(parents=True)
    assert CacheConfig.load().cache_dir == usual
    assert "set cache_dir" in caplog.text


def test_a_scratch_folder_that_others_can_reach_is_passed_over(nfs_home, tmp_path):
    name = f"millpond-{os.geteuid()}"
    (tmp_path / "scratch" / name).symlink_to(nfs_home)
    assert CacheConfig.load().cache_dir == tmp_path / "tmp" / name


def test_no_home_folder_is_needed(home, tmp_path, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    (tmp_path / "a").write_bytes(b"data")
    fs, path = cached(tmp_path / "a")
    assert fs.cat(path) == b"data"
    assert len(block_files(tmp_path / f"scratch/millpond-{os.geteuid()}")) == 1
    with pytest.raises(ValueError, match="unknown home folder"):
        CacheConfig.load(cache_dir="~/cache")


def test_with_the_locks_of_nfs_only_what_is_in_use_stays(tmp_path, cache_dir, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        is_read_only = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and is_read_only:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    for name, size in [("used", KIB), ("released", KIB), ("flood", MIB)]:
        (tmp_path / name).write_bytes(noise(size))
    used, released = (local_path(f"millpond::{tmp_path}/{it}") for it in ("used", "released"))
    release_path(released)
    fs, path = cached(tmp_path / "flood", **SMALL)
    with fs.open(path) as file:
        while file.read(128 * KIB):
            pass
    assert block_files(cache_dir)[-1].name.endswith("-7")
    run_command("cache", "clear")
    assert (block_files(cache_dir), os.path.exists(released)) == ([], False)
    assert os.stat(used).st_mode & 0o222 == 0


@pytest.mark.parametrize("refused", ["open", "unlink"])
def test_another_users_block_does_not_stop_eviction(tmp_path, cache_dir, monkeypatch, refused):
    (tmp_path / "a").write_bytes(noise(MIB))
    fs, path = cached(tmp_path / "a", **SMALL)
    fs.cat_file(path, 0, 1)
    (foreign,), real = block_files(cache_dir), getattr(os, refused)

    def call(file, *arguments, **options):
        if file == str(foreign):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(file, *arguments, **options)

    monkeypatch.setattr(_folder.os, refused, call)
    for start in range(128 * KIB, MIB, 128 * KIB):
        fs.cat_file(path, start, start + 1)
    assert block_files(cache_dir)[-1].name.endswith("-7")
    assert foreign.exists() == (refused == "unlink")


@pytest.mark.parametrize(
    ("settings", "others", "expected"),
    [({}, 0, 8.0), ({}, 8, 1.0), ({"disk_bytes": "50GiB"}, 0, 9.5)],
    ids=["a fifth stays free", "half of what others left", "a chosen cap"],
)
def test_the_default_cap_leaves_room_on_the_volume(
    tmp_path, cache_dir, monkeypatch, settings, others, expected
):
    def statvfs(_):
        used = sum(it.stat().st_size for it in block_files(cache_dir))
        return SimpleNamespace(f_frsize=1, f_blocks=10 * MIB, f_bavail=(10 - others) * MIB - used)

    monkeypatch.setattr(os, "statvfs", statvfs)
    (tmp_path / "a").write_bytes(bytes(11 * MIB))
    fs, path = cached(tmp_path / "a", block_size="128KiB", memory_bytes=0, **settings)
    for start in range(0, 11 * MIB, 128 * KIB):
        fs.cat_file(path, start, start + 1)
    assert len(block_files(cache_dir)) / 8 == pytest.approx(expected, abs=0.3)
