"""A real FUSE mount, read as any program would."""

import errno
import mmap
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.fs import CachedFileSystem
from tests.gateways.running import CAN_MOUNT, mount_of, until
from tests.support.web import Site, refusing, running

BLOCK = 2**18
LARGE = random.Random(2).randbytes(64 * BLOCK + 17)

needs_fuse = pytest.mark.skipif(not CAN_MOUNT, reason="needs fusermount3 and /dev/fuse")


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("mount-cache")


@pytest.fixture(scope="module")
def folder(store, shared_cache, tmp_path_factory):
    """Under "live/", every use of a name asks the store."""
    if not CAN_MOUNT:
        pytest.skip("needs fusermount3 and /dev/fuse")
    store.put("top/large", LARGE)
    store.put("beside/secret", b"")
    home = tmp_path_factory.mktemp("mount")
    (home / "config.toml").write_text(
        f'block_size = {BLOCK}\nmax_staleness = "1h"\n'
        '[prefix."s3://bucket/top/live/"]\nmax_staleness = 0\n'
        '[prefix."s3://bucket/top/brief/"]\nmax_staleness = 0.3\n'
    )
    variables = {"MILLPOND_CONFIG": home / "config.toml", "MILLPOND_CACHE_DIR": shared_cache}
    with mount_of(store.s3("top"), home / "a folder", **store.environment, **variables):
        yield home / "a folder"


