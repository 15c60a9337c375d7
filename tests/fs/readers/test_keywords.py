"""A keyword that chooses content gives that content or an error, and never the path's own."""

import io

import fsspec
import pytest

from millpond.cache import OfflineError
from millpond.fs import CachedFileSystem
from tests.support.web import ranged


class Archive(fsspec.AbstractFileSystem):
    """Keeps two editions of a folder, and takes `edition=` everywhere."""

    protocol, cachable = "archive", False
    reads = 0

    def _files(self, edition):
        return {"d/a": b"old", "d/gone": b"x"} if edition == 1 else {"d/a": b"newest"}

    def info(self, path, edition=2, **_):
        if path == "d":
            return {"name": "d", "size": 0, "type": "directory"}
        if path not in (files := self._files(edition)):
            raise FileNotFoundError(path)
        return {"name": path, "size": len(files[path]), "type": "file", "ETag": str(edition)}

    def ls(self, path, detail=True, edition=2, **_):
        names = [name for name in self._files(edition) if name.startswith(path)]
        return [self.info(name, edition) for name in names] if detail else names

    def _open(self, path, mode="rb", edition=2, **_):
        self.reads += 1
        file = io.BytesIO(data := self._files(edition)[path])
        file.size = len(data)
        return file


def copied(copy, folder, **keywords):
    copy("d/a", str(folder / "copy"), **keywords)
    return (folder / "copy").read_bytes()


CALLS = {
    "open": lambda fs, _, **it: fs.open("d/a", **it).read(),
    "open, as text": lambda fs, _, **it: fs.read_text("d/a", **it),
    "cat_file": lambda fs, _, **it: fs.cat_file("d/a", 1, 3, **it),
    "cat_file, by name": lambda fs, _, **it: fs.cat_file(path="d/a", end=2, **it),
    "cat": lambda fs, _, **it: fs.cat(["d/a"], **it),
    "cat_ranges": lambda fs, _, **it: fs.cat_ranges(["d/a"], [0], [2], **it),
    "get_file": lambda fs, folder, **it: copied(fs.get_file, folder, **it),
    "get": lambda fs, folder, **it: copied(fs.get, folder, **it),
    "info": lambda fs, _, **it: fs.info("d/a", **it)["size"],
    "stat": lambda fs, _, **it: fs.stat("d/a", **it)["size"],
    "exists": lambda fs, _, **it: fs.exists("d/gone", **it),
    "ls": lambda fs, _, **it: fs.ls("d", detail=False, **it),
    "find": lambda fs, _, **it: fs.find("d", **it),
    "glob": lambda fs, _, **it: fs.glob("d/*", **it),
    "walk": lambda fs, _, **it: list(fs.walk("d", **it)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_keyword_gives_what_the_stores_own_filesystem_gives(call, tmp_path):
    bare = Archive()
    fs = CachedFileSystem(bare)
    newest, old = call(bare, tmp_path), call(bare, tmp_path, edition=1)
    assert newest != old
    assert [call(fs, tmp_path, **it) for it in ({}, {"edition": 1}, {})] == [newest, old, newest]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_where_the_store_is_not_to_be_asked_the_keyword_is_refused(call, tmp_path):
    snapshot = CachedFileSystem(Archive()).snapshot("d")
    with pytest.raises(ValueError, match="edition="):
        call(snapshot, tmp_path, edition=1)
    with pytest.raises(OfflineError, match="edition="):
        call(CachedFileSystem(Archive(), offline=True), tmp_path, edition=1)


def test_keywords_that_choose_nothing_leave_a_read_cached():
    fs = CachedFileSystem(bare := Archive())
    fs.cat("d/a")
    reads = bare.reads
    file = fs.open("d/a", block_size=5, cache_type="none", size=6, version_id=None)
    assert file.read() == fs.cat_file("d/a", max_concurrency=4) == b"newest"
    assert bare.reads == reads


def test_a_header_reaches_a_web_server_and_its_answer_is_not_kept(site):
    site.intercept = lambda it: (200, {"ETag": '"1"'}, it.headers.get("X-Tenant", "all").encode())
    fs, url = fsspec.filesystem("millpond+http"), f"{site.endpoint}/a"
    headers = ({"X-Tenant": "one"}, None, {"X-Tenant": "two"})
    assert [fs.cat_file(url, headers=it) for it in headers] == [b"one", b"all", b"two"]


def test_a_version_id_reads_that_version_of_an_s3_object_through_the_cache(site):
    def answer(request):
        version = request.query.get("versionId", "v+2")
        headers = {"ETag": f'"{version}"', "x-amz-version-id": version}
        return ranged(request, headers, {"v+1": b"old", "v+2": b"newest"}[version])

    site.intercept = answer
    options = {"endpoint_url": site.endpoint, "version_aware": True}
    for offline in (False, True):
        fs = fsspec.filesystem("millpond+s3", offline=offline, **options)
        assert fs.open("b/a", version_id="v+1").read() == b"old"
        assert fs.cat_file("b/a", 1, version_id="v+1") == b"ld"
        assert fs.info("b/a", version_id="v+1")["size"] == 3
        assert fs.cat_file("b/a") == b"newest"
