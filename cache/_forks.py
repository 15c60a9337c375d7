"""Resets threads and locks in a forked child, which inherits them in any state."""

import os
import threading
import weakref
from contextlib import suppress
from typing import Protocol


class ForkAware(Protocol):
    def start_afresh(self) -> None:
        """Make new locks, and forget work that belongs to the parent's threads."""


_watched: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()


def start_afresh_after_forks(owner: ForkAware) -> None:
    """Call `owner.start_afresh()` now, and again in every forked child."""
    owner.start_afresh()
    _watched[id(owner)] = owner


def _reset_child() -> None:
    for owner in list(_watched.values()):
        owner.start_afresh()


os.register_at_fork(after_in_child=_reset_child)


class ForkSafeLock:
    """A lock that a forked child finds free."""

    def __init__(self) -> None:
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        with suppress(RuntimeError):  # this thread forked while holding it
            self._lock.release()
