"""Many small objects cost one request each when cold, and a few listings when they expire."""

import asyncio
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.fs import StoreUnreachableError
from millpond.fs._objects._neighbours import Page
from tests.support.caches import wait_until
from tests.support.reading import BLOCK, cached, in_new_process, noise


def fill(origin, count, name="d/{:04}".format):
    return {
        f"bucket/{name(number)}": origin.put(name(number), noise(100 + number, number))
        for number in range(count)
    }


def cat_all(fs, paths):
    return dict(zip(paths, fs.cat_ranges(list(paths), None, None), strict=True))


def asked(origin):
    counts = origin.reset()
    return {name: counts[name] for name in ("gets", "heads", "lists") if counts[name]}


@pytest.fixture(autouse=True)
def counts_on_reset(origin, monkeypatch):
    reset = origin.reset
    monkeypatch.setattr(origin, "reset", lambda: (origin.stats(), reset())[0])


def test_each_costs_one_request_and_is_then_cached_for_every_process(origin):
    objects, fs = fill(origin, 150), cached("s3")
    assert cat_all(fs, objects) == objects
    assert asked(origin) == {"gets": 150}
    size, stats = sum(map(len, objects.values())), fs.stats()
    assert (stats.misses, stats.hits, stats.requests) == (150, 0, 150)
    assert stats.bytes_fetched == stats.bytes_served == size
    offline = cached("s3", offline=True, memory_bytes=0)
    assert {path: offline.open(path).read() for path in objects} == objects
    assert offline.info("bucket/d/0007")["size"] == 107


def test_large_empty_and_missing_objects_may_be_among_them(origin):
    objects = fill(origin, 20)
    for name, size in {"large": 3 * BLOCK + 1, "exact": BLOCK, "empty": 0}.items():
        objects[f"bucket/{name}"] = origin.put(name, noise(size))
    found = cat_all(cached("s3"), [*objects, "bucket/none"])
    assert isinstance(found.pop("bucket/none"), FileNotFoundError)
    assert found == objects
    assert origin.stats()["bytes"] == sum(map(len, objects.values()))


def test_a_web_server_is_asked_about_only_the_first(site):
    objects = {site.url(f"{it}"): site.put(f"{it}", noise(50, it)) for it in range(30)}
    assert cat_all(cached("http"), objects) == objects
    assert (site.count("HEAD"), site.count("GET")) == (1, 30)


