"""What the proxy refuses, and how it fails and stops."""

import base64
import http.client
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.fs._gateways.proxy import _guard, _refusals
from tests.gateways.running import proxy_for, until
from tests.support.caches import block_files
from tests.support.web import Site, refusing, running

BLOCK = 2**18
LARGE = random.Random(1).randbytes(2**25)
TOKEN = "t0ken/of+the-tests"
BEARER = f"Bearer {TOKEN}"
PARTS = ["open", "closed", "secret", "..", ".", "", "%2e%2e", "%252e%252e", "..%2f", "%2f", "..;"]
PARTS += ["..%5c", "%00", "%ff", "bucket", "nas", "link", "site", "*", "open%3FversionId=1", "hf"]


@pytest.fixture(scope="module")
def site():
    with running(Site()) as site:
        site.put("site/closed/secret", b"SECRET")
        yield site


@pytest.fixture(scope="module")
def proxy(store, site, tmp_path_factory):
    store.put("open/file", b"open")
    store.put("open/large", LARGE)
    for name in ("closed/secret", "open-not/secret", "secret"):
        store.put(name, b"SECRET")
    (nas := tmp_path_factory.mktemp("local") / "nas").mkdir()
    (nas / "file").write_bytes(b"open")
    (nas / "inner").symlink_to("file")
    (nas / "link").symlink_to(store.bucket)
    (nas / "secret").symlink_to(store.bucket / "secret")
    (nas.parent / "secret").write_bytes(b"SECRET")
    signed = site.url("site/open?key=s3cretQuery").replace("//", "//user:s3cretWord@")
    prefixes = store.s3("open"), nas, signed
    with proxy_for(*prefixes, **store.environment, MILLPOND_BLOCK_SIZE=BLOCK) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def locked(store, tmp_path_factory):
    store.put("open/a b+é", b"open")
    (file := tmp_path_factory.mktemp("token") / "token").write_text(f"\ufeff{TOKEN}\r\n")
    with proxy_for(store.s3("open"), "--token-file", file, **store.environment) as proxy:
        yield proxy


def begin(proxy, path):
    """A reply of which nothing has been read yet, with little room for it on the way."""
    connection = proxy.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.sock.connect(("127.0.0.1", proxy.port))
    connection.request("GET", path, headers={"Connection": "close"})
    reply = connection.getresponse()
    assert reply.status == 200
    return reply


@pytest.mark.parametrize(
    "path",
    [
        "/bucket/closed/secret",
        "/bucket/open-not/secret",
        "/bucket/open/../secret",
        "/bucket/open/%2e%2e/secret",
        "/bucket/open/%252E%252E/secret",
        "/bucket/open%2f..%2fsecret",
        "/bucket/open/..%5csecret",
        "/bucket/open//../secret",
        "//bucket/secret",
        "/bucket/OPEN/file",
        "/bucket/open/file%3FversionId=1",
        "/bucket/open/file%00",
        "/bucket/open/%ff",
        "/other/open/file",
        "/other?list-type=2",
        "/bucket?list-type=2&prefix=closed/",
        "/bucket?list-type=2&prefix=open-",
        "/nas/../secret",
        "/nas/secret",
        "/nas/link/secret",
        "/nas?list-type=2&prefix=link/",
        "/site/open/..;/closed/secret",
        "/site/closed/secret",
        "/hf/owner/name/resolve/main/config.json",
    ],
)
def test_what_lies_outside_the_prefixes_is_refused_without_asking_a_store(proxy, store, site, path):
    store.reset()
    site.log.clear()
    assert proxy.ask(path).status in (400, 403)
    assert (store.requests(), site.log) == (0, [])


@settings(max_examples=150)
@given(
    st.sampled_from(["/bucket/open", "/nas", "/site/open", "/bucket?prefix=open", "/nas?prefix="]),
    st.lists(st.sampled_from(PARTS), max_size=4),
)
def test_no_spelling_reaches_a_secret(proxy, start, parts):
    for end in ("/secret", "/"):
        reply = proxy.ask("/".join([start, *parts]) + end)
        assert reply.status < 500
        assert b"SECRET" not in reply.body and b"secret</Key>" not in reply.body


def test_a_link_is_followed_only_within_its_folder(proxy):
    assert proxy.ask("/nas/inner").body == b"open"
    keys = [it["Key"] for it in proxy.boto3().list_objects_v2(Bucket="nas")["Contents"]]
    assert keys == ["file", "inner"]


