"""This process's uses of entries, on their way to the ledger's order of eviction.

A block that a reader awaits is leased: dated a little into the future, and dated again while it is
still awaited. So every process evicts it last, and a dead reader's leases run out by themselves.
"""

import os
import time
import weakref
from collections.abc import Collection, Sequence
from time import monotonic

from ._ledger import Row, Transaction

LEASE_SECONDS = 10.0
_RENEWALS = 3  # in the time of one lease
_CLOCK_CHECK_SECONDS = 1.0
_IDLE_SECONDS = 60.0  # a reader that has not moved for this long may never go on

_lists: "weakref.WeakValueDictionary[int, Awaited]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_lists.clear)


class Awaited:
    """The blocks that one reader has fetched ahead and has yet to read.

    They count from each `renew`, until this is collected or the reader stays idle.
    """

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


class Recency:
    def __init__(self) -> None:
        # Readers add to this on their own threads. The rest belongs to the ledger's holder.
        self.uses: dict[str, tuple[float, bool]] = {}  # when by `monotonic`, and whether passing
        self._leased: dict[str, float] = {}  # when each was last used, which counts afterwards
        self._renewed_at = self._next_clock_check = 0.0

    @property
    def has_leases(self) -> bool:
        return bool(self._leased)

    @property
    def has_news(self) -> bool:
        is_due = monotonic() - self._renewed_at > LEASE_SECONDS / _RENEWALS
        leased = self._leased
        return bool(self.uses or (leased and (is_due or leased.keys() - awaited_names())))

    def forget(self) -> None:
        self.uses, self._leased = {}, {}

    def write(self, book: Transaction, *, is_last: bool = False) -> None:
        """With `is_last`, all leases end."""
        uses, self.uses = self.uses, {}
        uses, now, ticks = uses.copy(), time.time(), monotonic()  # a reader may still be adding
        if ticks >= self._next_clock_check:
            book.bring_back(now=now, later_than=now + LEASE_SECONDS + 1)
            self._next_clock_check = ticks + _CLOCK_CHECK_SECONDS
        awaited = set[str]() if is_last else awaited_names()
        if not self._leased or ticks - self._renewed_at > LEASE_SECONDS / _RENEWALS:
            changed, self._renewed_at = self._leased, ticks
        else:
            changed = self._leased.keys() - awaited
        uses = {name: (self._leased[name], False) for name in changed} | uses
        last_used = self._leased | {name: used_at for name, (used_at, _) in uses.items()}
        self._leased = {name: last_used[name] for name in last_used.keys() & awaited}
        if uses:
            book.touch(
                (now + (LEASE_SECONDS if name in awaited else used_at - ticks), passing, name)
                for name, (used_at, passing) in uses.items()
            )

    def with_leases(self, rows: Sequence[Row]) -> Sequence[Row]:
        """New rows, as they enter the ledger."""
        if not (awaited := awaited_names().intersection(row.name for row in rows)):
            return rows
        self._leased = self._leased | dict.fromkeys(awaited, monotonic())
        until = time.time() + LEASE_SECONDS
        return [row._replace(used_at=until) if row.name in awaited else row for row in rows]
