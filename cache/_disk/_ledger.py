"""The account of what the cache folder holds and when it was last used.

It is only a hint: the files are the truth, and a lost or torn ledger is rebuilt from them.
A row is added before its file is written and dropped after the file is gone, so whenever a
process dies, the ledger counts too much and never too little.
"""

import logging
import os
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from .._base import ForkBarrier, ForkSafeLock, inode_of, start_afresh_after_forks, start_thread
from ._locks import Locks, polls

_PATIENCE_SECONDS, _NOTABLE_SECONDS = 5.0, 0.1
_LOCK_NAME = "ledger"
_SCHEMA = """
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE entries (
    name TEXT PRIMARY KEY, bytes INT, used_at REAL, passing INT, subject TEXT) WITHOUT ROWID;
CREATE INDEX by_age ON entries (passing, used_at);
CREATE INDEX by_subject ON entries (subject) WHERE subject IS NOT NULL;
CREATE TABLE totals (bytes INT, passing_bytes INT, booted_at REAL);
INSERT INTO totals VALUES (0, 0, NULL);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE totals SET
    bytes = bytes + new.bytes, passing_bytes = passing_bytes + new.bytes * new.passing; END;
CREATE TRIGGER dropped AFTER DELETE ON entries BEGIN UPDATE totals SET
    bytes = bytes - old.bytes, passing_bytes = passing_bytes - old.bytes * old.passing; END;
CREATE TRIGGER changed AFTER UPDATE OF bytes, passing ON entries BEGIN UPDATE totals SET
    bytes = bytes - old.bytes + new.bytes,
    passing_bytes = passing_bytes - old.bytes * old.passing + new.bytes * new.passing; END;
COMMIT;
"""

_log = logging.getLogger("millpond.cache")
# SQLite's own mutexes must not be held by another thread at the moment of a fork.
_using_sqlite = ForkBarrier()


def _close_between_forks(connection: sqlite3.Connection) -> None:
    """The collector calls this on any thread and under any lock, so it never waits."""

    def close() -> None:
        with _using_sqlite:
            connection.close()

    if _using_sqlite.is_mine():
        close()
    else:
        start_thread(close)


class Row(NamedTuple):
    name: str
    bytes: int
    used_at: float
    passing: bool = False  # part of a loop, outside its resident share
    subject: str | None = None  # what a record is about


class Totals(NamedTuple):
    bytes: int
    passing_bytes: int
    booted_at: float | None  # the boot during which the rows were last checked against the files


class TornLedgerError(OSError):
    """The ledger was unreadable and has been removed; trying again rebuilds it."""


