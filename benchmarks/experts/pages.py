"""One file's place in the kernel's cache, and the speed of the disk behind it."""

import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_DIRECT_BYTES, _DIRECT_READ_BYTES = 2**29, 2**22


def evict(path: Path | str) -> None:
    """What a process has mapped stays."""
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_in_small_pages(path: Path) -> None:
    """As kernels and filesystems with no large folios cache every file."""
    evict(path)
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        while file.read(2**23):
            pass


def bytes_read() -> int:
    """By this process, from disks."""
    found = re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def disk_speed(path: Path) -> float:
    """GB/s of long reads past the page cache, one or four at a time, whichever is faster."""

    def read(starts: range) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        buffer = mmap.mmap(-1, _DIRECT_READ_BYTES)
        for start in starts:
            os.preadv(descriptor, [buffer], start)
        os.close(descriptor)

    def speed(threads: int) -> float:
        starts, started = range(0, _DIRECT_BYTES, _DIRECT_READ_BYTES), time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, [starts[first::threads] for first in range(threads)]))
        return _DIRECT_BYTES / 1e9 / (time.perf_counter() - started)

    return max(speed(1), speed(4))
