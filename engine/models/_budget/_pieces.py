"""The unit that is kept or streamed: a weight, an expert's matrix, or a run of a table's rows."""

import math
from collections.abc import Callable

import numpy as np

from ....cache._base import FilePages
from ....tensor_io.checkpoints._layout import COPY, SHARED, Access, TensorEntry, box_shape, whole
from ....tensor_io.checkpoints._loading import read_only


class Piece:
    """Its array is `kept` if it is resident, or if it is a mapping of files that stay anyway.

    Such a mapping is made and verified once, and only its pages come and go. Any other piece is
    read anew for each use, so that it pins nothing in between.
    """

    def __init__(self, entry: TensorEntry, rows: range | int | None = None) -> None:
        """One number for `rows` picks a matrix from a stack."""
        shape, self._is_of_stack = entry.spec.shape, isinstance(rows, int)
        rows = range(rows, rows + 1) if isinstance(rows, int) else rows
        self.entry, self.rows = entry, range(shape[0]) if rows is None else rows
        self._box = (self.rows, *whole(shape[1:]))
        self.size = math.prod(box_shape(self._box)) * entry.spec.dtype.itemsize  # bytes
        self.spans = list(entry.spans(self._box))
        self.block_size = self.spans[0].blob.block_size
        self.blocks = {
            (blob.path, index)
            for blob, start, stop in self.spans
            for index in range(start // self.block_size, -(-stop // self.block_size))
        }
        self.always_stays = len(shape) == 1
        self.is_resident = False
        self.stays_on_disk = True  # false where the cache needs its blocks' room for others
        self.kept: np.ndarray | None = None
        self.pages: FilePages | None = None

    def read(self, access: Access | None = None) -> np.ndarray:
        if (array := self.kept) is not None:
            return array
        access = access or (COPY if self.is_resident and not self.stays_on_disk else SHARED)
        array = read_only(self.entry.read(self._box, access))
        array = array[0] if self._is_of_stack else array
        if self.stays_on_disk and (pages := FilePages.behind(array)):
            self.pages, self.kept = pages, array
        elif self.is_resident:
            self.kept = array
        return array

    def bring_pages(self) -> None:
        if pages := self.pages:
            pages.bring()

    def release(self) -> None:
        """Give its memory back, unless it is resident. Whoever is reading it can go on."""
        if self.is_resident:
            return
        if pages := self.pages:
            pages.drop()
        else:
            self.kept = None

    def unmap(self) -> None:
        self.pages = self.kept = None

    def lend(self, array: np.ndarray) -> np.ndarray:
        """The piece's array, released once the result and every view of it are gone."""
        if self.is_resident:
            return array
        return np.asarray(_Loan(array, self.release)).view(array.dtype)


class _Loan:
    """NumPy's views skip the arrays between them and their memory's owner, but not this."""

    def __init__(self, array: np.ndarray, on_return: Callable[[], None]) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array, self._on_return = array, on_return

    def __del__(self) -> None:
        self._on_return()
