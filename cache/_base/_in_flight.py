"""One bound for the process on requests in flight, and on the memory that their replies take."""

import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

from ._forks import ForkSafeLock, start_afresh_after_forks
from ._tasks import Task, first_done, this_thread

_STUCK_SECONDS, _STUCK_BYTES_FACTOR = 2.0, 1.25
_NOTABLE_SECONDS = 0.1
# A thread that computes keeps the GIL for this long after each of our system calls. Python's usual
# 5 ms halves a download's speed, so it is shortened while requests are in flight.
_USUAL_SWITCH_SECONDS, _BRISK_SWITCH_SECONDS = 0.005, 0.001

_log = logging.getLogger("millpond.cache")


@dataclass(eq=False)
class _Ticket:
    requests: int
    max_requests: int
    size: int
    max_bytes: float
    admitted: Task[None] = field(default_factory=Task)


class _Gate:
    """Admits tickets in order, urgent ones first. Each is measured against its own limits."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()  # guards all of the below
        self._is_brisk = False
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._inside: set[_Ticket] = set()
        self._urgent, self._background = deque[_Ticket](), deque[_Ticket]()
        self._requests = self._bytes = 0
        self._moved_at = 0.0
        self._restore_switching()

    def queue(self, ticket: _Ticket, *, urgent: bool) -> None:
        with self._lock:
            (self._urgent if urgent else self._background).append(ticket)
            self._admit_those_that_fit()

    def wait(self, ticket: _Ticket, is_urgent: Callable[[], bool] = lambda: True) -> None:
        if ticket.admitted.done():
            return
        started = monotonic()
        while not first_done([ticket.admitted], _STUCK_SECONDS / 4):
            with self._lock:
                if is_urgent() and ticket in self._background:
                    self._background.remove(ticket)
                    self._urgent.append(ticket)
                if monotonic() - self._moved_at > _STUCK_SECONDS:
                    self._let_one_past()
        if (waited := monotonic() - started) > _NOTABLE_SECONDS:
            _log.debug("a request waited %.1f s for its turn; see concurrency", waited)

    def leave(self, ticket: _Ticket) -> None:
        with self._lock:
            if ticket in self._inside:
                self._inside.remove(ticket)
                self._requests -= ticket.requests
                self._bytes -= ticket.size
            else:
                for queue in (self._urgent, self._background):
                    with suppress(ValueError):
                        queue.remove(ticket)
            self._admit_those_that_fit()
            if not self._inside:
                self._restore_switching()

    def _restore_switching(self) -> None:
        if self._is_brisk and math.isclose(sys.getswitchinterval(), _BRISK_SWITCH_SECONDS):
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
        self._is_brisk = False

    @property
    def has_queue(self) -> bool:
        return bool(self._urgent or self._background)

    def _let_one_past(self) -> None:
        """Those inside may hang, or wait for this very reader, as a client of a proxy does."""
        for ticket in self._urgent:
            if self._bytes + ticket.size <= ticket.max_bytes * _STUCK_BYTES_FACTOR:
                self._urgent.remove(ticket)
                self._admit(ticket)
                return

    def _admit_those_that_fit(self) -> None:
        while (queue := self._urgent or self._background) and self._fits(queue[0]):
            self._admit(queue.popleft())

    def _fits(self, ticket: _Ticket) -> bool:
        return not self._inside or (
            self._requests + ticket.requests <= ticket.max_requests
            and self._bytes + ticket.size <= ticket.max_bytes
        )

    def _admit(self, ticket: _Ticket) -> None:
        if not self._inside and math.isclose(sys.getswitchinterval(), _USUAL_SWITCH_SECONDS):
            self._is_brisk = True  # a program's own choice is left alone
            sys.setswitchinterval(_BRISK_SWITCH_SECONDS)
        self._inside.add(ticket)
        self._requests += ticket.requests
        self._bytes += ticket.size
        self._moved_at = monotonic()
        ticket.admitted.set_result(None)


_gate = _Gate()


@contextmanager
def in_flight(
    concurrency: int,
    *,
    requests: int = 1,
    size: int = 0,
    max_bytes: float = math.inf,
    is_urgent: Callable[[], bool] = lambda: True,
) -> Iterator[None]:
    """Wait for a turn for requests whose replies hold `size` bytes. Use it in `shielded` work.

    What the body asks for in its turn, as a store that reads another does, needs no turn.
    """
    if this_thread.is_in_flight:
        yield
        return
    ticket = _Ticket(requests, concurrency, size, max_bytes)
    try:
        _gate.queue(ticket, urgent=is_urgent())
        _gate.wait(ticket, is_urgent)
        this_thread.is_in_flight = True
        yield
    finally:
        this_thread.is_in_flight = False
        _gate.leave(ticket)


class Turn:
    """A place in the queue for one request, for a thread that has others to look after."""

    def __init__(self, concurrency: int) -> None:
        self._ticket = _Ticket(1, concurrency, 0, math.inf)
        self.admitted = self._ticket.admitted
        _gate.queue(self._ticket, urgent=True)

    def wait(self) -> None:
        _gate.wait(self._ticket)

    @property
    def is_wanted(self) -> bool:
        """Whether others wait. If not, it may serve for another request."""
        return _gate.has_queue

    def leave(self) -> None:
        _gate.leave(self._ticket)


def is_in_flight() -> bool:
    """Whether this thread works for a request that has its turn."""
    return this_thread.is_in_flight
