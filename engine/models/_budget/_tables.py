"""The embedding and the head, which are often a model's largest tensors, never held whole."""

from collections.abc import Mapping

import numpy as np

from ....tensor_io.checkpoints._layout import SHARED
from ....tensor_io.checkpoints._loading import read_indexed
from ..._core import FLOAT32, Op, Tensor, Weight, apply, no_gradient, tensor
from ..._ops import embedding
from .._files._weights import StoredWeight
from ._pieces import Piece

_MAX_PARTS = 64


def split_rows(stored: StoredWeight, part_bytes: int) -> list[Piece]:
    """Even runs of rows, of at most `part_bytes` unless that would make very many."""
    spec = stored.entry.spec
    rows = spec.shape[0]
    count = min(-(-rows // max(part_bytes // (spec.nbytes // rows), 1)), _MAX_PARTS)
    step = -(-rows // count)
    return [Piece(stored.entry, range(at, min(at + step, rows))) for at in range(0, rows, step)]


class Table:
    """`parts` are its runs of rows, if it serves as the head. Look-ups read single rows."""

    def __init__(
        self, stored: StoredWeight, parts: Mapping[Piece, Weight], *, width: int, fetch_bytes: int
    ) -> None:
        self._stored, self.parts, self.width = stored, parts, width
        self._parts, self._window_bytes = list(parts), fetch_bytes
        if (whole := Piece(stored.entry)).size > fetch_bytes:  # each row may bring a whole block
            self._window_bytes = fetch_bytes // whole.block_size * (whole.size // len(whole.rows))

    def look_up(self, ids: Tensor) -> Tensor:
        return apply(_TABLE_ROWS, ids, table=self)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        rows, places = np.unique(ids, return_inverse=True)
        entry = self._stored.entry
        found = np.empty((len(rows), *entry.spec.shape[1:]), entry.spec.dtype)
        missing = np.ones(len(rows), bool)
        for number in {row // len(self._parts[0].rows) for row in rows.tolist() if self._parts}:
            part = self._parts[number]
            if part.is_resident and (array := part.kept) is not None:
                inside = slice(*np.searchsorted(rows, [part.rows.start, part.rows.stop]))
                found[inside], missing[inside] = array[rows[inside] - part.rows.start], False
        if missing.any():
            wanted = rows[missing]
            found[missing] = read_indexed(entry, wanted, SHARED, window_bytes=self._window_bytes)
        small = self._stored.weight(lambda: found, name=self._stored.key, rows=len(rows))
        return embedding(small, tensor(places.reshape(ids.shape))).numpy()


# Not registered, since a graph that holds it could not be saved.
_TABLE_ROWS = Op(
    "table_rows",
    lambda ids, table: table.read_rows(ids),
    shape=lambda ids, table: (*ids, table.width),
    dtype=lambda ids, table: FLOAT32,
    gradient=no_gradient,
)
