"""Local files, read and mapped in place."""

import mmap

from ...cache._base import FileVersion, Region
from ...cache._blocks import MIN_MAPPED_BYTES
from .._stores.transport import ObjectChangedError
from ._blob import Blob, Progress


class LocalBlob(Blob):
    def __init__(self, path: str, *, block_size: int) -> None:
        found = FileVersion.of(path)
        self.path = self.url = path
        self.identity = f"file://{path}"
        self.version, self.size = found.lasting, found.size
        self.block_size = block_size

    def _check(self, descriptor: int) -> None:
        if FileVersion.of(descriptor).lasting != self.version:
            raise ObjectChangedError(f"{self.url} was replaced while open; open it again")

    def read(self, start: int, stop: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(min(start, self.size))
            data = file.read(max(0, min(stop, self.size) - start))
            self._check(file.fileno())
        return data

    def map(self, start: int, stop: int, *, writable: bool = False) -> memoryview:
        stop = min(stop, self.size)
        if stop - start < MIN_MAPPED_BYTES or not Region.can_map(1):
            data = self.read(start, stop)
            return memoryview(bytearray(data) if writable else data)
        skip = start % mmap.PAGESIZE
        base = int(start - skip)
        pages = Region(int(stop) - base, offset=base)  # an `mmap` would keep a descriptor
        with open(self.path, "rb") as file:
            self._check(file.fileno())
            pages.place_file(0, file.fileno(), base, pages.length, populate=False)
        if writable:
            pages.allow_writes()
        view = pages.view()[skip:]
        return view if writable else view.toreadonly()

    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None:
        if progress:
            progress(max(0, min(stop, self.size) - start))

    def cancel_prefetch(self) -> None:
        pass
