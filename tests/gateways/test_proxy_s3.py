"""Real S3 and HTTP clients, reading through one proxy."""

import io
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateways.running import proxy_for
from tests.support.web import Site, running

BLOCK = 2**18
LARGE = random.Random(0).randbytes(20 * BLOCK + 17)
ODD_NAMES = ["a b+c.txt", "100%.txt", "é/日本.bin", "x&<y>.txt", "q?a=1#z", "[0].txt", "a%20b"]
TREE = ["a", "a-b", "a.b/c", "ab/c/d", "ab/c-e", "ab/f", "b/a/a", "b/b", "c"]


@pytest.fixture(scope="module")
def proxy(store):
    store.put("open/large.bin", LARGE)
    store.put("open/empty", b"")
    for name in ODD_NAMES:
        store.put(f"open/odd/{name}", name.encode())
    for name in TREE:
        store.put(f"open/tree/{name}", name.encode())
    for name in ("closed/secret", "open-not/secret", "deep/er/one.txt", "deep/er/other.txt"):
        store.put(name, name.encode())
    prefixes = store.s3("open/"), store.s3("open/tree"), store.s3("deep/er/one.txt")
    with proxy_for(*prefixes, **store.environment, MILLPOND_BLOCK_SIZE=BLOCK) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def client(proxy):
    return proxy.boto3()


@pytest.fixture(scope="module")
def direct(store):
    import boto3

    return boto3.client("s3", endpoint_url=store.endpoint)


@pytest.fixture(scope="module")
def table(store):
    import pyarrow
    import pyarrow.parquet

    for part in range(3):
        rows = pyarrow.table({"n": range(part * 50_000, (part + 1) * 50_000)})
        pyarrow.parquet.write_table(rows, file := io.BytesIO(), row_group_size=10_000)
        store.put(f"open/table/part-{part}.parquet", file.getvalue())
    return sum(range(150_000))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; see .ci/install-servers")


def listed(client, operation="list_objects_v2", **question):
    pages = list(client.get_paginator(operation).paginate(Bucket="bucket", **question))
    keys = [it["Key"] for page in pages for it in page.get("Contents", [])]
    return keys, [it["Prefix"] for page in pages for it in page.get("CommonPrefixes", [])]


def test_boto3_downloads_in_parts_and_sees_the_store_s_own_metadata(client, direct, tmp_path):
    from boto3.s3.transfer import TransferConfig

    parts = TransferConfig(multipart_threshold=10**6, multipart_chunksize=10**6)
    client.download_file("bucket", "open/large.bin", tmp_path / "copy", Config=parts)
    assert (tmp_path / "copy").read_bytes() == LARGE
    ours, theirs = (
        it.head_object(Bucket="bucket", Key="open/large.bin") for it in (client, direct)
    )
    for field in ("ETag", "ContentLength", "LastModified"):
        assert ours[field] == theirs[field]
    assert client.get_object(Bucket="bucket", Key="open/empty")["Body"].read() == b""
    with pytest.raises(client.exceptions.NoSuchKey):
        client.get_object(Bucket="bucket", Key="open/absent")
    with pytest.raises(client.exceptions.NoSuchKey):
        client.get_object(Bucket="bucket", Key="open/tree")


def test_odd_names_are_listed_and_read(client):
    keys, _ = listed(client, Prefix="open/odd/")
    assert keys == sorted(f"open/odd/{name}" for name in ODD_NAMES)
    for key in keys:
        assert client.get_object(Bucket="bucket", Key=key)["Body"].read() == key[9:].encode()


@settings(max_examples=40)
@given(
    prefix=st.sampled_from(sorted({name[:at] for name in TREE for at in range(7)} | {"z", "a/"})),
    delimiter=st.sampled_from(["", "/", "-", "b/"]),
    page=st.sampled_from([1, 2, 1000]),
    operation=st.sampled_from(["list_objects", "list_objects_v2"]),
)
def test_listings_are_the_store_s(client, direct, prefix, delimiter, page, operation):
    question = {"Prefix": f"open/tree/{prefix}", "Delimiter": delimiter}
    ours = listed(client, operation, **question, PaginationConfig={"PageSize": page})
    assert ours == listed(direct, **question)


def test_a_listing_starts_after_a_key_and_gives_the_tags_that_reads_check(client):
    found = client.list_objects_v2(Bucket="bucket", Prefix="open/tree/", StartAfter="open/tree/b/b")
    (item,) = found["Contents"]
    read = client.get_object(Bucket="bucket", Key=item["Key"], IfMatch=item["ETag"])
    assert (item["Size"], read["Body"].read()) == (1, b"c")


