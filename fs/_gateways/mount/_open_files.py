"""An open file of the mount, which the kernel reads from many threads and a little out of order."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..._fsspec import CachedFile

_NEAR_BYTES = 2**22  # more than the kernel has on its way for one reader
_MAX_CURSORS = 16


@dataclass(slots=True)
class _Cursor:
    file: CachedFile
    position: int = 0
    users: int = 0
    turn: threading.Lock = field(default_factory=threading.Lock)


class OpenFile:
    """Gives each run of reads a file of its own, so that runs neither wait for one another nor
    spoil one another's read-ahead."""

    def __init__(self, opener: Callable[[], CachedFile]) -> None:
        self._opener = opener
        self._lock = threading.Lock()  # guards the list, and the cursors' positions and users
        self._cursors = [_Cursor(opener())]  # the least recently used first

    def read_into(self, start: int, out: memoryview) -> int:
        with self._lock:
            cursor = self._cursor_for(start)
            cursor.position, cursor.users = start, cursor.users + 1
            self._cursors.append(cursor)
        try:
            with cursor.turn:
                cursor.file.seek(start)
                return cursor.file.readinto(out)
        finally:
            with self._lock:
                cursor.users -= 1

    def _cursor_for(self, start: int) -> _Cursor:
        cursors = self._cursors
        at = min(range(len(cursors)), key=lambda at: abs(cursors[at].position - start))
        if abs(cursors[at].position - start) <= _NEAR_BYTES:
            return cursors.pop(at)
        if len(cursors) < _MAX_CURSORS:
            return _Cursor(self._opener())
        return cursors.pop(next((at for at, it in enumerate(cursors) if not it.users), 0))

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.file.close()
