"""What a store's refusal becomes: a wait, a second try with a new login, or an error."""

import email.utils
import gzip
import time
import traceback
from types import SimpleNamespace

import fsspec
import pytest
from huggingface_hub import constants

from millpond.fs import CachedFileSystem, ObjectChangedError
from millpond.fs._stores import ObjectInfo
from millpond.fs._stores._refusals import Refusal
from millpond.fs._stores.transport import library_errors
from tests.support.reading import BLOCK, cached, noise


def once(answer):
    answers = [answer]
    return lambda _: answers and answers.pop()


def refusal(status, headers=None, body=b""):
    parts = [body]
    read = lambda _: parts.pop() if parts else b""  # noqa: E731
    reply = SimpleNamespace(status=status, headers=headers or {}, read=read, close=list)
    return Refusal.of(reply, secrets=["s3cret"])


@pytest.mark.parametrize("status", [408, 429, 500, 501, 507, 509, 520, 599])
def test_throttling_and_every_server_error_pass(store, status):
    store.put("a", b"abc")
    store.intercept = once((status, {}, b""))
    assert store.ours().cat(f"{store.root}/a") == b"abc"


@pytest.mark.parametrize(
    ("kind", "status", "code"),
    [("s3", 400, "RequestTimeout"), ("s3", 403, "SlowDown"), ("gcs", 403, "rateLimitExceeded")],
)
def test_throttling_under_another_status_passes(start, kind, status, code):
    store = start(kind)
    store.put("a", b"abc")
    fs = store.ours()
    fs.info("bucket/a")
    store.intercept = once(store.error(status, code))
    assert fs.cat("bucket/a") == b"abc"


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"Retry-After": "7"}, 7),
        (503, {"Retry-After": email.utils.formatdate(9), "Date": email.utils.formatdate(0)}, 9),
        (429, {"RateLimit": '"api";r=5;t=200, "resolvers";r=0;t=41'}, 41),
        (503, {"RateLimit": '"api";r=499;t=200'}, 0),
        (429, {"Retry-After": "soon"}, 0),
    ],
)
def test_the_wait_that_a_store_asks_for(status, headers, seconds):
    assert refusal(status, headers).error("url").wait_seconds == seconds


def test_an_error_gives_the_stores_own_cause(store):
    store.put("a", b"abc")
    fs, refused = store.ours(), store.error(403, "Denied", "No Credential for this container.")
    fs.info(f"{store.root}/a")
    store.intercept = lambda _: refused
    with pytest.raises(
        PermissionError, match=rf"{store.root}.*Denied: No Credential for this container"
    ):
        fs.cat(f"{store.root}/a")


@pytest.mark.parametrize(
    ("status", "code", "kind", "advice"),
    [
        (400, "ExpiredToken", PermissionError, "check your credentials"),
        (403, "InvalidObjectState", PermissionError, "restore it"),
        (403, "RequestTimeTooSkewed", PermissionError, "clock"),
        (403, "SignatureDoesNotMatch", PermissionError, "check your credentials"),
        (400, "InvalidArgument", OSError, ""),
    ],
)
def test_s3s_cause_is_found_though_head_has_no_body(s3, status, code, kind, advice):
    s3.intercept = lambda _: s3.error(status, code)
    with pytest.raises(OSError, match=f"s3://bucket/a.*{code}.*{advice}") as caught:
        s3.ours().info("bucket/a")
    assert caught.type is kind


def test_a_cause_is_short_plain_text_without_what_was_sent():
    body = b"Bad key s3cret\x1b[2J at https://host/a?sig=hidden\r\n" + b"x" * 10**5
    message = str(refusal(403, {}, body).error("url"))
    assert "Bad key ..." in message and message.isprintable() and len(message) < 500
    assert "s3cret" not in message and "hidden" not in message


@pytest.mark.parametrize("options", [{}, {"allow_redirects": True}], ids=["direct", "aiohttp"])
def test_a_server_that_quotes_a_credential_is_not_quoted(site, options):
    site.intercept = lambda it: (401, {}, f"{it.headers['X-Api-Key']} is unknown".encode())
    fs = cached("http", options | {"headers": {"X-Api-Key": "s3cret"}})
    with pytest.raises(PermissionError, match="is unknown") as caught:
        fs.cat(site.url("a"))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("change", ["other bytes", "smaller", "removed"])
def test_a_file_that_changes_while_open_is_an_error(store, change):
    if store.root == "org/m":
        pytest.skip("a commit does not change")
    fs, old = store.ours(), store.put("a", noise(9 * BLOCK))
    with fs.open(f"{store.root}/a") as file:
        assert file.read(1) == old[:1]
        store.put("a", b"small" if change == "smaller" else noise(9 * BLOCK, 1))
        if change == "removed":
            store.files.clear()
        file.seek(8 * BLOCK)
        with pytest.raises(ObjectChangedError):
            file.read(1)


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_a_blob_that_is_stored_packed_is_unpacked_as_its_client_does(start, kind):
    store, text = start(kind), b"a,b\n" * 9999
    store.put("d/t.csv", gzip.compress(text))
    store.extra_headers["d/t.csv"] = {"Content-Encoding": "gzip"}
    assert store.ours().cat_file("bucket/d/t.csv", -BLOCK) == text[-BLOCK:]
    assert store.ours(max_staleness=0).cat("bucket/d/*") == {"bucket/d/t.csv": text}
    assert store.theirs().cat_file("bucket/d/t.csv") == text


