"""One file's place in the kernel's cache, and the speed of the disk behind it."""

import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_DIRECT_BYTES, _DIRECT_READ_BYTES = 2**30, 2**22
_BURST_BYTES, _PAUSE_SECONDS = 2**27, 0.05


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
    """GB/s of long reads past the page cache, one or four at a time, whichever is faster.

    They come in bursts with pauses that are not timed, as a starved reply's do, since a throttled
    disk saves up meanwhile.
    """

    def read(starts: range) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        buffer = mmap.mmap(-1, _DIRECT_READ_BYTES)
        for start in starts:
            os.preadv(descriptor, [buffer], start)
        os.close(descriptor)

    def speed(threads: int) -> float:
        seconds = 0.0
        with ThreadPoolExecutor(threads) as pool:
            for burst in range(0, _DIRECT_BYTES, _BURST_BYTES):
                time.sleep(_PAUSE_SECONDS)
                starts = range(burst, burst + _BURST_BYTES, _DIRECT_READ_BYTES)
                started = time.perf_counter()
                list(pool.map(read, [starts[first::threads] for first in range(threads)]))
                seconds += time.perf_counter() - started
        return _DIRECT_BYTES / 1e9 / seconds

    return max(speed(1), speed(4))
