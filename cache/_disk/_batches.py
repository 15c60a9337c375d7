"""Small entries written together, so that they share the ledger's work."""

import resource
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from .._base import shielded
from ._entry_file import Bytes
from ._folder import Claim
from ._tier import DiskTier, Draft

_MAX_TOGETHER = 128  # each holds a descriptor and a lock


class Whole(NamedTuple):
    name: str
    payload: Bytes
    label: str
    claim: Claim | None = None  # if the caller holds it already


@shielded
def write_together(disk: DiskTier, entries: Sequence[Whole]) -> set[str]:
    """The names that were stored. Others found no room, or someone else writing them."""
    step = min(_MAX_TOGETHER, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)
    written = set[str]()
    for at in range(0, len(entries), step):
        drafts: dict[Draft, Whole] = {}
        try:
            for entry in entries[at : at + step]:
                with suppress(OSError):
                    if claim := entry.claim or disk.claim(entry.name):
                        size = len(entry.payload)
                        drafts[disk.draft(claim, size, entry.label, passing=False)] = entry
            disk.reserve(list(drafts), allocate=False)  # they are written at once
            for draft, entry in drafts.items():
                if draft.publish_whole(entry.payload):
                    written.add(entry.name)
        finally:
            for draft in drafts:
                draft.abandon()
    return written
