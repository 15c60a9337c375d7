"""The cache folder, and the rules by which processes share it.

    v1/entries/b-KEY-INDEX   a block
    v1/entries/r-KEY         a record: a version, a listing or derived data
    v1/entries/t-KEY/        a tree of ordinary files, with a manifest
    v1/entries/t-KEY-file/   an object kept as one ordinary file, to which trees link
    v1/drafts/NAME           an entry being written, then published by rename
    v1/holds/NAME            a pin or a lease
    v1/ledger.sqlite, v1/locks, v1/counts, v1/limit

Only the holder of a name's claim writes or removes that entry. A shared `flock` on an entry pins
it. Files with other names are not ours, and are never touched.
"""

import errno
import fcntl
import logging
import math
import os
import re
import shutil
import stat
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from .._base import (
    ForkSafeLock,
    boot_time,
    raise_if_abandoned,
    shielded,
    start_afresh_after_forks,
    start_thread,
)
from ._entry_file import read_trailer
from ._holds import Holds
from ._ledger import Ledger, Row, Transaction
from ._locks import Locks, polls
from ._whole_files import DATA, is_tree, is_whole_file, trees_using

FORMAT_FOLDER = "v1"
MANIFEST = "manifest"
FIXED_BYTES = 44 * 2**10  # the folders, the counts, and an empty ledger with its journal
PIN_MARK_SECONDS = 2 * 366 * 86400  # a manifest dated further ahead than this is a pin's
_ENTRY_NAME = re.compile(r"[brt]-[0-9a-f]{32}(-\w+)?")
_ENTRY_OVERHEAD_BYTES = 320  # its ledger row, index entries and folder entry
_HEARTBEAT_SECONDS = 1.0
_FROZEN_SECONDS = 7.0
# A fetch has stalled when nothing has come for so long: to its process, or to itself.
_ALL_STALLED_SECONDS, _ONE_STALLED_SECONDS = 30.0, 300.0
_MAX_WAIT_SECONDS = 600.0  # for one block: release 0.1.0 shows signs of life however it fares
_CLOCK_DRIFT_SECONDS = 10.0

_log = logging.getLogger("millpond.cache")


def disk_charge(file_bytes: int) -> int:
    return file_bytes + -file_bytes % 4096 + _ENTRY_OVERHEAD_BYTES


def record_charge(file_bytes: int, subject: str) -> int:
    """Twice the file, since a renewal stands beside the old one until the rename."""
    return 2 * (disk_charge(file_bytes) + len(subject))


