"""Which entry goes when room is needed.

The least recently used, with one exception. LRU gets no hits on a loop larger than the cache, so
the blocks of a declared loop beyond its resident share are "passing": once they fill the loop's
window they displace only each other.
"""

from collections.abc import Callable
from typing import NamedTuple

from ._ledger import Book, Row


class Outcome(NamedTuple):
    free_bytes: int
    evictions: int


def make_room(
    book: Book,
    *,
    limit: int,
    wanted: int,
    passing_allowance: float,
    remove: Callable[[Row], bool],
    now: float,
) -> Outcome:
    """Evict until `wanted` more bytes fit in `limit`, or until all that is left is in use.

    Passing blocks go first while they hold more than `passing_allowance` bytes. `remove` deletes
    an entry's file, or returns False if it is in use.
    """
    used, passing_bytes, _ = book.totals()
    evictions, skipped = 0, list[Row]()
    while used + wanted > limit:
        passing = book.oldest(passing=True) if passing_bytes else None
        if passing and passing_bytes > passing_allowance:
            victim = passing
        else:
            ordinary = book.oldest(passing=False)
            candidates = [row for row in (passing, ordinary) if row]
            victim = min(candidates, key=lambda row: row.used_at, default=None)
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
    return Outcome(limit - used, evictions)


def is_saturated(book: Book, *, since: float) -> bool:
    """Whether every ordinary block has been used since then.

    A loop's block then gives up its residence. Taking room from the oldest resident would take it
    from the one needed next, and so on round the loop; this way a shortfall costs its own size.
    """
    oldest = book.oldest_resident_block()
    return oldest is not None and oldest.used_at >= since
