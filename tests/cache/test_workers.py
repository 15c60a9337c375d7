"""The threads, tasks and locks on which "every call ends" rests."""

import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import OrderedDict
from concurrent.futures import CancelledError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millpond.cache._base import (
    CannotWaitError,
    ForkSafeLock,
    Lru,
    Task,
    Workers,
    first_done,
    shielded,
)
from tests.support.caches import wait_until
from tests.support.interrupts import at_every_step, ctrl_c


def test_a_pool_runs_as_many_at_once_as_its_limit_and_no_more():
    barrier, running, peaks = threading.Barrier(4, timeout=20), set(), []

    def meet(number):
        running.add(number)
        barrier.wait()
        peaks.append(len(running))
        running.remove(number)
        return number

    assert list(Workers(4).map(meet, range(40))) == list(range(40))
    assert max(peaks) == 4


def test_urgent_work_overtakes_and_cancelled_work_never_runs():
    workers, gate, order = Workers(1), threading.Event(), []
    workers.submit(lambda: gate.wait(20))
    cancelled, last = (workers.submit(lambda name=name: order.append(name)) for name in "ab")
    workers.run(lambda: order.append("urgent"), urgent=True)
    assert cancelled.cancel()
    gate.set()
    last.result(20)
    assert (order, last.cancel()) == (["urgent", "b"], False)
    with pytest.raises(CancelledError):
        cancelled.result()


def test_the_threads_of_a_burst_end_although_work_trickles_on(monkeypatch):
    monkeypatch.setattr("millpond.cache._base._workers._IDLE_SECONDS", 0.2)
    workers, together = Workers(20), threading.Barrier(20)
    for task in [workers.submit(lambda: together.wait(20)) for _ in range(20)]:
        task.result(20)
    deadline = time.monotonic() + 20
    while len(workers._threads) > 4:
        assert workers.submit(lambda: 1).result(20) and time.monotonic() < deadline


def test_a_lock_leaves_no_memory_behind():
    tracemalloc.start()
    try:
        for _ in range(10_000):
            ForkSafeLock()
        kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
    finally:
        tracemalloc.stop()
    assert len(kept.traces) < 100


def test_a_wait_ends_with_the_first_task_or_the_time():
    slow, quick = Task(), Task()
    assert first_done([slow, quick], 0.01) is None
    threading.Timer(0.01, quick.set_result, [1]).start()
    assert first_done([slow, quick], 20) is quick


@pytest.mark.parametrize("is_new", [True, False])
def test_ctrl_c_at_any_step_leaves_a_pool_and_a_lock_usable(is_new):
    pools, lock = [Workers(1)], ForkSafeLock()

    def use(_):
        with lock:
            pools[-1].submit(int).result()

    def take_lock():
        with lock:
            return "free"

    for _ in at_every_step(use, ctrl_c):
        assert pools[-1].submit(take_lock).result(20) == "free"
        pools += [Workers(1)] * is_new


def test_a_pool_can_be_used_in_the_middle_of_any_step_of_its_use():
    pools, results = [Workers(1)], []
    for _ in at_every_step(
        lambda _: pools[-1].submit(int).result(20),
        lambda: results.append(pools[-1].submit(int).result(20)),
    ):
        pools.append(Workers(1))
    assert len(results) > 10


def test_shielded_work_cleans_up_after_ctrl_c_has_taken_its_caller():
    events = []

    @shielded
    def work():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            Task().result(20)
        except CancelledError:
            events.append("cleaned up")

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    wait_until(lambda: events, 10)


def test_a_handler_raises_rather_than_wait_for_a_lock_that_it_interrupted(monkeypatch):
    monkeypatch.setattr("millpond.cache._base._tasks._DEADLOCK_SECONDS", 0)
    lock = ForkSafeLock()

    @shielded
    def work():
        with lock:
            time.sleep(0.05)

    previous = signal.signal(signal.SIGUSR1, lambda *_: work())
    try:
        signal.raise_signal(signal.SIGUSR1)  # it may wait as long as it likes while none is held
        with lock, pytest.raises(CannotWaitError, match="signal handler"):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_gets_an_error_for_its_parents_task_and_threads_of_its_own():
    workers, gate = Workers(1), threading.Event()
    task = workers.submit(lambda: gate.wait(20))
    if not (child := os.fork()):
        try:
            task.result(20)
        except CannotWaitError:
            os._exit(workers.submit(lambda: 7).result(20))
        finally:
            os._exit(1)
    gate.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_work_is_done_until_the_interpreter_stops_its_threads_and_then_refused():
    script = """if True:
        import atexit, threading, time
        from millpond.cache._base import Workers
        workers = Workers(1)
        def say(text, workers=workers, print=print):
            try:
                print(workers.submit(text.lower).result())
            except OSError:
                print("refused")
        class Last:
            def __del__(self, say=say):
                say("finalizer")
        last = Last()
        atexit.register(say, "atexit")
        threading.Timer(0.1, say, ["late thread"]).start()
        Workers(1).run(threading.Event().wait)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == ("late thread\natexit\nrefused\n", "")


def test_work_is_done_by_its_caller_where_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    assert Workers(2).submit(threading.get_ident).result(0) == threading.get_ident()


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.none() | st.integers(0, 12)), max_size=30))
def test_the_lru_keeps_the_latest_entries_that_fit(uses):
    lru, model = Lru(10), OrderedDict()
    for key, weight in uses:
        if weight is None:
            weight = model.get(key)
            assert lru.get(key) == weight
        else:
            lru.put(key, weight, weight)
        model.pop(key, None)
        if weight is not None and weight <= 10:
            model[key] = weight
        while sum(model.values()) > 10:
            model.popitem(last=False)
        assert (dict(lru.items()), lru.weight) == (model, sum(model.values()))
