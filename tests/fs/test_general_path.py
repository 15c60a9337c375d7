"""Filesystems that millpond has never heard of, and instances that the user made."""

import io

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from millpond.fs import CachedFileSystem, ObjectChangedError, local_path
from tests.support.reading import BLOCK, contents, noise


class Shelf(fsspec.AbstractFileSystem):
    protocol = "shelf"
    cachable = False

    def __init__(self, *, versioned=True, room=""):
        super().__init__()
        self.versioned, self.files, self.failing, self.opens = versioned, {}, set(), 0

    def ls(self, path, detail=True, **options):
        if path in self.failing:
            raise ConnectionResetError("the shelf fell")
        found = {}
        for name, data in self.files.items():
            head, slash, _ = name.removeprefix(path).lstrip("/").partition("/")
            if name == path or not path or name.startswith(f"{path}/"):
                name = f"{path}/{head}".strip("/")
                found[name] = {"name": name, "type": "directory", "size": 0}
                if not slash:
                    version = {"etag": hash(data)} if self.versioned else {}
                    found[name] |= {"type": "file", "size": len(data), **version}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, *arguments, **options):
        self.opens += 1
        file = io.BytesIO(self.files[path])
        file.size = len(self.files[path])
        return file


@pytest.mark.parametrize("versioned", [True, False])
def test_a_replacement_of_equal_size_shows_after_the_limit(versioned, wait):
    shelf = Shelf(versioned=versioned)
    fs = CachedFileSystem(shelf, block_size=BLOCK)
    old = shelf.files["d/a"] = noise(3 * BLOCK)
    assert fs.cat("d/a") == old
    new, opens = noise(3 * BLOCK, 1), shelf.opens
    shelf.files["d/a"] = new
    assert (fs.cat("d/a"), shelf.opens) == (old, opens)
    wait(61)
    assert fs.cat("d/a") == new


@pytest.mark.parametrize("versioned", [True, False])
def test_an_open_file_never_gives_part_of_its_successor(versioned):
    shelf = Shelf(versioned=versioned)
    old = shelf.files["a"] = noise(9 * BLOCK)
    fs = CachedFileSystem(shelf, block_size=BLOCK, disk_bytes=0, memory_bytes=2 * BLOCK)
    with fs.open("a") as file:
        assert file.read(9) == old[:9]
        shelf.files["a"] = noise(9 * BLOCK, 1)
        file.seek(4 * BLOCK)
        with pytest.raises(ObjectChangedError, match="shelf://a"):
            file.read(9)


def test_instances_with_other_options_share_nothing():
    for room in ("attic", "cellar"):
        shelf = Shelf(room=room)
        shelf.files["a"] = room.encode()
        assert CachedFileSystem(shelf).cat("a") == room.encode()


def test_a_subfolder_that_fails_to_list_is_an_error_and_not_a_gap(quick_retries):
    shelf = Shelf()
    shelf.files, shelf.failing = {"d/a": b"a", "d/sub/b": b"b"}, {"d/sub"}
    fs = CachedFileSystem(shelf)
    for search in (fs.find, fs.snapshot, lambda at: fs.glob("d/*/*"), lambda at: list(fs.walk(at))):
        with pytest.raises(ConnectionError, match="d/sub"):
            search("d")
    shelf.failing.clear()
    assert fs.find("d") == ["d/a", "d/sub/b"]


def test_a_subclass_that_reads_its_own_way_is_not_taken_for_its_parent(tmp_path):
    class Shouting(LocalFileSystem):
        def cat_file(self, *arguments, **options):
            return super().cat_file(*arguments, **options).upper()

    (tmp_path / "a").write_bytes(b"abc")
    assert CachedFileSystem(LocalFileSystem()).cat_file(tmp_path / "a") == b"abc"
    assert CachedFileSystem(Shouting()).cat_file(tmp_path / "a") == b"ABC"


def test_an_s3_instance_shares_blocks_with_urls_unless_it_reads_its_own_way(origin):
    import s3fs

    class Shouting(s3fs.S3FileSystem):
        async def _cat_file(self, *arguments, **options):
            return (await super()._cat_file(*arguments, **options)).upper()

    origin.put("a", b"abc")
    with fsspec.open("millpond::s3://bucket/a") as file:
        file.read()
    origin.reset()
    for asynchronous in (False, True):
        bare = s3fs.S3FileSystem(endpoint_url=origin.endpoint, asynchronous=asynchronous)
        assert CachedFileSystem(bare).cat("bucket/a") == b"abc"
    assert origin.requests() == 0
    assert CachedFileSystem(Shouting(endpoint_url=origin.endpoint)).cat("bucket/a") == b"ABC"


def test_a_filesystem_over_another_is_cached(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text(name)
        fs = CachedFileSystem(fsspec.filesystem("dir", path=tmp_path / name, fs=LocalFileSystem()))
        assert (fs.find(""), fs.cat("a")) == (["a"], name.encode())


@pytest.mark.parametrize("name", ["../escaped", "sub/../../escaped", "x" * 300])
def test_names_that_cannot_lie_in_a_local_folder_are_refused(name, tmp_path):
    class Stocked(Shelf):
        protocol = "stocked"

        def __init__(self):
            super().__init__()
            self.files = {"d/fine": b"fine", f"d/{name}": b"odd"}

    fsspec.register_implementation("stocked", Stocked, clobber=True)
    with pytest.raises(ValueError, match="cannot be a local file's name"):
        local_path("stocked://d")
    assert contents(local_path("stocked://d", include="fine")) == {"fine": b"fine"}
    with pytest.raises((ValueError, OSError)):
        CachedFileSystem(Stocked()).get("d", str(tmp_path / "out"), recursive=True)
    assert not (tmp_path / "escaped").exists()
