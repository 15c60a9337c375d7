"""Our S3 requests, held against those that botocore makes. No request here is sent to AWS."""

import string
from urllib.parse import parse_qsl, quote, urlsplit

import fsspec
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.session import Session
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.cache import CacheStats
from millpond.fs import CachedFileSystem, ObjectChangedError
from millpond.fs._stores import Target, backend_for
from millpond.fs._stores._s3._signing import Keys, signed_headers
from tests.support.reading import BLOCK, noise

SESSION = Session()
words = st.text(string.printable + "é中😀", max_size=12)
plain = st.text(string.printable[:95], min_size=1, max_size=12)


@settings(max_examples=60)
@given(
    st.sampled_from(["GET", "HEAD"]),
    words,
    st.dictionaries(st.sampled_from(["prefix", "list-type", "versionId", "versions"]), words),
    st.dictionaries(st.sampled_from(["Range", "If-Match", "x-amz-request-payer"]), plain),
    st.builds(Keys, plain, words, st.none() | plain),
    st.sampled_from(["us-east-1", "auto"]),
)
def test_a_signature_is_botocores(method, key, query, headers, keys, region):
    path = f"/bucket/{quote(key)}"
    text = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
    theirs = AWSRequest(method, f"https://store.test:9000{path}?{text}", headers)
    S3SigV4Auth(Credentials(*keys), "s3", region).add_auth(theirs)
    stamp = theirs.headers["X-Amz-Date"]
    ours = signed_headers(
        method, "store.test:9000", path, text, headers, keys=keys, region=region, stamp=stamp
    )
    assert ours == dict(theirs.headers.items())


class Caught(Exception):
    pass


def botocores_request(bucket, region, endpoint, config, **arguments):
    def catch(request, **_):
        raise Caught(request)

    client = SESSION.create_client("s3", region, endpoint_url=endpoint, config=Config(**config))
    client.meta.events.register("before-send", catch)
    with pytest.raises(Caught) as caught:
        client.get_object(Bucket=bucket, Key="a b/é", **arguments)
    return caught.value.args[0]


def our_request(path, options):
    return backend_for(Target("s3", options), CacheStats()).get_request(path, None, 0, None)


ARN = "arn:aws:s3:eu-west-3:123456789012:accesspoint/point"


@pytest.mark.parametrize(
    ("bucket", "region", "endpoint", "config", "is_own"),
    [
        ("bucket", "eu-west-3", None, {}, True),
        ("with.dots", "eu-west-3", None, {}, True),
        ("Old_Name", "eu-west-3", None, {}, True),
        ("bucket", "cn-north-1", None, {}, True),
        ("bucket", "us-gov-west-1", None, {"use_fips_endpoint": True}, True),
        (
            "bucket",
            "us-west-2",
            None,
            {"use_fips_endpoint": True, "use_dualstack_endpoint": True},
            True,
        ),
        ("bucket", "eu-west-3", None, {"s3": {"addressing_style": "path"}}, True),
        ("bucket", "eu-west-3", None, {"s3": {"use_accelerate_endpoint": True}}, True),
        ("bucket", "auto", "https://store.test/base/", {"signature_version": "s3v4"}, True),
        (
            "bucket",
            "auto",
            "https://store.test:9000",
            {"s3": {"addressing_style": "virtual"}},
            True,
        ),
        ("bucket", "us-iso-east-1", None, {}, False),
        (ARN, "eu-west-3", None, {}, False),
    ],
)
def test_an_address_is_botocores(bucket, region, endpoint, config, is_own):
    options = {"client_kwargs": {"region_name": region}, "config_kwargs": config}
    ours = our_request(f"{bucket}/a b/é", options | {"endpoint_url": endpoint})
    assert ours.url == botocores_request(bucket, region, endpoint, config).url
    assert f"/{region}/s3/" in ours.headers["Authorization"]
    assert ("User-Agent" not in ours.headers) == is_own


