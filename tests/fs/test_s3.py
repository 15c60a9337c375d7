"""Which store an s3:// URL means, and the two ways in which it is asked."""

import json
import traceback

import fsspec
import pytest

from millpond.fs import ObjectChangedError
from millpond.fs._access import open_store
from tests.support.reading import BLOCK, cached, contents, in_new_process, noise
from tests.support.web import Site, refusing, running

LANES = {"direct": {}, "s3fs": {"config_kwargs": {"user_agent_extra": "tests"}}}


@pytest.fixture(params=LANES)
def lane(request):
    return LANES[request.param]


def test_both_lanes_sign_and_pin_their_reads(site, lane):
    data = site.put("bucket/a", noise(9 * BLOCK))
    options = lane | {"endpoint_url": site.endpoint, "key": "me", "secret": "s", "token": "t"}
    with cached("s3", options).open("bucket/a") as file:
        assert file.read(9) == data[:9]
        site.put("bucket/a", noise(9 * BLOCK, 1))
        with pytest.raises(ObjectChangedError, match="s3://bucket/a"):
            file.read()
    for request in site.log:
        assert request.headers["Authorization"].startswith("AWS4-HMAC-SHA256 Credential=me/")
        assert request.headers["X-Amz-Security-Token"] == "t"
        assert ("If-Match" in request.headers) == (request.method == "GET")
        assert ("aiobotocore" in request.headers["User-Agent"]) == bool(lane)


def test_anonymous_requests_carry_no_signature(site, lane):
    site.put("bucket/a", b"abc")
    assert (
        cached("s3", lane | {"endpoint_url": site.endpoint, "anon": True}).cat("bucket/a") == b"abc"
    )
    assert not any("Authorization" in request.headers for request in site.log)


def test_a_bucket_in_another_region_is_signed_for_there(site):
    moved = 301, {"x-amz-bucket-region": "eu-west-3"}, b""
    site.intercept = lambda it: "/eu-west-3/" not in it.headers["Authorization"] and moved
    fs = cached("s3", {"endpoint_url": site.endpoint})
    paths = [f"bucket/{number}" for number in range(10)]
    assert [site.put(path, b"abc") for path in paths] == fs.cat_ranges(paths, None, None)
    assert len(site.log) == 3 + 10  # for the first, a GET and a HEAD are refused and a HEAD is not


def test_two_endpoints_with_one_bucket_key_and_etag_are_two_objects(site, monkeypatch):
    with running(Site()) as other:
        site.intercept = lambda _: (200, {"ETag": '"1"'}, b"one")
        other.intercept = lambda _: (200, {"ETag": '"1"'}, b"two")
        for store, data in [(site, b"one"), (other, b"two")]:
            given = {"endpoint_url": store.endpoint}
            assert cached("s3", given).cat("bucket/a") == data
            monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
            for spelling in ({}, {"client_kwargs": given}):
                assert cached("s3", spelling).cat("bucket/a") == data
            assert store.count("GET") == 1


@pytest.mark.parametrize("chosen_by", ["option", "variable"])
def test_a_profile_gives_the_endpoint_and_the_keys(site, tmp_path, monkeypatch, chosen_by, lane):
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = {site.url('wrong')}\n"
        f"[profile lab]\nendpoint_url = {site.endpoint}\n"
        "aws_access_key_id = lab\naws_secret_access_key = s3cret\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if chosen_by == "variable":
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    site.put("bucket/a", b"abc")
    options = lane | ({"profile": "lab"} if chosen_by == "option" else {})
    assert cached("s3", options).cat("bucket/a") == b"abc"
    assert all("Credential=lab/" in request.headers["Authorization"] for request in site.log)


def test_fsspecs_own_config_is_heeded(site, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.url("wrong"))
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": site.endpoint})
    site.put("bucket/a", b"abc")
    assert cached("s3").cat("bucket/a") == b"abc"


def test_keys_reach_no_file_or_message(site, lane, cache_dir):
    site.put("bucket/a", b"abc")
    keys = dict.fromkeys(("key", "secret", "token"), "s3cret")
    fs = cached("s3", lane | keys | {"endpoint_url": site.endpoint})
    fs.cat("bucket/a")
    site.intercept = refusing(403)
    with pytest.raises(PermissionError, match=r"s3://bucket/b.*check your credentials") as caught:
        fs.cat("bucket/b")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    assert not any(b"s3cret" in data for data in contents(cache_dir).values())


def test_a_cold_open_imports_no_client_and_a_warm_one_asks_nothing(origin):
    code = """if True:
        import json, sys
        from millpond.fs import local_path
        from millpond.fs._access import open_store

        for url in sys.argv[1:]:
            store, path = open_store(url)
            assert store.open(path).read(0, 9) == b"abc" and store.fs.exists(path)
            local_path(url)
        store, path = open_store("s3://bucket/d")
        assert store.fs.glob(f"{path}/*") == store.fs.ls(path, detail=False) == ["bucket/d/a"]
        print(json.dumps(list(sys.modules)))
    """
    origin.put("d/a", b"abc")
    urls = origin.s3("d/a"), origin.http("d/a")
    heavy = {"s3fs", "aiohttp", "botocore", "huggingface_hub", "urllib3", "numba", "numpy"}
    assert not heavy & set(json.loads(in_new_process(code, *urls)))
    heavy.add("curl_cffi")
    origin.reset()
    assert not heavy & set(json.loads(in_new_process(code, *urls)))
    assert origin.requests() == 0


def test_a_missing_client_is_named_by_its_extra(origin):
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["s3fs", "botocore", "gcsfs", "adlfs"]))
        from millpond.fs import local_path

        for scheme in ("s3", "gs", "az"):
            try:
                local_path(f"{scheme}://bucket/a")
            except ImportError as error:
                print(error)
        import fsspec
        try:
            fsspec.open("millpond+s3://bucket/a").open()
        except ImportError as error:
            print(error)
    """
    messages = in_new_process(code).splitlines()
    for message, extra in zip(messages, ["s3", "gcs", "azure", "s3"], strict=True):
        assert f"[{extra}] extra" in message


def test_an_unknown_scheme_is_refused_without_its_password():
    with pytest.raises(ValueError, match=r"^s4://host/a starts with s4://"):
        open_store("S4://user:s3cret@host/a")
