"""Which requests may share cached bytes, and which schemes lead to which store."""

import tomllib
from pathlib import Path
from pkgutil import resolve_name

import aiohttp
import pytest

from millpond.cache import CacheStats
from millpond.cache._base import digest
from millpond.fs import ObjectChangedError
from millpond.fs._stores import Download, Target, backend_for
from millpond.fs._stores._table import STORES, kind_of
from tests.support.reading import BLOCK, cached, contents, noise
from tests.support.web import ranged

LOGINS = {
    "tenant": lambda who: {"headers": {"X-Tenant-Key": who}},
    "authorization": lambda who: {"headers": {"Authorization": f"Bearer {who}"}},
    "cookie header": lambda who: {"headers": {"Cookie": f"user={who}"}},
    "session header": lambda who: {"client_kwargs": {"headers": {"X-Api-Token": who}}},
    "repeated header": lambda who: {"headers": [("X-Part", who), ("X-Part", "same")]},
    "cookies": lambda who: {"cookies": {"user": who}},
    "auth": lambda who: {"auth": aiohttp.BasicAuth("user", who)},
    "url": lambda who: {},
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", LOGINS)
def test_one_login_never_gets_anothers_content(site, way, cache_dir):
    """Even from a server that gives all its tenants' files one ETag and one size."""

    def read(who):
        url = site.url("a").replace("//", f"//user:{who}@" if way == "url" else "//")
        return cached("http", LOGINS[way](who)).cat(url)

    for who, data in [("s3cret-1", b"one"), ("s3cret-2", b"two")]:
        site.intercept = lambda _: (200, {"ETag": '"1"'}, data)  # noqa: B023
        assert read(who) == data
    site.log.clear()
    assert (read("s3cret-1"), site.log) == (b"one", [])
    assert not any(b"s3cret" in data for data in contents(cache_dir).values())


@pytest.mark.parametrize(
    ("protocol", "options", "path", "identity"),
    [
        ("s3", {"requester_pays": True}, "b/k", "s3://b/k"),
        ("s3", {"endpoint_url": "http://store.test/"}, "b/k", "s3+http://store.test/b/k"),
        ("gs", {"token": "anon"}, "b/k", "gs://b/k"),
        ("hf", {"endpoint": "https://hub.test"}, "o/r@v/k", "hf+https://hub.test/o/r/k"),
        (
            "hf",
            {"endpoint": "https://hub.test"},
            "buckets/o/r/k",
            "hf+https://hub.test/buckets/o/r/k",
        ),
        (
            "http",
            {"headers": {"User-Agent": "me"}, "ssl": False},
            "http://h.test/k",
            "http://h.test/k",
        ),
        (
            "http",
            {"headers": {"Accept": "x"}},
            "http://h.test/k?v=1&sig=s",
            f"http://h.test/k/?{digest([('Accept', 'x'), ('v', '1')])}",
        ),
    ],
)
def test_objects_keep_the_identities_of_version_1(protocol, options, path, identity, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
        monkeypatch.delenv(name, raising=False)
    assert backend_for(Target(protocol, options), CacheStats()).identity(path) == identity


def test_a_replacement_under_the_same_date_and_size_is_no_other_servers_copy(site):
    def serve(tag, data):
        headers = {"ETag": tag, "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}
        site.intercept = lambda request: ranged(request, headers, data)

    serve('"1"', noise(9 * BLOCK))
    with cached("http").open(site.url("a")) as file:
        file.read(1)
        serve('"2"', noise(9 * BLOCK, 1))
        file.seek(8 * BLOCK)
        with pytest.raises(ObjectChangedError):
            file.read(1)


def test_a_reply_without_a_validator_is_checked_once_however_long(site):
    data, fs = noise(2**20) * 14, cached("http", block_size=2**20)
    site.intercept = lambda it: (200, {"ETag": '"1"'} if it.method == "HEAD" else {}, data)
    backend = fs._backend
    download = Download(backend, site.url("a"), backend.stat(site.url("a")), 0, len(data), False)
    assert b"".join(iter(lambda: download.read(2**20), b"")) == data
    assert [it.method for it in site.log] == ["HEAD", "GET", "HEAD"]


def test_the_entry_points_and_extras_are_those_of_the_table_of_stores():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    points = dict(project["entry-points"]["fsspec.specs"])
    assert resolve_name(points.pop("millpond")).protocol == "millpond"
    remote = [kind for kind in STORES if kind.backend and kind.schemes[0] not in ("file", "memory")]
    schemes = {scheme.removeprefix("millpond+") for scheme in points}
    assert schemes >= {scheme for kind in remote for scheme in kind.schemes}
    assert schemes <= {spelling for kind in remote for spelling in kind.spellings}
    for scheme, name in points.items():
        assert resolve_name(name).protocol == scheme
        if extra := kind_of(scheme.removeprefix("millpond+")).extra:
            assert extra in project["optional-dependencies"]
