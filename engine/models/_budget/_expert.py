"""One expert's matrices, on their way into memory and out of it."""

import mmap
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from ....cache._base import Region, Task, Workers
from ....cache._blocks import MIN_MAPPED_BYTES
from ....cache._disk import PIECE_BYTES
from ....fs._objects import Blob, RemoteBlob
from ....tensor_io.checkpoints._layout import SHARED, Access
from ..._ops import ExpertTable
from ._pieces import Piece

_REQUEST_BYTES = 2 * 2**20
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


class Expert:
    """It is `index` in each of its layer's tables, which hold its arrays while it `is_ready`."""

    def __init__(
        self, index: int, tables: Sequence[ExpertTable], pieces: Sequence[Sequence[Piece]]
    ) -> None:
        """For each table, `pieces` has a matrix, and its scales if they are kept apart."""
        self._index, self._places = index, list(zip(tables, pieces, strict=True))
        self.pieces = [piece for each in pieces for piece in each]
        self.is_ready = False
        self._arriving: dict[Piece, Task[np.ndarray]] = {}

    @cached_property
    def size(self) -> int:
        """The bytes of memory that it takes. It is not to be asked before the disk is planned."""
        return sum(map(_bytes_in_memory, self.pieces))

    @property
    def stays_on_disk(self) -> bool:
        return all(piece.stays_on_disk for piece in self.pieces)

    @property
    def is_far(self) -> bool:
        """Whether some of it has to come from the store."""
        return any(
            not (piece.stays_on_disk and blob.has_range(start, stop))
            for piece in self.pieces
            if piece.kept is None
            for blob, start, stop in piece.spans
            if isinstance(blob, RemoteBlob)
        )

    def start(self, *, is_cold: bool, in_bulk: bool) -> None:
        """Begins to read it in the background. `in_bulk` says that its neighbours are wanted too.

        Pages that the kernel still caches fault in fastest on the cores that compute.
        """
        for piece in self.pieces:
            if piece not in self._arriving and (is_cold or piece.kept is None):
                self._arriving[piece] = _readers.submit(partial(_bring, piece, is_cold, in_bulk))

    def prefetch(self) -> None:
        """Into the disk cache, which takes no memory."""
        for piece in self.pieces:
            for span in piece.spans if piece.stays_on_disk and piece.kept is None else ():
                span.prefetch()

    def finish(self) -> None:
        for table, pieces in self._places:
            table.put(self._index, *map(self._array_of, pieces))
        self._arriving.clear()
        self.is_ready = True

    def release(self) -> None:
        self.is_ready = False
        for table, _ in self._places:
            table.remove(self._index)
        for task in self._arriving.values():
            if not task.cancel():
                task.exception()  # or it would take memory that is no longer counted
        self._arriving.clear()
        for piece in self.pieces:
            piece.release()
            if not Region.can_map(_SPARE_MAPPINGS):
                piece.unmap()

    def abandon_reads(self) -> None:
        """So that nobody waits for them: the store may be down, or their thread lost in a fork."""
        for piece, task in self._arriving.items():
            if not task.cancel():
                task.is_abandoned = True
                task.add_done_callback(lambda _, piece=piece: piece.release())
        self._arriving.clear()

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
    if is_cold:
        piece.bring_pages(alone=not in_bulk)
    return array


def _bytes_in_memory(piece: Piece) -> int:
    """A mapping reaches to the edges of pages or, in the cache, of what a checksum covers."""
    if piece.size < MIN_MAPPED_BYTES:
        return piece.size
    is_cached = piece.stays_on_disk and isinstance(piece.spans[0].blob, RemoteBlob)
    unit = max(PIECE_BYTES * is_cached, mmap.PAGESIZE)
    edges = sum(start % unit + -stop % unit for _, start, stop in piece.spans)
    return piece.size + edges
