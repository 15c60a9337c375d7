"""Keeps a shared tier that is slow, full or gone from costing more than a little time."""

import logging
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from .._base import Task, Workers, first_done, start_afresh_after_forks
from ._format import ROOT
from ._store import SharedStore

_QUIET_SECONDS, _PROBE_SECONDS = 1.5, 4.0
_LONGEST_WAIT_SECONDS = 30.0  # for a tier that is busy, not dead
_REST_SECONDS = 30.0
_PROBED_NAME = f"{ROOT}/probe"  # never written

Result = TypeVar("Result")

_log = logging.getLogger("millpond.cache")


class Unavailable(Exception):
    """The shared tier is to be done without."""


@dataclass
class _Direction:
    """Reading or writing."""

    verb: str
    set_up: Task[None] | None = None
    resting_until: float = 0.0


class GuardedStore:
    """Each call ends in time or raises `Unavailable`, as all calls then do for a while.

    A tier that only refuses writes goes on being read.
    """

    def __init__(self, store: SharedStore, *, concurrency: int) -> None:
        self._store, self._has_warned = store, False
        self._workers = Workers(2 * concurrency + 2)  # a dead mount keeps a thread for ever
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._reads, self._writes = _Direction("read"), _Direction("write to")
        self._answered_at, self._probe = -math.inf, None
        self._slowest = -math.inf, 0.0  # when it ended, and how long it took

    def get(self, name: str, limit: int) -> bytes | None:
        return self._call(self._reads, partial(self._store.get, name, limit))

    def stamp(self, name: str) -> Hashable | None:
        return self._call(self._reads, partial(self._store.stamp, name))

    def put(self, name: str, data: bytes) -> None:
        self._call(self._writes, partial(self._store.put, name, data))

    def create(self, name: str, data: bytes) -> bool:
        return self._call(self._writes, partial(self._store.create, name, data))

    def delete(self, name: str) -> None:
        """Tried even while writes rest, since others may be waiting on what it takes away."""
        self._call(self._writes, partial(self._store.delete, name), insist=True)

    def slowest_lately(self) -> float:
        """The seconds that a call has taken."""
        ended, seconds = self._slowest
        return seconds if time.monotonic() - ended < _LONGEST_WAIT_SECONDS else 0.0

    def _call(
        self, direction: _Direction, call: Callable[[], Result], *, insist: bool = False
    ) -> Result:
        own_rest = 0 if insist else direction.resting_until
        if time.monotonic() < max(self._reads.resting_until, own_rest):
            raise Unavailable
        if not direction.set_up:
            set_up = partial(self._store.set_up, for_writing=direction is self._writes)
            direction.set_up = self._workers.submit(set_up)
        first_done([direction.set_up], _LONGEST_WAIT_SECONDS)  # if it fails, so will the call
        started, task = time.monotonic(), self._workers.submit(call)
        if not self._ends_in_time(task):
            task.cancel()
            self._reads.resting_until = time.monotonic() + _REST_SECONDS
            self._rest(direction, f"no answer in {time.monotonic() - started:.0f} s")
        elif error := task.exception():  # a client library may raise anything
            self._rest(direction, str(error))
        else:
            self._answered_at = now = time.monotonic()
            if now - started > self.slowest_lately():
                self._slowest = now, now - started
            return task.result()
        raise Unavailable

    def _ends_in_time(self, task: Task[Any]) -> bool:
        """A slow call is waited for while the tier shows that it is only busy."""
        started = time.monotonic()
        while not first_done([task], _QUIET_SECONDS):
            if time.monotonic() - started > _LONGEST_WAIT_SECONDS:
                return False
            if not self._is_lively():
                probe = self._probe
                if not probe or probe.done():
                    probe = self._probe = self._workers.submit(
                        partial(self._store.stamp, _PROBED_NAME)
                    )
                if not (first_done([task, probe], _PROBE_SECONDS) or self._is_lively()):
                    return False
        return True

    def _is_lively(self) -> bool:
        is_setting_up = self._writes.set_up and not self._writes.set_up.done()  # which slows all
        return is_setting_up or time.monotonic() - self._answered_at < _QUIET_SECONDS

    def _rest(self, direction: _Direction, cause: str) -> None:
        direction.resting_until = time.monotonic() + _REST_SECONDS
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        message = "cannot %s the shared cache %s (%r); going on without that"
        _log.log(level, message, direction.verb, self._store.place, cause)
