import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from millpond.cache import CacheConfig
from millpond.cache._tuning.analysis import Link, report_on_link
from millpond.fs import local_path, release_path
from tests.support.caches import KIB, MIB, cached, noise
from tests.support.commands import run_command
from tests.support.traces import write_trace

ODD_NAME = "s3://bucket/<script>document.title='ran'</script>&amp;<img src=x>\x1b[2J"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scattered():
    """Small reads, far apart, each made three times."""
    starts = np.tile(np.random.default_rng(0).choice(2**12, 100, replace=False), 3) * 2**24
    return write_trace(Path("scattered.trace"), [2**36], 0, starts, 4096, urls=[ODD_NAME])


@pytest.fixture
def whole():
    """Four objects of 64 MiB, each read whole, twice."""
    return write_trace(Path("whole.trace"), [64 * MIB] * 4, [0, 1, 2, 3] * 2, 0, 64 * MIB)


def tune(*arguments):
    report = json.loads(run_command("tune", "--json", *arguments), parse_constant=pytest.fail)
    assert all(len(it["reason"]) > 20 for it in report["recommendations"])
    return report, {it["setting"]: it["value"] for it in report["recommendations"]}


def test_small_scattered_reads_get_small_blocks(scattered):
    report, advice = tune(scattered)
    assert advice["block_size"] == 64 * KIB
    costs = [
        (report[it]["bytes_fetched"], report[it]["requests"]) for it in ("current", "recommended")
    ]
    assert costs == [(400 * MIB, 100), (6400 * KIB, 100)]
    assert report["recommended"]["hit_rate"] == pytest.approx(2 / 3)
    assert (report["version"], report["trace"]["reads"], report["sampled"]) == (1, 300, False)


def test_settings_that_serve_well_are_kept(whole):
    _, advice = tune(whole)
    assert advice == {"disk_bytes": 50 * 2**30, "block_size": 4 * MIB, "max_staleness": 60}


def test_no_cache_beats_the_optimum_and_a_loop_shows_the_gap(whole):
    report, _ = tune(whole, "--disk-size", "128MiB", "--disk-size", "1GB")
    tight, ample = report["by_disk_size"]
    assert (tight["bytes_fetched"], tight["optimal_bytes_fetched"]) == (512 * MIB, 384 * MIB)
    assert (ample["hit_rate"], ample["optimal_hit_rate"]) == (0.5, 0.5)
    assert all(it["optimal_bytes_fetched"] <= it["bytes_fetched"] for it in report["by_block_size"])


@pytest.mark.parametrize("most", [0, 1, 10**8, 10**9])
def test_advice_stays_within_max_disk(whole, most):
    report, advice = tune(whole, "--max-disk", most)
    assert advice["disk_bytes"] == report["recommended"]["disk_bytes"] == most
    assert "--max-disk" in report["recommendations"][0]["reason"]


def test_a_disk_that_was_too_small_is_raised_to_hold_all():
    trace = write_trace(Path("t"), [64 * MIB], 0, [0, 0], 64 * MIB, disk_bytes=32 * MIB)
    report, advice = tune(trace, "--max-disk", "1GB")
    assert 64 * MIB < advice["disk_bytes"] < 80 * MIB
    assert [report[it]["bytes_fetched"] for it in ("current", "recommended")] == [2**27, 2**26]


def test_a_run_without_a_cache_is_advised_to_use_one():
    trace = write_trace(Path("t"), [MIB], 0, [0, 9] * 50, 10, block_size=0)
    report, advice = tune(trace)
    assert (report["current"]["requests"], report["recommended"]["requests"]) == (100, 1)
    assert advice["block_size"] > 0


def test_a_named_config_is_the_starting_point_with_its_prefixes(scattered):
    Path("try.toml").write_text('memory_bytes = 0\n[prefix."s3://bucket/"]\nblock_size = "8KiB"')
    report, _ = tune(scattered, "--config", "try.toml")
    assert {it["bytes_fetched"] for it in report["by_block_size"]} == {800 * KIB}


