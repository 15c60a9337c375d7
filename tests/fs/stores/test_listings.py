"""Listings in pages, parts of listings, and the ways in which flat stores mark folders."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.cache import CacheStats
from millpond.fs import local_path
from millpond.fs._stores import Target, backend_for
from millpond.tensor_io import open_dataset
from tests.support.reading import contents


def backend_of(store):
    return backend_for(Target(store.protocol, store.options()), CacheStats())


def test_a_page_that_fails_is_asked_for_again_alone(store, quick_retries):
    store.page_size, turns = 1, itertools.count(1)
    for name in "abcdefghijkl":
        store.put(name, b"x")
    names = [f"{store.root}/{name}" for name in store.files]
    store.intercept = lambda it: store.is_listing(it) and next(turns) % 5 == 0 and (503, {}, b"")
    assert store.ours().ls(store.root, detail=False) == names
    assert sum(map(store.is_listing, store.log)) == 14


def test_a_scan_gives_the_names_with_its_stem_after_its_start_within_its_budget(bucket):
    keys = ["a", "a0", "a1/x", "a1/y", "a2", "ab", "b", "b/c/d"]
    for key in keys:
        bucket.put(f"d/{key}", b"x")
    backend, bucket.page_size = backend_of(bucket), 2

    @settings(max_examples=25)
    @given(st.sampled_from(["", "a", "a1", "z"]), st.sampled_from(["", *keys]), st.integers(1, 5))
    def check(stem, after, budget):
        bucket.log.clear()
        scan = backend.scan("bucket/d", stem=stem, after=after, deep=True, max_pages=budget)
        if bucket.protocol == "az" and after:
            assert (scan, bucket.log) == (None, [])
            return
        wanted = [key for key in keys if key.startswith(stem) and key > after]
        shown = wanted[: 2 * budget]
        files = [name for name, entry in scan.entries.items() if entry.is_file]
        assert files == [f"bucket/d/{key}" for key in shown]
        last = None if shown == wanted else shown[-1]
        assert scan.last == (last and last.split("/")[0] if bucket.protocol == "az" else last)
        assert len(bucket.log) <= budget

    check()


def test_part_of_an_unsorted_listing_rules_nothing_out(s3):
    for key in "abc":
        s3.put(key, b"x")
    s3.page = lambda *_: (["c", "a"], [], "a")
    scan = backend_of(s3).scan("bucket", max_pages=1)
    assert (list(scan.entries), scan.last) == (["bucket/a", "bucket/c"], "")


def test_a_get_a_question_and_a_listing_name_one_version(bucket):
    backend, path = backend_of(bucket), "bucket/d/a"
    tokens = []
    for data in (b"first", b"other"):
        bucket.put("d/a", data)
        found = {backend.stat(path).token, backend.ls("bucket/d")[path].token}
        for start, stop in [(0, None), (1, 3)]:
            reply = backend.get_request(path, None, start, stop).send()
            assert reply.read(9) == data[start:stop]
            found.add(backend.info_from(path, reply.status, reply.headers).token)
        tokens += found
    assert len(tokens) == len(set(tokens)) == 2 and None not in tokens


def test_a_glob_over_many_small_folders_does_not_list_each(bucket):
    for number in range(20):
        bucket.put(f"t/day={number:02}/part.csv", b"x")
    assert len(bucket.ours().glob("bucket/t/*/*.csv")) == 20
    assert len(bucket.log) <= 3


ROWS = {"data/a.jsonl": b'{"x": 1}\n', "data/sub/b.jsonl": b'{"x": 2}\n'}
MARKERS = {
    "slash": {"data/": b"", "data/sub/": b"", "data/empty/": b""},
    "slash with content": {"data/": b"folder", "data/sub/": b"folder"},
    "bare": {"data": b"", "data/sub": b""},
    "hadoop": {"data_$folder$": b"", "data/sub_$folder$": b""},
}


def assert_is_a_folder(bucket, tmp_path):
    fs, url, options = bucket.ours(), f"{bucket.protocol}://bucket/data/", bucket.options()
    files = {name.removeprefix("data/"): data for name, data in ROWS.items()}
    assert fs.isdir(url) and fs.isdir(f"{url}sub")
    assert contents(local_path(url, storage_options=options)) == files
    assert sorted(row["x"] for row in open_dataset(url, storage_options=options)) == [1, 2]
    assert fs.snapshot(url).cat(f"{url}sub/b.jsonl") == files["sub/b.jsonl"]
    fs.get(url, f"{tmp_path}/out/", recursive=True)
    assert contents(tmp_path / "out").items() >= files.items()


@pytest.mark.parametrize("marker", MARKERS)
def test_a_marked_folder_is_a_folder(bucket, marker, tmp_path):
    for key, data in (ROWS | MARKERS[marker]).items():
        bucket.put(key, data)
    assert_is_a_folder(bucket, tmp_path)


def test_a_slash_tells_a_folder_from_the_file_of_the_same_name(bucket, tmp_path):
    for key, data in (ROWS | {"data": b"a file"}).items():
        bucket.put(key, data)
    assert_is_a_folder(bucket, tmp_path)
    fs = bucket.ours()
    assert fs.isfile("bucket/data") and fs.cat("bucket/data") == b"a file"
    assert not fs.isdir("bucket/data/a.jsonl/")


def test_a_folder_that_holds_only_its_marker_exists(bucket):
    bucket.put("empty/", b"")
    fs = bucket.ours()
    assert fs.isdir("bucket/empty") and fs.ls("bucket", detail=False) == ["bucket/empty"]


def test_azures_own_folders_are_folders(start, tmp_path):
    azure = start("azure")
    for key, data in ROWS.items():
        azure.put(key, data)
    for key in ("data", "data/sub", "data/empty"):
        azure.put(key, b"")
        azure.extra_headers[key] = {"x-ms-meta-hdi_isfolder": "true"}
    assert_is_a_folder(azure, tmp_path)
    assert azure.ours().isdir("bucket/data/empty") and azure.ours().ls("bucket/data/empty") == []


def test_a_grant_of_one_prefix_is_enough(bucket, tmp_path):
    def refuse_the_rest(request):
        wanted = f"{request.path.replace('%2F', '/')} {request.query.get('prefix')}"
        return "data/" not in wanted and bucket.error(403, "AccessDenied")

    for key, data in (ROWS | {"other": b"x"}).items():
        bucket.put(key, data)
    bucket.intercept = refuse_the_rest
    assert_is_a_folder(bucket, tmp_path)
    with pytest.raises(PermissionError):
        bucket.ours().cat("bucket/other")


def test_an_empty_file_is_read_without_the_right_to_list(bucket):
    bucket.put("empty", b"")
    bucket.intercept = lambda it: bucket.is_listing(it) and bucket.error(403, "AccessDenied")
    assert bucket.ours().cat("bucket/empty") == b""


@pytest.mark.parametrize("page", [b"<html>Sign in</html>", b"", b"[1]", b"\xff\x00", b"<a"])
def test_what_is_no_listing_is_an_error_and_not_an_empty_folder(store, page):
    store.put("a", b"a")
    store.intercept = lambda it: store.is_listing(it) and (200, {}, page)
    with pytest.raises(OSError, match=r"check the endpoint|check HF_ENDPOINT"):
        store.ours().ls(store.root)


def test_a_listing_that_repeats_a_page_ends(store):
    for name in "abc":
        store.put(name, b"x")
    store.page_size, first = 1, []

    def repeat(request):
        if store.is_listing(request):
            first.append(first[0] if first else store.answer(request))
            return first[0]
        return None

    store.intercept = repeat
    with pytest.raises(OSError, match="repeats a page"):
        store.ours().ls(store.root)


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_object_is_described_as_its_client_describes_it(bucket, is_read_first):
    bucket.put("a", b"abc")
    fs = bucket.ours()
    if is_read_first:  # then all that is known of it comes from the download
        fs.cat("bucket/a")
    names = {
        "s3": ("size", "ETag", "LastModified"),
        "gs": ("size", "generation", "mtime", "updated", "md5Hash"),
        "az": ("size", "etag", "last_modified"),
    }[bucket.protocol]
    ours, theirs = fs.info("bucket/a"), bucket.theirs().info("bucket/a")
    assert [ours[name] for name in names] == [theirs[name] for name in names]
