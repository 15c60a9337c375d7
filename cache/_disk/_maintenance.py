"""Looking into the cache folder and tidying it, while other processes go on using it."""

import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .._base import format_size
from .._counting import CacheStats
from .._settings import CacheConfig
from ._cap import folder_limit, set_folder_limit
from ._copies import all_holds, end_holds, forget_expired, is_intact
from ._eviction import make_room
from ._folder import FIXED_BYTES
from ._holds import Hold
from ._ledger import Row, TornLedgerError
from ._room import LOCK_TABLE, bytes_of, names_in_use
from ._space import flush_all
from ._tier import DiskTier
from ._whole_files import is_sound, is_tree, is_whole_file

_MIN_LIMIT_BYTES = 2**17  # less would hold only the bookkeeping
_BATCH = 256  # removals in one turn at the ledger, so that readers get theirs


@dataclass(frozen=True, kw_only=True)
class Holding:
    """One version of an object, or one local copy."""

    url: str
    version: str | None
    size: int | None
    is_copy: bool
    disk_bytes: int
    last_used: float
    held_by: str | None  # "pin" or "lease"
    names: Sequence[str]


@dataclass(kw_only=True)
class Removal:
    removed: int = 0
    freed_bytes: int = 0
    in_use: int = 0


class Maintenance:
    """The work of the `cache` commands on one folder."""

    def __init__(self, config: CacheConfig) -> None:
        self._disk = DiskTier(config.cache_dir, config.disk_bytes, CacheStats())
        self._folder = self._disk.folder

    def rows(self) -> list[Row]:
        """Every entry, after making the ledger agree with the files."""
        if not os.path.isdir(self._folder.root):
            return []
        with suppress(TornLedgerError):
            return self._reconciled_rows()
        return self._reconciled_rows()

    def _reconciled_rows(self) -> list[Row]:
        with self._folder.ledger.transaction() as book:
            self._folder.reconcile(book)
            return book.rows()

    def counts(self) -> CacheStats:
        """Of all processes, since the folder was made."""
        flush_all()
        totals = self._disk.space.tally.totals()
        totals.disk_bytes = self._disk.space.used_bytes()
        return totals

    def pinned_bytes(self) -> int | None:
        """None where the system does not list its locks."""
        return bytes_of(self._folder, names_in_use(self._folder)) if LOCK_TABLE.exists() else None

    def limit(self) -> int | None:
        return folder_limit(self._folder)

    def set_limit(self, limit: int | None) -> None:
        """Give the folder a cap of its own and shrink it to that, or take the cap away."""
        if limit is not None and limit < _MIN_LIMIT_BYTES:
            raise ValueError(
                f"a limit of {format_size(limit)} leaves no room for anything; "
                'give a size such as "200GB", or "none" to remove the limit'
            )
        set_folder_limit(self._folder, limit)
        if limit is not None:
            self.prune(max_bytes=limit, unused_for=math.inf)

    def holds(self) -> list[Hold]:
        return all_holds(self._folder)

    def end_holds(self, matches: Callable[[str, str], bool]) -> list[Hold]:
        """End the pins and leases for which `matches(url, name of the tree)`."""
        return end_holds(self._folder, matches)

    def holdings(self) -> list[Holding]:
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows():
            if not row.name.startswith("r-"):
                groups["-".join(row.name.split("-")[:2])].append(row)
        held_by = {
            name: "pin" if hold.is_pin else "lease"
            for hold in sorted(self.holds(), key=lambda it: it.is_pin)
            for name in (*hold.trees, *hold.whole_files)
        }
        holdings = (self._holding(rows, held_by.get(rows[0].name)) for rows in groups.values())
        return sorted(holdings, key=lambda it: (it.url, it.last_used))

    def _holding(self, rows: list[Row], held_by: str | None) -> Holding:
        label = next(filter(None, (self._folder.label(row.name) for row in rows)), "{}")
        facts = {}
        with suppress(ValueError):  # the label of a very long URL is cut short
            facts = json.loads(label)
        return Holding(
            url=facts.get("url", "(unnamed)"),
            version=facts.get("version"),
            size=facts.get("size"),
            is_copy=is_tree(rows[0].name),
            disk_bytes=sum(row.bytes for row in rows),
            last_used=min(max(row.used_at for row in rows), time.time()),  # a lease lies ahead
            held_by=held_by,
            names=[row.name for row in rows],
        )

    def verify(self) -> tuple[int, int]:
        """How many entries were checked, and how many of them were damaged. Those not in use go."""
        names, damaged = self._folder.names(), 0
        for name in names:
            before = self._disk.stats.repairs
            if not name.startswith("t-"):
                self._disk.read(name)
            elif not self._is_sound(name) and self._disk.has(name):
                self._disk.stats.repairs += 1
                self._disk.discard([name])
            damaged += self._disk.stats.repairs > before
        self.rows()
        return len(names), damaged

    def _is_sound(self, name: str) -> bool:
        is_whole = not is_whole_file(name) or is_sound(self._folder.entries, name)
        return is_whole and is_intact(self._disk, name)

    def prune(self, *, max_bytes: int, unused_for: float) -> Removal:
        """Drop what dead processes left, what has long been unused, and what exceeds the size."""
        result = self.remove([row for row in self.rows() if time.time() - row.used_at > unused_for])
        if os.path.isdir(self._folder.root):
            with self._folder.accounts() as book:
                before = book.totals().bytes
                self._folder.reclaim_drafts(book)
                outcome = make_room(
                    book,
                    limit=max_bytes - FIXED_BYTES,
                    wanted=0,
                    passing_allowance=0,
                    remove=lambda row: self._folder.remove(row.name),
                    now=time.time(),
                )
                result.removed += outcome.evictions
                result.freed_bytes += before - book.totals().bytes
        return result

    def remove(self, rows: Sequence[Row]) -> Removal:
        result = Removal()
        forget_expired(self._folder)
        for at in range(0, len(rows), _BATCH):
            batch = rows[at : at + _BATCH]
            with self._folder.accounts() as book:
                gone = [row for row in batch if self._folder.remove(row.name)]
                book.drop(row.name for row in gone)
            result.removed += len(gone)
            result.freed_bytes += sum(row.bytes for row in gone)
            result.in_use += len(batch) - len(gone)
        return result