def test_above_the_prefixes_only_the_way_to_them_is_listed(client):
    assert [it["Name"] for it in client.list_buckets()["Buckets"]] == ["bucket"]
    client.head_bucket(Bucket="bucket")
    assert client.get_bucket_location(Bucket="bucket")["LocationConstraint"] is None
    assert listed(client, Delimiter="/") == ([], ["deep/", "open/"])
    assert listed(client, Prefix="op", Delimiter="/") == ([], ["open/"])
    assert listed(client, Prefix="deep/") == (["deep/er/one.txt"], [])
    assert listed(client, Prefix="deep/er/o", Delimiter="/") == (["deep/er/one.txt"], [])
    assert not [key for key in listed(client)[0] if "secret" in key or "other" in key]


@settings(max_examples=60)
@given(st.integers(0, len(LARGE) - 1), st.integers(0, 2 * len(LARGE)))
def test_any_range_is_exact(proxy, start, length):
    reply = proxy.ask("/bucket/open/large.bin", Range=f"bytes={start}-{start + length}")
    wanted = LARGE[start : start + length + 1]
    assert (reply.status, reply.body == wanted) == (206, True)
    assert reply.headers["Content-Range"] == f"bytes {start}-{start + len(wanted) - 1}/{len(LARGE)}"


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=-5", 206, slice(-5, None)),
        ("bytes=-99999999999", 206, slice(None)),
        ("bytes=1000000-", 206, slice(1000000, None)),
        ("bytes=5-2", 200, slice(None)),
        ("bytes=0-1,5-6", 200, slice(None)),
        ("lines=1-2", 200, slice(None)),
        (f"bytes={len(LARGE)}-", 416, None),
        (f"bytes={10**29}-", 416, None),
        ("bytes=-0", 416, None),
    ],
)
def test_other_spellings_of_a_range(proxy, header, status, part):
    reply = proxy.ask("/bucket/open/large.bin", Range=header)
    assert reply.status == status
    if part:
        assert reply.body == LARGE[part]
    else:
        assert reply.headers["Content-Range"] == f"bytes */{len(LARGE)}"


def test_conditions(proxy):
    def status(**headers):
        return proxy.ask("/bucket/open/tree/c", **headers).status

    known = proxy.ask("/bucket/open/tree/c", "HEAD").headers
    tag, date, before = known["ETag"], known["Last-Modified"], formatdate(0, usegmt=True)
    assert [status(If_Match=it) for it in (tag, tag[1:-1], "*", f'"x", {tag}')] == [200] * 4
    assert [status(If_Match=it) for it in ('"x"', f"W/{tag}")] == [412, 412]
    assert [status(If_None_Match=it) for it in (tag, f"W/{tag}", '"x"')] == [304, 304, 200]
    assert [status(If_Modified_Since=it) for it in (date, before, "never")] == [304, 200, 200]
    assert [status(If_Unmodified_Since=it) for it in (date, before)] == [200, 412]
    assert [status(Range="bytes=0-0", If_Range=it) for it in (tag, date, '"x"')] == [206, 206, 200]


def test_a_client_that_knows_a_newer_version_gets_it_and_the_old_tag_is_refused(
    proxy, store, direct
):
    store.put("open/moving/file", b"old")
    old = proxy.ask("/bucket/open/moving/file")
    store.put("open/moving/file", b"newer")
    assert proxy.ask("/bucket/open/moving/file").body == old.body == b"old"  # within max_staleness
    tag = direct.head_object(Bucket="bucket", Key="open/moving/file")["ETag"]
    assert proxy.ask("/bucket/open/moving/file", If_Match=tag).body == b"newer"
    assert proxy.ask("/bucket/open/moving/file", If_Match=old.headers["ETag"]).status == 412


def test_one_connection_carries_many_replies(proxy):
    with closing(proxy.connect()) as connection:
        for method, key, body in [
            ("GET", "large.bin", LARGE),
            ("HEAD", "large.bin", b""),
            ("GET", "empty", b""),
            ("GET", "large.bin", LARGE),
            ("GET", "tree/c", b"c"),
        ]:
            connection.request(method, f"/bucket/open/{key}")
            reply = connection.getresponse()
            assert (reply.read() == body, reply.will_close) == (True, False)


def test_200_clients_get_right_bytes_from_one_download(proxy, store):
    data = store.put("open/crowded/file", LARGE[: 6 * BLOCK][::-1])
    store.reset()
    store.set(latency_ms=200)
    try:
        with ThreadPoolExecutor(200) as pool:
            read = lambda _: proxy.ask("/bucket/open/crowded/file").body == data  # noqa: E731
            assert all(pool.map(read, range(200)))
    finally:
        store.set(latency_ms=0)
    assert store.stats()["bytes"] == len(data)


