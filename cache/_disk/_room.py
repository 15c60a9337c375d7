"""How much of the cache folder eviction cannot free, and so what is left for a job to fill."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ._cap import room_for_entries
from ._folder import MANIFEST, Folder
from ._tier import DiskTier
from ._whole_files import DATA, is_tree, is_whole_file, trees_using

LOCK_TABLE = Path("/proc/locks")  # trying each lock instead would disturb readers
_SMALL_JOB_PARTS = 100


class Room(NamedTuple):
    bytes: int
    in_use: int  # what has been taken off for entries that cannot be evicted


def room_beside(disk: DiskTier, own: Collection[str], *, wanted: int) -> Room:
    """The room for the entries named `own`. It is counted exactly only if `wanted` may not fit."""
    if not os.path.isdir(disk.folder.root):
        disk.folder.create()
    used = disk.space.used_bytes()
    room = max(0, room_for_entries(disk.folder, disk.disk_bytes, used=used))
    if wanted <= max(room - used, room // _SMALL_JOB_PARTS):
        return Room(room, 0)
    in_use = bytes_of(disk.folder, names_in_use(disk.folder).difference(own))
    return Room(max(0, room - in_use), in_use)


def bytes_of(folder: Folder, names: Collection[str]) -> int:
    return sum(row.bytes for row in map(folder.measure, names) if row)


def names_in_use(folder: Folder) -> set[str]:
    """The entries that are pinned or leased, and those that this host's processes are using."""
    locked, inodes = _locked_inodes(), dict[str, int]()
    with suppress(FileNotFoundError), os.scandir(folder.entries) as entries:
        inodes = {entry.name: entry.inode() for entry in entries}
    names = {name for name, inode in inodes.items() if inode in locked}

    def is_locked(name: str, file: str) -> bool:
        try:
            return os.stat(folder.entry_path(f"{name}/{file}")).st_ino in locked
        except OSError:
            return False

    names |= {it for it in filter(is_tree, inodes) if is_locked(it, MANIFEST) or folder.is_held(it)}
    return names | {
        name
        for name in filter(is_whole_file, inodes)
        if is_locked(name, DATA) or names.intersection(trees_using(folder.entry_path(name)))
    }


def _locked_inodes() -> set[int]:
    with suppress(OSError):
        locks = (line.split() for line in LOCK_TABLE.read_text().splitlines())
        return {int(it[5].split(":")[-1]) for it in locks if it[1:4:2] == ["FLOCK", "READ"]}
    return set()
