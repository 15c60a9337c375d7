"""A child forked while another thread is inside SQLite hangs on the mutex that it held."""

import sqlite3
import threading

from millpond.cache._disk._ledger import Ledger
from millpond.cache._disk._locks import Locks
from tests.support.caches import wait_until


def is_closed(connection):
    try:
        return connection.total_changes < 0
    except sqlite3.ProgrammingError:
        return True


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
    wait_until(lambda: is_closed(connection))
