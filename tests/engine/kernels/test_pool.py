"""The pool runs each task once, whoever calls it, and compiled code outlives a process."""

import math
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from millpond.engine.kernels.cpu._threads import _pool
from millpond.engine.kernels.cpu._threads._launch import NativeStep, launch
from millpond.engine.kernels.cpu._threads._pool import thread_count
from millpond.engine.kernels.cpu.jit import _math, _object_cache


def emit_count(code):
    """Counts each task's runs, and notes whose scratch it was given."""
    counts, owners, (delay,) = code.pointer("int64"), code.pointer("int64"), code.integers(1)
    with code.loop(code.start, code.stop) as task:
        counts.store(task, counts.load(task) + 1)
        owners.store(task, code.scratch.address)
        with code.when(delay > 0):
            code.call("usleep", delay.ir.type, delay.ir)


def counter(tasks, microseconds=0):
    counts, owners = np.zeros((2, tasks), np.int64)
    step = launch((emit_count,), [counts, owners, microseconds], tasks=tasks, work=2**20)
    return step, counts, owners


def threads_used():
    step, counts, owners = counter(100, microseconds=1000)
    step()
    step()
    assert (counts == 2).all()
    return len(set(owners))


def hammer(tasks):
    step, counts, _ = counter(tasks)
    merged = NativeStep.merge([step] * 50)
    for _ in range(100):
        merged()
    return set(counts)


@pytest.mark.parametrize("tasks", [1, 2, 7, 1000])
def test_each_task_runs_once_per_launch(tasks):
    assert hammer(tasks) == {5000}


def test_several_threads_may_launch_at_once():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(hammer, [3, 64, 500, 9] * 3)) == [{5000}] * 12


@pytest.mark.skipif(thread_count() < 2, reason="needs two cores")
def test_idle_workers_sleep_and_wake_again():
    assert threads_used() > 1
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.15
    assert threads_used() > 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_launch_gets_workers_of_its_own():
    step, counts, _ = counter(200, microseconds=1000)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(step)
        while not counts.any():
            time.sleep(0.001)
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(min(threads_used(), 2) + 10)
        )
        child.start()
        child.join(60)
    assert child.exitcode == min(thread_count(), 2) + 10
    assert (counts == 1).all()


@pytest.mark.parametrize(
    ("variable", "quota", "expected"),
    [("", "max 100000", 8), ("", "250000 100000", 2), ("", "1000 100000", 1), ("3,1", "1 1", 3)],
)
def test_the_number_of_threads(tmp_path, monkeypatch, variable, quota, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(_pool, "_CPU_QUOTA_FILE", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    assert thread_count.__wrapped__() == expected


def emit_function(code, name):
    x, out, size = code.pointer(), code.pointer(), code.integer()
    code.sweep(0, size, lambda i, lanes: out.store(i, getattr(_math, name)(x.load(i, lanes))))


@pytest.mark.parametrize(
    ("name", "exact", "absolute"),
    [
        ("exp", np.exp, 2e-38),
        ("tanh", np.tanh, 0),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 2e-38),
        ("normal_cdf", np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2), 3e-7),
    ],
)
def test_vector_functions_are_accurate_everywhere(name, exact, absolute):
    special = [0, 1e-20, -1e-4, 88.7, 88.8, 1e30, -1e30, np.inf, -np.inf, np.nan]
    x = np.concatenate([special, np.linspace(-100, 100, 200_001)]).astype(np.float32)
    out = np.empty_like(x)
    launch((emit_function, name), [x, out, x.size], tasks=1, work=x.size)()
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=6e-7, atol=absolute)


PROGRAM = """
import sys, numpy as np
from millpond.engine._ops import linear
print(linear(np.ones((1, 9), "f"), np.ones((9000, 9), "f")).numpy().sum())
print("millpond.engine.kernels.cpu.jit._code" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
def test_compiled_code_is_reused_unless_it_is_damaged_or_cannot_be_trusted(tmp_path):
    def compiles():
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
        total, compiled = output.split()
        assert float(total) == 81000
        return compiled == b"True"

    assert compiles()
    assert not compiles()
    for file in tmp_path.rglob("*.kernel"):
        file.write_bytes(file.read_bytes()[:100] + bytes(8) + b"\xff" + file.read_bytes()[109:])
    assert compiles()
    file.parent.chmod(0o777)
    assert compiles()


def test_the_folder_of_compiled_code_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(_object_cache, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(_object_cache, "MAX_FILES", 10)
    for index in range(35):
        _object_cache.remember(f"kernel{index}", b"code")
    assert 0 < len(list(tmp_path.rglob("*.kernel"))) <= 10