@pytest.mark.parametrize(
    "lane", [{}, {"config_kwargs": {"user_agent_extra": "x"}}], ids=["own", "s3fs"]
)
def test_aws_keys_that_are_saved_or_renewed_are_used_at_once(s3, lane, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    s3.put("a", b"abc")
    fs, expired = s3.ours(lane, max_staleness=0), s3.error(400, "ExpiredToken")
    with pytest.raises(PermissionError, match="credentials"):
        fs.cat("bucket/a")
    for token in ("morning", "evening"):
        keys = f"aws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}"
        (tmp_path / "keys").write_text(f"[default]\n{keys}\n")
        s3.intercept = lambda it: it.headers["X-Amz-Security-Token"] != token and expired  # noqa: B023
        assert fs.cat("bucket/a") == b"abc" and fs.ls("bucket", detail=False) == ["bucket/a"]


def test_a_login_to_the_hub_takes_effect_in_a_running_process(start, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    hub = start("hub")
    hub.put("a", b"abc")
    hub.gated.add(hub.root)
    fs = hub.ours({"token": None})
    with pytest.raises(PermissionError, match="gated"):
        fs.cat("org/m/a")
    (tmp_path / "token").write_text(hub.token)
    assert fs.cat("org/m/a") == b"abc"


def test_gcs_requests_carry_the_current_token_and_the_payer(start):
    from google.auth.credentials import Credentials

    class Counting(Credentials):
        issued = 0

        def refresh(self, request):
            self.issued += 1
            self.token = f"token{self.issued}"

    gcs, credentials = start("gcs"), Counting()
    gcs.put("a", b"abc")
    fs = gcs.ours({"token": credentials, "requester_pays": True}, max_staleness=0)
    for token in ("token1", "token2"):
        gcs.log.clear()
        assert fs.cat("bucket/a") == b"abc" and fs.ls("bucket")
        sent = {(it.headers["Authorization"], it.query["userProject"]) for it in gcs.log}
        assert sent == {(f"Bearer {token}", "tests")}
        credentials.token = None  # as when it has expired


def test_a_refused_object_is_not_served_offline_afterwards(bucket):
    bucket.put("a", b"abc")
    bucket.ours().cat("bucket/a")
    bucket.intercept = lambda _: bucket.error(403, "Denied")
    with pytest.raises(PermissionError):
        bucket.ours(max_staleness=0).cat("bucket/a")
    with pytest.raises(OSError, match="offline"):
        bucket.ours(offline=True).cat("bucket/a")


def test_one_address_serves_all_ranges_of_a_file_on_the_hub(start):
    hub = start("hub")
    data, fs = hub.put("a", noise(8 * BLOCK)), hub.ours()
    for at in range(7 * BLOCK, -1, -BLOCK):
        assert fs.cat_file("org/m/a", at, at + 9) == data[at : at + 9]
    (resolve,) = (it for it in hub.log if "/resolve/" in it.path)
    assert "Range" not in resolve.headers


def test_a_file_in_a_hub_bucket_costs_few_api_calls(start):
    bucket = start("hub bucket")
    data, fs = bucket.put("a", noise(8 * BLOCK)), bucket.ours()
    for at in range(7 * BLOCK, -1, -BLOCK):
        assert fs.cat_file(f"{bucket.root}/a", at, at + 9) == data[at : at + 9]
    assert sum("/content/" not in it.path for it in bucket.log) == 3


@pytest.mark.parametrize("bug", [KeyError, TypeError, ValueError, ZeroDivisionError])
def test_a_bug_of_ours_is_not_blamed_on_the_store(store, bug, monkeypatch):
    def fail(*_, **__):
        raise bug("a slip")

    store.put("a", b"abc")
    monkeypatch.setattr(ObjectInfo, "of", fail)
    fsspec.filesystem("memory").pipe("/bugs/a", b"abc")
    for fs, path in [(store.ours(), f"{store.root}/a"), (cached("memory"), "/bugs/a")]:
        with pytest.raises(bug, match="a slip"):
            fs.info(path)


def test_only_a_clients_own_failure_becomes_the_stores():
    with pytest.raises(KeyError), library_errors("url"):
        _ = ObjectInfo(None, {}).size  # raised by our code
    with pytest.raises(AttributeError), library_errors("url"):
        time.slip()

    class Failing(fsspec.AbstractFileSystem):
        def info(self, path, **_):
            raise RuntimeError("the server is confused")

    with pytest.raises(OSError, match="RuntimeError: the server is confused"):
        CachedFileSystem(Failing()).info("a")
