"""Writes reach the store, and no reader on the host sees what they replaced."""

import uuid

import fsspec
import pytest

from tests.support.reading import cached, contents, in_new_process


@pytest.fixture(params=["file", "memory"])
def store(request, tmp_path):
    """A filesystem that never asks twice, and a folder all of which it has seen."""
    fs = cached(request.param, max_staleness="inf")
    root = str(tmp_path / "store") if request.param == "file" else f"/{uuid.uuid4().hex}"
    fs.makedirs(f"{root}/sub")
    fs.pipe({f"{root}/a": b"old", f"{root}/sub/b": b"bbb"})
    view(fs, root)
    return fs, root


def view(fs, root):
    names = ("a", "new", "sub", "sub/b", "moved", "moved/b")
    return (
        {path: fs.cat_file(path) for path in fs.find(root)},
        sorted(fs.ls(root, detail=False)),
        fs.glob(f"{root}/*/*"),
        [fs.exists(f"{root}/{name}") for name in names],
    )


def write(fs, path, mode, data):
    with fs.open(path, mode) as file:
        file.write(data)


CHANGES = {
    "open": lambda fs, root: write(fs, f"{root}/a", "wb", b"new"),
    "text": lambda fs, root: write(fs, f"{root}/new", "w", "new"),
    "append": lambda fs, root: write(fs, f"{root}/a", "ab", b"er"),
    "edit": lambda fs, root: write(fs, f"{root}/a", "r+b", b"O"),
    "pipe": lambda fs, root: fs.pipe(f"{root}/a", b"new"),
    "touch": lambda fs, root: fs.touch(f"{root}/new"),
    "put": lambda fs, root: fs.put(__file__, f"{root}/sub/b"),
    "copy": lambda fs, root: fs.copy(f"{root}/sub", f"{root}/moved", recursive=True),
    "mv": lambda fs, root: fs.mv(f"{root}/a", f"{root}/new"),
    "mv folder": lambda fs, root: fs.mv(f"{root}/sub", f"{root}/moved", recursive=True),
    "rm_file": lambda fs, root: fs.rm_file(f"{root}/a"),
    "rm folder": lambda fs, root: fs.rm(f"{root}/sub", recursive=True),
    "rm list": lambda fs, root: fs.rm([f"{root}/a", f"{root}/sub/b"]),
    "mkdir": lambda fs, root: fs.mkdir(f"{root}/new"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_once(store, change):
    fs, root = store
    before = view(fs, root)
    CHANGES[change](fs, root)
    assert view(fs, root) == view(fs.fs, root) != before


def test_a_transaction_lands_whole_or_not_at_all(store):
    fs, root = store
    before = view(fs, root)
    with pytest.raises(KeyError), fs.transaction:
        write(fs, f"{root}/a", "wb", b"lost")
        fs.pipe(f"{root}/new", b"lost")
        raise KeyError
    with fs.transaction:
        write(fs, f"{root}/a", "wb", b"one")
        fs.pipe(f"{root}/new", b"two")
        assert view(fs, root) == before
    assert (fs.cat(f"{root}/a"), fs.cat(f"{root}/new")) == (b"one", b"two")


def test_another_processs_writes_show_at_once(tmp_path):
    fs, root = cached("file", {"auto_mkdir": True}, max_staleness="inf"), str(tmp_path)
    fs.pipe({f"{root}/a": b"old", f"{root}/sub/b": b"bbb"})
    before = view(fs, root)
    code = """if True:
        import fsspec, sys
        fs, root = fsspec.url_to_fs("millpond::" + sys.argv[1])
        fs.pipe({f"{root}/a": b"new", f"{root}/new": b""})
        fs.rm(f"{root}/sub", recursive=True)
    """
    in_new_process(code, root)
    assert view(fs, root) == view(fs.fs, root) != before


def test_writing_by_url_with_compression(tmp_path):
    url = f"millpond::{tmp_path}/made/a.gz"
    with fsspec.open(url, "wt", compression="infer") as file:
        file.write("text")
    with fsspec.open(url, "rt", compression="infer") as file:
        assert file.read() == "text"


def test_offline_refuses_to_write(tmp_path):
    with pytest.raises(OSError, match="offline"):
        cached("file", offline=True).pipe(str(tmp_path / "a"), b"a")
    assert not contents(tmp_path)


def test_writing_beside_a_file_found_absent_has_that_absence_confirmed_again(tmp_path):
    fs = fsspec.filesystem("millpond", target_protocol="file", skip_instance_cache=True)
    beside, elsewhere = tmp_path / ".metadata", tmp_path / "other" / ".metadata"
    assert not fs.exists(beside) and not fs.exists(elsewhere)
    with fs.open(tmp_path / "rank-1", "wb") as file:
        file.write(b"part")
    elsewhere.parent.mkdir()
    for path in (beside, elsewhere):  # as another host would
        path.write_bytes(b"whole")
    assert (fs.exists(beside), fs.exists(elsewhere)) == (True, False)
