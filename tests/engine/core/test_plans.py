"""Tracing, and what a replayed plan promises."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import millpond.engine as mp

LARGE = 100_000


def _bump(counter):
    counter += 1


BUMP = mp.register_op(
    mp.Op("test_bump", _bump, lambda x: [], lambda x: [], multiple=True, writes=(0,))
)


@pytest.fixture(params=[True, False], ids=["optimized", "plain"])
def function(request):
    return mp.function(optimize=request.param)


def test_traces_once_for_each_shape_dtype_and_static_value(function):
    traces = []

    @function
    def scale(x, factor):
        traces.append(factor)
        return x * factor

    calls = [([1], 2), ([5], 2), ([1, 1], 2), ([1.0], 2), ([1], 3), ([1], 3.0)]
    assert [scale(np.array(x), factor=n).tolist()[0] for x, n in calls] == [2, 10, 2, 2, 3, 3]
    assert len(traces) == 5


def test_signed_zeros_and_byte_orders_are_told_apart(function):
    divide = function(mp.divide)
    assert [divide(np.ones(()), zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    double = function(lambda x: x * 2)
    assert {double(np.ones(LARGE, order))[0].item() for order in ("<f4", ">f4") * 2} == {2}


def test_function_already_planned_is_still_seen_by_tapes_and_traces(function):
    square, x = function(mp.square), mp.tensor(3.0)
    square(x), square(x)
    assert mp.grad(square)(x).item() == 6
    assert [node.type for node in mp.function(lambda: square(x)).trace().body][-1] == "square"


def test_method_is_traced_for_each_object():
    class Scaler:
        def __init__(self, factor):
            self.factor = mp.tensor(factor)

        @mp.function
        def run(self, x):
            return x * self.factor

    assert [Scaler(n).run(np.int64(2)).item() for n in (3, 4)] == [6, 8]


def test_branching_on_a_traced_value_points_to_cond():
    with pytest.raises(TypeError, match="cond"):
        mp.function(lambda x: x if x > 0 else -x)(np.float32(1))


@pytest.mark.parametrize("size", [4, LARGE])
def test_results_share_no_memory_with_inputs_later_results_or_each_other(function, size):
    traced = function(lambda x: (x, *[x + 1] * 2, x.reshape(2, -1).T.reshape(-1)))
    x = np.arange(size, dtype=float)
    first, second = ([each.numpy() for each in traced(x + n)] for n in (0, 7))

    np.testing.assert_array_equal(first, [x, x + 1, x + 1, x.reshape(2, -1).T.ravel()])
    np.testing.assert_array_equal(second, np.add(first, 7))
    assert not np.shares_memory(first[1], first[2])
    assert not np.shares_memory(traced(x)[0].numpy(), x)


def test_views_add_no_steps_and_buffers_are_reused(function):
    @function
    def chain(x):
        for _ in range(20):
            x = mp.sin(x.reshape(10, 10)[:, :]).T.T[None]
        return x

    x = np.ones(100)
    chain(x)
    assert (chain.plan(x).step_count, chain.plan(x).buffer_bytes) == (20, 2 * x.nbytes)


def test_neighbouring_steps_are_merged():
    double, batches = mp.register_op(mp.Op("test_double", lambda x: x * 2)), []

    def merge(steps):
        batches.append(len(steps))
        return lambda: [step() for step in steps]

    @mp.kernel(double, "cpu")
    def bind(inputs, outputs):
        def step():
            np.multiply(inputs[0], 2, out=outputs[0])

        step.merge = merge
        return step

    traced = mp.function(lambda x: mp.apply(double, mp.apply(double, mp.apply(double, x)[::-1])))
    assert [traced(np.array([n, 0])).tolist() for n in (1, 2)] == [[0, 8], [0, 16]]
    assert batches == [3]


@pytest.mark.parametrize("size", [2, LARGE])
def test_effects_keep_their_order(function, size):
    counter = mp.zeros(size)

    @function
    def step():
        before = counter * 2
        mp.apply(BUMP, counter[:])
        scratch, untouched = mp.zeros(2), mp.zeros(2)
        mp.apply(BUMP, scratch)
        return before + counter * 2, scratch, untouched

    assert [[x[0].item() for x in step()] for _ in range(2)] == [[2, 1, 0], [6, 1, 0]]


def test_argument_changed_in_place_is_the_callers(function):
    counter, step = np.zeros(2), function(lambda x: mp.apply(BUMP, x))
    step(counter), step(counter)
    assert counter.tolist() == [2, 2]


@pytest.mark.parametrize(("resident", "loads"), [(True, 1), (False, 2)])
def test_weight_is_loaded_only_when_its_op_runs_and_is_never_copied(function, resident, loads):
    events, array = [], np.ones(3, np.float32)
    array.flags.writeable = False
    watch = mp.Op("test_watch", lambda x, w: events.append(np.shares_memory(w, array)) or x + w)
    first, second = (
        mp.Weight(lambda n=n: events.append(n) or array, dtype="f4", shape=[3], resident=resident)
        for n in "ab"
    )
    traced = function(lambda x: mp.apply(watch, mp.apply(watch, x, first), second))

    assert [traced(array).tolist() for _ in range(2)] == [[3] * 3] * 2
    assert events[:4] == ["a", True, "b", True]
    assert (events.count("a"), events.count(True)) == (loads, 4)


@pytest.mark.parametrize("trace", [lambda f: f, mp.function])
def test_streamed_weight_is_let_go_between_forward_and_backward(trace):
    loaded = []

    def load():
        assert not any(reference() is not None for reference in loaded)
        array = np.eye(2) * 3
        loaded.append(weakref.ref(array))
        return array

    weight = mp.Weight(load, dtype=float, shape=[2, 2], resident=False)
    gradient = trace(mp.grad(lambda x: x @ weight @ weight))
    assert [gradient(np.ones((1, 2))).tolist() for _ in range(2)] == [[[9, 9]]] * 2
    assert len(loaded) >= 4


def test_plan_works_after_a_run_that_failed(function):
    lookup = function(lambda x, i: mp.exp(x)[i])
    for _ in range(2):
        with pytest.raises(IndexError):
            lookup(np.zeros(2), np.int64(5))
        assert lookup(np.zeros(2), np.int64(1)).item() == 1


def test_threads_may_share_a_function(function):
    traced = function(lambda x: mp.cumsum(x * 2 + 1)[-1])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: traced(np.full(5000, n)).item(), range(100)))
    assert found == [5000 * (2 * n + 1) for n in range(100)]


def test_importing_the_engine_loads_nothing_heavy_and_every_public_name_exists():
    code = (
        "import sys, millpond.engine as mp; print(*sys.modules); "
        "[getattr(mp, name) for name in mp.__all__]"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    heavy = {"numba", "llvmlite", "google.protobuf", "fsspec", "millpond.engine._compiler._passes"}
    assert heavy.isdisjoint(run.stdout.split())