def test_it_walks_like_the_store(folder, store):
    names = [
        "a b+é",
        "100%",
        "[0]*",
        "empty",
        "sub/deep/er",
        *(f"many/{n:0200}" for n in range(300)),
    ]
    for name in names:
        store.put(f"top/walk/{name}", b"" if name == "empty" else name.encode())
    subprocess.run(["diff", "-r", folder / "walk", store.bucket / "top/walk"], check=True)
    ours, theirs = (os.stat(it / "walk/100%") for it in (folder, store.bucket / "top"))
    assert (ours.st_size, ours.st_mtime) == (4, int(theirs.st_mtime))
    assert not any(os.path.exists(folder / name) for name in ("absent", "walk/100%/x", "\udcff"))
    assert os.statvfs(folder).f_flag & os.ST_RDONLY


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, len(LARGE) + 9), st.integers(0, 3 * BLOCK)), max_size=8))
def test_any_reads_from_any_threads_are_exact(folder, reads):
    with open(folder / "large", "rb", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        found = pool.map(lambda it: os.pread(file.fileno(), it[1], it[0]), reads)
        assert list(found) == [LARGE[start : start + count] for start, count in reads]


def test_a_whole_read_fetches_each_byte_once_and_a_second_none(folder, store):
    store.put("top/whole/file", LARGE)
    store.reset()
    for _ in range(2):
        assert (folder / "whole/file").read_bytes() == LARGE
    assert store.stats()["bytes"] == len(LARGE)


@pytest.mark.parametrize("start", [0, BLOCK - 100, 30 * BLOCK + 5])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_small_read_moves_at_most_two_blocks(folder, store, start, is_mapped):
    store.put(f"top/small-{start}-{is_mapped}/file", LARGE)
    store.reset()
    with open(folder / f"small-{start}-{is_mapped}/file", "rb") as file:
        assert store.stats()["bytes"] == 0
        if is_mapped:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
                assert pages[start : start + 4096] == LARGE[start : start + 4096]
        else:
            assert os.pread(file.fileno(), 4096, start) == LARGE[start : start + 4096]
    assert 0 < store.stats()["bytes"] <= 2 * BLOCK


def test_nothing_can_be_written(folder):
    for change in (
        lambda: open(folder / "large", "r+b"),  # noqa: SIM115
        (folder / "new").touch,
        (folder / "new").mkdir,
        (folder / "large").unlink,
    ):
        with pytest.raises(OSError, match="Read-only"):
            change()


def test_an_open_file_and_its_mapping_keep_their_version_beside_the_new_one(folder, store):
    old = store.put("top/live/weights", LARGE[: 4 * BLOCK])
    path = folder / "live/weights"
    assert path.read_bytes() == old
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for new in (old[::-1], b"short"):
            store.put("top/live/weights", new)
            assert path.read_bytes() == new
        (store.bucket / "top/live/weights").unlink()
        assert not path.exists()
        assert os.fstat(file.fileno()).st_size == len(old)
        assert pages[:] == old and file.read() == old


def test_what_was_not_cached_of_a_replaced_file_is_an_error_and_never_a_blend(folder, store):
    store.put("top/live/partial", LARGE)
    with open(folder / "live/partial", "rb", buffering=0) as file:
        assert file.read(10) == LARGE[:10]
        new = store.put("top/live/partial", LARGE[::-1])
        assert (folder / "live/partial").read_bytes() == new
        with pytest.raises(OSError) as caught:
            os.pread(file.fileno(), 10, 40 * BLOCK)
        assert caught.value.errno in (errno.ESTALE, errno.EIO)
        assert os.pread(file.fileno(), 10, 0) == LARGE[:10]


def test_names_come_and_go_and_change_their_kind(folder, store):
    store.put("top/live/names/keep", b"")
    names = folder / "live/names"
    assert not (names / "it").exists()
    store.put("top/live/names/it/inner", b"inner")
    assert (sorted(os.listdir(names)), os.listdir(names / "it")) == (["it", "keep"], ["inner"])
    (store.bucket / "top/live/names/it/inner").unlink()
    (store.bucket / "top/live/names/it").rmdir()
    store.put("top/live/names/it", b"a file now")
    assert (names / "it").read_bytes() == b"a file now"


def test_a_version_is_trusted_until_it_expires_or_is_invalidated(folder, store, shared_cache):
    store.put("top/trusted/file", b"old")
    assert (folder / "trusted/file").read_bytes() == b"old"
    store.put("top/trusted/file", b"newer")
    assert (folder / "trusted/file").read_bytes() == b"old"
    options = {"endpoint_url": store.endpoint}
    fs = CachedFileSystem(target_protocol="s3", target_options=options, cache_dir=shared_cache)
    fs.invalidate_cache("bucket/top/trusted/file")
    assert (folder / "trusted/file").read_bytes() == b"newer"


def test_the_kernel_trusts_nothing_past_max_staleness(folder, store):
    store.put("top/brief/file", b"old")
    brief = folder / "brief"
    assert ((brief / "file").read_bytes(), os.listdir(brief)) == (b"old", ["file"])
    assert not (brief / "other").exists()
    store.put("top/brief/file", b"newer")
    store.put("top/brief/other", b"")
    time.sleep(0.31)
    assert ((brief / "file").stat().st_size, (brief / "file").read_bytes()) == (5, b"newer")
    assert (brief / "other").exists() and sorted(os.listdir(brief)) == ["file", "other"]


def test_a_slow_read_holds_up_no_other(folder, store):
    for number in range(12):
        store.put(f"top/slow/{number}", b"slow")
    store.put("top/slow/warm", b"warm")
    assert (folder / "slow/warm").read_bytes() == b"warm"
    store.reset()
    store.set(stall_rate=1, stall_ms=3000)
    with ThreadPoolExecutor(12) as pool:
        try:
            slow = [pool.submit((folder / f"slow/{number}").read_bytes) for number in range(12)]
            until(lambda: store.stats()["faults"] >= 12)
            assert (folder / "slow/warm").read_bytes() == b"warm"
            assert not all(it.done() for it in slow)
        finally:
            store.set(stall_rate=0)
    assert [it.result() for it in slow] == [b"slow"] * 12


def test_transformers_loads_a_model_from_it(folder, store, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for file in tiny_model.iterdir():
        store.put(f"top/model/{file.name}", file.read_bytes())

    def answer(path):
        tokens = AutoTokenizer.from_pretrained(path)("one two", return_tensors="pt").input_ids
        return AutoModelForCausalLM.from_pretrained(path)(tokens).logits

    assert torch.equal(answer(folder / "model"), answer(tiny_model))


@needs_fuse
def test_a_hub_branch_is_followed(hub, tmp_path):
    hub.commit("team/model", {"sub/weights": b"old", "same": b"same"})
    settings = {"HF_ENDPOINT": hub.endpoint, "MILLPOND_MAX_STALENESS": 0}
    with mount_of("hf://team/model", tmp_path, **settings), open(tmp_path / "sub/weights") as old:
        hub.commit("team/model", {"sub/weights": b"new", "same": b"same"})
        assert sorted(os.listdir(tmp_path)) == ["same", "sub"]
        assert ((tmp_path / "sub/weights").read_text(), old.read()) == ("new", "old")


@needs_fuse
@pytest.mark.parametrize("is_sized", [True, False])
def test_a_web_server_without_versions(tmp_path, is_sized):
    with running(Site()) as site:
        site.validator, site.sized = None, is_sized
        site.put("data/sub/a b", b"old")
        with mount_of(site.url("data/"), tmp_path, MILLPOND_MAX_STALENESS=0) as mount:
            assert (os.listdir(tmp_path), os.listdir(tmp_path / "sub")) == (["sub"], ["a b"])
            with open(tmp_path / "sub/a b") as old:
                site.put("data/sub/a b", b"new")
                assert ((tmp_path / "sub/a b").read_text(), old.read()) == ("new", "old")
            for status, code in ((403, errno.EACCES), (418, errno.EIO)):
                site.intercept = refusing(status)
                with pytest.raises(OSError) as caught:
                    os.stat(tmp_path / "sub/a b")
                assert caught.value.errno == code and str(status) in mount.log()


@needs_fuse
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, None])
def test_one_file_is_mounted_alone_until_a_signal_or_an_unmount(store, tmp_path, stop):
    store.put("one/file", b"one")
    store.put("one/other", b"other")
    with mount_of(store.s3("one/file"), tmp_path, **store.environment) as mount:
        assert os.listdir(tmp_path) == ["file"] and not (tmp_path / "other").exists()
        assert (tmp_path / "file").read_bytes() == b"one"
        if stop:
            held = os.open(tmp_path / "file", os.O_RDONLY)
            mount.process.send_signal(stop)
        else:
            subprocess.run(["fusermount3", "-u", tmp_path], check=True)
        assert mount.process.wait(30) == 0
        assert os.listdir(tmp_path) == []
        if stop:
            with suppress(OSError):
                os.close(held)


