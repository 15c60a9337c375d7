"""Maps files at chosen addresses, which the `mmap` module cannot do."""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path

_MAP_FIXED = 0x10  # on Linux and macOS alike
_DEFAULT_MAX_MAPS = 65530
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [_ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mprotect.argtypes = [_ADDRESS, _SIZE, _INT]


@cache
def _map_budget() -> int:
    """Half the kernel's limit: at the limit itself, allocations fail and threads hang."""
    limit = Path("/proc/sys/vm/max_map_count")
    return (int(limit.read_text()) if limit.exists() else _DEFAULT_MAX_MAPS) // 2


class Region(mmap.mmap):
    """Private memory, parts of which files replace. It is unmapped when its last view dies.

    A mapping keeps its file's `flock` after the descriptor is closed, so it is also a pin.
    """

    _maps_in_use = 0
    _maps = 0
    file_bytes = 0  # how much of it files stand behind

    def __new__(cls, length: int) -> "Region":
        return super().__new__(cls, -1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def __init__(self, length: int) -> None:
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self))

    def __del__(self) -> None:
        type(self)._maps_in_use -= self._maps

    @staticmethod
    def can_map(file_count: int) -> bool:
        return Region._maps_in_use + 2 * file_count <= _map_budget()

    def place_file(
        self, at: int, descriptor: int, offset: int, length: int, *, populate: bool = True
    ) -> None:
        """Show part of a file at `at`, read-only until `allow_writes`."""
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0) * populate
        self._replace(at, length, mmap.PROT_READ, flags, descriptor, offset)
        cost = 1 if self._maps else 2  # the memory around the files counts too
        self._maps += cost
        Region._maps_in_use += cost
        self.file_bytes += length

    def place_memory(self, at: int, length: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._replace(at, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        self.file_bytes -= length

    def allow_writes(self) -> None:
        """Writes copy the pages that they touch, and never reach the files."""
        if _libc.mprotect(self._address, len(self), mmap.PROT_READ | mmap.PROT_WRITE):
            raise _last_error()

    def _replace(
        self, at: int, length: int, access: int, flags: int, file: int, at_byte: int
    ) -> None:
        if _libc.mmap(self._address + at, length, access, flags | _MAP_FIXED, file, at_byte) == -1:
            raise _last_error()


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