def test_staleness_is_shown_as_a_trade_and_never_loosened(tmp_path):
    fs, path = cached(tmp_path / "data", trace="t", max_staleness=0)
    for size in (1, 2):
        Path(path).write_bytes(bytes(size))
        for _ in range(5):
            fs.cat_file(path)
    Path("mine.toml").write_text("# Exact.\nmax_staleness = 0 # always\n")
    report, advice = tune("t", "--write", "mine.toml")
    rows = {it["max_staleness"]: it for it in report["by_staleness"]}
    assert (rows[0]["revalidations"], rows[0]["outdated_answers"]) == (9, 0)
    assert (rows["inf"]["revalidations"], rows["inf"]["outdated_answers"]) == (0, 5)
    assert advice["max_staleness"] == 0
    assert Path("mine.toml").read_text().startswith("# Exact.\nmax_staleness = 0 # always\n")


def test_write_puts_the_advice_in_force(scattered, monkeypatch, capsys):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "1")
    tune(scattered, "--max-disk", "1GB", "--write", "millpond.toml")
    assert "MILLPOND_DISK_BYTES is set" in capsys.readouterr().err
    monkeypatch.delenv("MILLPOND_DISK_BYTES")
    config = CacheConfig.load()
    assert (config.block_size, config.disk_bytes) == (64 * KIB, 10**9)
    assert "max_staleness" not in Path("millpond.toml").read_text()


def test_write_leaves_alone_what_it_would_keep(whole, scattered, capsys):
    tune(whole, "--write", "millpond.toml")
    assert (os.path.exists("millpond.toml"), "no change" in capsys.readouterr().err) == (
        False,
        True,
    )
    tune(scattered, "--write", "millpond.toml")
    assert Path("millpond.toml").read_text() == 'block_size = "64KiB"\n'


def mixed_trace(urls):
    """The first object is looked up in, and the others are read whole."""
    starts = np.random.default_rng(0).choice(2**12, 100, replace=False) * 2**24
    bulk = len(urls) - 1
    objects, counts = [0] * 100 + list(range(1, len(urls))), [4096] * 100 + [64 * MIB] * bulk
    sizes = [2**36] + [64 * MIB] * bulk
    return write_trace(Path("t"), sizes, objects, [*starts, *[0] * bulk], counts, urls=urls)


@pytest.mark.parametrize(
    ("urls", "prefix"),
    [
        (["s3://b/index/x/a.db", *(f"s3://b/model/{n}" for n in range(8))], "s3://b/index"),
        (["s3://b/a.db", "s3://b/weights"], "s3://b/a.db"),
        (["hf://org/d@0123abc/a", "hf://org/m@0123abc/a"], "hf://org/d"),
        (["file:///mnt/a_/x", "file:///mnt/a_b/x"], "/mnt/a_/"),
    ],
)
@pytest.mark.parametrize("file", ["millpond.toml", "pyproject.toml"])
def test_a_prefix_that_is_read_differently_gets_a_table(urls, prefix, file):
    report, advice = tune(mixed_trace(urls), "--write", file)
    assert [(it["prefix"], it["value"]) for it in report["by_prefix"]] == [(prefix, 64 * KIB)]
    assert report["recommended"]["bytes_fetched"] == 6400 * KIB + (len(urls) - 1) * 64 * MIB
    config = CacheConfig.load(file)
    assert [config.for_url(url).block_size for url in urls[:2]] == [64 * KIB, 4 * MIB]
    assert advice["block_size"] == config.block_size == 4 * MIB


def test_a_table_that_is_there_gains_the_advice():
    Path("mine.toml").write_text('[prefix."s3a://b/index"] # mine\nmax_staleness = 5\n')
    text = run_command(
        "tune", mixed_trace(["s3://b/index/a", "s3://b/m/a"]), "--write", "mine.toml"
    )
    assert '[prefix."s3://b/index"] block_size = 64KiB (now 4MiB)' in text
    assert (
        Path("mine.toml").read_text().endswith('# mine\nmax_staleness = 5\nblock_size = "64KiB"\n')
    )


