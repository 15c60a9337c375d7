"""Keeps a shared tier that is slow, full or gone from costing more than a little time."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._base import Task, Workers, first_done
from ._store import SharedStore

_WAIT_SECONDS = 4.0
_LONGEST_WAIT_SECONDS = 30.0  # for a tier that is busy, not dead
_SLOWEST_BYTES_PER_SECOND = 2**20
_REST_SECONDS = 30.0

Result = TypeVar("Result")

_log = logging.getLogger("millpond.cache")


class Unavailable(Exception):
    """The shared tier is to be done without."""


class GuardedStore:
    """Each call ends in time or raises `Unavailable`, as all calls then do for a while.

    A tier that only refuses writes goes on being read.
    """

    def __init__(self, store: SharedStore, *, concurrency: int) -> None:
        self._store = store
        self._workers = Workers(2 * concurrency + 2)  # a dead mount keeps a thread for ever
        self._resting_until = {"read": 0.0, "write to": 0.0}
        self._has_warned = False
        self._answered_at = {"read": -math.inf, "write to": -math.inf}

    def get(self, name: str, limit: int) -> bytes | None:
        return self._call("read", partial(self._store.get, name, limit), limit)

    def put(self, name: str, data: bytes) -> None:
        self._call("write to", partial(self._store.put, name, data), len(data))

    def create(self, name: str, data: bytes) -> bool:
        return self._call("write to", partial(self._store.create, name, data), 0)

    def delete(self, name: str) -> None:
        """Tried even while writes rest, since others may be waiting on what it takes away."""
        self._call("write to", partial(self._store.delete, name), 0, rests_with="read")

    def _call(
        self, action: str, call: Callable[[], Result], size: int, *, rests_with: str = ""
    ) -> Result:
        if time.monotonic() < max(self._resting_until[it] for it in ("read", rests_with or action)):
            raise Unavailable
        started, task = time.monotonic(), self._workers.submit(call)
        if not self._ends_in_time(task, action, _WAIT_SECONDS + size / _SLOWEST_BYTES_PER_SECOND):
            task.cancel()
            self._rest("read", f"no answer in {time.monotonic() - started:.0f} s")
        elif error := task.exception():  # a client library may raise anything
            self._rest(action, str(error))
        else:
            self._answered_at[action] = time.monotonic()
            return task.result()
        raise Unavailable

    def _ends_in_time(self, task: Task[Result], action: str, seconds: float) -> bool:
        """It gets longer while other calls are answered, as does a first write, to set up."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not first_done([task], seconds):
            now, is_first_write = time.monotonic(), self._answered_at["write to"] < 0
            is_alive = now - max(self._answered_at.values()) < seconds
            if now > deadline or not (is_alive or (action == "write to" and is_first_write)):
                return False
        return True

    def _rest(self, action: str, cause: str) -> None:
        self._resting_until[action] = time.monotonic() + _REST_SECONDS
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        message = "cannot %s the shared cache %s (%r); going on without that"
        _log.log(level, message, action, self._store.place, cause)
