"""The disk tier. Whatever is wrong with the folder, it answers "not here" or "no room"."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._base import FileVersion, inode_of, is_readable, shielded
from .._counting import CacheStats
from ._entry_file import (
    Bytes,
    DamageError,
    EntryWriter,
    Trailer,
    file_size,
    read_payload,
    read_payload_into,
    read_trailer,
    reseal,
)
from ._folder import Claim, Folder, disk_charge, record_charge
from ._ledger import Row
from ._space import Space

_MAX_KNOWN_TRAILERS = 8192
_JUST_SECONDS = 5.0  # so short that the pages are still the ones we wrote, not read back
_REST_SECONDS = 2.0  # after a failed write, before the next try

_log = logging.getLogger("millpond.cache")


class Draft:
    """An entry being written. A failure spoils the draft instead of raising."""

    def __init__(self, disk: "DiskTier", claim: Claim, label: str, row: Row, size: int) -> None:
        self._disk, self._claim, self._label, self._file_bytes = disk, claim, label, size
        self.row = row
        self._writer: EntryWriter | None = EntryWriter(claim.descriptor, claim.name)

    def allocate(self) -> None:
        """Take the space at once: a full volume shows early, and a rebuilt ledger sees it all."""
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._claim.descriptor, 0, self._file_bytes)
        else:
            os.ftruncate(self._claim.descriptor, self._file_bytes)

    @property
    def alive(self) -> bool:
        return self._writer is not None

    def note_progress(self) -> None:
        self._claim.note_progress()

    def write(self, chunk: Bytes) -> None:
        if self._writer:
            with self._spoiling_on_error():
                self._writer.write(chunk)

    def publish(self) -> bool:
        if self._writer:
            with self._spoiling_on_error():
                self._writer.finish(self._label)
                if (size := file_size(self._writer.length, self._label)) != self._file_bytes:
                    os.ftruncate(self._claim.descriptor, size)
                    with self._disk.folder.accounts() as book:
                        book.put([self.row._replace(bytes=disk_charge(size))])
                self._claim.publish()
                self._disk.note_written(self._claim.name, self._claim.descriptor)
                self._claim.release()
                self._writer = None
                return True
        return False

    def publish_whole(self, payload: Bytes) -> bool:
        """`write` and `publish` for a small payload of the announced size."""
        if not self._writer:
            return False
        try:
            self._writer.write_whole(payload, self._label)
            self._claim.publish()
        except OSError as error:
            self._disk.note_failure(error)
            self.abandon()
            return False
        self._writer = None
        self._claim.release()
        return True

    def publish_entry(self, name: str) -> None:
        """In place of writing: take over the file of another entry, which nobody reads."""
        if self._writer:
            with open(path := self._disk.folder.entry_path(name), "r+b", buffering=0) as file:
                reseal(file.fileno(), name, self._claim.name, self._label)
                os.rename(path, self._claim.draft)
                self._claim.publish()
                self._disk.note_written(self._claim.name, file.fileno())
            self._writer = None

    def abandon(self, *, reserved: bool = True) -> None:
        if self._writer:
            self._writer = None
            if reserved and not self._disk.has(self._claim.name):
                with suppress(OSError), self._disk.folder.ledger.transaction() as book:
                    os.ftruncate(self._claim.descriptor, 0)
                    book.drop([self._claim.name])
            self._claim.release()

    @contextmanager
    def _spoiling_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._disk.note_failure(error)
            self.abandon()


class DiskTier:
    """Reads and verifies entry files, and writes new ones as drafts under a claim."""

    def __init__(self, cache_dir: Path, limit: int, stats: CacheStats) -> None:
        self.folder, self.disk_bytes, self.stats = Folder.at(cache_dir), limit, stats
        self.space = Space(self.folder, limit, stats)
        self._trailers: dict[str, Trailer] = {}  # of blocks, whose names fix their contents
        self._written: dict[str, FileVersion] = {}
        self._resting_until = 0.0
        self._has_warned = False

    def has(self, name: str) -> bool:
        return is_readable(self.folder.entries + name)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """Verified bytes of an entry, or None. A damaged entry is dropped."""
        try:
            descriptor = os.open(self.folder.entries + name, os.O_RDONLY)
        except OSError:
            return None
        try:
            trailer = self._trailers.get(name) or self._load_trailer(descriptor, name)
            stop = trailer.length if stop is None else min(stop, trailer.length)
            return read_payload(descriptor, trailer, start, stop) if start < stop else b""
        except OSError as error:
            self.drop_damaged(name, descriptor, error)
            return None
        finally:
            os.close(descriptor)

    def read_into(self, name: str, start: int, out: memoryview) -> bool:
        """Fill `out` from a block, verified. False if it is missing or damaged."""
        with self.pinned(name) as entry:
            if entry:
                try:
                    read_payload_into(*entry, start, out)
                except OSError as error:
                    raise DamageError(str(error)) from error
                return True
        return False

    @contextmanager
    def pinned(self, name: str, *, inside: str = "") -> Iterator[tuple[int, Trailer] | None]:
        """A descriptor whose mappings keep the entry from eviction, or None if it is missing.

        `DamageError` from the body drops the entry, and is swallowed.
        """
        path, entry = self.folder.entry_path(name) + inside, None
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            yield None
            return
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_ino == inode_of(path):  # else evicted just now
                    try:
                        entry = descriptor, read_trailer(descriptor, name)
                    except OSError as error:
                        self.drop_damaged(name, descriptor, error, inside=inside)
            yield entry
        except DamageError as error:
            self.drop_damaged(name, descriptor, error, inside=inside)
        finally:
            os.close(descriptor)

    def note_written(self, name: str, descriptor: int) -> None:
        if len(self._written) >= _MAX_KNOWN_TRAILERS:
            self._written.clear()
        self._written[name] = FileVersion.of(descriptor)

    def is_as_written(self, name: str, descriptor: int) -> bool:
        """Whether this process wrote the file moments ago, so that it needs no verifying yet."""
        written = self._written.get(name)
        is_recent = written and 0 <= time.time() - written.ctime_ns / 1e9 <= _JUST_SECONDS
        return bool(is_recent) and FileVersion.of(descriptor) == written

    def _load_trailer(self, descriptor: int, name: str) -> Trailer:
        trailer = read_trailer(descriptor, name)
        if name.startswith("b-"):
            if len(self._trailers) >= _MAX_KNOWN_TRAILERS:
                self._trailers.clear()
            self._trailers[name] = trailer
        return trailer

    def drop_damaged(self, name: str, descriptor: int, cause: OSError, *, inside: str = "") -> None:
        path = self.folder.entry_path(name) + inside
        _log.info("dropping %s: %s", path, cause)
        self.stats.repairs += 1
        self._trailers.pop(name, None)
        with suppress(OSError):  # its row stays, for the block that replaces it
            if os.fstat(descriptor).st_ino == inode_of(path):
                os.unlink(path)

    def claim(self, name: str) -> Claim | None:
        """None if someone else holds it. Raises OSError if nothing can be written just now."""
        if time.monotonic() < self._resting_until:
            raise OSError("the cache folder has just failed")
        try:
            return self.folder.claim(name)
        except OSError as error:
            self.note_failure(error)
            raise

    def draft(self, claim: Claim, payload_bytes: int, label: str, *, passing: bool) -> Draft:
        size = file_size(payload_bytes, label)
        if claim.name.startswith("r-"):
            row = Row(claim.name, record_charge(size, label), time.time(), subject=label)
        else:
            row = Row(claim.name, disk_charge(size), time.time(), passing)
        return Draft(self, claim, label, row, size)

    def reserve(self, drafts: Sequence[Draft], *, allocate: bool = True) -> None:
        """Find room for the drafts. Those that get none are abandoned."""
        granted = ready = 0
        try:
            granted = self.space.reserve([draft.row for draft in drafts]) if drafts else 0
            for draft in drafts[:granted]:
                if allocate:
                    draft.allocate()
                ready += 1
        except OSError as error:
            self.note_failure(error)
        for number, draft in enumerate(drafts[ready:], ready):
            draft.abandon(reserved=number < granted)

    def write(self, name: str, payload: Bytes, label: str, *, passing: bool = False) -> bool:
        """Store a whole entry, unless there is no room or someone else is writing it."""
        with suppress(OSError):
            return self._write(name, payload, label, passing)
        return False

    @shielded
    def _write(self, name: str, payload: Bytes, label: str, passing: bool) -> bool:
        if not (claim := self.claim(name)):
            return False
        with claim:
            draft = self.draft(claim, len(payload), label, passing=passing)
            self.reserve([draft])
            draft.write(payload)
            return draft.publish()

    @shielded
    def rename(self, old: str, name: str, label: str) -> None:
        """Move an entry that nobody reads. If that cannot be done, its payload is not cached."""
        with suppress(OSError), self.pinned(old) as entry:
            if entry and not self.has(name) and (claim := self.claim(name)):
                with claim:
                    draft = self.draft(claim, entry[1].length, label, passing=False)
                    try:
                        self.reserve([draft], allocate=False)
                        draft.publish_entry(old)
                    finally:
                        draft.abandon()
        with suppress(OSError):
            self._remove([old], None)

    def discard(self, names: Sequence[str], *, about: str | None = None) -> None:
        """Remove entries that are not in use, and the records whose subject starts as `about`."""
        present = [name for name in names if self.has(name)]
        for name in present:
            if name.startswith("r-"):  # must go even if the ledger is out of reach
                with suppress(OSError):
                    os.unlink(self.folder.entry_path(name))
        if (present or about is not None) and os.path.isdir(self.folder.root):
            for _ in range(2):  # the first try may find the ledger torn
                with suppress(OSError):
                    self._remove(present, about)
                    return

    @shielded
    def _remove(self, names: list[str], about: str | None) -> None:
        with self.folder.accounts() as book:
            names = names + (book.about(about) if about is not None else [])
            book.drop([name for name in names if self.folder.remove(name)])

    def note_failure(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):
            return  # the folder was wiped, and the next write makes it again
        self._resting_until = time.monotonic() + _REST_SECONDS
        level = logging.DEBUG if self._has_warned else logging.WARNING
        _log.log(level, "cannot write to %s (%s); reading on without it", self.folder.root, error)
        self._has_warned = True
