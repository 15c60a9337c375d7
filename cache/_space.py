"""Keeps the cache folder within `disk_bytes`: reservations before writes, and recency."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ._counters import CacheStats
from ._eviction import is_saturated, make_room
from ._folder import FIXED_BYTES, Folder
from ._forks import call_at_exit, start_afresh_after_forks
from ._ledger import Book, Row, TornLedgerError
from ._source import Source
from ._tally import Tally

_SPARE_VOLUME_BYTES = 256 * 2**20  # or a twentieth of a small volume
_TOUCH_DELAY_SECONDS = 1.0
_RECLAIM_INTERVAL_SECONDS = 5.0


@dataclass
class _Request:
    rows: Sequence[Row]
    granted: int | None = None
    error: OSError | None = None


class Space:
    def __init__(self, folder: Folder, limit: int, stats: CacheStats) -> None:
        self._folder, self._limit, self._stats = folder, limit, stats
        self.tally = Tally(folder, stats)
        # Of the loop that this process last fetched for.
        self._window_bytes = self._loop_began = math.inf
        self._loop_keys: set[str] = set()
        self._next_search = self._next_reclaim = 0.0
        start_afresh_after_forks(self)
        _spaces.add(self)
        call_at_exit(flush_all)

    def start_afresh(self) -> None:
        self._turn = threading.Lock()
        self._requests: deque[_Request] = deque()
        self._uses: dict[str, tuple[float, bool, str]] = {}
        self._flush_scheduled = False

    def note_loop(self, source: Source) -> None:
        self._window_bytes, self._loop_began = source.window_bytes, source.loop_began
        self._loop_keys.add(source.key)

    def reserve(self, rows: Sequence[Row]) -> int:
        """How many of the rows, from the first on, now have room. The caller holds their claims."""
        request = _Request(rows)
        self._requests.append(request)
        with self._turn:  # whoever gets the turn settles everyone's requests in one transaction
            if request.granted is None:
                self._settle([self._requests.popleft() for _ in range(len(self._requests))])
        if request.error:
            raise request.error
        return request.granted or 0

    def _settle(self, requests: list[_Request]) -> None:
        try:
            try:
                self._admit(requests)
            except TornLedgerError:
                self._admit(requests)
        except OSError as error:
            for request in requests:
                request.granted, request.error = 0, error

    def _admit(self, requests: list[_Request]) -> None:
        with self._folder.accounts() as book:
            self._write_uses(book)
            if time.monotonic() >= self._next_reclaim:
                self._folder.reclaim_drafts(book)
                self._next_reclaim = time.monotonic() + _RECLAIM_INTERVAL_SECONDS
            used = book.totals().bytes
            limit = min(self._limit - FIXED_BYTES, used + self._volume_room())
            wanted = [row for request in requests for row in request.rows if row.bytes <= limit]
            free = limit - used
            if wanted and sum(row.bytes for row in wanted) > free:
                if self._would_displace_residents(book, wanted, free):
                    for request in requests:
                        request.rows = [self._as_passing(row) for row in request.rows]
                    wanted = [self._as_passing(row) for row in wanted]
                free = self._evict(book, wanted, limit, free)
            admitted: list[Row] = []
            counts = [0] * len(requests)
            for number, request in enumerate(requests):
                for row in request.rows:
                    if row.bytes > free:
                        break
                    free -= row.bytes
                    counts[number] += 1
                    admitted.append(row)
            book.put(admitted)
        for request, count in zip(requests, counts, strict=True):
            request.granted = count

    def _would_displace_residents(self, book: Book, wanted: list[Row], free: int) -> bool:
        """Whether room for these could only come from blocks that the current loop still needs."""
        beyond_window = max(0, book.totals().passing_bytes - self._passing_allowance(wanted))
        return (
            bool(self._loop_keys)
            and sum(row.bytes for row in wanted) > free + beyond_window
            and is_saturated(book, since=self._loop_began)
        )

    def _passing_allowance(self, wanted: list[Row]) -> float:
        return self._window_bytes - sum(row.bytes for row in wanted if row.passing)

    def _as_passing(self, row: Row) -> Row:
        return row._replace(passing=True) if row.name.split("-")[1] in self._loop_keys else row

    def _evict(self, book: Book, wanted: list[Row], limit: int, free: int) -> int:
        if (started := time.monotonic()) < self._next_search:
            return free
        wanted_bytes = min(limit, sum(row.bytes for row in wanted))
        free, evictions = make_room(
            book,
            limit=limit,
            wanted=wanted_bytes,
            passing_allowance=self._passing_allowance(wanted),
            remove=lambda row: self._folder.remove(row.name),
            now=time.time(),
        )
        self._stats.evictions += evictions
        if free < wanted_bytes and (took := time.monotonic() - started) > 0.02:
            # A large cache is all pinned. Searching it again for every block would be quadratic.
            self._next_search = time.monotonic() + 10 * took
        return free

    def _volume_room(self) -> int:
        volume = os.statvfs(self._folder.root)
        spare = min(_SPARE_VOLUME_BYTES, volume.f_blocks * volume.f_frsize // 20)
        return volume.f_bavail * volume.f_frsize - spare

    def touch(self, name: str, passing: bool = False) -> None:
        """Renew an entry's recency. Uses reach the ledger in batches, so that a hit stays cheap."""
        self._uses[name] = (time.time(), passing, name)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            call_at_exit(flush_all)
            timer = threading.Timer(_TOUCH_DELAY_SECONDS, self.flush)
            timer.daemon = True
            with suppress(RuntimeError):  # the interpreter is shutting down
                timer.start()

    def flush(self) -> None:
        self._flush_scheduled = False
        if self._uses and os.path.exists(self._folder.ledger.path):
            with suppress(OSError), self._folder.ledger.transaction() as book:
                self._write_uses(book)
        self._uses = {}
        self.tally.publish()

    def _write_uses(self, book: Book) -> None:
        uses, self._uses = self._uses, {}
        if uses:
            book.touch(list(uses.values()))

    def used_bytes(self) -> int:
        if os.path.isdir(self._folder.root):
            for _ in range(2):  # the first try may find the ledger torn
                with suppress(OSError), self._folder.accounts() as book:
                    return book.totals().bytes
        return 0


_spaces: "weakref.WeakSet[Space]" = weakref.WeakSet()


def flush_all() -> None:
    for space in list(_spaces):
        space.flush()
