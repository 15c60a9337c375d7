"""When a recorded answer may stand in for asking the store."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from .._base import (
    Task,
    Workers,
    boot_time,
    first_done,
    set_back_since,
    shielded,
    start_afresh_after_forks,
)
from .._counting import CacheStats, Waiting
from .._settings import CacheConfig
from ._records import Record, Records, Topic

_OUTAGE_SECONDS = 10.0  # how long `stale_on_error` goes without trying a store that was down
_PROBE_SECONDS = 1.0  # and how long it then waits for that store

_log = logging.getLogger("millpond.cache")


class OfflineError(OSError):
    """`offline` is set, and the cache does not hold what was asked for."""


class Answer(NamedTuple):
    value: Any
    version: str | None = None
    persist: bool = True  # False keeps it out of the cache folder
    asked_at: float | None = None  # if it comes from a question that was sent earlier


class _Outage(NamedTuple):
    until: float  # by time.monotonic
    probe: Task[Record] | None = None


class _Conversations:
    """What this process is asking, and who does not answer. Each `fsspec.open` has to know."""

    def __init__(self) -> None:
        self.outages: dict[str, _Outage] = {}  # by host
        self.probers = Workers(16)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self.asking: dict[tuple[Records, Topic], Task[None]] = {}
        self.outages = {host: _Outage(it.until) for host, it in self.outages.items()}


_conversations = _Conversations()


def is_fresh(confirmed: float, *, now: float, max_staleness: float) -> bool:
    """A time in the future means that the clock was set back, so the age is unknown."""
    if max_staleness == math.inf:
        return True
    return max_staleness > 0 and 0 <= now - confirmed <= max_staleness


class Freshness:
    """Gives recorded answers that are within `max_staleness`, and asks again for the rest."""

    def __init__(
        self,
        records: Records,
        config: CacheConfig,
        stats: CacheStats,
        *,
        clock: Callable[[], float] = lambda: time.time(),
    ) -> None:
        self._records, self._config, self._stats, self._clock = records, config, stats, clock

    def is_usable(self, record: Record) -> bool:
        return self.is_recent(record.confirmed)

    def is_recent(self, moment: float) -> bool:
        return is_fresh(moment, now=self._clock(), max_staleness=self._config.max_staleness)

    def may_ask(self, topic: Topic) -> bool:
        """False while what is cached has to do."""
        is_down = self._config.stale_on_error and topic.host in _conversations.outages
        return not (self._config.offline or is_down)

    def answer(
        self,
        topic: Topic,
        ask: Callable[[], Answer],
        *,
        url: str,
        recall: Callable[[], Record | None] | None = None,
        immutable: bool = False,
        as_of: float | None = None,
    ) -> Record:
        """The recorded answer if it is fresh, else the store's.

        `as_of` demands a new answer and dates it, so that several can share one moment.
        `ask` raises ConnectionError when the store is unreachable.
        """
        recall = recall or (lambda: self._records.get(topic))
        known = recall()
        if known and (immutable or (as_of is None and self.is_usable(known))):
            return known
        if as_of is not None or self._config.offline or not self._config.max_staleness:
            return self._confirm(topic, ask, recall, known, url, as_of)
        while True:
            if record := self._confirm_once(topic, ask, recall, url):
                return record

    def accept(self, answers: Iterable[tuple[Topic, Record | None, Answer]]) -> list[Record]:
        """Record dated answers that came unasked, each beside what was known before."""
        records = [(topic, self._renewed(known, it)) for topic, known, it in answers]
        self._records.put_many(records)
        return [record for _, record in records]

    @shielded
    def _confirm_once(
        self, topic: Topic, ask: Callable[[], Answer], recall: Callable[[], Record | None], url: str
    ) -> Record | None:
        """Threads that find the same answer expired share one request. None after another's."""
        asking, key, turn = _conversations.asking, (self._records, topic), Task[None]()
        if (other := asking.setdefault(key, turn)) is not turn:
            other.exception()
            return None
        try:
            known = recall()
            if known and self.is_usable(known):
                return known
            return self._confirm(topic, ask, recall, known, url, None)
        finally:
            asking.pop(key, None)
            turn.set_result(None)

    def _confirm(
        self,
        topic: Topic,
        ask: Callable[[], Answer],
        recall: Callable[[], Record | None],
        known: Record | None,
        url: str,
        as_of: float | None,
    ) -> Record:
        if self._config.offline and not known:
            raise OfflineError(f"{url} is not cached and offline is set; fetch it while online")
        consult = partial(self._consult, topic, ask, known, as_of)
        if not self._config.offline:
            try:
                with Waiting(self._stats):
                    if not (known and self._config.stale_on_error):
                        return consult()
                    if record := _unless_down(topic.host, consult):
                        return record
            except ConnectionError:
                if not self._config.stale_on_error:
                    raise
                _note_outage(topic.host)
                if not (known := recall()):
                    raise
            known = recall() or known  # in an outage, what was last whole on disk comes first
        assert known
        _log.info("%r cannot be confirmed, so what is cached stands in for it", url)
        self._stats.stale_serves += 1
        return known

    def _consult(
        self, topic: Topic, ask: Callable[[], Answer], known: Record | None, as_of: float | None
    ) -> Record:
        asked_at, booted = self._clock() if as_of is None else as_of, boot_time()
        try:
            answer = ask()
        except PermissionError:
            self._records.forget([topic])  # or a later outage would bring it back
            raise
        _conversations.outages.pop(topic.host, None)
        asked_at -= set_back_since(booted)
        record = self._renewed(known, answer._replace(asked_at=answer.asked_at or asked_at))
        self._records.put(topic, record, persist=answer.persist)
        return record

    def _renewed(self, known: Record | None, answer: Answer) -> Record:
        value, version, _, asked_at = answer
        assert asked_at is not None
        self._stats.revalidations += known is not None
        if known and version is not None and version == known.version:
            return Record(value, version, min(known.since, asked_at), asked_at, known.replaced)
        return Record(value, version, asked_at, asked_at, replaced=bool(known))


def _note_outage(host: str) -> None:
    _conversations.outages[host] = _Outage(time.monotonic() + _OUTAGE_SECONDS)


def _unless_down(host: str, consult: Callable[[], Record]) -> Record | None:
    """Only the first caller waits for a store to fail. Later it is tried in the background."""
    outages = _conversations.outages

    def attempt() -> Record:
        try:
            return consult()
        except ConnectionError:
            _note_outage(host)
            raise
        except OSError:
            outages.pop(host, None)  # a refusal is an answer
            raise

    try:
        if not (outage := outages.get(host)):
            return attempt()
        if time.monotonic() < outage.until or (outage.probe and not outage.probe.done()):
            return None
        probe = _conversations.probers.submit(attempt)
        outages[host] = _Outage(outage.until, probe)
        if not first_done([probe], _PROBE_SECONDS):
            return None
        if not isinstance(probe.exception(), ConnectionError):
            outages.pop(host, None)  # it may have answered before it was entered
        return probe.result()
    except ConnectionError:
        return None
