"""Has pieces fetched and mapped ahead of the computation, whose order is known."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ....cache._base import ForkSafeLock, Task, Workers, start_afresh_after_forks
from ....cache._blocks import ReadAhead
from ....tensor_io.checkpoints._layout import Span
from ._cold_spell import ColdSpell
from ._pieces import Piece

_workers = Workers(4)


class Stream:
    """Follows a cycle of pieces. A reader that leaves the cycle is served too, but has to wait.

    Past the piece in use, `fetch_bytes` are on their way to the cache, and `map_bytes` to memory.
    """

    def __init__(self, cycle: Sequence[Piece], *, map_bytes: int, fetch_bytes: int) -> None:
        self._map_bytes, self._fetch_bytes = map_bytes, fetch_bytes
        self._cycle, self._position = list(cycle), -1
        self._cold = ColdSpell(turns=len(cycle))
        self._lock = ForkSafeLock()  # guards all that changes
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._mapping: dict[Piece, Task[np.ndarray]] = {}
        self._plan_fetches()

    def follow(self, cycle: Sequence[Piece]) -> None:
        """Expect this order, from its start."""
        with self._lock:
            self._cycle, self._position = list(cycle), -1
            self._cold.turns = len(cycle)
            self._plan_fetches()

    def start(self) -> None:
        with self._lock:
            self._fetch_ahead()

    def take(self, piece: Piece) -> np.ndarray:
        if piece.is_resident and (array := piece.kept) is not None:
            return array
        with self._lock:
            arriving = self._mapping.pop(piece, None)
            if not piece.always_stays:  # such a piece is used out of turn
                self._move_to(piece)
        # A failure in the background is met again here, or was a passing one.
        has_come = arriving and not arriving.cancel() and not arriving.exception()
        return piece.lend(arriving.result() if arriving and has_come else piece.read())

    def _move_to(self, piece: Piece) -> None:
        count = len(self._cycle)
        moves = (
            n for n in range(1, count + 1) if self._cycle[(self._position + n) % count] is piece
        )
        if move := next(moves, 0):
            self._position, self._step = (self._position + move) % count, self._step + move
        self._cold.take_turn()
        self._fetch_ahead(piece)
        room, upcoming = self._map_bytes, []
        for each in self._upcoming(piece):
            if (room := room - each.size) < 0:
                break
            if each.kept is None or self._cold:
                upcoming.append(each)
        self._map_only(upcoming)

    def _upcoming(self, current: Piece | None) -> Iterator[Piece]:
        """The next pieces that are not in memory, each once."""
        seen = {current}
        for at in range(self._position + 1, self._position + 1 + len(self._cycle)):
            piece = self._cycle[at % len(self._cycle)]
            if piece not in seen and not (piece.is_resident and piece.kept is not None):
                seen.add(piece)
                yield piece

    def _plan_fetches(self) -> None:
        """Step 0 is the piece after the one in use."""
        cycle, limit, first = self._cycle, self._fetch_bytes, self._position + 1
        pieces = itertools.cycle(cycle[first:] + cycle[:first])
        steps = map(partial(_spans_to_fetch, limit=limit), pieces)
        self._ahead, self._step = ReadAhead(steps, limit, max_steps=len(cycle)), -1

    def _fetch_ahead(self, current: Piece | None = None) -> None:
        if self._fetch_bytes:
            in_window = current and _spans_to_fetch(current, limit=self._fetch_bytes)
            own_bytes = len(current.blocks) * current.block_size if current and in_window else 0
            self._ahead.window_bytes = self._fetch_bytes + own_bytes
            self._ahead.reach(self._step)

    def _map_only(self, pieces: Sequence[Piece]) -> None:
        for piece in self._mapping.keys() - pieces:  # the reader went elsewhere
            if not (future := self._mapping.pop(piece)).cancel():
                future.add_done_callback(lambda _, piece=piece: piece.release())
        for piece in pieces:
            if piece not in self._mapping and not piece.always_stays:
                self._mapping[piece] = _workers.submit(lambda piece=piece: self._prepare(piece))

    def _prepare(self, piece: Piece) -> np.ndarray:
        array = piece.read()
        if self._cold:
            piece.bring_pages()
        return array


def _spans_to_fetch(piece: Piece, *, limit: int) -> Sequence[Span]:
    return piece.spans if piece.kept is None and piece.size <= limit else ()
