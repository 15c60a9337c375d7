"""Maps files at chosen addresses, which `mmap` cannot do, and moves their pages in and out."""

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

HUGE_PAGE_BYTES = 2**21
_MAP_FIXED = 0x10  # on Linux and macOS alike
MADV_POPULATE_READ = 22  # Linux 5.14 and later
# On Linux, WILLNEED reads only the start of a long range.
_BRING = MADV_POPULATE_READ if sys.platform == "linux" else mmap.MADV_WILLNEED
_REQUEST_BYTES = 2**20
THIS_THREAD = -10000  # in place of a pidfd, since Linux 6.15
_RANGE = struct.Struct("PN")
_DEFAULT_MAX_MAPS = 65530
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mprotect.argtypes = _libc.madvise.argtypes = [_ADDRESS, _SIZE, _INT]
if _advise_ranges := getattr(_libc, "process_madvise", None):
    _advise_ranges.argtypes = [_INT, ctypes.c_char_p, _SIZE, _INT, _INT]
    _advise_ranges.restype = ctypes.c_ssize_t


@cache
def _map_budget() -> int:
    """Half the kernel's limit: at the limit itself, allocations fail and threads hang."""
    limit = Path("/proc/sys/vm/max_map_count")
    return (int(limit.read_text()) if limit.exists() else _DEFAULT_MAX_MAPS) // 2


def prefer_huge_pages(buffer: memoryview) -> None:
    """For fresh memory that is about to be filled, which then takes 500 times fewer faults."""
    if len(buffer) >= 16 * HUGE_PAGE_BYTES and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        skipped = -start % mmap.PAGESIZE
        _libc.madvise(start + skipped, len(buffer) - skipped - mmap.PAGESIZE, advice)


class Region(mmap.mmap):
    """Private memory, parts of which files replace. It is unmapped when its last view dies.

    A mapping keeps its file's `flock` after the descriptor is closed, so it is also a pin.
    """

    _maps_in_use = 0
    _maps = 0
    file_bytes = 0  # how much of it files stand behind

    def __new__(cls, length: int, *, offset: int | None = None) -> "Region":
        slack = HUGE_PAGE_BYTES if offset is not None and length >= HUGE_PAGE_BYTES else 0
        return super().__new__(cls, -1, length + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def __init__(self, length: int, *, offset: int | None = None) -> None:
        """`view` starts as far into a huge page as a file's `offset` does, so that the kernel can
        map the file's huge pages whole: thirty times faster than their small ones."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        self._lead = ((offset or 0) - address) % HUGE_PAGE_BYTES if len(self) > length else 0
        self._address, self.length = address + self._lead, length

    @property
    def address(self) -> int:
        return self._address

    def view(self) -> memoryview:
        return memoryview(self)[self._lead : self._lead + self.length]

    def __del__(self) -> None:
        type(self)._maps_in_use -= self._maps

    @staticmethod
    def can_map(file_count: int) -> bool:
        return Region._maps_in_use + 2 * file_count <= _map_budget()

    def place_file(
        self, at: int, descriptor: int, offset: int, length: int, *, populate: bool = True
    ) -> None:
        """Show part of a file at `at`, read-only until `allow_writes`."""
        is_huge = length >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0) * (populate and not is_huge)
        self._replace(at, length, mmap.PROT_READ, flags, descriptor, offset)
        if is_huge:  # what has to come from the disk then comes in huge pages
            _libc.madvise(self._address + at, length, mmap.MADV_HUGEPAGE)
            if populate:
                _libc.madvise(self._address + at, length, MADV_POPULATE_READ)
        cost = 1 if self._maps else 2  # the memory around the files counts too
        self._maps += cost
        Region._maps_in_use += cost
        self.file_bytes += length

    def place_memory(self, at: int, length: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._replace(at, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        self.file_bytes -= length

    def advise(self, advice: int, start: int = 0, stop: int = sys.maxsize) -> None:
        """Unlike `madvise`, it releases the GIL and ignores a refusal."""
        _libc.madvise(self._address + start, min(stop, self.length) - start, advice)

    def allow_writes(self) -> None:
        """Writes copy the pages that they touch, and never reach the files."""
        if _libc.mprotect(self._address, self.length, mmap.PROT_READ | mmap.PROT_WRITE):
            raise _last_error()

    def _replace(
        self, at: int, length: int, access: int, flags: int, file: int, at_byte: int
    ) -> None:
        if _libc.mmap(self._address + at, length, access, flags | _MAP_FIXED, file, at_byte) == -1:
            raise _last_error()


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class FilePages:
    """A read-only mapping with files behind all of it. What is dropped comes back when touched.

    Its calls are only advice, so they are safe while other threads read, and cannot fail.
    """

    def __init__(self, region: Region) -> None:
        self._region = region

    @classmethod
    def behind(cls, array: Any) -> "FilePages | None":
        """Those of an array on a shared mapping. None if part is a copy, which would be lost."""
        while array is not None and not isinstance(array, Region):
            array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        return cls(array) if array is not None and array.file_bytes == array.length else None

    @property
    def span(self) -> tuple[int, int]:
        """Its address and its length."""
        return self._region.address, self._region.length

    def bring(self) -> None:
        self._region.advise(_BRING)

    def request(self) -> None:
        """Have the disk start on just these pages. A fault would read their neighbours too."""
        for start in range(0, self._region.length, _REQUEST_BYTES):
            self._region.advise(mmap.MADV_WILLNEED, start, start + _REQUEST_BYTES)

    def choose_page_size(self, *, is_huge: bool) -> None:
        """For what the disk has yet to read. Huge pages are far quicker to map and to drop, but
        they bring the neighbours along, and keep those in the kernel's cache."""
        if advice := getattr(mmap, "MADV_HUGEPAGE" if is_huge else "MADV_NOHUGEPAGE", None):
            self._region.advise(advice)

    def drop(self) -> None:
        self._region.advise(mmap.MADV_DONTNEED)


class PageList:
    """Mappings that are always dropped together."""

    def __init__(self, members: Sequence[FilePages]) -> None:
        self.members = members
        self.ranges = b"".join(_RANGE.pack(*each.span) for each in members)
        self.length = sum(each.span[1] for each in members)


def can_drop_together() -> bool:
    """Whether the C library has `process_madvise`. The kernel may still refuse it."""
    return _advise_ranges is not None


def drop_pages(lists: Sequence[PageList]) -> None:
    """In one call where the kernel allows it, which interrupts the other cores only once."""
    if not (ranges := b"".join([each.ranges for each in lists])):
        return
    count, length = len(ranges) // _RANGE.size, sum([each.length for each in lists])
    advice = mmap.MADV_DONTNEED
    if not _advise_ranges or _advise_ranges(THIS_THREAD, ranges, count, advice, 0) != length:
        for pages in (pages for each in lists for pages in each.members):
            pages.drop()
