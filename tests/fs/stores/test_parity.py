"""Whatever a store's own fsspec client reads, millpond reads. Both ask the same server."""

import gzip
import multiprocessing
import sys
import uuid
from urllib.parse import quote

import fsspec
import pytest
from huggingface_hub import HfApi
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.reading import BLOCK, cached, noise
from tests.support.web import Site, ranged

NO_SHRINKING = settings(phases=[Phase.generate])  # a failing read may take seconds
WORDS = ["a", "b", "a.b", "a b", "a+b", "a%20b", "é中", "x&y=<z>", "~!$'(),;@", "#1", ".h", "A"]
SIZES = [0, 1, BLOCK - 1, BLOCK, 2 * BLOCK + 3]

names = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("/".join)
bounds = st.none() | st.integers(0, 3 * BLOCK)


@st.composite
def trees(draw):
    """Files by name, none of which is also the name of a folder."""
    sizes = draw(st.dictionaries(names, st.sampled_from(SIZES), min_size=1, max_size=5))
    return {
        name: noise(size, name)
        for name, size in sizes.items()
        if not any(other.startswith(f"{name}/") for other in sizes)
    }


def files_in(listing):
    infos = listing.values() if isinstance(listing, dict) else listing
    return {it["name"]: it["size"] for it in infos if it["type"] == "file"}


def folders_in(listing, parent):
    return {it["name"].rstrip("/") for it in listing if it["type"] == "directory"} - {parent}


def assert_reads_alike(ours, theirs, root, tree, start, end):
    """Each answer is held against what was put as well, so that two failures cannot agree."""
    sizes = {f"{root}/{name}": len(data) for name, data in tree.items()}
    for name, data in tree.items():
        path = f"{root}/{name}"
        assert ours.cat_file(path, start, end) == data[start:end]
        assert ours.cat_file(path) == theirs.cat_file(path) == data
        assert ours.info(path)["size"] == theirs.info(path)["size"]
    assert files_in(ours.find(root, detail=True)) == sizes
    assert files_in(theirs.find(root, detail=True)) == sizes
    for folder in {path.rpartition("/")[0] for path in sizes}:
        mine, other = (fs.ls(folder, detail=True) for fs in (ours, theirs))
        assert files_in(mine) == files_in(other)
        assert folders_in(mine, folder) == folders_in(other, folder)
        assert ours.isdir(folder)
    ours.invalidate_cache(root)
    shallow = {name: size for name, size in sizes.items() if name.count("/") - root.count("/") < 3}
    assert files_in(ours.find(root, maxdepth=2, detail=True)) == shallow
    assert not ours.exists(f"{root}/absent") and ours.find(f"{root}/absent") == []


def without_fragments(protocol, tree):
    """adlfs takes "#" for the start of a URL's fragment."""
    return {name.replace("#", "_" if protocol == "az" else "#"): it for name, it in tree.items()}


def test_any_tree_in_any_store(store):
    if store.protocol == "hf" and not hasattr(HfApi, "list_bucket_tree"):
        pytest.skip('this huggingface_hub reads neither buckets nor names with "@"')
    ours, theirs = store.ours(max_staleness=0), store.theirs()

    @settings(NO_SHRINKING, max_examples=8)
    @given(trees(), st.integers(1, 4), bounds, bounds)
    def check(tree, page_size, start, end):
        folder, tree = uuid.uuid4().hex, without_fragments(store.protocol, tree)
        store.files.clear()
        store.page_size = page_size
        for name, data in {
            **{f"{folder}/{it}": tree[it] for it in tree},
            f"{folder}x": b"",
        }.items():
            store.put(name, data)
        theirs.invalidate_cache()
        assert_reads_alike(ours, theirs, f"{store.root}/{folder}", tree, start, end)

    check()


@pytest.mark.parametrize(
    ("protocol", "server"), [("s3", "seaweedfs"), ("az", "azurite"), ("gs", "gcs_emulator")]
)
def test_any_tree_on_servers_that_we_did_not_write(protocol, server, request):
    options = request.getfixturevalue(server)
    ours = cached(protocol, options)
    theirs = fsspec.filesystem(protocol, use_listings_cache=False, **options)

    @settings(NO_SHRINKING, max_examples=4)
    @given(trees(), bounds, bounds)
    def check(tree, start, end):
        root, tree = f"bucket/{uuid.uuid4().hex}", without_fragments(protocol, tree)
        if protocol == "gs":  # the emulator cannot serve an empty object
            tree = {name: data or b"x" for name, data in tree.items()}
        for name, data in tree.items():
            theirs.pipe_file(f"{root}/{name}", data)
        assert_reads_alike(ours, theirs, root, tree, start, end)

    check()


