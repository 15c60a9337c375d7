"""Living with forks: a child inherits threads' work and locks in any state, and skips `atexit`."""

import _thread
import atexit
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, cast

Value = TypeVar("Value")


class ForkAware(Protocol):
    def start_afresh(self) -> None:
        """Make new locks, and forget work that belongs to the parent's threads."""


_watched: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()


def start_afresh_after_forks(owner: ForkAware) -> None:
    """Call `owner.start_afresh()` now, and again in every forked child."""
    owner.start_afresh()
    _watched[id(owner)] = owner


def _all_watched() -> list[ForkAware]:
    return [owner for ref in _watched.valuerefs() if (owner := ref()) is not None]


def _reset_child() -> None:
    for owner in _all_watched():
        owner.start_afresh()


os.register_at_fork(after_in_child=_reset_child)


_RLock: Any = _thread.RLock


class ForkSafeLock(_RLock):
    """A re-entrant lock that a forked child finds free, unless it is the thread that held it.

    `with` takes and releases it in native code, so Ctrl-C cannot leave it held.
    """

    def __init__(self) -> None:
        _watched[id(self)] = self  # not afresh now, since that leaks the native lock

    def start_afresh(self) -> None:
        if not self.is_mine():
            self._at_fork_reinit()

    def is_mine(self) -> bool:
        return self._is_owned()


class ForkBarrier(ForkSafeLock):
    """A lock that a fork waits for. Hold it around work that a child could never finish."""

    def __init__(self) -> None:
        super().__init__()
        os.register_at_fork(
            before=self.acquire, after_in_parent=self.release, after_in_child=self.release
        )


def holds_any_lock() -> bool:
    return any(isinstance(it, ForkSafeLock) and it.is_mine() for it in _all_watched())


_setting_up = ForkBarrier()  # around first-use set-up, such as an import


class on_first_use(Generic[Value]):
    """A `cached_property` that no fork interrupts."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, owner: object, kind: type | None = None) -> Value:
        if owner is None:
            return cast(Value, self)
        with _setting_up:
            if (name := self._make.__name__) not in vars(owner):
                vars(owner)[name] = self._make(owner)
            return vars(owner)[name]


_last_words: dict[Callable[[], object], int] = {}  # with the process that asked


def call_at_exit(action: Callable[[], object]) -> None:
    """Also in this process if it is a multiprocessing worker, which skips `atexit`."""
    if _last_words.get(action) == os.getpid():
        return
    if action not in _last_words:
        atexit.register(action)
    _last_words[action] = os.getpid()
    if workers := sys.modules.get("multiprocessing.util"):
        workers.Finalize(None, action, exitpriority=0)
