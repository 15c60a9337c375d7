"""Moves a mapping's pages in and out of this process's memory, while the mapping stays."""

import ctypes
import mmap
import sys
from typing import Any

from ._pages import Region

_MADV_POPULATE_READ = 22  # Linux 5.14 and later; unlike WILLNEED, it reads the whole range
_BRING = _MADV_POPULATE_READ if sys.platform == "linux" else mmap.MADV_WILLNEED

_madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` would hold the GIL
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FilePages:
    """A read-only mapping with files behind all of it. What is dropped comes back when touched.

    Both calls are only advice, so they are safe while other threads read, and cannot fail.
    """

    def __init__(self, region: Region) -> None:
        self._region = region

    @classmethod
    def behind(cls, array: Any) -> "FilePages | None":
        """Those of an array on a shared mapping. None if part is a copy, which would be lost."""
        while array is not None and not isinstance(array, Region):
            array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        return cls(array) if array is not None and array.file_bytes == len(array) else None

    def bring(self) -> None:
        _madvise(self._region._address, len(self._region), _BRING)

    def drop(self) -> None:
        _madvise(self._region._address, len(self._region), mmap.MADV_DONTNEED)
