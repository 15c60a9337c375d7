"""Ordinary files in the cache folder, for programs that take only paths.

A tree is `files/` and a manifest, an entry file whose payload is JSON: {name: xxh3 of the file}.
The manifest carries the tree's pin, and its mtime is the end of the tree's lease.
"""

import atexit
import json
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from xxhash import xxh3_64

from .._base import Region, Workers, digest, format_size
from ._entry_file import EntryWriter, read_payload
from ._folder import MANIFEST, Claim, disk_charge
from ._ledger import Row
from ._tier import DiskTier

_MAX_ATTEMPTS = (
    4  # a damaged tree that is in use cannot be removed, so its successor takes a new name
)
_MAX_SEGMENT_BYTES = 255

_pins: dict[str, Region] = {}  # until exit
_temporary: dict[str, Path] = {}
_writers = Workers(8)


class TreeFile(NamedTuple):
    size: int
    chunks: Callable[[], Iterable[bytes]]


class _SourceFailure(Exception):
    """Carries an OSError that is not the folder's fault, so that trying elsewhere is no use."""


def provide_tree(
    disk: DiskTier | None, key: str, label: str, files: Mapping[str, TreeFile], *, lease: float
) -> Path:
    """A verified folder of the files, kept until exit and for `lease` seconds from now.

    Without a usable cache folder they go to a temporary one, which cannot be leased.
    """
    _check_names(files, label)
    for attempt in range(_MAX_ATTEMPTS) if disk else ():
        assert disk
        name = f"t-{digest(key, attempt)}"
        try:
            if _pin(disk, name, lease) or _build(disk, name, label, files, lease):
                return Path(disk.folder.entry_path(name), "files")
        except _SourceFailure as failure:
            raise failure.args[0] from None
        except OSError as error:
            disk.note_failure(error)
    if lease:
        raise OSError(
            f"cannot keep a copy of {label}: check cache_dir, and that disk_bytes is not 0"
        )
    if key not in _temporary or not _temporary[key].exists():
        root = Path(tempfile.mkdtemp(prefix="millpond-"))
        atexit.register(_remove_if_ours, root, os.getpid())
        try:
            _write_files(root, files)
        except _SourceFailure as failure:
            raise failure.args[0] from None
        _temporary[key] = root
    return _temporary[key]


def is_intact(disk: DiskTier, name: str) -> bool:
    with disk.pinned(name, inside=f"/{MANIFEST}") as entry:
        if entry:
            descriptor, trailer = entry
            checksums = json.loads(read_payload(descriptor, trailer, 0, trailer.length))
            root = Path(disk.folder.entry_path(name), "files")
            found = _writers.map(_checksum, (root / file for file in checksums))
            return list(found) == list(checksums.values())
    return False


def _pin(disk: DiskTier, name: str, lease: float, *, check: bool = True) -> bool:
    path = disk.folder.entry_path(name)
    with disk.pinned(name, inside=f"/{MANIFEST}") as entry:
        if not entry:
            return False
        if check and not is_intact(disk, name):
            disk.stats.repairs += 1
            return False
        descriptor, _ = entry
        _pins[path] = Region(mmap.PAGESIZE)  # a mapping holds the lock without a descriptor
        _pins[path].place_file(0, descriptor, 0, mmap.PAGESIZE)
        if lease and (until := time.time() + lease) > os.fstat(descriptor).st_mtime:
            os.utime(descriptor, (until, until))
        disk.space.touch(name)
        return True
    return False


def _build(
    disk: DiskTier, name: str, label: str, files: Mapping[str, TreeFile], lease: float
) -> bool:
    """Make and pin the tree, or wait for the process that is making it."""
    path = disk.folder.entry_path(name)
    disk.discard([name])  # it is damaged, if it is there and nobody has it pinned
    while not os.path.exists(path):
        if claim := disk.folder.claim(name):
            with claim:
                if not os.path.exists(path):
                    _fill(disk, claim, label, files)
                    return _pin(disk, name, lease, check=False)
        elif not disk.folder.await_claim(name):
            return False
    return _pin(disk, name, lease)


def _fill(disk: DiskTier, claim: Claim, label: str, files: Mapping[str, TreeFile]) -> None:
    folders = {parent for file in files for parent in PurePosixPath(file).parents}
    charge = sum(disk_charge(file.size) + len(name) for name, file in files.items())
    charge += disk_charge(4096) * (len(folders) + 3)
    if not disk.space.reserve([Row(claim.name, charge, time.time())]):
        message = (
            f"a local copy of {label} needs {format_size(charge)}, and the cache has no room for "
            "it; raise disk_bytes, free the volume, or ask for fewer files"
        )
        raise _SourceFailure(OSError(message))
    checksums = _write_files(Path(claim.draft, "files"), files)
    manifest = EntryWriter(claim.descriptor, claim.name)
    manifest.write(json.dumps(checksums).encode())
    manifest.finish(json.dumps({"url": label, "size": sum(it.size for it in files.values())}))
    claim.publish()


def _write_files(root: Path, files: Mapping[str, TreeFile]) -> dict[str, int]:
    root.mkdir(exist_ok=True)
    return dict(zip(files, _writers.map(partial(_write_file, root), files.items()), strict=True))


def _write_file(root: Path, item: tuple[str, TreeFile]) -> int:
    path, checksum = root / item[0], xxh3_64()
    for folder in reversed(PurePosixPath(item[0]).parents[:-1]):
        (root / folder).mkdir(exist_ok=True)  # never `root` itself, which a failure removes
    with open(path, "xb", opener=partial(os.open, mode=0o444)) as file:
        for chunk in _chunks(item[1]):
            checksum.update(chunk)
            file.write(chunk)
    return checksum.intdigest()


def _chunks(file: TreeFile) -> Iterable[bytes]:
    try:
        yield from file.chunks()
    except OSError as error:
        raise _SourceFailure(error) from None


def _checksum(path: Path) -> int | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        checksum = xxh3_64()
        while chunk := file.read(2**19):
            checksum.update(chunk)
        return checksum.intdigest()
    return None


def _check_names(names: Mapping[str, object], label: str) -> None:
    for name in names:
        segments = name.split("/")
        folders = ("/".join(segments[:depth]) for depth in range(1, len(segments)))
        too_long = any(len(os.fsencode(segment)) > _MAX_SEGMENT_BYTES for segment in segments)
        if (
            {"", ".", ".."} & set(segments)
            or "\0" in name
            or too_long
            or any(it in names for it in folders)
        ):
            raise ValueError(
                f"{name!r} in {label} cannot be a local file's name; leave it out with include="
            )


def _remove_if_ours(root: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(root, ignore_errors=True)
