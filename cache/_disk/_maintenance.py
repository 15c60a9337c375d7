"""Looking into the cache folder and tidying it, while other processes go on using it."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._counting import CacheStats
from .._settings import CacheConfig
from ._eviction import make_room
from ._folder import FIXED_BYTES, MANIFEST, disk_charge
from ._ledger import Row, TornLedgerError
from ._local_copies import is_intact
from ._space import flush_all
from ._tier import DiskTier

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
    names: Sequence[str]


@dataclass(kw_only=True)
class Removal:
    removed: int = 0
    freed_bytes: int = 0
    in_use: int = 0


class Maintenance:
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
        """None where the system does not list its locks. Trying each lock would disturb readers."""
        if not os.path.exists("/proc/locks"):
            return None
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        inodes = {int(it[5].split(":")[-1]) for it in locks if it[1:4:2] == ["FLOCK", "READ"]}
        total = 0
        with suppress(FileNotFoundError), os.scandir(self._folder.entries) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name.startswith("t-"):
                        manifest = os.stat(f"{entry.path}/{MANIFEST}")
                        if manifest.st_ino in inodes or manifest.st_mtime > time.time():
                            total += row.bytes if (row := self._folder.measure(entry.name)) else 0
                    elif entry.inode() in inodes:
                        total += disk_charge(entry.stat().st_size)
        return total

    def holdings(self) -> list[Holding]:
        groups: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows():
            if not row.name.startswith("r-"):
                groups["-".join(row.name.split("-")[:2])].append(row)
        return sorted(map(self._holding, groups.values()), key=lambda it: (it.url, it.last_used))

    def _holding(self, rows: list[Row]) -> Holding:
        label = next(filter(None, (self._folder.label(row.name) for row in rows)), "{}")
        facts = {}
        with suppress(ValueError):  # the label of a very long URL is cut short
            facts = json.loads(label)
        return Holding(
            url=facts.get("url", "(unnamed)"),
            version=facts.get("version"),
            size=facts.get("size"),
            is_copy=rows[0].name.startswith("t-"),
            disk_bytes=sum(row.bytes for row in rows),
            last_used=max(row.used_at for row in rows),
            names=[row.name for row in rows],
        )

    def verify(self) -> tuple[int, int]:
        """How many entries were checked, and how many of them were damaged and dropped."""
        names, damaged = self._folder.names(), 0
        for name in names:
            before = self._disk.stats.repairs
            if not name.startswith("t-"):
                self._disk.read(name)
            elif not is_intact(self._disk, name) and self._disk.has(name):
                self._disk.stats.repairs += 1
                self._disk.discard([name])
            damaged += self._disk.stats.repairs > before
        self.rows()
        return len(names), damaged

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
        for at in range(0, len(rows), _BATCH):
            batch = rows[at : at + _BATCH]
            with self._folder.accounts() as book:
                gone = [row for row in batch if self._folder.remove(row.name)]
                book.drop(row.name for row in gone)
            result.removed += len(gone)
            result.freed_bytes += sum(row.bytes for row in gone)
            result.in_use += len(batch) - len(gone)
        return result
