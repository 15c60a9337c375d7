"""First blocks that are fetched in batches, past the fetcher, by one thread."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._disk import Claim, Whole, write_together
from ._source import BlockSource
from ._tiers import Tiers


class Ticket(NamedTuple):
    """The right to be the one on this host that fetches something."""

    release: Callable[[], object] = lambda: None
    claim: Claim | None = None


class Arrival(NamedTuple):
    source: BlockSource
    block: bytes
    ticket: Ticket
    is_read: bool  # whether the block goes straight to its reader
    may_recur: bool  # whether that reader may soon want it again


class Intake:
    """A ticket is None while another thread or process holds it. A broken folder withholds none."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers

    def ticket_for_block(self, source: BlockSource) -> Ticket | None:
        if disk := self._tiers.disk:
            with suppress(OSError):
                claim = disk.claim(source.block_name(0))
                return claim and Ticket(claim.release, claim)
        return Ticket()

    def ticket_for_object(self, subject: str) -> Ticket | None:
        """For an object whose version, and so the name of whose block, is not yet known."""
        if disk := self._tiers.disk:
            locks, name = disk.folder.locks, f"fetch {subject!a}"
            with suppress(OSError):
                try:
                    is_ours = locks.try_acquire(name)
                except FileNotFoundError:
                    disk.folder.create()
                    is_ours = locks.try_acquire(name)
                return Ticket(partial(locks.release, name)) if is_ours else None
        return Ticket()

    def store(self, arrivals: Sequence[Arrival]) -> None:
        tiers, entries = self._tiers, list[Whole]()
        for source, block, (_, claim), is_read, _ in arrivals:
            name = source.block_name(0)
            if not is_read:
                tiers.note_unread(name)
            is_for_it = claim and claim.name == name  # else the object has changed
            entries.append(Whole(name, block, source.label, claim if is_for_it else None))
        written = write_together(tiers.disk, entries) if tiers.disk else ()
        for (source, block, _, is_read, may_recur), entry in zip(arrivals, entries, strict=True):
            on_disk = entry.name in written
            tiers.note_fetched(on_disk=on_disk)
            if (is_read and may_recur) or not on_disk:
                tiers.memory.write(source, 0, block)
