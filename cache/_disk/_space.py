"""Keeps the cache folder within `disk_bytes`: reservations before writes, and recency."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from .._base import call_at_exit, start_afresh_after_forks
from .._counting import CacheStats
from ._cap import room_for_entries
from ._eviction import Loop, admit
from ._folder import Folder
from ._ledger import Row, TornLedgerError, Transaction
from ._tally import Tally

_TOUCH_DELAY_SECONDS = 1.0
_RECLAIM_INTERVAL_SECONDS = 5.0
_BOOKKEEPING = ("ledger.sqlite", "locks")


@dataclass
class _Request:
    rows: Sequence[Row]
    granted: int | None = None
    error: OSError | None = None


class Space:
    def __init__(self, folder: Folder, limit: int, stats: CacheStats) -> None:
        self._folder, self._limit, self._stats = folder, limit, stats
        self.tally = Tally(folder, stats)
        self._loop: Loop | None = None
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

    def note_loop(self, key: str, *, window_bytes: int, began: float) -> None:
        """The blocks of the object with this key are part of the loop under way."""
        keys = self._loop_keys
        keys.add(key)
        self._loop = Loop(window_bytes, began, lambda row: row.name.split("-")[1] in keys)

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
            limit = room_for_entries(self._folder, self._limit, used=used)
            started = time.monotonic()
            admission = admit(
                book,
                [request.rows for request in requests],
                limit=limit,
                loop=self._loop,
                remove=self._remove if started >= self._next_search else None,
                now=time.time(),
            )
            self._stats.evictions += admission.evictions
            if admission.searched_in_vain and (took := time.monotonic() - started) > 0.02:
                # A large cache is all pinned. Searching it for every block would be quadratic.
                self._next_search = time.monotonic() + 10 * took
        for request, count in zip(requests, admission.counts, strict=True):
            request.granted = count

    def _remove(self, row: Row) -> bool:
        return self._folder.remove(row.name)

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
        # This runs unbidden, so it must make no file in a folder that someone is deleting.
        is_whole = all(os.path.exists(f"{self._folder.root}/{name}") for name in _BOOKKEEPING)
        if self._uses and is_whole:
            with suppress(OSError), self._folder.ledger.transaction() as book:
                self._write_uses(book)
        self._uses = {}
        if is_whole and self.tally.exists():
            self.tally.publish()

    def _write_uses(self, book: Transaction) -> None:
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
