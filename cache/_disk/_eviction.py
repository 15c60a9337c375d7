"""Which entry goes when room is needed.

The least recently used, with one exception. LRU gets no hits on a loop larger than the cache, so
the blocks of a declared loop beyond its resident share are "passing": once they fill the loop's
window they displace only each other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from ._ledger import Row, Totals


class Book(Protocol):
    """What these rules need of the ledger. `millpond tune` runs them on one that is in memory."""

    def totals(self) -> Totals: ...
    def oldest(self, *, passing: bool) -> Row | None: ...
    def oldest_resident_block(self) -> Row | None: ...
    def put(self, rows: Sequence[Row]) -> None: ...
    def drop(self, names: Iterable[str]) -> None: ...


class Loop(NamedTuple):
    """The loop that a process last fetched for."""

    window_bytes: int
    began: float
    holds: Callable[[Row], bool]


class Admission(NamedTuple):
    counts: list[int]  # how many rows of each request, from its first on, have room
    evictions: int
    passed_in_vain: int  # entries in use that a search went through, if it found too little room


class Room(NamedTuple):
    free_bytes: int
    evictions: int
    in_use: int  # entries that were passed over


def admit(
    book: Book,
    requests: Sequence[Sequence[Row]],
    *,
    limit: int,
    loop: Loop | None,
    remove: Callable[[Row], bool] | None,
    now: float,
) -> Admission:
    """Enter the rows that there is room for. Without `remove`, nothing is evicted to make it."""
    used, passing_bytes, _ = book.totals()
    free, evictions, in_vain = limit - used, 0, 0
    wanted = sum([row.bytes for rows in requests for row in rows if row.bytes <= limit])
    if wanted and wanted > free:
        allowance = _passing_allowance(loop, requests, limit) if loop else math.inf
        beyond_window = max(0, passing_bytes - allowance)
        if loop and wanted > free + beyond_window and is_saturated(book, since=loop.began):
            # Room could only come from blocks that the loop still needs.
            requests = [
                [row._replace(passing=True) if loop.holds(row) else row for row in rows]
                for rows in requests
            ]
            allowance = _passing_allowance(loop, requests, limit)
        if remove:
            wanted = min(limit, wanted)
            free, evictions, in_use = make_room(
                book,
                limit=limit,
                wanted=wanted,
                passing_allowance=allowance,
                remove=remove,
                now=now,
            )
            in_vain = in_use if free < wanted else 0
    admitted, counts = list[Row](), list[int]()
    for rows in requests:
        before = len(admitted)
        for row in rows:
            if row.bytes > free:
                break
            free -= row.bytes
            admitted.append(row)
        counts.append(len(admitted) - before)
    book.put(admitted)
    return Admission(counts, evictions, in_vain)


def _passing_allowance(loop: Loop, requests: Sequence[Sequence[Row]], limit: int) -> int:
    coming = (row for rows in requests for row in rows if row.passing and row.bytes <= limit)
    return loop.window_bytes - sum(row.bytes for row in coming)


def make_room(
    book: Book,
    *,
    limit: int,
    wanted: int,
    passing_allowance: float,
    remove: Callable[[Row], bool],
    now: float,
) -> Room:
    """Evict until `wanted` more bytes fit in `limit`, or until all that is left is in use.

    Passing blocks go first while they hold more than `passing_allowance` bytes. `remove` deletes
    an entry's file, or returns False if it is in use.
    """
    used, passing_bytes, _ = book.totals()
    evictions, skipped = 0, []
    while used + wanted > limit:
        passing = book.oldest(passing=True) if passing_bytes else None
        if passing and passing_bytes > passing_allowance:
            victim = passing
        else:
            victim = book.oldest(passing=False)
            if passing and (not victim or passing.used_at <= victim.used_at):
                victim = passing
        if not victim:
            break
        book.drop([victim.name])
        if remove(victim):
            evictions += 1
            used -= victim.bytes
            passing_bytes -= victim.bytes * victim.passing
        else:
            skipped.append(victim._replace(used_at=now))
    book.put(skipped)  # at the young end, so that the next search does not wade through them
    return Room(limit - used, evictions, len(skipped))


def is_saturated(book: Book, *, since: float) -> bool:
    """Whether every ordinary block has been used since then.

    A loop's block then gives up its residence. Taking room from the oldest resident would take it
    from the one needed next, and so on round the loop; this way a shortfall costs its own size.
    """
    oldest = book.oldest_resident_block()
    return oldest is not None and oldest.used_at >= since