@pytest.mark.parametrize("is_warm", [False, True])
def test_local_copies_are_counted_and_never_starved(origin, tmp_path, is_warm):
    for name in ["a/big", *(f"b/{n}" for n in range(20))]:
        origin.put(name, noise(MIB if name == "a/big" else 100))

    def program(**settings):
        paths = [local_path(origin.s3(it), **settings) for it in ("a", "a/big", "b")]
        list(map(release_path, paths))

    if is_warm:
        program()
    program(trace="t")
    report, _ = tune("t")
    assert (
        MIB < report["trace"]["local_copy_bytes"] <= report["trace"]["working_set_bytes"] < 2 * MIB
    )
    with pytest.raises(ValueError, match="would fail within --max-disk") as caught:
        tune("t", "--max-disk", MIB, "--write", "tuned.toml")
    tune(
        "t", "--max-disk", re.search(r"allow (\S+)", str(caught.value))[1], "--write", "tuned.toml"
    )
    program(config="tuned.toml", cache_dir=tmp_path / "empty")


def test_the_report_for_people_has_every_table_and_the_advice(scattered):
    text = run_command("tune", scattered)
    assert re.findall(r"(?m)^By \w+", text) == ["By disk", "By block", "By staleness"]
    assert "block_size = 64KiB (now 4MiB)\n    Readers would wait" in text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("", "give a TRACE"),
        ("whole.trace --max-disk lots", "--max-disk is 'lots'"),
        ("whole.trace --html whole.trace", "would overwrite"),
        ("whole.trace --write whole.trace", r"whole\.trace is not"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_lost(whole, arguments, advice):
    before = whole.read_bytes()
    with pytest.raises(ValueError, match=advice):
        run_command("tune", *arguments.split())
    assert whole.read_bytes() == before


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def as_chromium_sees(path):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    profile = f"--user-data-dir={path.with_name('profile')}"
    command = [program, *flags.split(), profile, path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.parametrize("read", [Path.read_text, as_chromium_sees])
def test_the_page_loads_nothing_and_names_stay_text(scattered, read):
    run_command("tune", scattered.rename("<b>.trace"), "--html", "page.html")
    page = Page(read(Path("page.html").absolute()))
    assert page.tags.count("svg") == 10
    assert not {"script", "img", "link", "b"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert ODD_NAME.replace("\x1b", r"\x1b") in page.texts
    assert "millpond tune: <b>.trace" in page.texts


def test_a_probe_measures_the_link_and_caches_nothing(origin, cache_dir):
    origin.put("folder/small", b"a"), origin.put("folder/large", noise(4 * MIB))
    origin.set(latency_ms=50, stream_mbs=5, total_mbs=10)
    report, advice = tune("--probe", origin.s3("folder"), "--write", "mine.toml", "--html", "page")
    # A busy machine can only make the link look slower.
    assert report["link"]["latency_seconds"] >= 0.05
    assert 0 < report["link"]["total_bytes_per_second"] < 20e6
    config = CacheConfig.load("mine.toml")
    assert advice == {"block_size": config.block_size, "concurrency": config.concurrency}
    assert "as probed" in Path("page").read_text()
    assert list(cache_dir.iterdir()) == []


def test_a_probe_says_when_it_cannot_measure(origin):
    origin.put("small", b"a"), origin.put("large", noise(MIB))
    with pytest.raises(ValueError, match="probe an object of 1 MiB or more"):
        tune("--probe", origin.http("small"))
    origin.set(ignore_range=1)
    with pytest.raises(OSError, match="only whole objects"):
        tune("--probe", origin.http("large"))


@pytest.mark.parametrize(
    ("latency", "stream", "total", "expected"),
    [
        (0.001, 500e6, 1000e6, [MIB, 32]),
        (0.08, 20e6, 125e6, [4 * MIB, 32]),
        (0.03, 80e6, 5000e6, [4 * MIB, 256]),
        (0.2, 80e6, 200e6, [16 * MIB, 32]),
    ],
)
def test_a_longer_or_wider_link_gets_larger_blocks_or_more_requests(
    latency, stream, total, expected
):
    link = Link(
        latency_seconds=latency,
        stream_bytes_per_second=stream,
        total_bytes_per_second=total,
        source="probe",
    )
    assert [it.value for it in report_on_link(link, CacheConfig()).recommendations] == expected
