"""What keeps reads quick beside a busy thread gives the same bytes, and leaves no trace."""

import sys

import pytest

from millpond.cache._base._in_flight import _gate
from millpond.cache._blocks import _staging, _tiers
from tests.support.caches import wait_until
from tests.support.reading import BLOCK, cached, noise

DATA = noise(40 * BLOCK + 7)


@pytest.fixture
def staged(monkeypatch):
    """Every block counts as slow to read. Gives the blocks that other threads then read."""
    monkeypatch.setattr(_staging, "_SLOW_SECONDS", -1)
    peek, indexes = _tiers.Tiers.peek, []

    def watched(tiers, source, index):
        indexes.append(index)
        return peek(tiers, source, index)

    monkeypatch.setattr(_tiers.Tiers, "peek", watched)
    return indexes


def read_in_steps(fs):
    with fs.open("bucket/a") as file:
        return b"".join(iter(lambda: file.read(BLOCK // 2 + 1), b""))


@pytest.mark.parametrize("read", [read_in_steps, lambda fs: fs.cat_file("bucket/a")])
def test_staged_blocks_are_the_right_bytes_even_if_damaged(origin, staged, cache_dir, read):
    origin.put("a", DATA)
    fs = cached("s3", memory_bytes=64 * BLOCK)
    fs.prefetch("bucket/a")
    (block,) = cache_dir.glob("v1/entries/b-*-30")
    block.write_bytes(b"x" * 100 + block.read_bytes()[100:])
    assert read(fs) == DATA
    assert {29, 30, 31} <= set(staged)
    assert fs.stats().repairs == 1
    assert read(cached("s3", cache_dir=cache_dir / "cold")) == DATA


def is_nothing_in_flight():
    """A request leaves just after its reader, even that of the test before."""
    with _gate._lock:
        return not _gate._inside


@pytest.mark.parametrize(("own", "in_flight"), [(0.005, 0.001), (0.02, 0.02), (0.001, 0.001)])
def test_the_switch_interval_is_short_only_in_flight_and_only_if_unset(site, own, in_flight):
    wait_until(is_nothing_in_flight)
    seen, before = [], sys.getswitchinterval()
    site.put("a", b"bytes")
    site.intercept = lambda _: seen.append(sys.getswitchinterval())
    sys.setswitchinterval(own)
    try:
        assert cached("http").cat_file(site.url("a")) == b"bytes"
        wait_until(is_nothing_in_flight)
        assert (seen, sys.getswitchinterval()) == ([in_flight] * 2, own)
    finally:
        sys.setswitchinterval(before)
