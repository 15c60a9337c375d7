"""Ordinary files in the cache folder, for programs that take only paths.

A tree is `files/`, which holds links to whole files, and a manifest: an entry file whose payload
is JSON, {name: xxh3 of the file}. A process that uses the tree holds a shared lock on the manifest.
Release 0.1.0 put the bytes themselves in a tree; whole files take them over when it is next used.
"""

import json
import mmap
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from xxhash import xxh3_64

from ..._base import Region, digest, format_size, raise_if_abandoned, shielded
from .._entry_file import EntryWriter, read_payload
from .._folder import MANIFEST, Claim, Folder, disk_charge
from .._ledger import Row
from .._room import room_beside
from .._tier import DiskTier
from .._whole_files import DATA, reaches
from ._filling import CHUNK_BYTES, Filler, NotTheFolder, Original, no_room_error, whole_file_charge
from ._lanes import FILES_AT_ONCE, for_each_file

_MAX_ATTEMPTS = 4  # a frozen process keeps its claim on a name, so the tree takes the next
_MAX_SEGMENT_BYTES = 255


class TreePlan(NamedTuple):
    key: str
    url: str
    files: Mapping[str, Original]  # by name within `files/`
    # Where release 0.1.0 kept the same files, if that differs. It had no folder around them.
    former_key: str | None = None

    @property
    def folder_name(self) -> str:
        return next(iter(self.files)).partition("/")[0]

    @property
    def charges(self) -> dict[str, int]:
        """What the tree takes of the cap: by its own key, and by the name of each whole file."""
        folders = {parent for name in self.files for parent in PurePosixPath(name).parents}
        own = disk_charge(4096) * (len(folders) + 2) + sum(2 * len(it) + 64 for it in self.files)
        files = {it.name: whole_file_charge(it.name, it.size) for it in self.files.values()}
        return {self.key: own, **files}


class Tree(NamedTuple):
    folder: Folder
    name: str
    path: Path  # of the one file or folder in it
    whole_files: list[str]
    lock: Region  # a mapping of the manifest, which holds its lock without a descriptor


@shielded
def provide_tree(disk: DiskTier, plan: TreePlan) -> Tree | None:
    """A verified tree of the files. None if the cache folder cannot be used."""
    for attempt in range(_MAX_ATTEMPTS):
        try:
            if tree := _Builder(disk, plan, attempt).provide():
                return tree
        except NotTheFolder as failure:
            raise failure.args[0] from None
        except OSError as error:
            disk.note_failure(error)
    return None