def test_it_only_reads_current_objects(proxy, store):
    for method in ("PUT", "POST", "DELETE", "OPTIONS"):
        assert proxy.ask("/bucket/open/file", method, b"new").status == 405
    assert (store.bucket / "open/file").read_bytes() == b"open"
    for question in ("/open/file?versionId=1", "/open/file?partNumber=2", "?versions"):
        assert proxy.ask(f"/bucket{question}").status == 501
    for question in ("max-keys=-1", "continuation-token=%ff"):
        assert proxy.ask(f"/bucket?list-type=2&{question}").status == 400


def test_the_host_header_must_name_loopback(proxy):
    for host in ("localhost", "LOCALHOST:80", f"127.0.0.1:{proxy.port}", "[::1]:1"):
        assert proxy.ask("/bucket/open/file", Host=host).status == 200
    for host in ("pages.example", "localhost.example", "127.0.0.1.example", "localhost:1@a", ""):
        for path in ("/bucket/open/file", "/metrics", "/health"):
            assert proxy.ask(path, Host=host).status == 403


def test_off_loopback_any_name_will_do_with_the_token():
    from aiohttp.test_utils import make_mocked_request

    guard = _guard.Guard(host="0.0.0.0", on_loopback=False, token=TOKEN)
    request = make_mocked_request("GET", "/", {"Host": "cache.example"})
    guard.check_host(request)
    with pytest.raises(_refusals.Refusal):
        guard.check_token(request)


def test_all_but_the_health_check_needs_the_token(locked):
    basic = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    assert locked.ask("/health").status == 200
    for path in ("/bucket/open/a%20b+%C3%A9", "/bucket?list-type=2", "/metrics", "/"):
        assert locked.ask(path).status == 401
        for wrong in (BEARER[:-1], f"{BEARER}x", "Bearer ", "Bearer é", "Basic !é", TOKEN):
            assert locked.ask(path, Authorization=wrong).status == 401
        assert [locked.ask(path, Authorization=it).status for it in (BEARER, basic)] == [200, 200]
    assert TOKEN not in locked.log()


def test_s3_clients_sign_with_the_token(locked):
    client = locked.boto3(TOKEN)
    (item,) = client.list_objects_v2(Bucket="bucket", Prefix="open/a b+")["Contents"]
    assert client.get_object(Bucket="bucket", Key=item["Key"], Range="bytes=1-")["Body"].read()
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        locked.boto3("guess").get_object(Bucket="bucket", Key=item["Key"])


def test_a_signature_is_good_for_one_request_and_a_quarter_of_an_hour(locked, monkeypatch):
    def signed(path):
        request = AWSRequest("GET", locked.base + path)
        S3SigV4Auth(Credentials("any", TOKEN), "s3", "auto").add_auth(request)
        return dict(request.headers)

    path = "/bucket?list-type=2&prefix=open%2F"
    assert locked.ask(path, **signed(path)).status == 200
    assert locked.ask(f"{path}a", **signed(path)).status == 403
    earlier = datetime.now(UTC) - timedelta(minutes=16)
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: earlier)
    assert b"RequestTimeTooSkewed" in locked.ask(path, **signed(path)).body


@pytest.mark.skipif(not shutil.which("s5cmd"), reason="s5cmd is not on PATH")
def test_s5cmd_signs_with_the_token(locked, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", TOKEN)
    command = ["s5cmd", "--endpoint-url", locked.base, "cat", "s3://bucket/open/a b*"]
    assert subprocess.check_output(command) == b"open"


def test_credentials_reach_neither_the_client_nor_the_log(proxy, site):
    site.put("site/open/file", b"open")
    site.log.clear()
    replies = [proxy.ask("/site/open/file", Authorization="Bearer theirs"), proxy.ask("/metrics")]
    assert replies[0].body == b"open"
    assert {it.query["key"] for it in site.log} == {"s3cretQuery"}
    assert not any("theirs" in str(it.headers) for it in site.log)
    for status, ours in ((403, 403), (404, 404), (418, 502)):
        site.intercept = refusing(status)
        replies.append(proxy.ask(f"/site/open/{status}%1b%5b31m%0a"))
        assert replies[-1].status == ours
    site.intercept = lambda request: None
    shown = "".join(f"{it.headers}{it.body}" for it in replies)
    assert "s3cret" not in shown + proxy.log() and site.endpoint[7:] not in shown
    assert "418" in proxy.log() and "\x1b" not in proxy.log()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["s3://bucket", "--host", "0.0.0.0"], "needs a token.*--token-file"),
        (["s3://bucket", "--token-file", "absent"], "cannot read absent"),
        (["s3://bucket", "--token-file", "/dev/null"], "must hold one word"),
        (["s3://bucket/*.tar"], "is a pattern"),
        (["s3://data/a", "/nas/data"], "would both be served at /data/a"),
        (["hf://owner@main"], "hf://OWNER/NAME"),
        (["nope://bucket"], "no known kind of store"),
    ],
)
def test_a_bad_start_names_its_cause(arguments, complaint, millpond):
    done = millpond("proxy", *arguments, "--port", 0, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(complaint, done.stderr) and "Traceback" not in done.stderr


def test_a_port_in_use_is_named(proxy, millpond):
    done = millpond("proxy", "s3://bucket", "--port", proxy.port, timeout=60)
    assert f"cannot listen on port {proxy.port}" in done.stderr


def test_a_replaced_object_cuts_the_reply_short_and_is_whole_the_next_time(store):
    store.put("open/replaced", LARGE)
    small = {
        "MILLPOND_DISK_BYTES": "4MiB",
        "MILLPOND_MEMORY_BYTES": 0,
        "MILLPOND_BLOCK_SIZE": BLOCK,
    }
    with proxy_for(store.s3("open"), **store.environment, **small) as proxy:
        with begin(proxy, "/bucket/open/replaced") as reply:
            new = store.put("open/replaced", LARGE[::-1])
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)) as caught:
                reply.read()
        assert LARGE.startswith(getattr(caught.value, "partial", b""))
        assert proxy.ask("/bucket/open/replaced").body == new
        assert proxy.metric("millpond_proxy_broken_replies_total") == 1
        assert "was replaced" in proxy.log()


