"""One piece of work at a time beside the caller, whose failure the caller is sure to hear of."""

import concurrent.futures.thread  # noqa: F401 - so that its exit hook runs after ours
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from ....cache._base import Task, Workers, call_at_exit

_unreported: dict[Task[None], str] = {}  # with what to say if it fails

_log = logging.getLogger("millpond.tensor_io")


class Background:
    def __init__(self) -> None:
        self._workers = Workers(1)
        self._task: Task[None] | None = None

    def start(self, work: Callable[[], None], *, failure: str) -> None:
        """Only after `wait`."""
        call_at_exit(_finish_all)
        self._task = task = Task()
        _unreported[task] = failure
        self._workers.run(lambda: task.run(work))

    def wait(self) -> None:
        """A failure is raised once. A forked child leaves the work to its parent."""
        if not (task := self._task) or task.process != os.getpid():
            return
        error = task.exception()
        self._task, failure = None, _unreported.pop(task, None)
        if error and failure:
            error.add_note(failure)
            raise error

    def raise_if_failed(self) -> None:
        if (task := self._task) and task.done():
            self.wait()


def _finish_all() -> None:
    for task in [task for task in list(_unreported) if task.process == os.getpid()]:
        if error := task.exception():
            _log.error("%s: %s", _unreported[task], error)
        del _unreported[task]


# By `atexit`, Python refuses work for thread pools, and the stores' clients look up names in one.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_all)  # pyright: ignore[reportAttributeAccessIssue]