class _Builder:
    def __init__(self, disk: DiskTier, plan: TreePlan, attempt: int) -> None:
        self._disk, self._folder = disk, disk.folder
        self._plan, self._files = plan, plan.files
        self._name = f"t-{digest(plan.key, attempt)}"
        former = f"t-{digest(plan.former_key, attempt)}"
        self._is_former = bool(plan.former_key) and not disk.has(self._name) and disk.has(former)
        if self._is_former:
            self._name = former
            self._files = {name.partition("/")[2]: it for name, it in plan.files.items()}
        self._path = Path(disk.folder.entry_path(self._name))

    def provide(self) -> Tree | None:
        while True:
            if (tree := self._lock()) and self._is_linked() and is_intact(self._disk, self._name):
                for original in self._files.values():
                    original.note_done(original.size)
                return tree
            if claim := self._folder.claim(self._name):
                try:
                    with claim:
                        return self._build(claim)
                finally:
                    with suppress(OSError):
                        self._folder.recount([self._name])
            if not self._folder.await_claim(self._name, until_published=f"{self._name}/never"):
                return None
            raise_if_abandoned()

    def _lock(self) -> Tree | None:
        with self._disk.pinned(self._name, inside=f"/{MANIFEST}") as entry:
            if entry:
                lock = Region(mmap.PAGESIZE)
                lock.place_file(0, entry[0], 0, mmap.PAGESIZE)
                whole_files = sorted({it.name for it in self._files.values()})
                for name in (self._name, *whole_files):
                    self._disk.space.touch(name)
                return Tree(self._folder, self._name, self._shown_path(), whole_files, lock)
        return None

    def _shown_path(self) -> Path:
        return self._path / ("named" if self._is_former else "files") / self._plan.folder_name

    def _is_linked(self) -> bool:
        """Whether each file is a finished whole file, which knows that this tree uses it."""
        try:
            return self._shown_path().exists() and all(
                os.path.samefile(self._path / "files" / name, self._data_of(it))
                and os.path.exists(self._folder.entry_path(f"{it.name}/{self._name}"))
                and reaches(self._folder.entries, it.name, it.size)
                for name, it in self._files.items()
            )
        except OSError:
            return False

    def _data_of(self, original: Original) -> Path:
        return Path(self._folder.entry_path(original.name), DATA)

    def _build(self, claim: Claim) -> Tree | None:
        is_new = not self._path.exists()
        sound = _sound_files(self._disk, self._name) or {}
        self._disk.stats.repairs += not is_new and not all(map(sound.get, self._files))
        filler = self._make_room(is_new=is_new)

        def fill(name: str) -> int:
            verified = self._path / "files" / name if sound.get(name) else None
            return filler.fill(self._files[name], verified)

        checksums = for_each_file(fill, self._files)
        self._link(Path(claim.draft) if is_new else self._path, Path(claim.draft))
        self._write_manifest(claim, checksums, is_new=is_new)
        return self._lock()

    def _make_room(self, *, is_new: bool) -> Filler:
        """Refuse before any download if the files cannot fit beside all that is in use."""
        charges = self._plan.charges
        own, needed = charges[self._plan.key], sum(charges.values())
        room = room_beside(self._disk, {self._name, *charges}, wanted=needed)
        if needed > room.bytes:
            detail = f" beside {format_size(room.in_use)} that is pinned, leased or in use"
            raise no_room_error(self._plan.url, needed, detail=detail * bool(room.in_use))
        no_room = no_room_error(self._plan.url, needed)
        is_tight = room.bytes - needed < 2 * FILES_AT_ONCE * CHUNK_BYTES
        filler = Filler(self._disk, self._name, no_room=no_room, is_tight=is_tight)
        for original in self._files.values():
            filler.shelter(original)
        if is_new and not self._disk.space.reserve([Row(self._name, own, time.time())]):
            raise no_room
        return filler

    def _link(self, root: Path, scratch: Path) -> None:
        for name, original in self._files.items():
            data, path = self._data_of(original), root / "files" / name
            if path.exists() and path.samefile(data):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(data, scratch / "link")
            except OSError:  # the filesystem has no hard links
                home = (self._path / "files" / name).parent
                os.symlink(os.path.relpath(data, home), scratch / "link")
            os.rename(scratch / "link", path)
        if self._is_former and not self._shown_path().is_symlink():
            self._shown_path().parent.mkdir(exist_ok=True)
            self._shown_path().symlink_to("../files")

    def _write_manifest(self, claim: Claim, checksums: dict[str, int], *, is_new: bool) -> None:
        manifest = EntryWriter(claim.descriptor, claim.name)
        size = sum(it.size for it in self._files.values())
        manifest.write(json.dumps(checksums).encode())
        manifest.finish(json.dumps({"url": self._plan.url, "size": size}))
        if is_new:
            claim.publish()
        elif _listed_checksums(self._disk, self._name) != checksums:  # else others' locks stay good
            os.rename(f"{claim.draft}/{MANIFEST}", self._path / MANIFEST)


def is_intact(disk: DiskTier, name: str) -> bool:
    sound = _sound_files(disk, name)
    return sound is not None and all(sound.values())


def _sound_files(disk: DiskTier, name: str) -> dict[str, bool] | None:
    if (checksums := _listed_checksums(disk, name)) is None:
        return None
    root = Path(disk.folder.entry_path(name), "files")
    return for_each_file(lambda file: _checksum(root / file) == checksums[file], checksums)


def _listed_checksums(disk: DiskTier, name: str) -> dict[str, int] | None:
    with disk.pinned(name, inside=f"/{MANIFEST}") as entry:
        if entry:
            return json.loads(read_payload(*entry, 0, entry[1].length))
    return None


def _checksum(path: Path) -> int | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        checksum = xxh3_64()
        while chunk := file.read(2**19):
            raise_if_abandoned()
            checksum.update(chunk)
        return checksum.intdigest()
    return None


def is_file_name(segment: str) -> bool:
    is_special = segment in ("", ".", "..") or "\0" in segment or "/" in segment
    return not is_special and len(os.fsencode(segment)) <= _MAX_SEGMENT_BYTES


def check_names(names: Mapping[str, object], url: str) -> None:
    for name in names:
        segments = name.split("/")
        folders = ("/".join(segments[:depth]) for depth in range(1, len(segments)))
        if not all(map(is_file_name, segments)) or any(it in names for it in folders):
            raise ValueError(
                f"{name!r} in {url} cannot be a local file's name; leave it out with include= "
                "or exclude="
            )
