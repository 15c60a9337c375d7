"""A child forked while another thread is inside SQLite hangs on the mutex that it held."""

import sqlite3
import threading

import pytest

from millpond.cache._disk._ledger import Ledger
from millpond.cache._disk._locks import Locks


def test_a_dropped_ledger_is_closed_only_while_forks_are_kept_out(tmp_path):
    busy, *dropped = (Ledger(f"{tmp_path}/{n}", Locks(f"{tmp_path}/{n}.locks")) for n in range(2))
    with dropped[0].transaction() as book:
        connection = book._sql
    with busy.transaction():  # holds the lock that a fork takes
        dropper = threading.Thread(target=dropped.clear)
        dropper.start()
        dropper.join(10)
        assert not dropper.is_alive()
        assert connection.execute("SELECT 1").fetchall() == [(1,)]
    del busy
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        connection.execute("SELECT 1")
