"""Tensors that were saved in pieces."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._validation import DamageError
from ._access import SHARED, Access, Span
from ._entries import Box, TensorEntry, box_shape, checked_sizes, whole
from ._values import TensorSpec

MAX_SPLIT_AXES = 6


class TensorPiece(NamedTuple):
    corner: tuple[int, ...]  # the index of its first element in the whole tensor
    entry: TensorEntry


class Joined(TensorEntry):
    def __init__(self, spec: TensorSpec, pieces: Sequence[TensorPiece], *, name: str) -> None:
        self.spec = spec
        self._pieces = [piece for piece in pieces if piece.entry.spec.size]
        for corner, entry in self._pieces:
            checked_sizes(corner, what=repr(name))
            ranks = {len(corner), len(entry.spec.shape), len(spec.shape)}
            if entry.spec.dtype != spec.dtype or len(ranks) > 1:
                raise DamageError(f"the pieces of {name!r} differ in dtype or number of axes")
        if not self._is_tiled():
            raise DamageError(f"the pieces of {name!r} leave a gap or overlap")

    def spans(self, box: Box) -> Iterator[Span]:
        for entry, part, _ in self._overlaps(box):
            yield from entry.spans(part)

    def read(self, box: Box, access: Access) -> np.ndarray:
        overlaps = list(self._overlaps(box))
        if len(overlaps) == 1:
            entry, part, _ = overlaps[0]
            return entry.read(part, access)
        result = np.empty(box_shape(box), self.spec.dtype)
        for entry, part, place in overlaps:
            result[place] = entry.read(part, SHARED)
        return result

    def _overlaps(self, box: Box) -> Iterator[tuple[TensorEntry, Box, tuple[slice, ...]]]:
        """Each piece that the box meets, the box within the piece, and its place in the result."""
        for corner, entry in self._pieces:
            part, place = [], []
            for indices, start, size in zip(box, corner, entry.spec.shape, strict=True):
                place.append(slice(bisect_left(indices, start), bisect_left(indices, start + size)))
                inside = indices[place[-1]]
                part.append(range(inside.start - start, inside.stop - start, inside.step))
            if all(part):
                yield entry, tuple(part), tuple(place)

    def _is_tiled(self) -> bool:
        """Whether each element is in exactly one piece, in time linear in the number of pieces.

        A box is the signed sum of the orthants at its corners, so boxes tile another exactly when
        their signed corners cancel against its own.
        """
        if not self.spec.size:
            return not self._pieces
        full = whole(self.spec.shape)
        boxes = [
            [range(start, start + n) for start, n in zip(corner, entry.spec.shape, strict=True)]
            for corner, entry in self._pieces
        ]
        axes = [axis for axis in range(len(full)) if any(box[axis] != full[axis] for box in boxes)]
        if len(axes) > MAX_SPLIT_AXES:
            raise DamageError(f"a tensor is split along more than {MAX_SPLIT_AXES} axes")
        corners: Counter[tuple[int, ...]] = Counter()
        for weight, box in [(-1, full), *((1, box) for box in boxes)]:
            for ends in itertools.product((0, 1), repeat=len(axes)):
                pairs = zip(axes, ends, strict=True)
                corner = tuple(box[axis].stop if end else box[axis].start for axis, end in pairs)
                corners[corner] += weight * (-1) ** sum(ends)
        return not any(corners.values())
