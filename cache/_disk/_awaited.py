"""The blocks that this process has fetched ahead and has yet to read. Eviction takes them last."""

import os
import weakref
from collections.abc import Collection
from time import monotonic

_IDLE_SECONDS = 60.0  # a reader that has not moved for this long may never go on

_lists: "weakref.WeakValueDictionary[int, Awaited]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_lists.clear)


class Awaited:
    """One reader's blocks. They count from each `renew`, until it is collected or stays idle."""

    def __init__(self, names: Collection[str]) -> None:
        """`names` is the reader's own set or dict, which it goes on changing."""
        self.names, self.renewed_at = names, monotonic()

    def renew(self) -> None:
        self.renewed_at = monotonic()
        if id(self) not in _lists:
            _lists[id(self)] = self


def _in_force() -> list[Collection[str]]:
    since, lists = monotonic() - _IDLE_SECONDS, (ref() for ref in _lists.valuerefs())
    return [it.names for it in lists if it and it.renewed_at > since]


def is_awaited(name: str) -> bool:
    return any(name in names for names in _in_force())


def awaited_names() -> set[str]:
    return set[str]().union(*_in_force())
