"""Web servers, with and without the manners of an object store."""

import base64
import logging
import traceback
from contextlib import suppress

import aiohttp
import fsspec
import pytest

from millpond.fs import ObjectChangedError, local_path
from tests.support.reading import BLOCK, cached, contents, noise
from tests.support.web import Site, refusing, running

MANNERS = {
    "etag": {},
    "weak etag": {"validator": "weak"},
    "last-modified": {"validator": "date"},
    "just modified": {"validator": "recent date"},
    "no version": {"validator": None},
    "no size": {"sized": False},
    "no version or size": {"validator": None, "sized": False},
    "no head": {"head": "refused"},
    "empty head": {"head": "empty"},
    "no range": {"ranges": False},
    "no head or range": {"head": "refused", "ranges": False},
    "gzip": {"packs": True},
    "gzip, no head": {"packs": True, "head": "refused"},
}
LANES = {"direct": {}, "aiohttp": {"allow_redirects": True}}
OLD, NEW = noise(9 * BLOCK + 7), noise(9 * BLOCK + 7, 1)


@pytest.fixture(params=MANNERS)
def any_site(request, site):
    vars(site).update(MANNERS[request.param])
    return site


@pytest.fixture(params=LANES)
def lane(request):
    return LANES[request.param]


def test_any_server_is_read_exactly_then_cached_then_rechecked(any_site, lane, wait):
    site, fs = any_site, cached("http", lane)
    site.put("a", OLD)
    site.put("empty", b"")
    assert fs.cat(site.url("empty")) == b""
    with fs.open(site.url("a")) as file:
        file.seek(-BLOCK, 2)
        assert file.read() == OLD[-BLOCK:]
    assert fs.cat(site.url("a")) == OLD
    site.log.clear()
    assert (fs.cat(site.url("a")), site.log) == (OLD, [])
    site.put("a", NEW)
    wait(61)
    assert fs.cat(site.url("a")) == NEW


def test_no_server_can_blend_two_versions(any_site, lane):
    site, fs = any_site, cached("http", lane, disk_bytes=0, memory_bytes=2 * BLOCK)
    site.put("a", OLD)
    with fs.open(site.url("a")) as file:
        assert file.read(9) == OLD[:9]
        site.put("a", NEW)
        with suppress(ObjectChangedError):  # unless the first reply is still there to be read
            assert file.read() == OLD[9:]


@pytest.mark.parametrize("validator", ["etag", "weak", "date"])
def test_any_validator_renews_without_a_download(site, wait, validator):
    site.validator, fs = validator, cached("http")
    site.put("a", OLD)
    fs.cat(site.url("a"))
    site.log.clear()
    wait(61)
    assert fs.cat(site.url("a")) == OLD
    assert [request.method for request in site.log] == ["HEAD"]


def test_redirects_are_followed_and_credentials_stay_behind(site, lane):
    with running(Site()) as other:
        other.put("b", OLD)
        site.intercept = refusing(302, Location=other.url("b"))
        fs = cached("http", lane | {"headers": {"Authorization": "Bearer s3cret"}})
        assert fs.cat(site.url("a")) == OLD
    assert all("Authorization" in request.headers for request in site.log)
    assert not any("Authorization" in request.headers for request in other.log)


