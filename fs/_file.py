"""The file object: one version of an object, read ahead only while it is read in order."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import open_local

from ._remote_blob import RemoteBlob

_MIN_BUFFER_BYTES, _MAX_BUFFER_BYTES = 2**14, 2**20
_MAX_WINDOW_BYTES = 2**28
# A reader that began at the start is likely to go on to the end; one that jumped in is not.
_GROWTH_FROM_START, _GROWTH_AFTER_SEEK = 16, 2


class CachedFile(io.BufferedIOBase):
    mode = "rb"

    def __init__(
        self, fs: AbstractFileSystem, path: str, blob: RemoteBlob, local_copy: Callable[[], str]
    ) -> None:
        self.fs, self.path, self.size, self.blocksize = fs, path, blob.size, blob.block_size
        self._blob, self._local_copy = blob, local_copy
        self._max_window = min(_MAX_WINDOW_BYTES, blob.blocks.prefetch_bytes)
        self._position = 0
        self._buffer, self._buffer_start = b"", 0
        self._run_start = self._run_stop = 0  # the stretch most recently read in order
        self._prefetched_to = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fs, self.path, self._blob, self._local_copy), self._position

    def __setstate__(self, position: int) -> None:
        self._position = position

    def __repr__(self) -> str:
        return f"<millpond file {self._blob.url}>"

    @property
    def details(self) -> dict[str, Any]:
        return self._blob.entry.info(self.path) | {"size": self.size}

    def info(self) -> dict[str, Any]:
        return self.details

    @property
    def full_name(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        """A local copy's path, for `fsspec.open_local`, which has no other way to ask for one.

        gzip, zipfile and pandas glance at `name` too, and must not set off a whole download.
        """
        caller = sys._getframe(1)
        if open_local.__code__ in (caller.f_code, caller.f_back and caller.f_back.f_code):
            return self._local_copy()
        raise AttributeError("name")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence not in (0, 1, 2):
            raise ValueError(f"whence is {whence!r}; use 0, 1 or 2")
        position = int(offset) + (0, self._position, self.size)[whence]
        if position < 0:
            # An OSError, as from a local file: zipfile relies on that for short files.
            raise _BeforeStartError(f"cannot seek to byte {position} of {self._blob.url}")
        self._position = position
        return position

    def read(self, count: int | None = -1, /) -> bytes:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        start = self._position
        stop = self.size if count is None or count < 0 else min(start + int(count), self.size)
        if start >= stop:
            return b""
        offset = start - self._buffer_start
        if offset < 0 or stop - self._buffer_start > len(self._buffer):
            if not self._refill(start, stop):
                data = self._blob.read(start, stop)
                self._position = stop
                return data
            offset = 0
        self._position = stop
        return self._buffer[offset : offset + stop - start]

    def read1(self, count: int = -1, /) -> bytes:
        return self.read(count if count >= 0 else _MAX_BUFFER_BYTES)

    def readinto(self, buffer: Any, /) -> int:
        with memoryview(buffer).cast("B") as out:
            count = max(0, min(len(out), self.size - self._position))
            if count < _MAX_BUFFER_BYTES or self.closed:
                out[:count] = self.read(count)
            else:
                self._note_read(self._position, self._position + count)
                self._blob.read_into(self._position, out[:count])
                self._position += count
        return count

    def peek(self, count: int = 0, /) -> bytes:
        data = self.read(max(count, 1024))
        self._position -= len(data)
        return data

    def readline(self, limit: int | None = -1, /) -> bytes:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        start = position = self._position
        end = self.size if limit is None or limit < 0 else min(start + limit, self.size)
        parts: list[bytes] = []
        while position < end:
            if not 0 <= position - self._buffer_start < len(self._buffer):
                self._refill(position, position + 1, always=True)
            buffer, base = self._buffer, self._buffer_start
            newline = buffer.find(b"\n", position - base, end - base)
            parts.append(buffer[position - base : end - base if newline < 0 else newline + 1])
            position += len(parts[-1])
            if newline >= 0:
                break
        self._position = position
        return b"".join(parts)

    def close(self) -> None:
        if not self.closed:
            self._buffer = b""
            if self._prefetched_to:
                self._blob.cancel_prefetch()
            super().close()

    def _refill(self, start: int, stop: int, *, always: bool = False) -> bool:
        """Buffer this range and what follows it, unless it is large or read out of order."""
        in_order = self._run_start < start <= self._run_stop
        ahead = min(max(start - self._run_start, _MIN_BUFFER_BYTES), _MAX_BUFFER_BYTES)
        ahead = ahead if in_order else _MIN_BUFFER_BYTES
        if not (in_order or always) or stop - start > ahead // 4:
            self._note_read(start, stop)
            return False
        # On a checksum's edge, and never into a block that the read itself does not need.
        end = (start + ahead + _MIN_BUFFER_BYTES - 1) // _MIN_BUFFER_BYTES * _MIN_BUFFER_BYTES
        end = min(end, stop + -stop % self.blocksize, self.size)
        self._note_read(start, end)
        self._buffer, self._buffer_start = self._blob.read(start, end), start
        return True

    def _note_read(self, start: int, stop: int) -> None:
        run = start - self._run_start
        if run <= 0 or start > self._run_stop + min(run // 2, self.blocksize):
            self._run_start, self._run_stop = start, stop
            if self._prefetched_to:
                self._prefetched_to = 0
                self._blob.cancel_prefetch()
            return
        self._run_stop = max(stop, self._run_stop)
        if run >= self.blocksize // 4:
            growth = _GROWTH_AFTER_SEEK if self._run_start else _GROWTH_FROM_START
            window = min(run * growth, self._max_window)
            # In steps, so that neighbouring blocks share a request.
            if stop + window - self._prefetched_to >= max(self.blocksize, min(window // 4, 2**22)):
                self._blob.prefetch(max(start, self._prefetched_to), stop + window)
                self._prefetched_to = stop + window


class _BeforeStartError(OSError, ValueError):
    """fsspec's files raise ValueError here, and callers catch either."""
