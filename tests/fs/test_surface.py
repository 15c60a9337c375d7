"""The cached filesystem answers as the bare one does."""

import gzip
import io
import pickle
import tarfile
import uuid
import zipfile

import fsspec
import pytest
from fsspec.callbacks import Callback

from millpond.cache import CacheConfig
from millpond.fs import CachedFileSystem
from millpond.fs._access import open_store
from tests.support.reading import BLOCK, cached, contents, in_new_process, noise

FILES = {
    "a.bin": noise(3 * BLOCK + 5),
    "b.txt": "één\r\ntwo\nthree".encode(),
    "empty": b"",
    "sub/c.bin": b"c",
    "sub/deep/d.bin": b"dd",
    "sub/deep/er/still/more/e.txt": b"eee",
    "sub.bin": b"beside the folder",
}


@pytest.fixture(params=["file", "memory", "s3", "zip"])
def both(request, tmp_path):
    """The bare filesystem, the cached one, and a folder of FILES on both."""
    protocol, options = request.param, {}
    root = {"file": str(tmp_path / "d"), "memory": f"/{uuid.uuid4().hex}", "s3": "bucket/d"}
    root = root.get(protocol, "d")
    if protocol == "s3":
        origin = request.getfixturevalue("origin")
        for name, data in FILES.items():
            origin.put(f"d/{name}", data)
    elif protocol == "zip":
        options = {"fo": str(tmp_path / "a.zip")}
        (tmp_path / "a.zip").write_bytes(zipped({f"d/{name}": it for name, it in FILES.items()}))
    else:
        writer = fsspec.filesystem(protocol, auto_mkdir=True)
        writer.pipe({f"{root}/{name}": data for name, data in FILES.items()})
    bare = fsspec.filesystem(
        protocol, skip_instance_cache=True, use_listings_cache=False, **options
    )
    return bare, cached(protocol, options), root


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def answers(fs, root):
    def ask(method, path, **options):
        try:
            found = getattr(fs, method)(root + path, **options)
        except FileNotFoundError:
            found = "missing"
        if method == "walk":
            found = [(folder, sorted(folders), sorted(files)) for folder, folders, files in found]
        found = sorted(found) if isinstance(found, list) else found
        told[method, path, *options.items()] = found

    told = {}
    for path in ("", "/", "/sub", "/sub/deep/", "/a.bin", "/empty", "/none", "/su"):
        for method in ("exists", "isdir", "isfile", "find", "du"):
            ask(method, path)
        ask("ls", path, detail=False)
        ask("find", path, withdirs=True)
        for depth in (1, 2, 5):
            ask("find", path, maxdepth=depth)
    for pattern in (
        "/*",
        "/*.bin",
        "/**",
        "/**/*.txt",
        "/*/*",
        "/su?/",
        "/[ab].*",
        "/no/*",
        "/sub",
    ):
        ask("glob", pattern)
    ask("walk", "")
    ask("walk", "/sub", maxdepth=2)
    ask("size", "/a.bin")
    ask("cat", "/*.bin")
    ask("cat", "/none")
    return told


def test_listings_and_questions_get_the_bare_answers_cold_and_warm(both):
    bare, fs, root = both
    expected = answers(bare, root)
    if bare.protocol == "zip":  # its own `find` departs from fsspec's, in which a folder is no file
        general = pickle.loads(pickle.dumps(bare))
        general.find = fsspec.AbstractFileSystem.find.__get__(general)
        expected = answers(general, root)
    assert answers(fs, root) == expected
    requests = fs.stats().requests
    assert answers(fs, root) == expected
    assert fs.stats().requests == requests


