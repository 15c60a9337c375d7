"""Settings as they reach a filesystem: per prefix, and from fsspec's own config."""

import fsspec
import pytest

from millpond.cache import CacheConfig
from millpond.fs import CachedFileSystem
from millpond.fs._access import open_store
from tests.support.caches import KIB, cached, noise


def test_each_prefix_has_its_own_block_size_and_staleness(origin):
    old = origin.put("small/a", origin.put("usual/a", noise(256 * KIB)))
    tables = {origin.http("small/"): {"block_size": 4 * KIB, "max_staleness": 0}}
    fs, _ = cached(origin.http(), prefix=tables, block_size=128 * KIB)
    for folder, fetched in (("small", 4 * KIB), ("usual", 128 * KIB)):
        before = fs.stats().bytes_fetched
        assert fs.cat_file(origin.http(f"{folder}/a"), 0, 10) == old[:10]
        assert fetched <= fs.stats().bytes_fetched - before <= fetched + 1
    new = origin.put("small/a", origin.put("usual/a", noise(256 * KIB, seed=1)))
    assert fs.cat_file(origin.http("small/a"), 0, 10) == new[:10]
    assert fs.cat_file(origin.http("usual/a"), 0, 10) == old[:10]


def test_a_listing_is_as_fresh_as_the_strictest_prefix_below_it(tmp_path):
    (tmp_path / "live").mkdir()
    fs, _ = cached(
        tmp_path, max_staleness="inf", prefix={f"{tmp_path}/live/": {"max_staleness": 0}}
    )
    assert fs.find(str(tmp_path)) == []
    (tmp_path / "live" / "a").write_bytes(b"new")
    assert fs.find(str(tmp_path)) == [f"{tmp_path}/live/a"]


@pytest.fixture
def fsspec_config(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "millpond", {"block_size": "3kB", "concurrency": 3})


@pytest.mark.parametrize(
    "config_of",
    [
        lambda **settings: cached("memory://a", **settings)[0]._catalog.config,
        lambda **settings: fsspec.filesystem("millpond+http", **settings)._catalog.config,
        lambda **settings: open_store("memory://a", **settings)[0].config,
    ],
    ids=["chained", "scheme", "checkpoints and datasets"],
)
def test_fsspecs_config_ranks_between_variables_and_arguments(
    fsspec_config, monkeypatch, config_of
):
    for name in ("MEMORY_BYTES", "BLOCK_SIZE"):
        monkeypatch.setenv(f"MILLPOND_{name}", "2")
    config = config_of(concurrency=4)
    assert (config.memory_bytes, config.block_size, config.concurrency) == (2, 3000, 4)


def test_a_config_object_outranks_fsspecs_config(fsspec_config, cache_dir):
    config = CacheConfig(cache_dir=cache_dir, block_size=5)
    assert CachedFileSystem(fs=fsspec.filesystem("memory"), config=config)._catalog.config == config


def test_a_mistake_in_fsspecs_config_is_placed_there(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "millpond", {"disk_byts": 1})
    with pytest.raises(ValueError, match=r"in fsspec's config.*did you mean disk_bytes"):
        cached("memory://a")
