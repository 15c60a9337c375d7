import dataclasses
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache import CacheConfig
from millpond.cache._base import format_setting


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
        None,
        None,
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
        ("disk_bytes", "1e99 GB"),
        ("trace", True),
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


@given(
    st.integers(0, 2**63 - 1) | st.builds(int.__lshift__, st.integers(0, 9999), st.integers(0, 48))
)
def test_a_size_that_we_print_reads_back_exactly(size):
    assert CacheConfig(disk_bytes=format_setting("disk_bytes", size)).disk_bytes == size


@given(st.floats(1e-6, 1e12) | st.integers(0, 10**5).map(lambda it: it * 60.0) | st.just(math.inf))
def test_a_duration_that_we_print_reads_back_exactly(seconds):
    text = format_setting("max_staleness", seconds)
    assert CacheConfig(max_staleness=text).max_staleness == seconds


@given(st.integers(0, 8000), st.sampled_from("kmgtp"), st.sampled_from(["", " "]), st.booleans())
def test_a_unit_counts_in_thousands_unless_it_has_an_i(number, unit, gap, is_binary):
    text = f"{number}{gap}{unit.upper()}{'i' * is_binary}B"
    size = number * (1024 if is_binary else 1000) ** ("kmgtp".index(unit) + 1)
    assert CacheConfig(disk_bytes=text).disk_bytes == size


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["millpond.toml", "pyproject.toml"])
def test_a_file_saved_on_windows_reads_like_any_other(name, encoding):
    heading = "[tool.millpond]" * (name == "pyproject.toml")
    text = f'{heading}\r\nDisk_Bytes = "2 GB" # café\r\n\r\noffline = true'
    Path(name).write_bytes(text.encode(encoding))
    config = CacheConfig.load()
    assert (config.disk_bytes, config.offline) == (2 * 10**9, True)


def test_a_removed_working_folder_has_no_config(project, monkeypatch):
    (project / "gone").mkdir()
    monkeypatch.chdir(project / "gone")
    (project / "gone").rmdir()
    assert CacheConfig.load().concurrency == 32


def test_a_misspelt_variable_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setenv("MILLPOND_DISK_BITES", "1")
    assert CacheConfig.load().disk_bytes == CacheConfig().disk_bytes
    assert "did you mean MILLPOND_DISK_BYTES" in caplog.text


PREFIXES = """
max_staleness = 1
[prefix."s3://bucket/data"]
max_staleness = 2
block_size = "64KiB"
[prefix."s3://bucket/data/frozen/"]
max_staleness = "inf"
"""


@pytest.mark.parametrize(
    ("url", "staleness", "block_size"),
    [
        ("s3://bucket/other", 1, 2**22),
        ("s3://bucket/database/a", 1, 2**22),
        ("s3://bucket/data/a", 2, 2**16),
        ("millpond::s3a://bucket/data/a", 2, 2**16),
        ("s3://bucket/data/frozen/a", math.inf, 2**16),
    ],
)
def test_the_longest_prefix_that_gives_a_setting_wins(url, staleness, block_size):
    Path("millpond.toml").write_text(PREFIXES)
    config = CacheConfig.load().for_url(url)
    assert (config.max_staleness, config.block_size) == (staleness, block_size)


def test_a_variable_or_an_argument_outranks_a_files_prefixes(monkeypatch):
    Path("millpond.toml").write_text(PREFIXES)
    monkeypatch.setenv("MILLPOND_BLOCK_SIZE", "7")
    config = CacheConfig.load(max_staleness=0).for_url("s3://bucket/data/frozen/a")
    assert (config.max_staleness, config.block_size) == (0, 7)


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
        (b'[prefix."s3://a/"]\nblocksize = 1', "s3://a/.*did you mean block_size"),
        (b'[prefix."s3://a/"]\nblock_size = -1', "block_size for the prefix 's3://a/'"),
        (b'[prefix."s3://a/"]\ndisk_bytes = 1', "applies to the whole cache"),
        (b'[prefix."s3://a/*"]\noffline = true', "no wildcards"),
        (b"offline = true\n[tool.millpond]\ndisk_bytes = 1", "settings outside"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
        pytest.param(b"#" * (2**20 + 1), "over 1 MiB", id="long"),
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


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[ {} ]]", "a = {{ b = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a.\\"" ', "'a'"])
def test_a_key_of_countless_parts_is_refused_before_it_is_parsed(tmp_path, form, part):
    (file := tmp_path / "millpond.toml").write_text(form.format(".".join([part] * 100)))
    with pytest.raises(ValueError, match="a key of over 32 parts"):
        CacheConfig.load(file)
