"""One expert's matrices, on their way into memory and out of it."""

import mmap
from collections.abc import Sequence
from functools import partial

import numpy as np

from ....cache._base import PageList, Region, Task, Workers, drop_pages
from ....cache._blocks import MIN_MAPPED_BYTES
from ....cache._disk import PIECE_BYTES
from ....fs._objects import Blob, RemoteBlob
from ....tensor_io.checkpoints._layout import SHARED, Access
from ..._ops import ExpertTable
from ._pieces import Piece

_REQUEST_BYTES = 2 * 2**20
_LARGE_BYTES = 16 * 2**20  # beside which a huge page at each end is little
_SPARE_MAPPINGS = 2048  # left for the rest of the process

_readers, _requests = Workers(16), Workers(16)


class _Unstored(Access):
    """Straight from the store, into memory that goes back to the system when it is let go."""

    def map(self, blob: Blob, start: int, stop: int) -> memoryview:
        if not isinstance(blob, RemoteBlob):
            return super().map(blob, start, stop)
        if stop - start < MIN_MAPPED_BYTES:
            return memoryview(blob.read_without_storing(start, stop))
        memory = memoryview(Region(stop - start))

        def fill(at: int) -> None:
            data = blob.read_without_storing(at, min(at + _REQUEST_BYTES, stop))
            memory[at - start : at - start + len(data)] = data

        list(_requests.map(fill, range(start, stop, _REQUEST_BYTES)))
        return memory


_UNSTORED = _Unstored()
_NO_PAGES = PageList([])


class Expert:
    """It is `index` in each of its layer's tables, which hold its arrays while it `is_ready`.

    If those are all mappings it stays ready for good, and only its pages come and go.
    """

    def __init__(
        self, index: int, tables: Sequence[ExpertTable], pieces: Sequence[Sequence[Piece]]
    ) -> None:
        """For each table, `pieces` has a matrix, and its scales if they are kept apart."""
        self._index, self._places = index, list(zip(tables, pieces, strict=True))
        self.pieces = [piece for each in pieces for piece in each]
        for matrix, *scales in pieces:
            for piece in scales:  # if it is too small to be mapped, reading it again would be slow
                piece.is_resident = piece.size < min(MIN_MAPPED_BYTES, matrix.size // 64)
        self.fixed_bytes = sum(piece.size for piece in self.pieces if piece.is_resident)
        self._passing = [piece for piece in self.pieces if not piece.is_resident]
        self.is_ready = False
        self._pages = _NO_PAGES  # those of its mappings, if the tables keep them
        self._arriving: dict[Piece, Task[np.ndarray]] = {}

    @property
    def size(self) -> int:
        """The bytes of memory that it takes while held. This depends on the plan for the disk."""
        return sum(map(_bytes_in_memory, self._passing))

    @property
    def stays_on_disk(self) -> bool:
        return all(piece.stays_on_disk for piece in self._passing)

    @property
    def lasting_pages(self) -> PageList | None:
        """Its mappings, if dropping their pages is all that it takes to release it."""
        return self._pages if self.is_ready and self._pages is not _NO_PAGES else None

    def is_far(self) -> bool:
        """Whether some of it has to come from the store."""
        return self._pages is _NO_PAGES and any(
            not (piece.stays_on_disk and blob.has_range(start, stop))
            for piece in self._passing
            if piece.kept is None
            for blob, start, stop in piece.spans
            if isinstance(blob, RemoteBlob)
        )

    def start(self, is_cold: bool, in_bulk: bool) -> None:
        """Begins to read it in the background. `in_bulk` says that its neighbours are wanted."""
        if self.is_ready and not is_cold:
            return
        self.is_ready = False
        for piece in self.pieces:
            if is_cold or piece.kept is None:
                self._arriving[piece] = _readers.submit(partial(_bring, piece, is_cold, in_bulk))

    def prefetch(self) -> None:
        """Into the disk cache, which takes no memory."""
        for piece in self.pieces:
            for span in piece.spans if piece.stays_on_disk and piece.kept is None else ():
                span.prefetch()

    def finish(self) -> None:
        arrays = {piece: self._array_of(piece) for piece in self.pieces}
        if self._pages is _NO_PAGES:
            for table, pieces in self._places:
                table.put(self._index, *map(arrays.__getitem__, pieces))
            pages = [it.pages for it in self._passing if it.pages and it.kept is arrays[it]]
            if len(pages) == len(self._passing) and Region.can_map(_SPARE_MAPPINGS):
                self._pages = PageList(pages)
        self._arriving.clear()
        self.is_ready = True

    def release(self) -> PageList:
        """Gives its memory back, but for the pages returned, which the caller is to drop."""
        if self._arriving:
            for task in self._arriving.values():
                if not task.cancel():
                    task.exception()  # or it would take memory that is no longer counted
            self._arriving.clear()
        self.is_ready = self._pages is not _NO_PAGES
        if not self.is_ready:
            for table, _ in self._places:
                table.remove(self._index)
            for piece in self._passing:
                piece.unmap()
        return self._pages

    def abandon(self) -> None:
        """Releases it without waiting: the store may be down, or a thread lost in a fork."""
        for piece, task in self._arriving.items():
            if not task.cancel():
                task.is_abandoned = True
                task.add_done_callback(lambda _, piece=piece: piece.release())
        self._arriving.clear()
        drop_pages([self.release()])

    def _array_of(self, piece: Piece) -> np.ndarray:
        if task := self._arriving.get(piece):
            if task.done() and task.exception():  # long ago, perhaps, and the fault has passed
                task = self._arriving[piece] = _readers.submit(partial(_read, piece))
            return task.result()
        return _read(piece)


def _read(piece: Piece) -> np.ndarray:
    return np.ascontiguousarray(piece.read(SHARED if piece.stays_on_disk else _UNSTORED))


def _bring(piece: Piece, is_cold: bool, in_bulk: bool) -> np.ndarray:
    array = _read(piece)
    if not (is_cold and (pages := piece.pages)):
        return array
    if piece.size >= _LARGE_BYTES:
        pages.bring()
    elif in_bulk:
        pages.choose_page_size(is_huge=True)
        pages.bring()
        pages.choose_page_size(is_huge=False)  # for when the kernel is short of memory
    else:
        pages.choose_page_size(is_huge=False)
        pages.request()
        pages.bring()
    return array


def _bytes_in_memory(piece: Piece) -> int:
    """A mapping reaches to the edges of pages or, in the cache, of what a checksum covers."""
    if piece.size < MIN_MAPPED_BYTES:
        return piece.size
    is_cached = piece.stays_on_disk and isinstance(piece.spans[0].blob, RemoteBlob)
    unit = max(PIECE_BYTES * is_cached, mmap.PAGESIZE)
    edges = sum(start % unit + -stop % unit for _, start, stop in piece.spans)
    return piece.size + edges