def test_an_addressing_style_is_read_from_the_config_file(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nregion = eu-west-3\ns3 =\n  addressing_style = path\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert our_request("bucket/a", {}).url == "https://s3.eu-west-3.amazonaws.com/bucket/a"


def test_the_payer_the_version_and_a_customers_key_are_sent_as_botocore_sends_them():
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": b"k" * 32}
    options = {"requester_pays": True, "s3_additional_kwargs": extra | {"ACL": "private"}}
    ours = our_request("bucket/a b/é?versionId=v+1", options)
    theirs = botocores_request(
        "bucket", "us-east-1", None, {}, RequestPayer="requester", VersionId="v+1", **extra
    )
    names = [name for name in theirs.headers if "payer" in name or "customer" in name]
    assert len(names) == 4
    assert [ours.headers[it] for it in names] == [theirs.headers[it].decode() for it in names]
    assert parse_qsl(urlsplit(ours.url).query) == parse_qsl(urlsplit(theirs.url).query)


OPTIONS = {
    "none for everything": dict.fromkeys(["client_kwargs", "config_kwargs", "key", "session"]),
    "a user name": {"username": "me", "password": "s"},
    "keys for the client": {
        "client_kwargs": {"aws_access_key_id": "me", "aws_secret_access_key": "s"}
    },
    "requester pays": {"requester_pays": True},
    "an older signature": {"config_kwargs": {"signature_version": "s3"}, "requester_pays": True},
    "aiohttp's connections": {
        "config_kwargs": {"proxies_config": {"proxy_use_forwarding_for_https": True}}
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_s3fss_options_mean_the_same(s3, name):
    def logins():
        found = {
            (
                it.headers["Authorization"].split("/")[0].split(":")[0],
                it.headers["x-amz-request-payer"],
            )
            for it in s3.log
        }
        s3.log.clear()
        return found

    s3.put("d/a", b"abc")
    sent = []
    for fs in (s3.theirs(**OPTIONS[name]), s3.ours(OPTIONS[name])):
        assert (fs.cat("bucket/d/a"), fs.ls("bucket/d", detail=False)) == (b"abc", ["bucket/d/a"])
        assert fs.isdir("bucket/d") and not fs.exists("bucket/e")
        sent.append(logins())
    assert sent[0] == sent[1]


def test_a_users_own_session_signs(s3):
    from aiobotocore.session import AioSession

    session = AioSession()
    session.set_credentials("mine", "s")
    s3.put("a", b"abc")
    assert s3.ours({"session": session}).cat("bucket/*") == {"bucket/a": b"abc"}
    assert all("Credential=mine/" in it.headers["Authorization"] for it in s3.log)


def test_options_that_were_given_by_position_count(s3):
    s3.put("a", b"abc")
    store = fsspec.get_filesystem_class("s3")(True, s3.endpoint, skip_instance_cache=True)
    fs = CachedFileSystem(store)
    assert fs._backend.get_request("bucket/a", None, 0, None).url == s3.url("bucket/a")
    assert fs.cat("bucket/a") == b"abc" and "Authorization" not in s3.log[0].headers


@pytest.mark.parametrize(
    ("status", "options"), [(501, {"local_expiry_check": True}), (501, {}), (400, {}), (412, {})]
)
def test_a_server_that_refuses_if_match_is_read_and_still_cannot_blend(s3, status, options):
    s3.intercept = lambda it: "If-Match" in it.headers and s3.error(status, "Unsupported")
    old = s3.put("a", noise(9 * BLOCK))
    with s3.ours(options).open("bucket/a") as file:
        assert file.read(9) == old[:9]
        s3.put("a", noise(9 * BLOCK, 1))
        with pytest.raises(ObjectChangedError):
            file.read()
    assert sum("If-Match" in it.headers for it in s3.log) == (0 if options else 1)


@pytest.mark.parametrize("lane", [{}, {"config_kwargs": {"user_agent_extra": "tests"}}])
def test_a_region_that_only_the_body_of_a_refusal_names_is_learned(s3, lane):
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>lab</Region></Error>"
    s3.intercept = lambda it: "/lab/s3/" not in it.headers["Authorization"] and (400, {}, body)
    s3.put("a", b"abc")
    assert s3.ours(lane).info("bucket/a")["size"] == 3


def test_dots_in_a_key_are_part_of_its_name(s3):
    for key in ("a/../b", "b", "./b", "a//b"):
        s3.put(key, key.encode())
    assert all(s3.ours().cat_file(f"bucket/{key}") == key.encode() for key in s3.files)
