"""Threads that do the work which must not be interrupted.

Ctrl-C and signal handlers strike only the main thread, between any two of its calls. So whatever
takes a claim, a reservation or a shared lock runs on one of these threads, and handing work over
takes no lock. Unlike ThreadPoolExecutor's, the threads survive a fork and never hold up exit.
"""

import _thread
import contextvars
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial, wraps
from queue import Empty, SimpleQueue
from time import monotonic
from typing import ParamSpec, TypeVar

from ._forks import start_afresh_after_forks
from ._tasks import Task, this_thread

_IDLE_SECONDS, _SPARE_THREADS = 5.0, 2

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_log = logging.getLogger("millpond.cache")


def start_thread(work: Callable[[], object]) -> bool:
    """A daemon thread, in one step and with no lock. False if Python allows no more threads."""
    if sys.is_finalizing():
        return False
    try:
        _thread.start_new_thread(_as_worker, (work,))
    except RuntimeError:
        return False
    return True


def _as_worker(work: Callable[[], object]) -> None:
    this_thread.is_worker = True
    work()


class Workers:
    """A pool of at most `limit` threads, in which a waiting reader overtakes prefetches."""

    def __init__(self, limit: int) -> None:
        self.limit, self._is_closed = limit, False
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._urgent: deque[Callable[[], object]] = deque()
        self._background: deque[Callable[[], object]] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()  # wakes an idle thread for each item
        # Only the threads themselves change these, so no interrupt can make them wrong.
        self._threads: set[int] = set()
        self._idle: set[int] = set()
        self._all_needed_at = 0.0
        self._newest_arrival = [True]  # empty while the newest thread has yet to count itself

    def run(self, task: Callable[[], object], *, urgent: bool = False) -> None:
        """Queue a task that handles its own errors."""
        (self._urgent if urgent else self._background).append(task)
        if self._bell.qsize() <= len(self._idle):
            self._bell.put(None)
        self._grow()

    def submit(self, call: Callable[[], Result]) -> Task[Result]:
        task: Task[Result] = Task()
        self.run(partial(task.run, call))
        return task

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, with a bounded number of calls under way."""
        pending: deque[Task[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(partial(call, item)))
                if len(pending) >= 2 * self.limit:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for task in pending:
                task.cancel()

    def close(self) -> None:
        """From now on a thread ends as soon as it finds no work, so that brief pools leave none."""
        self._is_closed = True
        for _ in range(len(self._idle)):
            self._bell.put(None)

    def _grow(self) -> None:
        """Start a thread if work is waiting for one. It starts the next in its turn."""
        is_short = len(self._urgent) + len(self._background) > len(self._idle)
        if not (is_short and self._newest_arrival and len(self._threads) < self.limit):
            return
        if start_thread(partial(self._work, arrival := [])):
            self._newest_arrival = arrival
        elif not self._threads and not sys.is_finalizing():  # as in atexit, from Python 3.12 on
            while task := self._next_task():
                task()

    def _work(self, arrival: list[bool]) -> None:
        self._threads.add(me := _thread.get_ident())
        arrival.append(True)
        try:
            while len(self._threads) <= self.limit:
                if task := self._next_task():
                    self._grow()
                    try:
                        task()
                    except Exception:
                        _log.exception("a background task failed")
                    del task  # an idle thread must not keep its last task's data alive
                elif not self._rest(me):
                    return
        finally:
            self._threads.discard(me)
            self._grow()  # for work that came while this thread still counted

    def _next_task(self) -> Callable[[], object] | None:
        for queue in (self._urgent, self._background):
            if queue:
                with suppress(IndexError):  # another thread was quicker
                    return queue.popleft()
        return None

    def _rest(self, me: int) -> bool:
        """False if no work came, or if other threads have long been idle too."""
        # Idle threads wake in turn, so a trickle of work would keep all those of one burst alive.
        if len(self._idle) < _SPARE_THREADS:
            self._all_needed_at = monotonic()
        elif monotonic() - self._all_needed_at > _IDLE_SECONDS:
            return False
        self._idle.add(me)
        try:
            if self._is_closed:  # looked at only now, since `close` wakes just the idle
                return False
            if not (self._urgent or self._background):
                self._bell.get(timeout=_IDLE_SECONDS)
        except Empty:
            return False
        finally:
            self._idle.discard(me)
        return True


_shields = Workers(2**10)  # one for each call that is under way, or was interrupted


def shielded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the function run where no signal can strike, while its caller waits.

    Ctrl-C ends the wait at once. The function goes on until it returns or itself has to wait, and
    then cleans up as after any error.
    """

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if _thread.get_ident() != threading.main_thread().ident:
            return function(*arguments, **options)
        # The call and its result travel in lists that their receiver empties. A pin or a lock
        # ends with its last reference, which a thread that lags must not have.
        task: Task[list[Result]] = Task()
        work = [partial(contextvars.copy_context().run, function, *arguments, **options)]
        try:
            _shields.run(partial(task.run, lambda: [work.pop()()]))
            return task.result().pop()
        finally:
            task.is_abandoned = True
            del task  # an error's traceback holds this frame

    return call