class Claim:
    """The sole right to write one entry. Its draft's mtime shows others that we make progress."""

    def __init__(self, folder: "Folder", name: str, descriptor: int) -> None:
        self._folder, self.name, self.descriptor = folder, name, descriptor
        self.draft = folder.draft_path(name)
        self._published = False
        self.note_progress()

    def note_progress(self) -> None:
        self._moved_at = self._folder.moved_at = time.monotonic()

    @property
    def has_stalled(self) -> bool:
        """Never a tree, whose maker reads blocks and so stops when those do."""
        now = time.monotonic()
        return not self.name.startswith("t-") and (
            now - self._folder.moved_at > _ALL_STALLED_SECONDS
            or now - self._moved_at > _ONE_STALLED_SECONDS
        )

    def publish(self) -> None:
        os.rename(self.draft, self._folder.entry_path(self.name))
        self._published = True

    def release(self) -> None:
        if self._folder.claims.get(self.name) is self:
            del self._folder.claims[self.name]
            os.close(self.descriptor)
            if not self._published:
                with suppress(OSError):
                    _delete(self.draft)
            self._folder.locks.release(self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Folder:
    """One cache folder's paths, claims and ledger, which it makes again if they are lost."""

    _shared: ClassVar["weakref.WeakValueDictionary[str, Folder]"] = weakref.WeakValueDictionary()
    _sharing = ForkSafeLock()

    @classmethod
    def at(cls, cache_dir: Path) -> "Folder":
        """This process's one `Folder` for the path, as its locks require."""
        root = os.path.join(os.path.realpath(cache_dir), FORMAT_FOLDER)
        with cls._sharing:
            return cls._shared.get(root) or cls._shared.setdefault(root, cls(root))

    def __init__(self, root: str) -> None:
        self.root, self.entries, self.drafts = root, f"{root}/entries/", f"{root}/drafts/"
        self.locks = Locks(f"{root}/locks")
        self.ledger = Ledger(f"{root}/ledger.sqlite", self.locks)
        self.holds = Holds(root)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self.claims: dict[str, Claim] = {}
        self.moved_at = 0.0  # when any claim last made progress, by `time.monotonic`
        self._heartbeat_running = threading.Lock()

    def entry_path(self, name: str) -> str:
        return self.entries + name

    def draft_path(self, name: str) -> str:
        return self.drafts + name

    def create(self) -> None:
        for path in (os.path.dirname(self.root), self.root, self.entries, self.drafts):
            os.makedirs(path, 0o700, exist_ok=True)

    def names(self, *, drafts: bool = False) -> list[str]:
        try:
            found = os.listdir(self.drafts if drafts else self.entries)
        except FileNotFoundError:
            return []
        return list(filter(_ENTRY_NAME.fullmatch, found))

    def claim(self, name: str) -> Claim | None:
        """None if someone else holds it. Raises OSError if the folder cannot be written."""
        try:
            return self._claim(name)
        except FileNotFoundError:
            self.create()
            return self._claim(name)

    def _claim(self, name: str) -> Claim | None:
        if not self.locks.try_acquire(name):
            return None
        try:
            descriptor = _create_draft(self.draft_path(name), is_folder=name.startswith("t-"))
        except BaseException:
            self.locks.release(name)
            raise
        self.claims[name] = claim = Claim(self, name, descriptor)
        if self._heartbeat_running.acquire(blocking=False) and not start_thread(self._beat):
            self._heartbeat_running.release()
        return claim

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            for claim in list(self.claims.values()):
                if not claim.has_stalled:
                    with suppress(OSError):
                        os.utime(claim.draft)
            if not self.claims:
                self._heartbeat_running.release()
                # A claim made just now saw the heartbeat running, and relies on it.
                if not self.claims or not self._heartbeat_running.acquire(blocking=False):
                    return

    @shielded
    def await_claim(self, name: str, *, until_published: str | None = None) -> bool:
        """Wait for the holder to finish or die. False if it has stalled, or cannot be watched."""
        started, is_free = time.monotonic(), self._await_claim(name, until_published)
        _log.debug(
            "waited %.3f s for another fetcher of %s%s",
            time.monotonic() - started,
            name,
            "" if is_free else ", which has stalled",
        )
        return is_free

    def _await_claim(self, name: str, until_published: str | None) -> bool:
        last_beat, seen_at = None, 0.0
        limit = math.inf if until_published or name.startswith("t-") else _MAX_WAIT_SECONDS
        for waited in polls():
            raise_if_abandoned()
            if os.path.exists(self.entry_path(until_published or name)):
                return True
            try:
                if self.locks.try_acquire(name):
                    self.locks.release(name)
                    return True
            except OSError:
                return False
            with suppress(OSError):
                if (beat := os.stat(self.draft_path(name)).st_mtime) != last_beat:
                    last_beat, seen_at = beat, waited
            # An old draft gives the verdict at once, so many frozen blocks cost one wait. The
            # grace lets a new holder replace the draft of a dead one.
            long_silent = last_beat and waited > 0.05 and time.time() - last_beat > _FROZEN_SECONDS
            if long_silent or waited - seen_at > _FROZEN_SECONDS or waited > limit:
                break
        return False

    def remove(self, name: str, *, draft_only: bool = False) -> bool:
        """Delete an entry and any draft of it. False if it is pinned, leased or being written."""
        if not _ENTRY_NAME.fullmatch(str(name)):
            return True  # from a damaged ledger
        if not self.locks.try_acquire(name):
            return False
        try:
            _delete(self.draft_path(name))
            return draft_only or self._remove_unpinned(name)
        except (PermissionError, IsADirectoryError):  # another user's, which must not stop the rest
            return False
        finally:
            self.locks.release(name)

    def _remove_unpinned(self, name: str) -> bool:
        path = self.entry_path(name)
        if is_whole_file(name) and not all(map(self.remove, trees_using(path))):
            return False
        inside = f"/{DATA}" if is_whole_file(name) else f"/{MANIFEST}" if is_tree(name) else ""
        with _sole_use(path + inside) as is_unused:
            if not is_unused or (is_tree(name) and self.is_held(name)):
                return False
            if name.startswith("t-"):
                with suppress(FileNotFoundError):
                    os.rename(path, path := self.draft_path(name))  # nobody sees it half gone
            _delete(path)
        return True

    def is_held(self, tree: str) -> bool:
        """Whether it is pinned or leased. A lease by release 0.1.0 is only its manifest's mtime."""
        with suppress(OSError):
            remaining = os.stat(self.entry_path(f"{tree}/{MANIFEST}")).st_mtime - time.time()
            if 0 < remaining < PIN_MARK_SECONDS:
                return True
        return bool(self.holds.on_tree(tree))

    @contextmanager
    def accounts(self) -> Iterator[Transaction]:
        """A ledger transaction whose rows are known to cover the files."""
        with self.ledger.transaction() as book:
            checked_at = book.totals().booted_at
            if not checked_at or abs(checked_at - boot_time()) > _CLOCK_DRIFT_SECONDS:
                self.reconcile(book)
            yield book

    def reconcile(self, book: Transaction) -> None:
        """Make the rows match the files."""
        # Drafts first: one that is published meanwhile is then seen twice instead of never.
        drafts = set(self.names(drafts=True))
        published = set(self.names())
        known = {row.name for row in book.rows()}
        book.drop(known - drafts - published)
        found = (self.measure(name) for name in (drafts | published) - known)
        book.put([row for row in found if row])
        book.mark_checked(boot_time())

    def reclaim_drafts(self, book: Transaction) -> None:
        """Free the space that dead processes had reserved."""
        dead = [name for name in self.names(drafts=True) if name not in self.claims]
        dead = [name for name in dead if self.remove(name, draft_only=True)]
        book.drop(name for name in dead if not os.path.exists(self.entry_path(name)))

    def give_up_drafts(self, book: Transaction) -> None:
        """Free the space of this process's unfinished blocks, as it exits."""
        for name in [name for name in list(self.claims) if name.startswith("b-")]:
            with suppress(OSError):
                if os.stat(path := self.draft_path(name)).st_size:  # else it has no row yet
                    os.unlink(path)
                    book.drop([] if os.path.exists(self.entry_path(name)) else [name])

    def measure(self, name: str) -> Row | None:
        places = self.draft_path(name), self.entry_path(name)
        for path in reversed(places) if name.startswith("t-") else places:  # those grow in place
            with suppress(FileNotFoundError):
                status = os.stat(path)
                if stat.S_ISDIR(status.st_mode):
                    return Row(name, self._charge_for_folder(name, Path(path)), status.st_mtime)
                if name.startswith("r-") and (subject := self.label(name)):
                    charge = record_charge(status.st_size, subject)
                    return Row(name, charge, status.st_mtime, subject=subject)
                return Row(name, disk_charge(status.st_size), status.st_mtime)
        return None

    def _charge_for_folder(self, name: str, path: Path) -> int:
        """A linked file is charged to its whole file alone."""
        total = disk_charge(path.stat().st_size)
        for file in path.rglob("*"):
            with suppress(OSError):
                status = file.lstat()
                is_link = stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and is_tree(name)
                total += 0 if is_link or not status.st_size else disk_charge(status.st_size)
        holds = self.holds.on_tree(name) if is_tree(name) else []
        return total + sum(disk_charge(hold.stored_bytes) for hold in holds)

    def recount(self, names: Iterable[str]) -> None:
        """Make these entries' rows match their files."""
        rows = {name: self.measure(name) for name in names}
        with self.accounts() as book:
            book.drop([name for name, row in rows.items() if not row])
            book.put([row._replace(used_at=time.time()) for row in rows.values() if row])

    def label(self, name: str) -> str | None:
        path = self.entry_path(name) + (f"/{MANIFEST}" if name.startswith("t-") else "")
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            return read_trailer(file.fileno(), name).label
        return None


def open_for_writing(path: str, *, mode: int) -> int:
    """A descriptor for reading and writing, although `mode`, which the file gets, may forbid it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
    except PermissionError:
        os.chmod(path, mode | stat.S_IRUSR | stat.S_IWUSR)
        descriptor = os.open(path, os.O_RDWR)
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
        with suppress(OSError):
            os.fchmod(descriptor, mode)
    return descriptor


@contextmanager
def _sole_use(path: str) -> Iterator[bool]:
    """Whether nobody has the file pinned. One that is missing, or not ours to open, is free."""
    with ExitStack() as files:
        is_unused = True
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            files.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno != errno.EBADF:
                    raise
                # NFS gives an exclusive lock only on a file that is open for writing.
                descriptor = open_for_writing(path, mode=stat.S_IMODE(os.fstat(descriptor).st_mode))
                files.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_unused = False
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        yield is_unused


def _create_draft(path: str, *, is_folder: bool) -> int:
    try:
        return _create(path, is_folder=is_folder)
    except FileExistsError:
        _delete(path)  # a dead holder's
        return _create(path, is_folder=is_folder)


def _create(path: str, *, is_folder: bool) -> int:
    if not is_folder:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    os.mkdir(path, 0o700)
    return os.open(f"{path}/{MANIFEST}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):
        if os.path.basename(path).startswith("t-") and stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