def test_endless_redirects_are_an_error(site, lane):
    site.intercept = refusing(302, Location="/a")
    with pytest.raises(OSError, match=r"(?i)redirects"):
        cached("http", lane).cat(site.url("a"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["url", "header", "auth", "client_kwargs"])
def test_basic_authentication(site, way):
    header = f"Basic {base64.b64encode(b'user:p@ss').decode()}"
    site.intercept = lambda it: it.headers["Authorization"] != header and (401, {}, b"")
    site.put("a", OLD)
    with pytest.raises(PermissionError, match="401"):
        cached("http").cat(site.url("a"))
    url = site.url("a").replace("//", "//user:p%40ss@" if way == "url" else "//")
    options = {
        "header": {"headers": {"Authorization": header}},
        "auth": {"auth": aiohttp.BasicAuth("user", "p@ss")},
        "client_kwargs": {"client_kwargs": {"auth": aiohttp.BasicAuth("user", "p@ss")}},
    }
    with fsspec.open(f"millpond::{url}", http=options.get(way, {})) as file:
        assert file.read() == OLD


@pytest.mark.parametrize(
    "query",
    ["X-Amz-Date={0}&X-Amz-Signature={0}", "se={0}&sig={0}&sp=r", "Expires={0}&Signature={0}"],
)
def test_a_url_signed_anew_is_the_same_object(site, query):
    site.put("a", OLD)
    fs = cached("http", max_staleness=0)
    assert fs.cat(site.url(f"a?{query.format(1)}")) == OLD
    site.log.clear()
    assert fs.cat(site.url(f"a?{query.format(2)}")) == OLD
    assert (site.count("HEAD"), site.count("GET")) == (1, 0)


def test_a_query_or_header_that_selects_content_is_another_object(site):
    def answer(request):
        return 200, {"ETag": '"1"'}, (request.query.get("v") or request.headers["Accept"]).encode()

    site.intercept = answer
    for value in "12":
        assert cached("http").cat(site.url(f"a?v={value}")) == value.encode()
        assert cached("http", {"params": {"v": value}}).cat(site.url("a")) == value.encode()
        assert cached("http", {"headers": {"Accept": value}}).cat(site.url("a")) == value.encode()


def test_a_signed_url_is_downloaded_to_the_name_given(site, tmp_path):
    site.put("a", OLD)
    cached("http").get(site.url("a?sig=s3cret"), str(tmp_path / "named"))
    cached("http").get(site.url("a?sig=s3cret"), str(tmp_path))
    assert contents(tmp_path) == {"named": OLD, "a": OLD}


def test_pages_of_links_are_folders(site, tmp_path):
    files = {"a b.bin": b"a", "b.txt": b"b", "sub/c.bin": b"c"}
    for name, data in files.items():
        site.put(f"d/{name}", data)
    fs, bare = cached("http"), fsspec.filesystem("http", skip_instance_cache=True)
    for folder in (site.url("d"), site.url("d/")):
        assert sorted(fs.ls(folder, detail=False)) == sorted(bare.ls(folder, detail=False))
        assert fs.find(folder) == bare.find(folder)
        assert fs.isdir(folder)
        assert contents(local_path(folder)) == files
        assert fs.snapshot(folder).cat(site.url("d/sub/c.bin")) == b"c"
    for pattern in ("d/*.bin", "d/**/*.bin", "d/b.txt"):
        assert fs.glob(site.url(pattern)) == bare.glob(site.url(pattern))
    assert fs.find(site.url("d/b.txt")) == [site.url("d/b.txt")]
    fs.get(site.url("d/sub/"), str(tmp_path / "out"), recursive=True)
    assert contents(tmp_path / "out") == {"c.bin": b"c"}


@pytest.mark.parametrize("path", [None, "d", "d/", "d/b"])
def test_invalidate_cache_reaches_files_and_listings(site, path):
    fs = cached("http", {"headers": {"Accept": "*/*"}})
    site.put("d/a", b"a")
    assert (len(fs.ls(site.url("d/"))), fs.exists(site.url("d/b"))) == (1, False)
    site.put("d/b", b"b")
    fs.invalidate_cache(path and site.url(path))
    assert (len(fs.ls(site.url("d/"))), fs.exists(site.url("d/b"))) == (2, True)


def test_credentials_reach_no_file_log_repr_or_message(
    site, lane, cache_dir, caplog, quick_retries
):
    caplog.set_level(logging.DEBUG, "millpond")
    site.put("d/a", OLD)
    options = lane | {"headers": {"X-Api-Key": "s3cret"}}
    folder = site.url("d/").replace("//", "//user:s3cret@")
    url, fs = f"{folder}a?X-Amz-Signature=s3cret&token=s3cret", cached("http", options)
    with fs.open(url) as file:
        assert file.read() == OLD
    fs.ls(folder)
    shown = [repr(fs), repr(file), local_path(url, storage_options=options)]
    calls = (fs.cat, fs.info, fs.ls, fs.snapshot, fs.prefetch, lambda it: fs.get(it, "unused"))
    for status in (400, 403, 404, 503):
        site.intercept = refusing(status)
        for call in calls:
            fs.invalidate_cache()
            with pytest.raises(OSError, match=r"127.0.0.1") as caught:
                call(url)
            shown += traceback.format_exception(caught.value)
    assert "trying again" in caplog.text
    assert "s3cret" not in "".join([*shown, caplog.text, *contents(cache_dir)])
    assert not any(b"s3cret" in data for data in contents(cache_dir).values())