manners = st.fixed_dictionaries(
    {
        "head": st.sampled_from(["honest", "unsized", "stale", 400, 403, 404, 405, 500, 501]),
        "validator": st.sampled_from(["etag", "weak", "date", None, "by node", "never the same"]),
        "ranges": st.sampled_from([True, False, "refused"]),
        "packing": st.sampled_from([None, None, "gzip", "utf-8"]),
        "chunked": st.booleans(),
        "redirect": st.sampled_from([None, 301, 302, 307]),
        "cookie": st.booleans(),
    }
)


class Quirky(Site):
    """Serves `data` at every address, with the manners that were last set."""

    def answer(self, request):
        manner, turn = self.manner, len(self.log)
        if manner["redirect"] and not request.path.startswith("/moved"):
            cookie = {"Set-Cookie": "guest=1; Path=/"} if manner["cookie"] else {}
            return manner["redirect"], cookie | {"Location": f"/moved{request.path}"}, b""
        if manner["redirect"] and manner["cookie"] and "guest=1" not in str(request.headers):
            return 403, {}, b""
        headers = {
            "etag": {"ETag": '"1"'},
            "weak": {"ETag": 'W/"1"'},
            "date": {"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"},
            None: {},
            "by node": {"ETag": f'"{turn % 3}"'},
            "never the same": {"ETag": f'"{turn}"'},
        }[manner["validator"]]
        body = gzip.compress(self.data, mtime=0) if manner["packing"] == "gzip" else self.data
        headers |= {"Content-Encoding": manner["packing"]} if manner["packing"] else {}
        if request.method == "HEAD" and manner["head"] != "honest":
            return {
                "unsized": (200, headers | {"Transfer-Encoding": "chunked"}, b""),
                "stale": (200, {"ETag": '"old"'}, body + b"longer"),
            }.get(manner["head"], (manner["head"], {}, b""))
        if manner["ranges"] == "refused" and "Range" in request.headers:
            return 416, {}, b""
        if manner["chunked"]:
            return 200, headers | {"Transfer-Encoding": "chunked"}, body
        return ranged(request, headers, body) if manner["ranges"] else (200, headers, body)


@pytest.mark.parametrize("options", [{}, {"allow_redirects": True}], ids=["direct", "aiohttp"])
def test_any_web_server(options, site, quick_retries):
    site.answer = Quirky.answer.__get__(site)
    ours = cached("http", options)
    theirs = fsspec.filesystem("http", skip_instance_cache=True, **options)
    host = site.endpoint.replace("127.0.0.1", "localhost")  # aiohttp keeps no cookies of addresses

    @settings(NO_SHRINKING, max_examples=40)
    @given(manners, names, st.booleans(), st.sampled_from(SIZES), bounds, bounds)
    def check(manner, name, is_escaped, size, start, end):
        site.manner, site.data = manner, noise(size)
        url = f"{host}/{uuid.uuid4().hex}/{quote(name) if is_escaped else name}"
        assert theirs.cat_file(url) == site.data
        assert ours.cat_file(url, start, end) == site.data[start:end]
        assert ours.cat_file(url) == site.data

    check()


links = st.sampled_from(
    ["a", "a b", "sub/", "../", "/d/x", "/other", "?C=N", "HOST/d/y", "https://elsewhere.test/d/z"]
)


def test_any_page_of_links(site):
    ours = cached("http", max_staleness=0)
    theirs = fsspec.filesystem("http", skip_instance_cache=True)
    spellings = ['<a href="{}">x</a>', "<A class=c HREF='{}'>x</A>", "<p>{}</p>"]

    @settings(NO_SHRINKING, max_examples=25)
    @given(st.lists(st.tuples(st.sampled_from(spellings), links), max_size=5), st.booleans())
    def check(parts, has_slash):
        page = "".join(form.format(link) for form, link in parts).replace("HOST", site.endpoint)
        site.intercept = lambda _: (200, {"Content-Type": "text/html"}, page.encode())
        folder = site.url("d/" if has_slash else "d")
        assert sorted(ours.ls(folder, detail=False)) == theirs.ls(folder, detail=False)

    check()


@pytest.mark.parametrize("reason", ["session option", "zonal bucket"])
def test_gcsfs_itself_reads_what_only_it_can(start, reason):
    gcs = start("gcs")
    data = gcs.put("d/a", noise(3 * BLOCK))
    refusal = gcs.error(400, "invalid", "This operation is not supported in a zonal bucket.")
    gcs.intercept = lambda it: (
        "alt" in it.query and "gcsfs" not in it.headers["User-Agent"] and refusal
    )
    options = {"session_kwargs": {"headers": {"X-Team": "a"}}} if reason == "session option" else {}
    fs = gcs.ours(options)
    assert fs.cat_file("bucket/d/a", BLOCK + 1) == data[BLOCK + 1 :]
    assert fs.cat("bucket/d/*") == {"bucket/d/a": data} and fs.isdir("bucket/d")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_on(store):
    first, second = store.put("a", b"first"), store.put("b", b"second")
    fs = store.ours()
    assert fs.cat(f"{store.root}/a") == first
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(fs.cat(f"{store.root}/b") != second or len(fs.ls(store.root)) != 2)
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
