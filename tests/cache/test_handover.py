"""A caller that has its result does not depend on the worker's running any further."""

import logging
import threading
import weakref

import pytest

from millpond.cache._base import Task, shielded
from millpond.cache._tuning.analysis import read_trace
from tests.support.caches import KIB, cached, noise


@pytest.fixture(autouse=True)
def stalled_workers(monkeypatch):
    """A worker that hands over bytes or a call's result gets no further until the test ends."""
    settle, test_has_ended = Task._settle, threading.Event()

    def settle_and_stall(task, result, error):
        stalls = result is not None and threading.current_thread() is not threading.main_thread()
        settle(task, result, error)
        if stalls:
            test_has_ended.wait(5)

    monkeypatch.setattr(Task, "_settle", settle_and_stall)
    yield
    test_has_ended.set()


def test_a_shielded_call_keeps_neither_its_argument_nor_its_result():
    argument = {"given"}
    result = shielded(set.copy)(argument)
    references = [weakref.ref(argument), weakref.ref(result)]
    del argument, result
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("ignore_range", [0, 1])
def test_a_fetch_is_in_the_trace_when_its_read_returns(origin, tmp_path, ignore_range):
    data = origin.put("a", noise(300 * KIB))
    origin.set(ignore_range=ignore_range)
    fs, path = cached(origin.http("a"), trace=tmp_path / "trace", block_size=256 * KIB)
    with fs.open(path) as file:
        file.seek(290 * KIB)
        assert file.read(10) == data[290 * KIB :][:10]
    assert read_trace(tmp_path / "trace").fetches.size.sum() == fs.stats().bytes_fetched > 0


def test_a_miss_is_logged_when_its_read_returns(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "millpond")
    (tmp_path / "a").write_bytes(b"bytes")
    fs, path = cached(tmp_path / "a")
    assert fs.cat_file(path, 0, 5) == b"bytes"
    assert "miss: fetched bytes 0 to 5" in caplog.text
