"""The file object: one version of an object, read ahead only while it is read in order."""

import io
import operator
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import open_local

from ...cache._blocks import (
    IN_ORDER_PARTS,
    MIN_PAGE_BYTES,
    BlockHandles,
    RunAhead,
    filled_bytes,
)
from ...cache._disk import PIECE_BYTES
from ...cache._records import OfflineError
from ...cache._tuning import FileTrace
from .._objects import RemoteBlob

_MAX_BUFFER_BYTES = 2**18


class CachedFile(io.BufferedIOBase):
    """A seekable, read-only file over one version of an object. For one thread at a time."""

    # An io class keeps other attributes in a plain dict, which is slow for those of every read.
    __slots__ = ("_ahead", "_buffer", "_buffer_start", "_held", "_position", "_run_start")
    __slots__ += ("_stats", "_trace", "blocksize", "size")
    mode = "rb"

    def __init__(
        self, fs: AbstractFileSystem, path: str, blob: RemoteBlob, local_copy: Callable[[], str]
    ) -> None:
        self.fs, self.path, self.size, self.blocksize = fs, path, blob.size, blob.block_size
        self._blob, self._local_copy = blob.allow_pages(), local_copy
        disk_bytes = blob.cache.disk_bytes if blob.caches else 0
        self._held = BlockHandles(blob.cache, blob.source, disk_bytes=disk_bytes)
        self._stats = blob.cache.stats
        self._trace = blob.source.trace and FileTrace(blob.source.trace)
        self._position = 0
        self._buffer, self._buffer_start = b"", 0
        self._run_start = 0  # from where the file has been read in order
        self._ahead: RunAhead | None = None
        self._may_be_stream = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fs, self.path, self._blob, self._local_copy), self._position

    def __setstate__(self, position: int) -> None:
        self._position = self._run_start = position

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
        position = operator.index(offset)
        if whence:
            if whence not in (os.SEEK_CUR, os.SEEK_END):
                raise ValueError(f"whence is {whence!r}; use 0, 1 or 2")
            position += self._position if whence == os.SEEK_CUR else self.size
            if whence == os.SEEK_END:  # as readers of HDF5, zip and Parquet do first
                self._may_be_stream = False
        if position < 0:
            raise _BeforeStartError(f"cannot seek to byte {position} of {self._blob.url}")
        jump = abs(position - self._position)
        if jump > self.blocksize or 2 * jump > self._position - self._run_start:
            self._run_start = position
            if self._ahead:
                self._stop_reading_ahead()
        self._position = position
        return position

    def read(self, count: int | None = -1, /) -> bytes:
        start = self._position
        count = -1 if count is None else operator.index(count)  # NumPy's integers would overflow
        if count < 0 or start + count > self.size:
            count = max(0, self.size - start)
        offset = start - self._buffer_start
        if 0 <= offset <= len(self._buffer) - count:
            data = self._buffer[offset : offset + count]
        elif count < PIECE_BYTES and (start > self._run_start or self._begins_stream(start)):
            self._refill(start, start + count)
            data = self._buffer[:count]
        else:
            data = self._read_range(start, count)
        self._position = start + count
        return data

    def read1(self, count: int = -1, /) -> bytes:
        return self.read(count if count >= 0 else _MAX_BUFFER_BYTES)

    def readinto(self, buffer: Any, /) -> int:
        with memoryview(buffer).cast("B") as out:
            count = max(0, min(len(out), self.size - self._position))
            if count < _MAX_BUFFER_BYTES or self.closed:
                out[:count] = self.read(count)
            else:
                if self._trace is not None:
                    self._trace.read(self._position, count, self._run_start)
                self._fill(self._position, out[:count])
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
        limit = -1 if limit is None else operator.index(limit)
        end = self.size if limit < 0 else min(start + limit, self.size)
        parts: list[bytes] = []
        while position < end:
            if not 0 <= position - self._buffer_start < len(self._buffer):
                self._refill(position, position + 1)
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
            self._buffer, self._buffer_start = b"", -1  # so that every read finds it closed
            self._held.release()
            self._stop_reading_ahead()
            super().close()

    def _refill(self, start: int, stop: int) -> None:
        """Buffer the range and what follows: more the longer the run, but no further block."""
        end = stop + min(max(start - self._run_start, 0), _MAX_BUFFER_BYTES)
        end += -end % PIECE_BYTES
        index = (stop - 1) // self.blocksize
        is_whole = self._held.is_open(index) or self._begins_stream(start)
        if not is_whole and self._blob.may_fetch_pages(index):
            end = stop + -stop % MIN_PAGE_BYTES
        end = min(end, stop + -stop % self.blocksize, self.size)
        self._buffer, self._buffer_start = self._read_range(start, max(end - start, 0)), start

    def _begins_stream(self, start: int) -> bool:
        """If so, even a tiny read is widened, and so fetches the first block rather than a page."""
        return not start and self._may_be_stream and self._blob.may_fetch_pages(0)

    def _read_range(self, start: int, count: int) -> bytes:
        if (trace := self._trace) is not None:
            run = -1 if start == self._run_start else self._run_start
            if count == trace.count and run == trace.run and (at := next(trace.turns, -1)) >= 0:
                trace.slots[at] = start
            else:
                trace.read(start, count, self._run_start)
        index, offset = start // self.blocksize, start % self.blocksize
        stop = offset + count
        if offset < stop <= self.blocksize:
            data = self._held.read(index, offset, stop)
            if data is not None:
                self._stats.hits += 1
            elif not self.closed:  # holding the block counts as this read's hit
                if self._is_in_order(start):
                    self._advance(start, start + count)
                else:
                    self._held.note_scattered_read(index)
                data = self._held.read(index, offset, stop)
            if data is not None:
                self._stats.bytes_served += count
                return data
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if count and stop > self.blocksize:
            return filled_bytes(count, partial(self._fill, start))
        return self._blob.read_untraced(start, start + count)

    def _fill(self, start: int, out: memoryview) -> None:
        stop = start + len(out)
        if not self._is_in_order(start):
            self._blob.read_into(start, out)
            return
        for index in self._blob.source.blocks_of(start, stop):
            first, last = self._blob.source.part_of(index, start, stop)
            at = index * self.blocksize + first
            was_held = self._held.is_open(index)
            self._advance(at, stop)
            with out[at - start : at - start + last - first] as part:
                if self._held.read_into(index, first, part):
                    self._stats.hits += was_held
                    self._stats.bytes_served += last - first
                else:
                    self._blob.read_into(at, part)

    def _is_in_order(self, start: int) -> bool:
        return self._blob.caches and start - self._run_start >= self.blocksize // IN_ORDER_PARTS

    def _advance(self, start: int, stop: int) -> None:
        """Prepare for a read, in order, that ends at `stop`."""
        self._ahead = self._ahead or RunAhead(self._blob.cache, self._blob.source, start)
        self._ahead.reach(start, stop, run_start=self._run_start)
        with suppress(OfflineError):  # pages may have what the read needs
            self._held.advance_to(start // self.blocksize)

    def _stop_reading_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.close()


class _BeforeStartError(OSError, ValueError):
    """Local files raise OSError, which zipfile relies on, and fsspec's raise ValueError."""