def test_ranges_are_python_slices(both):
    _, fs, root = both
    data, path = FILES["a.bin"], f"{root}/a.bin"
    edges = [None, 0, 5, BLOCK, BLOCK + 1, len(data), len(data) + 9, -10, -len(data) - 9]
    spans = [(start, end) for start in edges for end in edges]
    expected = [data[start:end] for start, end in spans]
    assert [fs.cat_file(path, start, end) for start, end in spans] == expected
    assert fs.cat_ranges([path] * len(spans), *map(list, zip(*spans, strict=True))) == expected
    assert (fs.head(path, 7), fs.tail(path, 7)) == (data[:7], data[-7:])
    assert fs.cat_file(f"{root}/empty", 0, 9) == b""

    paths = [path, f"{root}/none"]
    assert isinstance(fs.cat_ranges(paths, 0, 3)[1], FileNotFoundError)
    assert fs.cat(paths, on_error="omit") == {path: data}
    with pytest.raises(FileNotFoundError, match="none"):
        fs.cat_ranges(paths, 0, 3, on_error="raise")


def test_get_copies_a_folder_and_reports_progress(both, tmp_path):
    _, fs, root = both
    fs.get(root, str(tmp_path / "out"), recursive=True)
    assert contents(tmp_path / "out") == FILES
    fs.get_file(f"{root}/a.bin", tmp_path / "one", callback=(progress := Callback()))
    assert progress.value == progress.size == (tmp_path / "one").stat().st_size == 3 * BLOCK + 5


def test_a_failed_get_leaves_the_old_file(origin, tmp_path, quick_retries):
    origin.put("a", b"new")
    (tmp_path / "a").write_bytes(b"old")
    origin.set(error_rate=1)
    with pytest.raises(ConnectionError):
        cached("s3").get_file("bucket/a", tmp_path / "a")
    assert contents(tmp_path) == {"a": b"old"}


def test_text_mode_and_compression(origin):
    origin.put("t.txt", FILES["b.txt"])
    origin.put("t.txt.gz", gzip.compress(FILES["b.txt"]))
    for name in ("t.txt", "t.txt.gz"):
        url = f"millpond::{origin.s3(name)}"
        with fsspec.open(url, "rt", encoding="utf-8", compression="infer") as file:
            assert list(file) == ["één\n", "two\n", "three"]
    assert cached("s3").read_block("bucket/t.txt", 1, 8, delimiter=b"\n") == b"two\n"


def test_info_keeps_the_stores_own_fields(origin):
    origin.put("a", b"abc")
    bare, fs = fsspec.filesystem("s3", skip_instance_cache=True), cached("s3")
    assert fs.info("s3://bucket/a") == bare.info("bucket/a")
    assert fs.modified("bucket/a") == bare.modified("bucket/a")
    key = fs.ukey("bucket/a")
    origin.put("a", b"abd")
    assert fs.info("bucket/a", refresh=True)["ETag"] == bare.info("bucket/a", refresh=True)["ETag"]
    assert fs.ukey("bucket/a") != key


def test_open_files_expands_a_glob(origin):
    data = [origin.put(f"part-{number}", noise(9, number)) for number in range(3)]
    for prefix in ("millpond::", "millpond+"):
        with fsspec.open_files(prefix + origin.s3("part-*")) as files:
            assert [file.read() for file in files] == data


