"""Named locks between the threads and processes that share a cache folder.

They are `lockf` byte ranges of one file. Unlike `flock`, those die with their owner even if it has
forked. But they do not exclude the owner's other threads, and closing any descriptor of the file
drops them all; so a process has one `Locks` a folder, with a table of what it holds.
"""

import fcntl
import os
import time
from collections.abc import Iterator

from xxhash import xxh3_64_intdigest

from .._base import ForkSafeLock, inode_of, start_afresh_after_forks


class _LockFile:
    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.inode = os.fstat(self._descriptor).st_ino

    def control(self, name: str, operation: int) -> None:
        fcntl.lockf(self._descriptor, operation, 1, xxh3_64_intdigest(name.encode()) >> 2)

    def __del__(self, close: object = os.close) -> None:
        if self._descriptor >= 0 and callable(close):
            close(self._descriptor)


class Locks:
    def __init__(self, path: str) -> None:
        self._path = path
        self._file: _LockFile | None = None
        self._guard = ForkSafeLock()  # for opening the file
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._held: dict[str, list[_LockFile]] = {}

    def try_acquire(self, name: str) -> bool:
        """False if it is held. Raises OSError if the folder is missing or cannot be written."""
        file = self._current_file()
        ticket = [file]
        if self._held.setdefault(name, ticket) is not ticket:
            return False
        try:
            file.control(name, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            del self._held[name]
            if isinstance(error, BlockingIOError | PermissionError):
                return False
            raise
        return True

    def release(self, name: str) -> None:
        if ticket := self._held.get(name):
            ticket[0].control(name, fcntl.LOCK_UN)
            del self._held[name]

    def _current_file(self) -> _LockFile:
        if (file := self._file) and file.inode == inode_of(self._path):
            return file
        with self._guard:  # first use, or the folder was wiped
            if not self._file or self._file.inode != inode_of(self._path):
                self._file = _LockFile(self._path)
            return self._file


def polls() -> Iterator[float]:
    """The seconds waited so far, between growing naps. `lockf` has no timed wait."""
    started, nap = time.monotonic(), 0.0002
    while True:
        yield time.monotonic() - started
        time.sleep(nap)
        nap = min(nap * 1.5, 0.01)