class Transaction:
    """The ledger's queries, inside one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

    def totals(self) -> Totals:
        found = self._sql.execute("SELECT * FROM totals").fetchall()
        if len(found) != 1 or not all(type(total) is int and total >= 0 for total in found[0][:2]):
            raise sqlite3.DatabaseError("the totals are damaged")
        return Totals(*found[0])

    def rows(self) -> list[Row]:
        return [Row(*row) for row in self._sql.execute("SELECT * FROM entries")]

    def oldest(self, *, passing: bool) -> Row | None:
        query = "SELECT * FROM entries WHERE passing = ? ORDER BY used_at LIMIT 1"
        found = self._sql.execute(query, (passing,)).fetchall()
        return Row(*found[0]) if found else None

    def oldest_resident_block(self) -> Row | None:
        query = (
            "SELECT * FROM entries WHERE passing = 0 AND subject IS NULL ORDER BY used_at LIMIT 1"
        )
        found = self._sql.execute(query).fetchall()
        return Row(*found[0]) if found else None

    def about(self, prefix: str) -> list[str]:
        query = "SELECT name FROM entries WHERE subject >= ? AND subject < ?"
        bounds = _storable(prefix), _storable(prefix + "\U0010ffff")
        return [name for (name,) in self._sql.execute(query, bounds)]

    def put(self, rows: Sequence[Row]) -> None:
        # Few statements, because each one queues for the GIL while others wait for the ledger.
        for at in range(0, len(rows), 128):
            batch = rows[at : at + 128]
            self._sql.execute(
                f"INSERT INTO entries VALUES {','.join(['(?,?,?,?,?)'] * len(batch))} "
                "ON CONFLICT (name) DO UPDATE SET bytes = excluded.bytes, "
                "used_at = excluded.used_at, passing = excluded.passing, "
                "subject = excluded.subject",
                [field for row in batch for field in (*row[:4], _storable(row.subject))],
            )

    def touch(self, uses: Iterable[tuple[float, bool, str]]) -> None:
        """Each use is (time, whether as a passing block, name)."""
        query = "UPDATE entries SET used_at = ?, passing = max(passing, ?) WHERE name = ?"
        self._sql.executemany(query, uses)

    def bring_back(self, *, now: float, later_than: float) -> None:
        """Rows dated so late are from a clock that has since been set back. Their order stays."""
        query = "SELECT max(used_at) FROM entries WHERE passing IN (0, 1) AND used_at > ?"
        [(latest,)] = self._sql.execute(query, (later_than,)).fetchall()
        if isinstance(latest, float):
            self._sql.execute(
                "UPDATE entries SET used_at = used_at - ? WHERE passing IN (0, 1) AND used_at > ?",
                (latest - now, now),
            )

    def drop(self, names: Iterable[str]) -> None:
        self._sql.executemany("DELETE FROM entries WHERE name = ?", zip(names))

    def mark_checked(self, booted_at: float) -> None:
        self._sql.execute(
            "UPDATE totals SET booted_at = ?, (bytes, passing_bytes) = "
            "(SELECT coalesce(sum(bytes), 0), coalesce(sum(bytes * passing), 0) FROM entries)",
            (booted_at,),
        )


class Ledger:
    """The SQLite database of entries' sizes and recency, used one transaction at a time."""

    def __init__(self, path: str, locks: Locks) -> None:
        self.path, self._locks = path, locks
        self._connection: sqlite3.Connection | None = None
        self._close: Callable[[], object] = lambda: None
        self._inode: int | None = None
        self._turn = ForkSafeLock()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._holder_is_frozen = False
        self._inode = None  # makes the next transaction reconnect

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Sole use of the ledger. Raises OSError if it is broken or its holder is frozen."""
        if self._turn.is_mine():
            raise OSError(f"a finalizer has interrupted this thread's use of {self.path}")
        with self._turn:
            self._acquire()
            try:
                with _using_sqlite, self._translating_errors(), self._connect() as connection:
                    yield Transaction(connection)
            finally:
                self._locks.release(_LOCK_NAME)

    def _acquire(self) -> None:
        for waited in polls():
            if self._locks.try_acquire(_LOCK_NAME):
                self._holder_is_frozen = False
                if waited > _NOTABLE_SECONDS:
                    _log.debug("waited %.1f s for another process to leave the ledger", waited)
                return
            if self._holder_is_frozen or waited > _PATIENCE_SECONDS:
                self._holder_is_frozen = True
                raise TimeoutError(f"another process has stopped while holding {self.path}")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as cause:
            self._disconnect()
            code = getattr(cause, "sqlite_errorname", "")
            if code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READO")):
                raise OSError(f"{self.path}: {cause}") from cause
            for path in (self.path + "-journal", self.path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
            raise TornLedgerError(f"{self.path}: {cause}") from cause

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._inode is not None and self._inode == inode_of(self.path):
            return self._connection
        self._disconnect()
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
        # Our own lock stands in for SQLite's, which does not survive a fork.
        escaped = self.path.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
        uri = f"file:{escaped}?nolock=1"
        self._connection = connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
        self._close = closer = weakref.finalize(self, _close_between_forks, connection)
        closer.atexit = False  # the last uses are written at exit
        connection.execute("PRAGMA synchronous = OFF")
        if not connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
            connection.executescript(_SCHEMA)
        self._inode = inode_of(self.path)
        return connection

    def _disconnect(self) -> None:
        self._close()
        self._connection = None


def _storable(subject: str | None) -> str | None:
    """A file's name need not be Unicode, but SQLite's text must be."""
    return subject and subject.encode(errors="backslashreplace").decode()
