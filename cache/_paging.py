"""Moves a mapping's pages in and out of this process's memory, while the mapping stays."""

import mmap
import sys
from typing import Any

from ._pages import MADV_POPULATE_READ, Region

# On Linux, WILLNEED reads only the start of a long range.
_BRING = MADV_POPULATE_READ if sys.platform == "linux" else mmap.MADV_WILLNEED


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
        return cls(array) if array is not None and array.file_bytes == array.length else None

    def bring(self) -> None:
        self._region.advise(_BRING)

    def drop(self) -> None:
        self._region.advise(mmap.MADV_DONTNEED)
