"""Local files, read and mapped in place."""

import mmap
import os

from ._blob import Blob, Progress
from ._errors import ObjectChangedError


def local_version(stat: os.stat_result) -> str:
    return f"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"


class LocalBlob(Blob):
    def __init__(self, path: str, *, block_size: int) -> None:
        stat = os.stat(path)
        self.path = self.url = path
        self.identity = f"file://{path}"
        self.version, self.size = local_version(stat), stat.st_size
        self.block_size = block_size

    def _check(self, descriptor: int) -> None:
        if local_version(os.fstat(descriptor)) != self.version:
            raise ObjectChangedError(f"{self.url} was replaced while open; open it again")

    def read(self, start: int, stop: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start)
            data = file.read(max(0, min(stop, self.size) - start))
            self._check(file.fileno())
        return data

    def map(self, start: int, stop: int, *, writable: bool = False) -> memoryview:
        stop = min(stop, self.size)
        if stop - start < 2**16:
            data = self.read(start, stop)
            return memoryview(bytearray(data) if writable else data)
        skip = start % mmap.PAGESIZE
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        with open(self.path, "rb") as file:
            self._check(file.fileno())
            pages = mmap.mmap(
                file.fileno(), stop - start + skip, access=access, offset=start - skip
            )
        return memoryview(pages)[skip:]

    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None:
        if progress:
            progress(max(0, min(stop, self.size) - start))

    def cancel_prefetch(self) -> None:
        pass
