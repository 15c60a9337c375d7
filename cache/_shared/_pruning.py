"""Shrinks the shared tier, which has no cap of its own, while hosts go on using it."""

import time
from contextlib import closing

from .._base import Workers
from .._disk import Removal
from ._format import OUR_NAME, ROOT
from ._store import SharedStore, Stored

_LEFTOVER_SECONDS = 3600.0  # far more than any two hosts' clocks should differ by
_DELETIONS_AT_ONCE = 16


def prune_shared(store: SharedStore, *, max_bytes: float, unused_for: float) -> Removal:
    """Drop what dead hosts left, what has long been unused, and the oldest beyond the size."""
    now, blocks, doomed = time.time(), list[Stored](), list[Stored]()
    for stored in store.list(ROOT):
        if not (match := OUR_NAME.fullmatch(stored.name)):
            continue
        if not match["leftover"]:
            blocks.append(stored)
        elif now - stored.used_at > _LEFTOVER_SECONDS:
            doomed.append(stored)
    total = 0
    for stored in sorted(blocks, key=lambda it: it.used_at, reverse=True):
        total += stored.size
        if total > max_bytes or now - stored.used_at > unused_for:
            doomed.append(stored)
    with closing(Workers(_DELETIONS_AT_ONCE)) as workers:
        list(workers.map(store.delete, (it.name for it in doomed)))
    return Removal(removed=len(doomed), freed_bytes=sum(it.size for it in doomed))