@needs_fuse
def test_a_killed_mount_is_replaced_and_what_it_read_is_there_offline(store, tmp_path, cache_dir):
    store.put("killed/sub/file", b"kept")
    for is_offline in (False, True):
        settings = {"MILLPOND_CACHE_DIR": cache_dir, "MILLPOND_OFFLINE": is_offline}
        with mount_of(store.s3("killed"), tmp_path, **store.environment, **settings) as mount:
            assert (tmp_path / "sub/file").read_bytes() == b"kept"
            if not is_offline:
                mount.process.kill()
    assert os.listdir(tmp_path) == []


@needs_fuse
def test_a_bad_start_names_its_cause(millpond, origin, tmp_path, cache_dir):
    origin.put("data/file", b"")
    (tmp_path / "mine").write_text("mine")
    for url, place, complaint in [
        (origin.s3("absent"), tmp_path / "new", "does not exist"),
        (origin.s3("data"), tmp_path, "would hide its files"),
        (origin.s3("data"), tmp_path / "mine", "is a file"),
        (origin.s3("data"), cache_dir, "overlaps"),
        (tmp_path, tmp_path / "new", "overlaps"),
    ]:
        done = millpond("mount", url, place, timeout=60)
        assert (done.returncode, complaint in done.stderr) == (1, True), done.stderr
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.skipif(sys.platform != "linux", reason="mounting needs Linux")
def test_without_fuse_it_says_what_to_install(millpond, tmp_path):
    done = millpond("mount", "s3://bucket", tmp_path, env=os.environ | {"PATH": str(tmp_path)})
    assert (done.returncode, "apt install fuse3" in done.stderr) == (1, True)
