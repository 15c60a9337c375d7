"""Keeps the cache folder within `disk_bytes`: reservations before writes, and recency."""

import os
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from .._base import (
    ForkSafeLock,
    Workers,
    call_at_exit,
    first_done,
    shielded,
    start_afresh_after_forks,
    start_thread,
)
from .._counting import CacheStats
from ._cap import room_for_entries
from ._eviction import Loop, admit
from ._folder import Folder
from ._ledger import Row, TornLedgerError
from ._recency import Recency
from ._tally import Tally

_TOUCH_DELAY_SECONDS = 1.0
_EXIT_SECONDS = 1.5
_RECLAIM_INTERVAL_SECONDS = 5.0
_MANY_IN_USE = 500  # passing over this many entries takes some 20 ms
_BOOKKEEPING = ("ledger.sqlite", "locks")


@dataclass
class _Request:
    rows: Sequence[Row]
    granted: int | None = None
    error: OSError | None = None


class Space:
    """Reserves room for entries before they are written, and evicts others to make it."""

    def __init__(self, folder: Folder, limit: int, stats: CacheStats) -> None:
        self._folder, self._limit, self._stats = folder, limit, stats
        self.tally = Tally(folder, stats)
        self._loop: Loop | None = None
        self._loop_keys: set[str] = set()
        self._next_search = self._next_reclaim = 0.0
        self._turn = ForkSafeLock()
        start_afresh_after_forks(self)
        _spaces[id(self)] = self
        call_at_exit(_leave_all)

    def start_afresh(self) -> None:
        self._requests: deque[_Request] = deque()
        self._recency, self._flush_due = Recency(), 0.0

    def note_loop(self, key: str, *, window_bytes: int, began: float) -> None:
        """The blocks of the object with this key are part of the loop under way."""
        keys = self._loop_keys
        keys.add(key)
        self._loop = Loop(window_bytes, began, lambda row: row.name.split("-")[1] in keys)

    def reserve(self, rows: Sequence[Row]) -> int:
        """How many of the rows, from the first on, now have room. The caller holds their claims."""
        if self._turn.is_mine():  # a finalizer has interrupted this thread's own request
            return 0
        request = _Request(rows)
        self._requests.append(request)
        with self._turn:  # whoever gets the turn settles everyone's requests in one transaction
            if request.granted is None:
                self._settle([self._requests.popleft() for _ in range(len(self._requests))])
        if self._recency.has_leases:
            self._schedule_flush()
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
            self._recency.write(book)
            if monotonic() >= self._next_reclaim:
                self._folder.reclaim_drafts(book)
                self._next_reclaim = monotonic() + _RECLAIM_INTERVAL_SECONDS
            used = book.totals().bytes
            limit = room_for_entries(self._folder, self._limit, used=used)
            started = monotonic()
            admission = admit(
                book,
                [self._recency.with_leases(request.rows) for request in requests],
                limit=limit,
                loop=self._loop,
                remove=self._remove if started >= self._next_search else None,
                now=time.time(),
            )
            self._stats.evictions += admission.evictions
            if admission.passed_in_vain > _MANY_IN_USE:
                # A large cache is all pinned. Searching it for every block would be quadratic.
                self._next_search = (now := monotonic()) + 10 * (now - started)
        for request, count in zip(requests, admission.counts, strict=True):
            request.granted = count

    def _remove(self, row: Row) -> bool:
        return self._folder.remove(row.name)

    def touch(self, name: str, passing: bool = False) -> None:
        """Renew an entry's recency. Uses reach the ledger in batches, so that a hit stays cheap."""
        self._recency.uses[name] = (now := monotonic(), passing)
        if now >= self._flush_due:
            self._schedule_flush()

    def _schedule_flush(self) -> None:
        if (now := monotonic()) >= self._flush_due:
            call_at_exit(_leave_all)
            start_thread(self._flush_later)
            self._flush_due = now + _TOUCH_DELAY_SECONDS  # last, in case of Ctrl-C

    def _flush_later(self) -> None:
        time.sleep(_TOUCH_DELAY_SECONDS)
        self.flush()
        if self._recency.has_leases:
            self._schedule_flush()

    @shielded
    def flush(self, *, is_last: bool = False) -> None:
        """With `is_last`, this process also gives up its leases and the room for its fetches."""
        # This runs unbidden, so it must make no file in a folder that someone is deleting.
        if not all(os.path.exists(f"{self._folder.root}/{name}") for name in _BOOKKEEPING):
            self._recency.forget()
            return
        if self._recency.has_news or (
            is_last and (self._recency.has_leases or self._folder.claims)
        ):
            try:
                with self._folder.ledger.transaction() as book:
                    self._recency.write(book, is_last=is_last)
                    if is_last:
                        self._folder.give_up_drafts(book)
            except OSError:
                self._recency.forget()
        if self.tally.exists():
            self.tally.publish()

    @shielded
    def used_bytes(self) -> int:
        if os.path.isdir(self._folder.root):
            for _ in range(2):  # the first try may find the ledger torn
                with suppress(OSError), self._folder.accounts() as book:
                    return book.totals().bytes
        return 0


_spaces: "weakref.WeakValueDictionary[int, Space]" = weakref.WeakValueDictionary()


def flush_all(*, is_last: bool = False) -> None:
    for space in [ref() for ref in _spaces.valuerefs()]:
        if space:
            space.flush(is_last=is_last)


def _leave_all() -> None:
    """On a thread, so that another process that is frozen in the ledger cannot hold up exit."""
    with suppress(KeyboardInterrupt):
        first_done([Workers(1).submit(partial(flush_all, is_last=True))], _EXIT_SECONDS)
