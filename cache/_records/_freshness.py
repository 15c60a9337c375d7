"""When a recorded answer may stand in for asking the store."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base import start_afresh_after_forks
from .._counting import CacheStats, Waiting
from .._settings import CacheConfig
from ._records import Record, Records, Topic

_OUTAGE_SECONDS = 10.0  # how long `stale_on_error` goes without trying a store that was down

_log = logging.getLogger("millpond.cache")


class OfflineError(OSError):
    """`offline` is set, and the cache does not hold what was asked for."""


class Answer(NamedTuple):
    value: Any
    version: str | None = None
    persist: bool = True  # False keeps it out of the cache folder


def is_fresh(confirmed: float, *, now: float, max_staleness: float) -> bool:
    """A time in the future means that the clock was set back, so the age is unknown."""
    if max_staleness == math.inf:
        return True
    return max_staleness > 0 and 0 <= now - confirmed <= max_staleness


class Freshness:
    def __init__(self, records: Records, config: CacheConfig, stats: CacheStats) -> None:
        self._records, self._config, self._stats = records, config, stats
        self._outage_until: dict[str, float] = {}  # by host
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._asking: weakref.WeakValueDictionary[Topic, Any] = weakref.WeakValueDictionary()

    def is_usable(self, record: Record) -> bool:
        return is_fresh(record.confirmed, now=time.time(), max_staleness=self._config.max_staleness)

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
        if as_of is not None or not self._config.max_staleness:
            return self._confirm(topic, ask, known, url, as_of)
        with self._guard:
            turn = self._asking.setdefault(topic, threading.RLock())
        with turn:  # threads that find the same answer expired share one request
            known = recall()
            if known and (immutable or self.is_usable(known)):
                return known
            return self._confirm(topic, ask, known, url, None)

    def _confirm(
        self,
        topic: Topic,
        ask: Callable[[], Answer],
        known: Record | None,
        url: str,
        as_of: float | None,
    ) -> Record:
        host = "/".join(url.split("/", 3)[:3])
        if known and (self._config.offline or time.monotonic() < self._outage_until.get(host, 0)):
            self._stats.stale_serves += 1
            return known
        if self._config.offline:
            raise OfflineError(f"{url} is not cached and offline is set; fetch it while online")
        asked_at = time.time() if as_of is None else as_of
        try:
            with Waiting(self._stats):
                value, version, persist = ask()
        except ConnectionError:
            if not known or not self._config.stale_on_error:
                raise
            _log.info("%s cannot be confirmed, so what is cached stands in for it", url)
            self._outage_until[host] = time.monotonic() + _OUTAGE_SECONDS
            self._stats.stale_serves += 1
            return known
        except PermissionError:
            self._records.forget([topic])  # or a later outage would bring it back
            raise
        self._stats.revalidations += known is not None
        if known and version is not None and version == known.version:
            record = known._replace(value=value, since=min(known.since, asked_at))
        else:
            record = Record(value, version, asked_at, asked_at, replaced=bool(known))
        record = record._replace(confirmed=asked_at)
        self._records.put(topic, record, persist=persist)
        return record