def test_prefetch_brings_in_more_folders_than_it_has_threads(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
        (folder / "x").write_bytes(b"x")
        (folder / "y").write_bytes(b"yy")
    fs = cached("file", concurrency=2)
    fs.prefetch(folders)
    assert fs.stats().bytes_fetched == 9
    with pytest.raises(FileNotFoundError, match="typo"):
        fs.prefetch(tmp_path / "typo")


@pytest.mark.parametrize(("kind", "pack"), [("zip", zipped), ("tar", tarred)])
@pytest.mark.parametrize("chain", ["{}://a.bin::millpond::{}", "millpond::{}://a.bin::{}"])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_chains_read_members_warm_and_follow_a_new_archive(origin, wait, kind, pack, chain, scheme):
    def read():
        options = {"s3": {"endpoint_url": origin.endpoint}} if scheme == "s3" else {}
        with fsspec.open(chain.format(kind, getattr(origin, scheme)("x")), **options) as file:
            file.seek(BLOCK)
            return file.read()

    origin.put("x", pack(FILES))
    assert read() == FILES["a.bin"][BLOCK:]
    origin.reset()
    assert read() == FILES["a.bin"][BLOCK:]
    assert origin.requests() == 0

    origin.put("x", pack({"first": b"1", "a.bin": (new := noise(9 * BLOCK, 1))}))
    wait(61)
    assert read() == new[BLOCK:]


def test_a_chain_opens_offline_as_a_store(origin):
    origin.put("x.zip", zipped(FILES))
    url, options = (
        f"zip://sub/c.bin::{origin.s3('x.zip')}",
        {"s3": {"endpoint_url": origin.endpoint}},
    )
    for offline in (False, True):
        store, path = open_store(url, storage_options=options, offline=offline)
        assert store.open(path).read(0, 9) == b"c"
        origin.set(down=1)


def test_a_pickle_carries_the_settings_and_the_endpoint(origin, monkeypatch, cache_dir):
    origin.put("a", b"abc")
    pickled = pickle.dumps(cached("s3")).hex()
    monkeypatch.setenv("MILLPOND_CACHE_DIR", str(cache_dir / "other"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{origin.endpoint}/other")
    code = (
        "import pickle, sys; fs = pickle.loads(bytes.fromhex(sys.argv[1]));"
        "print(fs.cat_file('bucket/a'), fs.config.cache_dir)"
    )
    assert in_new_process(code, pickled) == f"b'abc' {cache_dir}"


@pytest.mark.parametrize(
    "make",
    [
        lambda: cached("file"),
        lambda: CachedFileSystem(fsspec.filesystem("file"), block_size=BLOCK),
        lambda: CachedFileSystem(fs=fsspec.filesystem("file"), block_size="4KiB"),
        lambda: cached("file", config=CacheConfig.load(block_size=1, max_staleness="inf")),
    ],
)
def test_json_and_pickles_round_trip(make, tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    fs = make()
    unpickled = pickle.loads(pickle.dumps(fs))
    assert unpickled == fs
    copy = fsspec.AbstractFileSystem.from_json(unpickled.to_json())
    assert copy.config == fs.config
    assert copy.cat_file(tmp_path / "a") == b"abc"


def test_a_scheme_gives_settings_to_the_cache_and_the_rest_to_the_store(origin, site, monkeypatch):
    origin.put("a", b"abc")
    monkeypatch.setenv("AWS_ENDPOINT_URL", site.endpoint)
    flat = {"endpoint_url": origin.endpoint, "disk_bytes": "1MB", "asynchronous": True}
    grouped = {"s3": {"endpoint_url": origin.endpoint}, "millpond": {"disk_bytes": "1MB"}}
    for options in (flat, grouped):
        fs, path = fsspec.url_to_fs("millpond+s3://bucket/a", **options)
        assert (path, fs.cat(path), fs.config.disk_bytes) == ("bucket/a", b"abc", 10**6)
        assert fs.unstrip_protocol(path) == "millpond+s3://bucket/a"
        assert pickle.loads(pickle.dumps(fs)).cat(path) == b"abc"
        assert fs.from_json(fs.to_json()).cat(path) == b"abc"
    with pytest.raises(ValueError, match="did you mean disk_bytes"):
        fsspec.filesystem("millpond+s3", disk_byte=1)


@pytest.mark.parametrize("prefix", ["millpond::", "millpond+"])
def test_unstrip_protocol_gives_a_url_that_opens(origin, prefix):
    origin.put("a", b"abc")
    for url in (origin.s3("a"), origin.http("a?x=1")):
        fs, path = fsspec.url_to_fs(prefix + url)
        assert fs.unstrip_protocol(path) == prefix + url
        with fsspec.open(prefix + url) as file:
            assert file.read() == b"abc"


def test_nothing_to_cache_is_an_error():
    with pytest.raises(ValueError, match="pass fs="):
        CachedFileSystem()
