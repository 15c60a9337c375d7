"""Has pieces fetched and mapped ahead of the computation, whose order is known."""

import resource
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from ....cache._base import Task, Workers, start_afresh_after_forks
from ._pieces import Piece

# The cache evicts by recency, so blocks that wait are renewed this often in their wait. Otherwise
# they would go before the blocks that were read meanwhile.
RENEWALS = 4

_workers = Workers(4)


class Stream:
    """Follows a cycle of pieces. A reader that leaves the cycle is served too, but has to wait.

    Past the piece in use, `fetch_bytes` are on their way to the cache, and `map_bytes` to memory.
    """

    def __init__(self, cycle: Sequence[Piece], *, map_bytes: int, fetch_bytes: int) -> None:
        self._map_bytes, self._fetch_bytes = map_bytes, fetch_bytes
        self._cycle, self._position = list(cycle), -1
        self._faults = _faults_from_disk()
        self._cold_turns = 0
        self._turns_with_all_here = self._unrenewed_bytes = 0
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()  # guards all that changes
        self._mapping: dict[Piece, Task[np.ndarray]] = {}
        self._fetching: set[Piece] = set()

    def follow(self, cycle: Sequence[Piece]) -> None:
        """Expect this order, from its start."""
        with self._lock:
            self._cycle, self._position = list(cycle), -1

    def start(self) -> None:
        with self._lock:
            self._fetch_ahead()

    def take(self, piece: Piece) -> np.ndarray:
        if piece.is_resident and (array := piece.kept) is not None:
            return array
        with self._lock:
            arriving = self._mapping.pop(piece, None)
            if not piece.is_vector:  # a bias is used out of turn
                self._move_to(piece)
        # A failure in the background is met again here, or was a passing one.
        has_come = arriving and not arriving.cancel() and not arriving.exception()
        return piece.lend(arriving.result() if arriving and has_come else piece.read())

    def _move_to(self, piece: Piece) -> None:
        count = len(self._cycle)
        ahead = (at % count for at in range(self._position + 1, self._position + 1 + count))
        self._position = next((at for at in ahead if self._cycle[at] is piece), self._position)
        # Pages that the kernel still caches fault in fastest on the cores that compute. Once it
        # has had to read from disk, they are brought ahead, until a whole cycle has needed none.
        faults, self._faults = self._faults, _faults_from_disk()
        self._cold_turns = count if self._faults > faults else max(self._cold_turns - 1, 0)
        self._turns_with_all_here = 0 if piece.kept is None else self._turns_with_all_here + 1
        if self._turns_with_all_here <= count:
            self._fetch_ahead(piece)
        room, upcoming = self._map_bytes, []
        for each in self._upcoming(piece):
            if (room := room - each.size) < 0:
                break
            if each.kept is None or self._cold_turns:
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

    def _fetch_ahead(self, current: Piece | None = None) -> None:
        if not self._fetch_bytes:
            return
        wanted = [current] if current and current.kept is None else []
        blocks = {block for piece in wanted for block in piece.blocks}
        self._unrenewed_bytes += sum(piece.size for piece in wanted)
        if self._unrenewed_bytes > self._fetch_bytes // RENEWALS:
            self._unrenewed_bytes, self._fetching = 0, set()
        room = self._fetch_bytes
        for piece in (each for each in self._upcoming(current) if each.kept is None):
            if (room := room - len(piece.blocks - blocks) * piece.block_size) < 0:
                break
            blocks |= piece.blocks
            wanted.append(piece)
        for piece in wanted:
            if piece not in self._fetching and piece.size <= self._fetch_bytes:
                for span in piece.spans:
                    span.prefetch()
        self._fetching = set(wanted) - {current}

    def _map_only(self, pieces: Sequence[Piece]) -> None:
        for piece in self._mapping.keys() - pieces:  # the reader went elsewhere
            if not (future := self._mapping.pop(piece)).cancel():
                future.add_done_callback(lambda _, piece=piece: piece.release())
        for piece in pieces:
            if piece not in self._mapping and not piece.is_vector:
                self._mapping[piece] = _workers.submit(lambda piece=piece: self._prepare(piece))

    def _prepare(self, piece: Piece) -> np.ndarray:
        array = piece.read()
        if self._cold_turns:
            piece.bring_pages()
        return array


def _faults_from_disk() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