def test_health_and_metrics(proxy):
    assert proxy.ask("/health")[::2] == (200, b"ok\n")
    before = proxy.metric("millpond_proxy_sent_bytes_total")
    proxy.ask("/bucket/open/tree/ab/f")
    assert proxy.metric("millpond_proxy_sent_bytes_total") >= before + 4
    assert proxy.metric("millpond_fetched_bytes_total") >= 4
    assert proxy.metric("millpond_proxy_replies_total") >= 3


def test_curl_resumes_a_download(proxy, tmp_path):
    (tmp_path / "copy").write_bytes(LARGE[:1234567])
    command = [program("curl"), "-fsS", "-C", "-", "-o", tmp_path / "copy"]
    subprocess.run([*command, f"{proxy.base}/bucket/open/large.bin"], check=True)
    assert (tmp_path / "copy").read_bytes() == LARGE


def test_s5cmd_copies_a_folder(proxy, tmp_path):
    command = [program("s5cmd"), "--endpoint-url", proxy.base, "cp", "s3://bucket/open/tree/*", "."]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert {name: (tmp_path / name).read_text() for name in TREE} == {name: name for name in TREE}


def test_polars_scans_a_glob_and_a_plain_url(proxy, table):
    polars = pytest.importorskip("polars")
    options = {"aws_endpoint_url": proxy.base, "aws_allow_http": "true", "aws_region": "us-east-1"}
    options |= {"aws_access_key_id": "any", "aws_secret_access_key": "any"}
    scan = polars.scan_parquet("s3://bucket/open/table/*.parquet", storage_options=options)
    assert scan.sum().collect().item() == table
    one = polars.scan_parquet(f"{proxy.base}/bucket/open/table/part-0.parquet")
    assert one.sum().collect().item() == sum(range(50_000))


def test_duckdb_queries_a_glob_and_a_plain_url(proxy, table):
    duckdb = Path(program("duckdb"))
    if not (httpfs := duckdb.with_name("httpfs.duckdb_extension")).exists():
        pytest.skip("DuckDB's httpfs extension is not beside it; see .ci/install-servers")
    script = f"""
        LOAD '{httpfs}';
        CREATE SECRET (TYPE s3, ENDPOINT '127.0.0.1:{proxy.port}', URL_STYLE 'path', USE_SSL false);
        SELECT sum(n) FROM 's3://bucket/open/table/part-*.parquet';
        SELECT sum(n) FROM '{proxy.base}/bucket/open/table/part-0.parquet';
    """
    printed = subprocess.check_output([duckdb, "-csv", "-noheader", "-c", script], text=True)
    assert printed.split()[-2:] == [str(table), str(sum(range(50_000)))]


def test_a_web_server_and_a_local_folder_are_served_as_buckets(tmp_path):
    (tmp_path / "nas" / "sub").mkdir(parents=True)
    (tmp_path / "nas" / "sub" / "file").write_bytes(b"local")
    with running(Site()) as site:
        site.validator, site.sized = None, False
        site.put("site/sub/a b", LARGE)
        site.put("top.txt", b"top")
        with proxy_for(site.url("site/"), site.url("top.txt"), tmp_path / "nas") as proxy:
            client = proxy.boto3()
            for bucket, key, data in [("site", "sub/a b", LARGE), ("nas", "sub/file", b"local")]:
                (item,) = client.list_objects_v2(Bucket=bucket)["Contents"]
                assert (item["Key"], item["Size"]) == (key, len(data))
                tag = client.head_object(Bucket=bucket, Key=key)["ETag"]
                assert item.get("ETag", tag) == tag
                assert client.get_object(Bucket=bucket, Key=key, IfMatch=tag)["Body"].read() == data
            assert proxy.ask("/top.txt").body == b"top"


def test_a_real_s3_server_is_read_with_the_proxy_s_keys_and_not_the_client_s(seaweedfs):
    import fsspec

    real = fsspec.filesystem("s3", skip_instance_cache=True, **seaweedfs)
    real.pipe({"bucket/proxied/large.bin": LARGE, "bucket/proxied/sub/a+b c": b"odd"})
    environment = {"AWS_ENDPOINT_URL": seaweedfs["endpoint_url"]}
    environment |= {
        "AWS_ACCESS_KEY_ID": seaweedfs["key"],
        "AWS_SECRET_ACCESS_KEY": seaweedfs["secret"],
    }
    with proxy_for("s3://bucket/proxied", **environment) as proxy:
        ours = fsspec.filesystem("s3", endpoint_url=proxy.base, anon=True, skip_instance_cache=True)
        assert ours.find("bucket/proxied") == real.find("bucket/proxied")
        assert ours.cat("bucket/proxied/large.bin") == LARGE
        assert ours.cat("bucket/proxied/sub/a+b c") == b"odd"
