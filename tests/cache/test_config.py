import dataclasses
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache import CacheConfig


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_defaults():
    assert dataclasses.astuple(CacheConfig())[1:] == (
        2**22,
        2**28,
        50 * 2**30,
        60,
        32,
        False,
        False,
        None,
        {},
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("16MiB", 16 * 2**20),
        ("10 GB", 10**10),
        ("1.5g", 15 * 10**8),
        (" 2 kib ", 2048),
        ("1_000", 1000),
        ("0.1GB", 10**8),
        ("512 bytes", 512),
        (2e10, 2 * 10**10),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert CacheConfig(disk_bytes=text).disk_bytes == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("5m", 300),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("2 Days", 172800),
        ("INF", math.inf),
        (0.00001, 0.00001),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert CacheConfig(max_staleness=text).max_staleness == seconds


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_staleness", -1),
        ("max_staleness", math.nan),
        ("max_staleness", "5 parsecs"),
        ("disk_bytes", -1),
        ("disk_bytes", "1,5 GB"),
        ("disk_bytes", True),
        ("memory_bytes", 0.5),
        ("block_size", "2GiB"),
        ("concurrency", 0),
        ("offline", "maybe"),
        ("cache_dir", "s3://bucket"),
    ],
)
def test_a_bad_value_names_its_setting(name, value):
    with pytest.raises(ValueError, match=f"{name} is .*set it to"):
        CacheConfig(**{name: value})


@given(st.text(st.sampled_from("0123456789.e+- _kKmMgiBbsdhinf"), max_size=12))
def test_any_text_is_a_quantity_or_a_clear_error(text):
    for name in ("disk_bytes", "max_staleness"):
        try:
            assert getattr(CacheConfig(**{name: text}), name) >= 0
        except ValueError as error:
            assert name in str(error)


def test_each_source_overrides_the_one_before(project, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project / "home"))
    (project / "home" / "millpond").mkdir(parents=True)
    everything = "block_size = 1\nmemory_bytes = 1\ndisk_bytes = 1\nconcurrency = 1"
    (project / "home" / "millpond" / "millpond.toml").write_text(everything)
    (project / "pyproject.toml").write_text(
        "[tool.millpond]\nmemory-bytes = 2\ndisk_bytes = 2\nconcurrency = 2"
    )
    (project / "deeper").mkdir()
    monkeypatch.chdir(project / "deeper")
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "3")
    monkeypatch.setenv("MILLPOND_CONCURRENCY", "3")
    assert dataclasses.astuple(CacheConfig.load(concurrency=4))[1:6] == (1, 2, 3, 60, 4)


def test_a_file_saved_on_windows_reads_like_any_other(project):
    Path("mine.toml").write_bytes(b'\xef\xbb\xbf\r\nDisk_Bytes = "2 GB"\r\n\r\noffline = true')
    config = CacheConfig.load("mine.toml")
    assert (config.disk_bytes, config.offline) == (2 * 10**9, True)


def test_a_folder_in_a_file_is_relative_to_that_file(project, monkeypatch):
    monkeypatch.delenv("MILLPOND_CACHE_DIR")
    (project / "conf").mkdir()
    (project / "conf" / "mine.toml").write_text('cache_dir = "blocks"')
    assert CacheConfig.load("conf/mine.toml").cache_dir == project / "conf" / "blocks"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"disk_byte = 1", "did you mean disk_bytes"),
        (b'disk_bytes = "lots"', "disk_bytes in"),
        (b"disk_bytes = 20GB", "not valid TOML"),
        (b"version = 2", "upgrade millpond"),
        (b'cache_dir = "caf\xe9"', "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(project, content, cause):
    (project / "millpond.toml").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        CacheConfig.load()
    assert "millpond.toml" in str(caught.value)


def test_a_named_file_must_exist(monkeypatch):
    monkeypatch.setenv("MILLPOND_CONFIG", "absent.toml")
    with pytest.raises(FileNotFoundError, match=r"absent\.toml"):
        CacheConfig.load()
