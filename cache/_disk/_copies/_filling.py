"""Writes whole files. One pass over the object makes a new one, resumes one or repairs one.

Only the object's own bytes are ever written, each at its own place. So a repair in place is safe
for whoever has the file open or mapped, and heals every tree that links to it.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from xxhash import xxh3_64

from ..._base import format_size, raise_if_abandoned
from .._entry_file import DamageError, EntryWriter, piece_digests, read_payload
from .._folder import MANIFEST, Claim, disk_charge, open_for_writing
from .._ledger import Row
from .._tier import DiskTier
from .._whole_files import DATA, SUMS, read_sums, sums_header, sums_offset, trees_using

CHUNK_BYTES = 2**22


class Original(Protocol):
    """One version of an object, as what a local file is made from."""

    name: str  # of its whole file
    label: str
    size: int

    def read(self, start: int, stop: int) -> bytes:
        """Ranges come in order, so it may fetch ahead."""
        ...

    def blocks_ending_in(self, start: int, stop: int) -> list[str]:
        """The block entries that are of no more use once the file reaches `stop`."""
        ...

    def note_done(self, count: int) -> None: ...

    def close(self) -> None: ...


class NotTheFolder(Exception):
    """Carries an OSError that is not the cache folder's fault, so going elsewhere is no use."""


def whole_file_charge(name: str, size: int) -> int:
    return 2 * disk_charge(4096) + disk_charge(sums_offset(name, size)) + disk_charge(size)


def no_room_error(url: str, needed: int, *, detail: str = "") -> NotTheFolder:
    return NotTheFolder(
        OSError(
            f"a local copy of {url} needs {format_size(needed)}, and the cache has no room for "
            f"it{detail}; raise disk_bytes, free the volume, or ask for fewer files"
        )
    )


class Filler:
    """Brings the whole files of one tree into being. The caller holds the tree's claim."""

    def __init__(self, disk: DiskTier, tree: str, *, no_room: NotTheFolder, is_tight: bool) -> None:
        """`is_tight` says that a chunk may not fit beside the blocks that it is made from."""
        self._disk, self._folder, self._tree = disk, disk.folder, tree
        self._no_room, self._is_tight = no_room, is_tight

    def shelter(self, original: Original) -> None:
        """Keep what there is of the file from being evicted for its neighbours."""
        path = self._folder.entry_path(original.name)
        with suppress(FileNotFoundError):
            Path(path, self._tree).touch(0o600)
        for name in original.blocks_ending_in(0, original.size):
            self._disk.space.touch(name)

    def fill(self, original: Original, verified: Path | None = None) -> int:
        """The file's xxh3. `verified` is a sound copy in the cache folder, to take over."""
        path = self._folder.entry_path(original.name)
        with self._claimed(original.name) as claim, ExitStack() as files:
            files.callback(original.close)
            self._create(claim, original)
            if verified and not os.path.lexists(f"{path}/{DATA}"):
                with suppress(OSError):
                    os.link(verified, f"{path}/{DATA}")
                    self._folder.recount([original.name, self._tree])
            data = open_for_writing(f"{path}/{DATA}", mode=0o444)
            files.callback(os.close, data)
            sums = open_for_writing(f"{path}/{SUMS}", mode=0o600)
            files.callback(os.close, sums)
            return self._copy(original, verified, data, sums)

    @contextmanager
    def _claimed(self, name: str) -> Iterator[Claim | None]:
        """None if its holder is frozen. Two writers do no harm, since they write the same."""
        while not (claim := self._folder.claim(name)):
            raise_if_abandoned()
            if not self._folder.await_claim(name, until_published=f"{name}/never"):
                break
        with claim or ExitStack():
            yield claim

    def _create(self, claim: Claim | None, original: Original) -> None:
        name, path = original.name, self._folder.entry_path(original.name)
        if not os.path.isdir(path):
            self._reserve(Row(name, whole_file_charge(name, 0), time.time()))
            os.makedirs(path, 0o700, exist_ok=True)
        for tree in trees_using(path):
            places = self._folder.draft_path(tree), self._folder.entry_path(tree)
            if not any(map(os.path.exists, places)):
                Path(path, tree).unlink(missing_ok=True)
        Path(path, self._tree).touch(0o600)
        if claim and self._folder.label(name) is None:
            manifest = EntryWriter(claim.descriptor, name)
            manifest.write(b"{}")
            manifest.finish(original.label)
            os.rename(f"{claim.draft}/{MANIFEST}", f"{path}/{MANIFEST}")

    def _copy(self, original: Original, verified: Path | None, data: int, sums: int) -> int:
        name, checksum, header = original.name, xxh3_64(), sums_header(original.name)
        if os.pread(sums, len(header), 0) != header:
            os.ftruncate(sums, 0)
            _write_at(sums, header, 0)
        if (counted := os.fstat(data).st_size) > original.size:
            os.ftruncate(data, original.size)
        for start in range(0, original.size, CHUNK_BYTES):
            raise_if_abandoned()
            stop = min(start + CHUNK_BYTES, original.size)
            spent = original.blocks_ending_in(start, stop)
            try:
                chunk = read_payload(data, read_sums(sums, name, start, stop), 0, stop - start)
            except DamageError:
                chunk = _read(original, verified, start, stop)
                if stop > counted:
                    self._disk.discard(spent if self._is_tight else [])
                    self._grow(name, counted, counted := stop)
                if os.pread(data, len(chunk), start) != chunk:
                    _write_at(data, chunk, start)
                _write_at(sums, piece_digests(chunk), sums_offset(name, start))
            self._disk.discard(spent)
            checksum.update(chunk)
            original.note_done(len(chunk))
        self._disk.space.touch(name)
        return checksum.intdigest()

    def _grow(self, name: str, size: int, new_size: int) -> None:
        """A step at a time, so that the file takes over the room of the blocks that it replaces."""
        charge = whole_file_charge(name, new_size)
        step = Row(f"{name}_step", charge - whole_file_charge(name, size), time.time())
        self._reserve(step)
        with self._folder.accounts() as book:
            book.drop([step.name])
            book.put([Row(name, charge, time.time())])

    def _reserve(self, row: Row) -> None:
        if not self._disk.space.reserve([row]):
            raise self._no_room


def _read(original: Original, verified: Path | None, start: int, stop: int) -> bytes:
    if verified:
        with open(verified, "rb") as file:
            file.seek(start)
            return file.read(stop - start)
    try:
        return original.read(start, stop)
    except OSError as error:
        raise NotTheFolder(error) from None


def _write_at(descriptor: int, data: bytes, at: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, at)
        view, at = view[written:], at + written
