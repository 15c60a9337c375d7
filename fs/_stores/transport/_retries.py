"""Second chances: repeats after a fault, and a second request beside one that stalls."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ....cache._base import Task, Workers, first_done, start_afresh_after_forks
from ....cache._counting import CacheStats, note_latency
from ._errors import StoreUnreachableError, TransientError

_MAX_ATTEMPTS = 8
_MAX_SECONDS = 30.0  # no new attempt starts later than this
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS, _MAX_ASKED_SECONDS = 0.05, 1.6, 15.0
_MIN_OVERDUE_SECONDS, _FIRST_OVERDUE_SECONDS, _STALL_FACTOR = 0.5, 1.5, 6
_MAX_HEDGES = 4  # at a time, so that a store that is slow for everyone is not asked twice as much

_log = logging.getLogger("millpond.fs")
_dice = random.SystemRandom()  # forked workers must not back off in step
_openers = Workers(4096)  # its callers are already bounded


Result = TypeVar("Result")
Opened = TypeVar("Opened", bound=Any)  # a reply or a body, which has `close`


class Backoff:
    """The attempts of one operation."""

    def __init__(self, stats: CacheStats) -> None:
        self._stats, self._failures, self._started = stats, 0, time.monotonic()

    def pause(self, error: TransientError, *, doing: str = "") -> None:
        """Wait before the next attempt, or give up."""
        self._failures += 1
        is_late = time.monotonic() - self._started > _MAX_SECONDS
        if self._failures >= _MAX_ATTEMPTS or is_late or error.wait_seconds > _MAX_ASKED_SECONDS:
            final = StoreUnreachableError(
                f"{error} ({self._failures} attempts{doing}); check the network and the store, "
                "or set stale_on_error or offline to read what is cached"
            )
            vars(final).update(wait_seconds=error.wait_seconds)  # for the caller's `Patience`
            raise final from None
        _log.debug("trying again: %s", error)
        self._stats.retries += 1
        delay = min(_FIRST_DELAY_SECONDS * 2 ** (self._failures - 1), _MAX_DELAY_SECONDS)
        time.sleep(max(delay * _dice.uniform(0.5, 1), error.wait_seconds))


def with_retries(call: Callable[[], Result], stats: CacheStats) -> Result:
    backoff = Backoff(stats)
    while True:
        try:
            return call()
        except TransientError as error:
            backoff.pause(error)


class Hedger:
    """Learns how soon a store usually answers, and asks again when an answer is overdue."""

    def __init__(self, stats: CacheStats) -> None:
        self._stats = stats
        self._recent_seconds: deque[float] = deque(maxlen=32)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._slots = threading.Semaphore(_MAX_HEDGES)

    def open(self, call: Callable[[], Opened]) -> Opened:
        attempts = [_openers.submit(lambda: self._timed(call))]
        winner = None
        try:
            if not first_done(attempts, self.overdue_seconds) and self._slots.acquire(
                blocking=False
            ):
                self._stats.retries += 1
                attempts.append(_openers.submit(lambda: self._timed(call)))
                attempts[1].add_done_callback(lambda _: self._slots.release())
                done = first_done(attempts)
                attempts.sort(key=lambda attempt: attempt is not done)
            winner = next((attempt for attempt in attempts if not attempt.exception()), attempts[0])
            return winner.result()
        finally:
            for attempt in attempts:
                if attempt is not winner:
                    attempt.add_done_callback(_close_unused)

    def _timed(self, call: Callable[[], Opened]) -> Opened:
        started = time.monotonic()
        opened = call()
        self.note_answer(time.monotonic() - started)
        return opened

    def note_answer(self, seconds: float) -> None:
        self._recent_seconds.append(seconds)
        note_latency(self._stats, seconds)

    @property
    def overdue_seconds(self) -> float:
        if not (recent := sorted(self._recent_seconds.copy())):
            return _FIRST_OVERDUE_SECONDS
        return max(_MIN_OVERDUE_SECONDS, _STALL_FACTOR * recent[len(recent) // 2])


def _close_unused(attempt: Task[Opened]) -> None:
    if not attempt.exception():
        attempt.result().close()
