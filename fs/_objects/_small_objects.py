"""Fetches small objects with one request each, from one thread, and books them together.

The request is for the first block of whatever version is current, and its reply names the version.
There is one attempt. Whatever is out of the ordinary is left to the usual path, which asks about
the object first, and knows about retries, redirects and refusals.
"""

import resource
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from ...cache._base import Task, Turn, Workers, start_afresh_after_forks
from ...cache._blocks import Arrival, Intake, Ticket, TieredCache
from ...cache._records import Answer, Record
from .._stores import ObjectInfo
from .._stores.transport import Get, Multiplexer, WholeReply, missing_error, note_answer
from ._catalog import Catalog
from ._recall import ABSENT
from ._remote_blob import RemoteBlob
from ._remote_source import RemoteSource

_BATCH, _MAX_UNBOOKED_BYTES = 128, 2**25
_POLL_SECONDS, _TICKET_POLL_SECONDS, _TICKET_SECONDS = 0.1, 0.01, 2.0
# A store that keeps failing here is left to the usual path, for a second for each failure in a row.
_MAX_STRIKES, _MAX_REST_SECONDS = 3, 60.0
_FILES_AN_ERRAND = 8  # its connection and its draft, within a quarter of the limit

Gathered = bytes | RemoteBlob | OSError


class Errand(Task[Gathered | None]):
    """Ends with the object's bytes, a blob if it has more blocks, its absence, or None."""

    def __init__(
        self, catalog: Catalog, path: str, known: Record | None, blob: RemoteBlob | None = None
    ) -> None:
        """`blob` is given if `known` is fresh."""
        super().__init__()
        self.catalog, self.path, self.known, self.blob = catalog, path, known, blob
        topic = catalog.recall.topic("stat", path)
        self.subject, self.store, self.ticket = topic.subject, topic.host, Ticket()
        self.has_arrived = False
        self.asked_at = self.refused_at = 0.0