def test_an_object_replaced_before_its_first_byte_is_sent_in_its_new_version(proxy, store):
    store.put("open/early/file", b"old")
    assert proxy.ask("/bucket/open/early/file", "HEAD").headers["Content-Length"] == "3"
    store.put("open/early/file", b"newer")
    assert proxy.ask("/bucket/open/early/file").body == b"newer"


def test_a_failing_store_is_never_absence_nor_a_whole_reply(proxy, site):
    site.put("site/open/failing", LARGE[: 2**23])

    def failing_past_the_start(request):
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return 418, {}, b""
        return None

    site.intercept = failing_past_the_start
    try:
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            proxy.ask("/site/open/failing")
        assert proxy.ask("/site/open/failing", Range="bytes=-10").status == 502
    finally:
        site.intercept = lambda request: None
    assert proxy.ask("/site/open/failing").body == LARGE[: 2**23]


def test_damage_in_the_cache_is_not_sent(store, cache_dir):
    data = store.put("open/damaged", LARGE[: 2**23])
    with proxy_for(store.s3("open"), **store.environment, MILLPOND_CACHE_DIR=cache_dir) as proxy:
        assert proxy.ask("/bucket/open/damaged").body == data
        until(lambda: len(block_files(cache_dir)) == 2)  # the reply may outrun the writing
        blocks = [it for it in block_files(cache_dir) if it.stat().st_size > 2**22]
        assert len(blocks) == 2
        for block in blocks:
            with block.open("r+b") as file:
                file.seek(3_000_000)
                file.write(b"damage")
        assert proxy.ask("/bucket/open/damaged").body == data


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("disk", ["1GB", "0"])
def test_stalled_clients_hold_little_memory_and_delay_nobody(store, disk):
    store.put("open/large", LARGE)
    with proxy_for(store.s3("open"), **store.environment, MILLPOND_DISK_BYTES=disk) as proxy:
        assert proxy.ask("/bucket/open/large").body == LARGE
        before = proxy.peak_bytes()
        with ExitStack() as stack:
            stalled = [stack.enter_context(begin(proxy, "/bucket/open/large")) for _ in range(100)]
            assert proxy.ask("/bucket/open/large").body == LARGE
            assert stalled[0].read() == LARGE
            assert proxy.peak_bytes() - before < 100 * 2**20
        until(lambda: proxy.metric("millpond_proxy_requests_under_way") == 0)
        assert proxy.log().count("\n") == 1  # a client that goes is no error


def test_a_stop_finishes_replies_under_way_and_does_not_wait_for_a_stalled_one(store):
    store.put("open/large", LARGE)
    with (
        proxy_for(store.s3("open"), **store.environment) as proxy,
        closing(proxy.connect()) as idle,
    ):
        assert proxy.ask("/bucket/open/large").body == LARGE
        idle.connect()
        reading, stalled = (begin(proxy, "/bucket/open/large") for _ in range(2))
        proxy.process.send_signal(signal.SIGTERM)
        assert reading.read() == LARGE
        assert proxy.process.wait(30) == 0
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            stalled.read()
        assert proxy.log().count("\n") == 1
