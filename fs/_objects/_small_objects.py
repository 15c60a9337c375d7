"""Fetches small objects with one request each, and books them together.

The request is for the first block of whatever version is current, and its reply names the version.
There is one attempt. Whatever is out of the ordinary is left to the usual path, which asks about
the object first, and knows about retries, redirects and refusals.

One thread, here, does all that touches the cache folder: it takes each errand's ticket, passes the
errand to the requester's thread, and books what comes back.
"""

import resource
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import ClassVar

from ...cache._base import Workers, start_afresh_after_forks
from ...cache._blocks import Intake, TieredCache
from .._stores.transport import note_answer
from ._booking import book
from ._catalog import Catalog
from ._errand import Attempt, Errand, Gathered
from ._requester import Requester

_BATCH = 128
_TICKET_POLL_SECONDS, _TICKET_SECONDS = 0.01, 2.0
# A store that keeps failing here is left to the usual path, for a second for each failure in a row.
_MAX_STRIKES, _MAX_REST_SECONDS = 3, 60.0
_FILES_AN_ERRAND = 8  # its connection and its draft, within a quarter of the limit
_ROUNDS_AHEAD = 5  # of requests that have their tickets, which others may be waiting for


class SmallObjects:
    _shared: ClassVar["weakref.WeakKeyDictionary[TieredCache, SmallObjects]"] = (
        weakref.WeakKeyDictionary()
    )

    @classmethod
    def of(cls, catalog: Catalog) -> "SmallObjects":
        cache, concurrency = catalog.cache, catalog.config.concurrency
        return cls._shared.get(cache) or cls._shared.setdefault(cache, cls(cache, concurrency))

    def __init__(self, cache: TieredCache, concurrency: int) -> None:
        self._intake, self._stats = Intake(cache.tiers), cache.stats
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_under_way = max(1, min(concurrency + _BATCH * 2, files // _FILES_AN_ERRAND))
        self._concurrency = min(concurrency, self._max_under_way)
        self._thread = Workers(1)
        self._strikes, self._resting_until = Counter[str](), dict[str, float]()
        self.tried_stores = set[str]()  # that have named a version
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._queue: deque[Errand] = deque()
        self._attempts: SimpleQueue[list[Attempt]] = SimpleQueue()
        self._requester = Requester(self._concurrency, suits=self.suits, hand_back=self._take_back)
        # These belong to this object's thread.
        self._under_way: dict[str, Errand] = {}  # by subject, from its ticket until it is booked
        self._held_up: list[Errand] = []  # someone else is fetching them

    def suits(self, store: str) -> bool:
        return store not in self._resting_until or time.monotonic() > self._resting_until[store]

    def send(self, errands: Sequence[Errand]) -> None:
        self._queue += errands
        self._thread.run(self._serve)

    def _take_back(self, attempts: list[Attempt]) -> None:
        self._attempts.put(attempts)
        self._thread.run(self._serve)

    def _serve(self) -> None:
        """Whatever came while the last batch was being written goes in the next."""
        retry_at = 0.0
        while True:
            if self._held_up and time.monotonic() >= retry_at:
                self._queue.extendleft(reversed(self._held_up))
                self._held_up, retry_at = [], time.monotonic() + _TICKET_POLL_SECONDS
            self._admit()
            attempts: list[Attempt] = []
            with suppress(Empty):
                attempts += self._attempts.get(bool(self._held_up), _TICKET_POLL_SECONDS)
                while len(attempts) < _BATCH:
                    attempts += self._attempts.get_nowait()
            if attempts:
                self._conclude(attempts)
            elif not self._held_up:
                return

    def _admit(self) -> None:
        """Pass errands to the requester, a round at a time so that it need not wait for all."""
        ready: list[Errand] = []
        room = _ROUNDS_AHEAD * self._concurrency - self._requester.queued
        while self._queue and room > 0:
            if max(len(self._under_way), len(self._held_up)) >= self._max_under_way:
                break
            errand = self._queue.popleft()
            try:
                if self._take_ticket(errand):
                    ready.append(errand)
                    room -= 1
            except BaseException as error:
                self._fail(errand, error)
            if len(ready) == self._concurrency:
                self._requester.send(ready)
                ready = []
        if ready:
            self._requester.send(ready)

    def _take_ticket(self, errand: Errand) -> bool:
        """False if the errand has ended, or has to wait for another's."""
        blob, subject, intake, ticket = errand.blob, errand.subject, self._intake, None
        if errand.done() or not self.suits(errand.store):
            errand.set_result(None)
            return False
        if subject not in self._under_way:
            ticket = (
                intake.ticket_for_block(blob.source) if blob else intake.ticket_for_object(subject)
            )
        if not ticket:
            errand.refused_at = errand.refused_at or time.monotonic()
            if time.monotonic() - errand.refused_at > _TICKET_SECONDS:
                errand.set_result(None)
            else:
                self._held_up.append(errand)
            return False
        errand.ticket, self._under_way[subject] = ticket, errand
        if _was_brought(errand):
            self._finish(errand, None)
            return False
        return True

    def _conclude(self, attempts: list[Attempt]) -> None:
        arrived = [(errand, reply) for errand, reply, _, _ in attempts if reply]
        for errand, reply, has_failed, bug in attempts:
            if bug:
                self._fail(errand, bug)
            elif not reply:
                self._pass_on(errand, is_strike=has_failed)
        try:
            outcomes = book(self._intake, arrived)
        except BaseException as error:
            for errand, _ in arrived:
                self._fail(errand, error)
            return
        finally:
            self._requester.note_booked(sum(len(reply.body) for _, reply in arrived))
        for (errand, reply), outcome in zip(arrived, outcomes, strict=True):
            if outcome is None:
                self._pass_on(errand, is_strike=reply.status != 416)  # which an empty object gives
                continue
            self._strikes.pop(errand.store, None)
            self.tried_stores.add(errand.store)
            note_answer(errand.store)
            errand.catalog.backend.hedger.note_answer(reply.seconds)
            self._finish(errand, outcome)

    def _pass_on(self, errand: Errand, *, is_strike: bool) -> None:
        self._strikes[errand.store] += is_strike
        self._stats.retries += is_strike
        if is_strike and (rest := self._strikes[errand.store] - _MAX_STRIKES + 1) > 0:
            self._resting_until[errand.store] = time.monotonic() + min(rest, _MAX_REST_SECONDS)
        self._finish(errand, None)

    def _finish(self, errand: Errand, outcome: Gathered | None) -> None:
        self._release(errand)
        errand.set_result(outcome)

    def _release(self, errand: Errand) -> None:
        if self._under_way.get(errand.subject) is errand:
            with suppress(OSError):
                errand.ticket.release()
            del self._under_way[errand.subject]

    def _fail(self, errand: Errand, error: BaseException) -> None:
        """The usual path may do better than an OSError. Anything else is a bug, and is raised."""
        self._release(errand)
        if isinstance(error, OSError):
            errand.set_result(None)
        else:
            errand.set_exception(error)


def _was_brought(errand: Errand) -> bool:
    """By someone else, while the errand stood in the queue."""
    catalog = errand.catalog
    if errand.blob:
        return catalog.cache.tiers.has(errand.blob.source, 0)
    record = catalog.recall.own("stat", errand.path)
    return bool(record and catalog.is_fresh(errand.path, record))
