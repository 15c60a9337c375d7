"""A thread pool for requests.

Unlike ThreadPoolExecutor it lets a waiting reader overtake prefetches, survives a fork, and
never holds up Ctrl-C or exit.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ._forks import start_afresh_after_forks

_IDLE_SECONDS = 5.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._wakeup = threading.Condition()  # guards all of the below
        self._urgent: deque[Callable[[], object]] = deque()
        self._background: deque[Callable[[], object]] = deque()
        self._threads = self._idle = 0

    def run(self, task: Callable[[], object], *, urgent: bool = False) -> None:
        """Queue a task that handles its own errors."""
        with self._wakeup:
            (self._urgent if urgent else self._background).append(task)
            self._wakeup.notify()
            backlog = len(self._urgent) + len(self._background)
            if backlog <= self._idle or self._threads >= self.limit:
                return
            self._threads += 1
        try:
            threading.Thread(target=self._work, name="millpond", daemon=True).start()
        except BaseException:
            with self._wakeup:
                self._threads -= 1
            raise

    def submit(self, call: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        self.run(partial(_settle, future, call))
        return future

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in order, with a bounded number of calls under way."""
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(self.submit(partial(call, item)))
                if len(pending) >= 2 * self.limit:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _work(self) -> None:
        while task := self._next_task():
            task()
            del task  # an idle thread must not keep its last task's data alive

    def _next_task(self) -> Callable[[], object] | None:
        with self._wakeup:
            self._idle += 1
            queue = self._wakeup.wait_for(lambda: self._urgent or self._background, _IDLE_SECONDS)
            self._idle -= 1
            if queue:
                return queue.popleft()
            self._threads -= 1
            return None


def _settle(future: "Future[Result]", call: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
