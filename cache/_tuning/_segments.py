"""One process's segments of a trace: filled in memory, and saved to their places in the file."""

import ctypes
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from typing import ClassVar

from . import _trace_format as form


class EmptiedError(OSError):
    def __init__(self) -> None:
        super().__init__("it was emptied")


class Segment(ABC):
    code: ClassVar[int]

    def __init__(self, offset: int, owner: bytes, room: bytes) -> None:
        self._owner_at, self._owner = offset + form.HEADER.size, owner
        # Unlike a bytearray's, its `write` appends in one step, and raises when it is full.
        self.room = mmap.mmap(-1, len(room), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.room[:] = room

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def save(self, descriptor: int) -> None: ...

    def sign(self, descriptor: int) -> None:
        os.pwrite(descriptor, self._owner, self._owner_at)
        self._require_in_place(descriptor)

    def _write(self, descriptor: int, data: bytes, at: int) -> None:
        self._require_in_place(descriptor)
        os.pwrite(descriptor, data, self._owner_at + len(self._owner) + at)
        self._require_in_place(descriptor)

    def _require_in_place(self, descriptor: int) -> None:
        length = form.HEADER.size + len(self._owner)
        found = os.pread(descriptor, length, self._owner_at - form.HEADER.size)
        if not (found.startswith(form.MAGIC) and found.endswith(self._owner)):
            raise EmptiedError


class EventSegment(Segment):
    """It only grows, so any threads may save it at once."""

    code, _saved_to = form.EVENT_SEGMENT, 0

    @property
    def is_finished(self) -> bool:
        return self.room.tell() == len(self.room)

    def save(self, descriptor: int) -> None:
        if (start := self._saved_to) < (stop := self.room.tell()):
            self._write(descriptor, self.room[start:stop], start)
            self._saved_to = stop


class BurstSegment(Segment):
    """Open files fill its slots in any order, for as long as they hold a view of it."""

    code, _saved = form.BURST_SEGMENT, b""
    _loan: "weakref.ref[object] | None" = None

    def lend(self) -> memoryview:
        """Once. All views of the result keep the loan alive."""
        loan = (ctypes.c_char * len(self.room)).from_buffer(self.room)
        self._loan = weakref.ref(loan)
        return memoryview(loan).cast("B")

    @property
    def is_finished(self) -> bool:
        return self._loan is not None and self._loan() is None

    def save(self, descriptor: int) -> None:
        if (data := self.room[:]) != self._saved:
            self._write(descriptor, data, 0)
            self._saved = data
