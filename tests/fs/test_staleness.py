"""What is answered from the cache, for how long, and when the store is away."""

import threading

import fsspec
import pytest

from millpond.cache._records import _freshness
from millpond.fs import ObjectChangedError, StoreUnreachableError
from millpond.fs._access import open_store
from tests.support.reading import BLOCK, cached, noise
from tests.support.web import refusing


def view(fs):
    return {
        "data": fs.cat_file("bucket/d/a"),
        "size": fs.info("bucket/d/a")["size"],
        "absence": fs.exists("bucket/d/new"),
        "presence": fs.exists("bucket/d/gone"),
        "folder": fs.isdir("bucket/d/later"),
        "ls": fs.ls("bucket/d", detail=False),
        "glob": fs.glob("bucket/d/*e*"),
        "find": fs.find("bucket/d"),
    }


@pytest.fixture
def change(origin):
    origin.put("d/a", b"old")
    origin.put("d/gone", b"")

    def change():
        origin.put("d/a", b"newer")
        origin.put("d/new", b"")
        origin.put("d/later/x", b"")
        (origin.bucket / "d/gone").unlink()
        origin.reset()

    return change


def test_every_answer_lasts_until_the_limit_and_no_longer(origin, change, wait):
    fs = cached("s3", max_staleness=600)
    before = view(fs)
    change()
    wait(500)
    assert view(fs) == before
    assert origin.requests() == 0
    wait(101)
    after = view(fs)
    assert after == view(fs.fs)
    assert all(after[question] != before[question] for question in before)


def test_zero_always_asks_and_infinity_never_does(origin, change, wait):
    never, always = cached("s3", max_staleness="inf"), cached("s3", max_staleness=0)
    before = view(never)
    change()
    wait(86400 * 365)
    assert (view(never), origin.requests()) == (before, 0)
    wait(-86400 * 365)
    assert view(always) == view(always.fs) != before


@pytest.mark.parametrize("path", [None, "bucket", "s3://bucket/d/"])
def test_invalidate_cache_asks_again(change, path):
    fs = cached("s3", max_staleness="inf")
    before = view(fs)
    change()
    fs.invalidate_cache(path)
    assert view(fs) == view(fs.fs) != before


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_expiry_costs_one_metadata_request(origin, wait, scheme):
    fs, url, data = cached(scheme), getattr(origin, scheme)("a"), origin.put("a", noise(3 * BLOCK))
    fs.cat(url)
    origin.reset()
    wait(61)
    assert fs.cat(url) == fs.cat(url) == data
    assert (origin.requests(), origin.stats()["bytes"]) == (1, 0)


def test_an_object_that_grows_keeps_its_size_while_open(origin, wait):
    fs, data = cached("s3"), noise(3 * BLOCK)
    origin.put("log", data[: BLOCK + 5])
    with fs.open("bucket/log") as file:
        assert file.read() == data[: BLOCK + 5]
        origin.put("log", data)
        wait(61)
        assert file.read() == b""
        assert fs.cat("bucket/log") == data


def test_a_fresh_record_of_a_replaced_object_fails_one_file_and_no_more(origin):
    fs = cached("s3")
    origin.put("a", b"old")
    with fs.open("bucket/a") as file:
        origin.put("a", b"new")
        with pytest.raises(ObjectChangedError):
            file.read()
    assert fs.size("bucket/a") == 3
    origin.put("a", b"newest")
    assert fs.cat("bucket/a") == b"newest"


def test_offline_serves_any_age_and_contacts_nobody(origin, change, wait):
    before = view(cached("s3"))
    origin.put("big", noise(2 * BLOCK))
    cached("s3").cat_file("bucket/big", 0, 1)
    change()
    wait(10**6)
    fs = cached("s3", offline=True)
    assert view(fs) == before
    for ask, path in [(fs.cat, "big"), (fs.exists, "unseen"), (fs.ls, "unseen"), (fs.find, "e")]:
        with pytest.raises(OSError, match=f"s3://bucket/{path} is not cached.*offline"):
            ask(f"bucket/{path}")
    assert origin.requests() == 0


