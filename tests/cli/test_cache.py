import json

import pytest

from millpond.fs._access import open_store
from tests.support.caches import KIB, allocated_bytes, block_files, cached, flip_byte, noise

BLOCK = 128 * KIB


@pytest.fixture
def filled(origin):
    """Three blocks of old/a, then two of new/b."""
    for key, blocks in (("old/a", 3), ("new/b", 2)):
        origin.put(key, noise(blocks * BLOCK))
        fs, path = cached(origin.http(key), block_size=BLOCK, memory_bytes=0)
        fs.cat_file(path)
    fs._catalog.cache.tiers.disk.space.flush()
    return origin


@pytest.fixture
def cache(millpond):
    def run(*arguments):
        done = millpond("cache", *arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_an_absent_cache_is_empty_and_is_not_created(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MILLPOND_CACHE_DIR", str(tmp_path / "absent"))
    assert (cache("stats")["disk_bytes"], cache("ls"), cache("prune")["removed"]) == (0, [], 0)
    assert not (tmp_path / "absent").exists()


def test_stats_and_ls_describe_the_folder(filled, cache, cache_dir, millpond):
    stats = cache("stats")
    assert (stats["objects"], stats["blocks"]) == (2, 5)
    assert stats["disk_bytes"] == pytest.approx(allocated_bytes(cache_dir), abs=40 * KIB)
    listed = [(row["url"], row["size"]) for row in cache("ls")]
    assert listed == [(filled.http("new/b"), 2 * BLOCK), (filled.http("old/a"), 3 * BLOCK)]
    table = millpond("cache", "ls", filled.http("old")).stdout
    assert "old/a" in table and "new/b" not in table


def test_verify_drops_only_what_is_damaged(filled, cache, cache_dir):
    flip_byte(block_files(cache_dir)[0], 9)
    assert (cache("verify")["damaged"], len(block_files(cache_dir))) == (1, 4)


def test_prune_drops_the_least_recently_used(filled, cache):
    assert cache("prune", "--unused-for", "1h")["removed"] == 0
    cache("prune", "--max-size", "340 KiB")
    assert [row["url"] for row in cache("ls")] == [filled.http("new/b")]


def test_clear_spares_what_is_in_use_and_what_is_not_ours(filled, cache, cache_dir):
    store, path = open_store(filled.http("new/b"), block_size=BLOCK)
    view = store.open(path).map(0, BLOCK)
    (cache_dir / "v1" / "entries" / "notes.txt").write_text("mine")
    assert cache("clear", filled.http("old/*"))["removed"] == 3
    assert cache("clear")["in_use"] == 1
    assert len(block_files(cache_dir)) == 1 and view.tobytes() == noise(2 * BLOCK)[:BLOCK]
    assert (cache_dir / "v1" / "entries" / "notes.txt").exists()


def test_names_cannot_steer_the_terminal(origin, millpond):
    origin.put("evil\x1b[2Jname", b"data")
    fs, path = cached(origin.s3("evil\x1b[2Jname"))
    fs.cat_file(path)
    assert r"evil\x1b[2Jname" in millpond("cache", "ls").stdout


def test_a_bad_size_is_one_line(millpond):
    done = millpond("cache", "prune", "--max-size", "lots")
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "--max-size is 'lots'" in done.stderr


def test_du_adds_up_by_prefix(filled, cache, millpond):
    filled.put("new/deep/c", noise(BLOCK))
    assert millpond("pin", filled.http("new/deep/c")).returncode == 0
    usage = cache("du")
    rows = [(it["prefix"], it["objects"], it["held_bytes"] // BLOCK) for it in usage["prefixes"]]
    assert rows == [(filled.http("new"), 2, 1), (filled.http("old"), 1, 0)]
    assert [it["disk_bytes"] // BLOCK for it in (*usage["prefixes"], usage)] == [3, 3, 6]
    inner = [it["prefix"] for it in cache("du", filled.http("new"))["prefixes"]]
    assert inner == [filled.http("new/b"), filled.http("new/deep")]
    assert millpond("cache", "du", "s3://none").stdout.split()[-1] == "total"


def test_a_limit_outranks_each_processs_disk_bytes(filled, cache, cache_dir, millpond):
    def read(disk_bytes):
        name = f"{disk_bytes}"
        filled.put(name, noise(4 * BLOCK))
        fs, path = cached(filled.http(name), block_size=BLOCK, disk_bytes=disk_bytes)
        fs.cat_file(path)
        return len(block_files(cache_dir))

    assert cache("limit")["limit_bytes"] is None
    assert cache("limit", "10MB")["limit_bytes"] == cache("stats")["limit_bytes"] == 10**7
    assert read(disk_bytes=BLOCK) == 9
    assert cache("limit", 4 * BLOCK)["disk_bytes"] <= 4 * BLOCK
    assert read(disk_bytes=2**30) == 3
    cache("clear"), cache("limit", "none")
    assert read(disk_bytes=2**31) == 4
    for size, advice in [("0", '"none" to remove'), ("lots", "the limit is 'lots'")]:
        assert advice in millpond("cache", "limit", size).stderr
