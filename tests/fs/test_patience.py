"""An outage is waited out, by whoever needs the answer and for as long as their settings say."""

import logging
import random
import time
from itertools import count

import fsspec
import pytest

from millpond.fs import StoreUnreachableError, local_path
from millpond.fs._access import open_store
from millpond.fs._jobs import fetch
from millpond.fs._stores.transport import _patience
from tests.support.web import refusing

DATA = random.Random(0).randbytes(40_000)
SMALL_BLOCKS = {"block_size": 4096}


@pytest.fixture(autouse=True)
def clock(monkeypatch, quick_retries):
    """The default patience, on a clock that jumps instead of sleeping."""

    class Clock:
        skipped = 0.0

        def monotonic(self):
            return time.monotonic() + self.skipped

        def sleep(self, seconds):
            self.skipped += seconds

    monkeypatch.delenv("MILLPOND_PATIENCE")
    monkeypatch.setattr(_patience, "time", clock := Clock())
    monkeypatch.setattr(_patience, "_is_announced", {})
    monkeypatch.setattr(_patience, "_MAX_PAUSE_SECONDS", 60)
    return clock


def fail_for(site, clock, seconds, *, after=0):
    """Lets `after` requests through first."""
    seen = count()
    site.intercept = lambda _: (next(seen) >= after and clock.skipped < seconds) and (503, {}, b"")


def read_whole(url):
    store, path = open_store(url, **SMALL_BLOCKS)
    return store.open(path).read(0, len(DATA))


def read_mapped(url):
    store, path = open_store(url, **SMALL_BLOCKS)
    return bytes(store.open(path).map(0, len(DATA)))


def read_uncached(url):
    store, path = open_store(url, block_size=0)
    return store.open(path).read(0, len(DATA))


def read_fetched(url):
    fetch([url])
    return fsspec.filesystem("millpond+http", offline=True).cat_file(url)


def read_copied(url):
    with open(local_path(url), "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    "read", [read_whole, read_mapped, read_uncached, read_fetched, read_copied]
)
def test_long_work_outlasts_five_minutes_and_says_so_once(site, clock, caplog, read):
    site.put("file", DATA)
    fail_for(site, clock, 300, after=1)
    assert read(site.url("file")) == DATA
    assert clock.skipped >= 300
    (warning,) = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING]
    assert "waiting" in warning and "503" in warning


def test_long_work_gives_up_after_ten_minutes(site, clock):
    site.put("file", DATA)
    fail_for(site, clock, 10_000, after=1)
    with pytest.raises(StoreUnreachableError, match=r"503.*raise patience"):
        read_whole(site.url("file"))
    assert 590 <= clock.skipped <= 600


@pytest.mark.parametrize(
    ("settings", "waited"),
    [({}, 30), ({"patience": "2m"}, 120), ({"patience": 0}, 0), ({"stale_on_error": True}, 0)],
)
def test_a_single_read_waits_as_long_as_it_is_told(site, clock, settings, waited):
    site.put("file", DATA)
    with fsspec.filesystem("millpond+http", **settings).open(site.url("file")) as file:
        site.intercept = refusing(503)
        with pytest.raises(StoreUnreachableError):
            file.read()
    assert waited - 10 < clock.skipped <= waited


def test_a_store_that_never_answered_is_not_waited_for(site, clock):
    site.intercept = refusing(503)
    with pytest.raises(StoreUnreachableError):
        read_whole(site.url("file"))
    assert clock.skipped == 0


def test_questions_wait_too_but_a_refusal_ends_the_wait(site, clock):
    site.put("file", DATA)
    read_whole(site.url("file"))
    site.intercept = lambda _: (503 if clock.skipped < 100 else 403, {}, b"")
    with pytest.raises(PermissionError):
        read_whole(site.url("other"))
    assert 100 <= clock.skipped < 200


def test_a_long_pause_that_the_store_asks_for_is_kept(site, clock):
    site.put("file", DATA)
    refusals = []
    site.intercept = lambda it: (
        clock.skipped < 200 and (refusals.append(it) or (429, {"Retry-After": 200}, b""))
    )
    assert read_whole(site.url("file")) == DATA
    assert clock.skipped == 200
    assert len(refusals) == 1