@pytest.mark.parametrize(
    "manners", [{"validator": None}, {"ranges": False}, {"packs": True}, {"sized": False}]
)
def test_a_server_that_changes_its_manners_still_gives_the_right_bytes(site, manners):
    objects = {site.url(f"{it}"): site.put(f"{it}", noise(BLOCK // 3 * it, it)) for it in range(9)}
    fs = cached("http")
    assert fs.cat_file(site.url("1")) == objects[site.url("1")]
    vars(site).update(manners)
    del objects[site.url("1")]
    assert cat_all(fs, objects) == objects


def test_faults_are_retried(origin, quick_retries):
    objects = fill(origin, 100)
    origin.set(error_rate=0.1, cut_rate=0.1)
    assert cat_all(cached("s3"), objects) == objects
    assert origin.stats()["faults"]


def test_requests_that_stall_are_made_again(origin, usual_hedging):
    objects = fill(origin, 20)
    origin.set(stall_rate=1, stall_ms=600_000)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(cat_all, cached("s3"), objects)
        wait_until(lambda: origin.stats()["faults"] >= 3)
        origin.set(stall_rate=0)
        assert reading.result(timeout=12) == objects  # before any socket times out


def test_an_outage_is_not_absence(origin, quick_retries):
    objects = fill(origin, 5)
    origin.set(down=1)
    assert {type(it) for it in cat_all(cached("s3"), objects).values()} == {StoreUnreachableError}


@pytest.mark.parametrize("name", ["d/{:04}".format, "d/{0}/0/{0}".format])
def test_expired_objects_are_confirmed_by_a_listing(origin, wait, name):
    objects, fs = fill(origin, 200, name), cached("s3")
    cat_all(fs, objects)
    objects[f"bucket/{name(5)}"] = origin.put(name(5), b"changed")
    (origin.bucket / name(6)).unlink()
    wait(61)
    asked(origin)
    found = cat_all(fs, objects)
    assert isinstance(found.pop(f"bucket/{name(6)}"), FileNotFoundError)
    assert found.items() <= objects.items() and len(found) == 199
    assert asked(origin) == {"gets": 1, "lists": 1}


@pytest.mark.parametrize("name", ["d/{:04}".format, lambda it: f"d/{it // 40}/{it % 40}"])
def test_objects_that_are_opened_one_by_one_come_to_share_a_listing(origin, wait, name):
    objects = fill(origin, 320, name)
    cat_all(cached("s3"), objects)
    objects[f"bucket/{name(300)}"] = origin.put(name(300), b"changed")
    wait(61)
    asked(origin)
    assert {path: cached("s3").open(path).read() for path in objects} == objects
    assert sum(asked(origin).values()) < 45


def test_a_write_outranks_the_listing_that_confirmed_its_neighbours(origin, wait):
    objects, fs = fill(origin, 40), cached("s3")
    cat_all(fs, objects)
    wait(61)
    for path in list(objects)[:30]:
        fs.info(path)
    origin.put("d/0035", b"new")
    cached("s3", memory_bytes=1).invalidate_cache("bucket/d/0035")  # shares only the folder
    assert fs.cat_file("bucket/d/0035") == b"new"


def test_a_page_shows_absence_only_where_every_store_would_have_listed_the_name():
    page = Page("b/d", True, "b/d/", "b/d/m/x", {}, 0)
    assert page.lacks("b/d/a") and page.lacks("b/d/m/a")
    assert not page.lacks("b/d/m-1")  # after "m/x" for a store that lists folder by folder
    assert not page.lacks("b/d/z") and not page.lacks("b/c/a")


def test_a_search_answers_for_the_files_that_it_found(origin):
    objects = fill(origin, 30, "d/day={}/part".format)
    cached("s3").find("bucket/d")
    asked(origin)
    assert {path: cached("s3").open(path).read() for path in objects} == objects
    assert asked(origin) == {"gets": 30}
    origin.put("d/day=1/later", b"later")
    assert cached("s3").cat_file("bucket/d/day=1/later") == b"later"


@pytest.mark.parametrize("pattern", ["d/*", "d/train-*", "d/**"])
def test_what_a_glob_found_is_known_offline_and_what_was_read_outlasts_a_write(origin, pattern):
    objects, fs = fill(origin, 3, "d/train-{}".format), cached("s3")
    fs.glob(f"bucket/{pattern}")
    size = "import fsspec; print(fsspec.filesystem('millpond+s3', offline=True).size({!r}))".format
    assert in_new_process(size("bucket/d/train-2")) == "102"
    fs.open("bucket/d/train-0").read()
    fs.cat_ranges(["bucket/d/train-1"], None, None)
    fs.invalidate_cache("bucket/d/result")
    for path in list(objects)[:2]:
        assert cached("s3", offline=True, memory_bytes=0).cat_file(path) == objects[path]


def test_a_glob_lists_only_its_stem_and_a_write_renews_it(origin):
    fill(origin, 1100, "d/other-{}".format)
    objects, fs = fill(origin, 3, "d/train-{}".format), cached("s3")
    assert fs.cat("bucket/d/train-*") == objects
    assert asked(origin) == {"gets": 3, "lists": 1}
    assert cached("s3", offline=True).glob("bucket/d/train-*") == list(objects)
    origin.put("d/train-3", b"new")
    cached("s3", memory_bytes=1).invalidate_cache("bucket/d/train-3")
    assert fs.glob("bucket/d/train-*") == [*objects, "bucket/d/train-3"]


def test_processes_that_want_the_same_objects_fetch_each_once(origin):
    objects = fill(origin, 200)
    origin.set(latency_ms=20)
    code = (
        "from millpond.fs._objects import _small_objects\n"
        "_small_objects._TICKET_SECONDS = 60  # on a busy machine, a slow reader is not dead\n"
        "import fsspec, sys; fs = fsspec.filesystem('millpond+s3'); print(); sys.stdin.read()\n"
        f"print(sum(map(len, fs.cat_ranges({list(objects)}, None, None))))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    readers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for reader in readers:
        reader.stdout.readline()
    for reader in readers:
        reader.stdin.close()
    for reader in readers:
        assert int(reader.stdout.read()) == sum(map(len, objects.values()))
        reader.wait()
    assert asked(origin)["gets"] == 200


def test_any_ranges_of_any_objects_are_the_files_own_bytes(origin, new_folder):
    sizes = [0, 1, 100, BLOCK - 1, BLOCK, BLOCK + 1, *range(200, 220)]
    objects = {f"bucket/{it}": origin.put(f"{it}", noise(it, it)) for it in sizes}
    edge = st.none() | st.integers(-BLOCK - 2, BLOCK + 2)
    span = st.tuples(st.sampled_from(list(objects)), edge, edge)

    @settings(max_examples=25)
    @given(st.lists(span, min_size=1, max_size=40), st.sampled_from([0, 60]), st.booleans())
    def check(spans, max_staleness, on_disk):
        options = {"max_staleness": max_staleness, "disk_bytes": 2**30 * on_disk}
        fs = cached("s3", cache_dir=new_folder("cache"), **options)
        expected = [objects[path][start:end] for path, start, end in spans]
        for _ in range(2):
            assert fs.cat_ranges(*map(list, zip(*spans, strict=True))) == expected

    check()


def test_coroutines_fetch_each_once_and_serve_hits_in_the_loop(origin, monkeypatch):
    objects = fill(origin, 100)
    fs = pickle.loads(pickle.dumps(cached("s3", asynchronous=True, memory_bytes=0)))

    async def read():
        return await asyncio.gather(*map(fs._cat_file, [*objects, *objects]))

    assert fs.async_impl and not cached("s3").async_impl
    assert asyncio.run(read()) == [*objects.values()] * 2
    assert asked(origin) == {"gets": 100}
    with pytest.raises(StopIteration) as ended:  # with no loop, so it cannot have waited
        fs._cat_file("bucket/d/0001").send(None)
    assert ended.value.value == objects["bucket/d/0001"]


def test_the_other_coroutines_do_what_the_methods_do(origin):
    data, fs = origin.put("d/a", noise(3 * BLOCK)), cached("s3", asynchronous=True)

    async def use():
        assert await fs._cat_file("bucket/d/a") == data
        assert await fs._cat_file("bucket/d/a", start=-5) == data[-5:]
        assert await fs._cat_ranges(["bucket/d/a"], [1], [4]) == [data[1:4]]
        assert await fs._ls("bucket/d", detail=False) == ["bucket/d/a"]
        assert [level async for level in fs._walk("bucket/d")] == [("bucket/d", [], ["a"])]
        assert not await fs._exists("bucket/none")
        with pytest.raises(FileNotFoundError, match="s3://bucket/gone"):
            await fs._cat_file("bucket/gone")

    asyncio.run(use())


def test_a_cancelled_coroutine_spoils_nothing(site):
    data, answering = site.put("b", b"bytes"), threading.Event()
    site.put("a", b"first")
    fs = cached("http", asynchronous=True)
    fs.cat_file(site.url("a"))
    site.intercept = lambda _: not answering.wait(30)

    async def use():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fs._cat_file(site.url("b")), 0.05)
        answering.set()
        return await fs._cat_file(site.url("b"))

    assert asyncio.run(use()) == data


def test_the_s3_scheme_has_coroutines_too_and_needs_no_s3fs(origin):
    origin.put("a", b"bytes")
    code = """if True:
        import asyncio, sys, fsspec
        fs, path = fsspec.url_to_fs("millpond+s3://bucket/a", asynchronous=True)
        print(fs.async_impl, path, asyncio.run(fs._cat_file(path)), "s3fs" in sys.modules)
    """
    assert in_new_process(code) == "True bucket/a b'bytes' False"