class SmallObjects:
    _shared: ClassVar["weakref.WeakKeyDictionary[TieredCache, SmallObjects]"] = (
        weakref.WeakKeyDictionary()
    )

    @classmethod
    def of(cls, catalog: Catalog) -> "SmallObjects":
        cache, concurrency = catalog.cache, catalog.config.concurrency
        return cls._shared.get(cache) or cls._shared.setdefault(cache, cls(cache, concurrency))

    def __init__(self, cache: TieredCache, concurrency: int) -> None:
        self._intake, self._stats, self._concurrency = Intake(cache.tiers), cache.stats, concurrency
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_under_way = max(1, min(concurrency + _BATCH * 2, files // _FILES_AN_ERRAND))
        self._requester, self._booker = Workers(1), Workers(1)
        self._strikes, self._resting_until = Counter[str](), dict[str, float]()
        self.tried_stores = set[str]()  # that have named a version
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._queue: deque[Errand] = deque()
        self._under_way: dict[str, Errand] = {}  # by subject, from its ticket until it is booked
        self._arrived: deque[tuple[Errand, WholeReply]] = deque()
        self._multiplexer: Multiplexer[Errand] | None = None
        self._is_waiting = False
        self._received_bytes = self._booked_bytes = 0  # each is changed by one thread
        # These belong to the requester.
        self._held_up: list[Errand] = []  # someone else is fetching them
        self._turns: list[Turn] = []  # one for each request, and perhaps one that is not yet due

    def suits(self, store: str) -> bool:
        return store not in self._resting_until or time.monotonic() > self._resting_until[store]

    def send(self, errands: Sequence[Errand]) -> None:
        self._queue += errands
        self._requester.run(self._serve)
        self._wake()

    def _wake(self, _: object = None) -> None:
        if self._is_waiting and self._multiplexer is not None:
            self._multiplexer.wake()

    # The requester's thread.

    def _serve(self) -> None:
        try:
            if self._queue:
                self._run()
        except BaseException as error:
            started = [it for it in [*self._under_way.values()] if not it.has_arrived]
            queued = [self._queue.popleft() for _ in range(len(self._queue))]
            self._fail([*started, *self._held_up, *queued], error)
            self._multiplexer, self._held_up = None, []
        finally:
            while self._turns:
                self._turns.pop().leave()

    def _run(self) -> None:
        if self._multiplexer is None:
            self._multiplexer = Multiplexer(min(self._concurrency, self._max_under_way))
        requests, retry_at = self._multiplexer, 0.0
        while self._queue or requests or self._held_up:
            if self._held_up and time.monotonic() >= retry_at:
                self._queue.extendleft(reversed(self._held_up))
                self._held_up, retry_at = [], time.monotonic() + _TICKET_POLL_SECONDS
            while self._can_start(len(requests)):
                self._start(self._queue.popleft(), requests)
            for errand, reply in (ended := requests.collect()):
                if reply:
                    self._received_bytes += len(reply.body)
                    errand.has_arrived = True
                    self._arrived.append((errand, reply))
                else:
                    self._pass_on(errand, is_strike=True)
            if ended:
                self._booker.run(self._book)
                while len(self._turns) > len(requests) and self._turns[0].is_wanted:
                    self._turns.pop(0).leave()
                continue
            self._is_waiting = True
            if (requests or self._held_up or self._queue) and not self._can_start(len(requests)):
                requests.wait(_TICKET_POLL_SECONDS if self._held_up else _POLL_SECONDS)
            self._is_waiting = False

    def _can_start(self, running: int) -> bool:
        if not self._queue or running >= self._concurrency:
            return False
        if max(len(self._under_way), len(self._held_up)) >= self._max_under_way:
            return False
        if self._received_bytes - self._booked_bytes > _MAX_UNBOOKED_BYTES:
            return False
        if len(self._turns) <= running:
            self._turns.append(turn := Turn(self._concurrency))
            turn.admitted.add_done_callback(self._wake)
        if not running:
            self._turns[0].wait()
        return self._turns[running].admitted.done()

    def _start(self, errand: Errand, requests: Multiplexer[Errand]) -> None:
        blob = errand.blob
        if errand.done() or not self.suits(errand.store):
            errand.set_result(None)
            return
        subject, ticket = errand.subject, None
        if subject not in self._under_way:
            intake = self._intake
            ticket = (
                intake.ticket_for_block(blob.source) if blob else intake.ticket_for_object(subject)
            )
        if not ticket:
            errand.refused_at = errand.refused_at or time.monotonic()
            if time.monotonic() - errand.refused_at > _TICKET_SECONDS:
                errand.set_result(None)
            else:
                self._held_up.append(errand)
            return
        errand.ticket, self._under_way[subject] = ticket, errand
        try:
            if not _was_brought(errand) and (get := _describe(errand)):
                errand.asked_at = time.time()
                requests.start(errand, get)
                return
        except OSError:
            self._pass_on(errand, is_strike=True)
        else:
            self._pass_on(errand, is_strike=False)

    # The booker's thread.

    def _book(self) -> None:
        """Whatever came while the last batch was being written goes in the next."""
        if not (count := min(len(self._arrived), _BATCH)):
            return
        arrived = [self._arrived.popleft() for _ in range(count)]
        try:
            self._store(arrived)
        except BaseException as error:
            self._fail([errand for errand, _ in arrived], error)
        self._booked_bytes += sum(len(reply.body) for _, reply in arrived)
        if self._arrived:
            self._booker.run(self._book)
        self._wake()

    def _store(self, arrived: Sequence[tuple[Errand, WholeReply]]) -> None:
        blocks, outcomes = list[Arrival](), list[tuple[Errand, Gathered]]()
        answers: dict[Catalog, list[tuple[str, Record | None, Answer]]] = {}
        for errand, reply in arrived:
            catalog, path, blob = errand.catalog, errand.path, errand.blob
            if reply.status == 404 and not blob:
                answer = Answer(None, ABSENT, asked_at=errand.asked_at)
                outcomes.append((errand, missing_error(catalog.backend.describe(path))))
            elif entry := _entry_in(errand, reply):
                answer = Answer(entry, entry.token, asked_at=errand.asked_at)
                blob = blob if blob and blob.entry.token == entry.token else None
                source = blob.source if blob else RemoteSource(catalog, path, entry, None)
                is_whole = len(reply.body) == entry.size
                blocks.append(Arrival(source, reply.body, errand.ticket, is_whole))
                outcome = reply.body if is_whole else RemoteBlob(catalog, path, entry, None)
                outcomes.append((errand, outcome))
            else:
                self._pass_on(errand, is_strike=reply.status != 416)  # which an empty object gives
                continue
            self._strikes.pop(errand.store, None)
            self.tried_stores.add(errand.store)
            note_answer(errand.store)
            catalog.backend.hedger.note_answer(reply.seconds)
            if not blob:
                answers.setdefault(catalog, []).append((path, errand.known, answer))
        # Blocks first, since a record tells those who wait that its object is here.
        self._intake.store(blocks)
        for catalog, its_answers in answers.items():
            catalog.accept(its_answers)
        for errand, outcome in outcomes:
            self._finish(errand, outcome)

    # Either thread.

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

    def _fail(self, errands: Sequence[Errand], error: BaseException) -> None:
        """The usual path may do better than an OSError. Anything else is a bug, and is raised."""
        for errand in errands:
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


def _describe(errand: Errand) -> Get | None:
    backend, size = errand.catalog.backend, errand.catalog.config_for(errand.path).block_size
    if not (request := backend.get_request(errand.path, None, 0, size)):
        return None
    url, headers = request.url, request.headers
    if request.follow:
        url, headers = request.transport.as_a_browser(url, headers, request.name)
    limit = max(size, 2**16)  # an error's text must fit too
    return Get(request.transport, url, headers, request.name, limit, backend.hedger)


def _entry_in(errand: Errand, reply: WholeReply) -> ObjectInfo | None:
    """None unless the reply is exactly the first block of a version that it names."""
    if reply.status not in (200, 206):
        return None
    catalog, headers = errand.catalog, reply.headers
    catalog.cache.stats.bytes_fetched += len(reply.body)
    entry = catalog.backend.info_from(errand.path, reply.status, headers)
    if not (entry and entry.is_file and entry.version and entry.size):
        return None
    length = min(entry.size, catalog.config_for(errand.path).block_size)
    is_start = reply.status == 200 or headers.get("Content-Range", "")[6:8] == "0-"
    is_plain = headers.get("Content-Encoding", "identity") == "identity"
    return entry if is_start and is_plain and len(reply.body) == length else None