def test_all_in_a_prefetched_folder_is_found_offline(origin):
    for name in ("d/a", "d/sub/b", "d/sub/deep/c"):
        origin.put(name, name.encode())
    cached("s3").prefetch("bucket/d")
    fs = cached("s3", offline=True)
    assert fs.ls("bucket/d/sub", detail=False) == ["bucket/d/sub/b", "bucket/d/sub/deep"]
    assert fs.cat("bucket/d/sub/*/c") == {"bucket/d/sub/deep/c": b"d/sub/deep/c"}
    assert fs.isdir("bucket/d/sub/deep")
    assert not fs.exists("bucket/d/sub/none")


def test_an_outage_is_paid_for_once_and_later_tried_in_the_background(
    site, wait, quick_retries, monkeypatch
):
    def read(name):
        with fsspec.open(f"millpond::{site.url(name)}", millpond={"stale_on_error": True}) as file:
            return file.read()

    for name in "abc":
        assert site.put(name, b"old") == read(name)
    site.intercept = refusing(503)
    wait(61)
    assert read("a") == b"old"
    site.log.clear()
    assert [read(name) for name in "abc"] == [b"old"] * 3
    assert not site.log

    answering = threading.Event()
    site.intercept = lambda _: not answering.wait(30) and (503, {}, b"")
    site.put("b", b"new")
    monkeypatch.setattr(_freshness, "_PROBE_SECONDS", 0.01)
    outages = _freshness._conversations.outages
    outages[site.endpoint] = outages[site.endpoint]._replace(until=0)
    assert [read(name) for name in "abc"] == [b"old"] * 3
    probe = outages[site.endpoint].probe
    answering.set()
    probe.result()
    assert len(site.log) == 1
    assert read("b") == b"new"


def test_an_outage_is_an_error_unless_stale_on_error_is_set(
    origin, change, wait, quick_retries, monkeypatch
):
    monkeypatch.setattr(_freshness, "_OUTAGE_SECONDS", 0)
    fs = cached("s3")
    before = view(fs)
    origin.set(down=1)
    wait(61)
    for ask in (fs.cat, fs.exists, fs.isdir, fs.ls, fs.find, lambda path: fs.glob(f"{path}/*")):
        with pytest.raises(StoreUnreachableError, match="s3://bucket/d"):
            ask("bucket/d/a")
    assert view(cached("s3", stale_on_error=True)) == before
    origin.set(down=0)
    change()
    assert view(cached("s3", stale_on_error=True)) != before


@pytest.mark.parametrize(
    ("status", "error"), [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError)]
)
def test_a_refusal_is_never_covered_up_even_by_a_later_outage(
    site, wait, quick_retries, status, error
):
    fs = cached("http", stale_on_error=True)
    site.put("a", b"abc")
    fs.cat(site.url("a"))
    wait(61)
    site.intercept = refusing(status)
    with pytest.raises(error):
        fs.cat(site.url("a"))
    site.intercept = refusing(503)
    with pytest.raises((error, StoreUnreachableError)):
        fs.cat(site.url("a"))


def test_files_opened_together_are_of_one_moment(origin, wait):
    store, folder = open_store(origin.s3("m"))
    paths = [f"{folder}/{name}" for name in ("a", "b", "absent")]
    origin.put("m/a", b"a1")
    assert store.open(paths[0]).read(0, 9) == b"a1"
    origin.put("m/a", b"a2")
    origin.put("m/b", b"b2")
    store.open(paths[1])
    for requests in (5, 0):
        origin.reset()
        blobs = store.open_together(paths)
        assert [blob.read(0, 9) for blob in blobs.values()] == [b"a2", b"b2"]
        assert origin.requests() == requests


def test_a_crowd_of_files_costs_one_listing(origin):
    data = [origin.put(f"d/{number}", bytes(number)) for number in range(40)]
    store, folder = open_store(origin.s3("d"))
    blobs = store.open_listed(f"{folder}/{number}" for number in range(40))
    assert origin.requests() == 1
    assert [blob.read(0, 99) for blob in blobs] == data
    with pytest.raises(FileNotFoundError, match="s3://bucket/d/40"):
        store.open_listed([f"{folder}/39", f"{folder}/40"])
