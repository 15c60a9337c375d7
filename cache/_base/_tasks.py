"""Results that other threads bring, and waiting for them.

A `Future` has a lock, which Ctrl-C can leave held and a signal handler can wait on for ever.
Nothing here has one: each change is a single operation on a list.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from ._reentry import may_block_others

_LOOK_UP_SECONDS = 0.2  # how often a waiter asks whether its wait can still end
_DEADLOCK_SECONDS = 5.0

Result = TypeVar("Result")

_log = logging.getLogger("millpond.cache")


class CannotWaitError(OSError, RuntimeError):
    """The work needs another thread, and no other thread can do it."""


class Task(Generic[Result]):
    """A result to come. The methods are those of `concurrent.futures.Future`."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._is_in_flight = this_thread.is_in_flight
        self.is_abandoned = False  # whether the only caller that wanted it has left
        # In these two, the first item counts.
        self._starts: list[bool] = []  # True to run it, False to cancel it
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._callbacks: list[Callable[[Self], object]] = []

    def done(self) -> bool:
        return bool(self._outcomes)

    def cancel(self) -> bool:
        """False if it has started or ended."""
        self._starts.append(self.done())
        if self.cancelled():
            self.set_exception(CancelledError())
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._starts[:1] == [False]

    def run(self, call: Callable[[], Result]) -> None:
        """Settle it by the call, unless it was cancelled."""
        self._starts.append(True)
        if self.cancelled():
            return
        outer = this_thread.task, this_thread.is_in_flight
        this_thread.task, this_thread.is_in_flight = self, self._is_in_flight
        try:
            outcome = call(), None
        except BaseException as error:
            outcome = None, error
        this_thread.task, this_thread.is_in_flight = outer
        self._settle(*outcome)
        del outcome, self  # an error's traceback holds this frame

    def set_result(self, result: Result) -> None:
        self._settle(result, None)

    def set_exception(self, error: BaseException) -> None:
        self._settle(None, error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._outcomes and not first_done([self], timeout):
            raise TimeoutError
        return self._outcomes[0][1]

    def result(self, timeout: float | None = None) -> Result:
        if (error := self.exception(timeout)) is None:
            return self._outcomes[0][0]
        try:
            raise error
        finally:
            del error, self

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        self._callbacks.append(callback)
        if self._outcomes:
            self._call_back()

    def _settle(self, result: Result | None, error: BaseException | None) -> None:
        self._outcomes.append((result, error))
        self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread took the last one
                return
            try:
                callback(self)
            except Exception:
                _log.exception("a callback failed")


class _ThisThread(threading.local):
    is_worker = False
    is_in_flight = False  # whether it works for a request that has its turn
    task: "Task[Any] | None" = None  # that it is running


this_thread = _ThisThread()


def first_done(tasks: Sequence[Task[Result]], timeout: float | None = None) -> Task[Result] | None:
    """Wait for any of the tasks. None once the time is up; an error if the wait could never end."""
    started, bell = monotonic(), threading.Lock()
    bell.acquire()

    def ring(_: object) -> None:
        with suppress(RuntimeError):  # another task has rung already
            bell.release()

    for task in tasks:
        task.add_done_callback(ring)
    try:
        while not (done := next(filter(Task.done, tasks), None)):
            waited = monotonic() - started
            if timeout is not None and waited >= timeout:
                break
            _require_hope(tasks, waited)
            left = _LOOK_UP_SECONDS if timeout is None else timeout - waited
            bell.acquire(timeout=min(left, _LOOK_UP_SECONDS))
        return done
    finally:
        for task in tasks:
            if ring in task._callbacks:
                with suppress(ValueError):
                    task._callbacks.remove(ring)


def raise_if_abandoned() -> None:
    """For long `shielded` work, which should stop once Ctrl-C has taken its caller away."""
    if (task := this_thread.task) and task.is_abandoned:
        raise CancelledError


def _require_hope(tasks: Sequence[Task[Any]], waited: float) -> None:
    raise_if_abandoned()
    if sys.is_finalizing():
        raise CannotWaitError(
            "Python has stopped its threads, so only what is cached can be read; "
            "read earlier, as in an atexit function"
        )
    if tasks and all(task.process != os.getpid() for task in tasks):
        raise CannotWaitError(
            "this work was started before a fork, by a thread that the child lacks; "
            "start it again in the child"
        )
    if waited > _DEADLOCK_SECONDS and may_block_others(is_worker=this_thread.is_worker):
        raise CannotWaitError(
            "a signal handler or finalizer has interrupted work that its own read has to wait for; "
            "set a flag in it, and read afterwards"
        )
