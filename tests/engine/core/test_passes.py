"""The built-in passes, and those plugged in from outside."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import millpond.engine as mp

FUSIBLE = (130, 131)  # large enough to be fused, with rows that end between vectors


def types(function, *args):
    return [node.type for node in function.plan(*args).function.body]


def test_unused_constant_and_repeated_work_is_removed():
    @mp.function
    def wasteful(x):
        mp.tan(x)
        return mp.sin(x + 1) * mp.sin(x + 1) * mp.exp(mp.zeros(()))

    x = np.arange(3.0)
    np.testing.assert_allclose(wasteful(x).numpy(), np.sin(x + 1) ** 2)
    ops = [name for name in types(wasteful, x) if name != "constant"]
    assert ops == ["add", "sin", "multiply", "multiply"]


def test_constants_that_merely_compare_equal_stay_apart():
    positive, negative = mp.function(lambda x: (x / 0.0, x / -0.0))(np.ones(()))
    assert (float(positive), float(negative)) == (np.inf, -np.inf)


def test_optimized_graph_keeps_fetched_and_preserved_ops():
    graph = mp.Graph()
    x = graph.placeholder(np.float32, FUSIBLE, name="x")
    kept = x * 2
    fetches = [(kept + 1) * (x * 2), graph.constant(2) + 3]
    mp.exp(x)

    optimized = mp.optimize_graph(graph, fetches, preserve=[kept.node.name])

    names, feeds = [each.name for each in (*fetches, kept)], {"x:0": np.ones(FUSIBLE)}
    assert [optimized[name].node.type for name in names] == ["fused", "constant", "multiply"]
    assert "exp" not in optimized
    found = mp.Session(mp.Graph.from_bytes(optimized.to_bytes())).run(names, feeds)
    assert [each.flat[0] for each in found] == [6, 5, 2]
    (gradient,) = mp.gradients(optimized[names[0]], "x:0")
    assert mp.Session(optimized).run(gradient, feeds)[0, 0] == 10


def mixture(x, y):
    chosen = mp.where((x > y) & ~(x == 1) | (y <= -1), mp.sqrt(abs(x)), -mp.square(y))
    return mp.minimum(mp.maximum(chosen, y), x * y - 3) + mp.relu(x) / (x != y).astype(x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("other", ["whole", "row", "column", "scalar", "strided", "transposed"])
def test_fused_arithmetic_gives_numpys_bits(dtype, other):
    x, y = np.random.default_rng(0).normal(size=(2, *FUSIBLE)).astype(dtype)
    x[0, :4], y[1, :4] = [np.nan, np.inf, -np.inf, 0], [np.nan, np.inf, -np.inf, 0]
    y = mp.tensor(
        {
            "whole": y,
            "row": y[1],
            "column": y[:, :1],
            "scalar": y[2, 2],
            "strided": np.tile(y, 2)[::-1, :131],
            "transposed": np.asfortranarray(y),
        }[other]
    )
    traced = mp.function(lambda x: mixture(x, y))

    assert "fused" in types(traced, x)
    np.testing.assert_array_equal(traced(x).numpy(), mixture(mp.tensor(x), y).numpy(), strict=True)


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "erf", "rsqrt", "reciprocal"])
def test_fused_functions_of_narrow_floats_agree_with_their_references(name):
    def widened(x):
        return getattr(mp, name)(x.astype(np.float32))

    x = np.arange(2**16, dtype=np.uint16).view(mp.bfloat16)  # every value there is
    traced = mp.function(widened)

    assert types(traced, x) == ["fused"]
    np.testing.assert_allclose(traced(x).numpy(), widened(mp.tensor(x)).numpy(), 2e-6, 2e-38)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b * 0.5,
    lambda a, b: a - mp.tanh(b),
    lambda a, b: a / (b * b + 1),
    lambda a, b: mp.where(a > 0, a, b * 0.25),
    lambda a, b: mp.sin(a) + mp.cos(mp.ones(())),
    lambda a, b: a.T[::-1],
    lambda a, b: a.T.reshape(-1).reshape(a.shape),
    lambda a, b: a - b.mean(0),
    lambda a, b: mp.softmax(a) @ b,
    lambda a, b: mp.concatenate([a[1:], b[:1]]),
    lambda a, b: mp.stop_gradient(a) * b,
    lambda a, b: mp.recompute(lambda a: mp.sigmoid(a) * b)(a),
    lambda a, b: mp.cond(a[0, 0] > b[0, 1], lambda: a * 2, lambda: a - b),
    lambda a, b: mp.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, mp.sin(x) * b), (0, a))[1],
]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4)),
        min_size=3,
        max_size=10,
    ),
    st.sampled_from([3, 3, 128, 200]),
)
def test_random_programs_agree_eager_traced_and_optimized(program, size):
    def run(x, y):
        values = [x, y]
        for step, first, second in program:
            values.append(step(values[-first % len(values)], values[-second % len(values)]))
        return values[-2:]

    both = mp.value_and_grad(run, (0, 1))
    variants = [mp.function(both, optimize=False), mp.function(both)]
    for seed in range(2):
        inputs = np.random.default_rng(seed).normal(size=(2, size, size))
        expected = both(*inputs)
        for variant in variants:
            mp.tree_map(
                lambda a, b: np.testing.assert_allclose(
                    a.numpy(), b.numpy(), 1e-9, 1e-12, strict=True
                ),
                expected,
                variant(*inputs),
            )


def unchanged(graph, request, state):
    return graph


@pytest.mark.parametrize("field", ["device_type", "optimize"])
def test_plugin_needs_a_device_type_and_a_callback(field):
    fields = {"device_type": "D0", "optimize": unchanged}
    del fields[field]
    with pytest.raises(RuntimeError, match=field):
        mp.register_plugin(mp.Plugin(**fields))


def test_plugins_are_chosen_by_device_type_and_destroyed_once():
    destroyed = []
    first = mp.Plugin(
        device_type="D0", optimize=unchanged, create=lambda: "state", destroy=destroyed.append
    )
    with (
        mp.register_plugin(first),
        mp.register_plugin(mp.Plugin(device_type="D1", optimize=unchanged)),
    ):
        assert len(mp.create_optimizers(["D0", "D1"])) == 2
        (optimizer,) = mp.create_optimizers(["D0"])
        mp.function(mp.exp)(np.ones(1))
    assert destroyed == []
    optimizer.close(), optimizer.close()
    assert (destroyed, mp.create_optimizers(["D0"])) == (["state"], [])


def test_plugin_reads_the_request_and_rewrites_the_graph():
    seen = []

    def add_for_double(graph, request, state):
        (fetch,) = (graph[name] for name in request.fetches)
        seen.append((request.fetches, request.preserve, fetch.node.op, fetch.spec, state))
        x = graph[request.feeds[0]]
        graph.update_edge(x + x, fetch.node, 0)
        return mp.Graph.from_bytes(graph.to_bytes())

    graph = mp.Graph()
    y = -(graph.placeholder(np.float32, [None], name="x") * 2)
    plugin = mp.Plugin(
        device_type="CPU", optimize=add_for_double, create=lambda: 7, destroy=seen.append
    )
    with mp.register_plugin(plugin):
        assert mp.Session(graph).run(y, {"x:0": [1, 2]}).tolist() == [-2, -4]
        assert "multiply" not in mp.optimize_graph(graph, [y])

    request = (("negative:0",), {"x", "negative"}, mp.get_op("negative"), (np.float32, (2,)), 7)
    assert seen[:2] == [request, 7]


def test_plugin_switches_built_in_passes_off():
    def chain(x):
        return x + 1 + 2 + 3 + 4

    x, disable = np.ones(FUSIBLE), ["fusion", "buffer_reuse"]
    with mp.register_plugin(mp.Plugin(device_type="cpu", optimize=unchanged, disable=disable)):
        traced = mp.function(chain)
        traced(x)
    assert (types(traced, x).count("add"), traced.plan(x).buffer_bytes) == (4, 4 * x.nbytes)
    assert types(mp.function(chain), x).count("add") == 0
    with pytest.raises(ValueError, match="fission"):
        mp.register_plugin(mp.Plugin(device_type="cpu", optimize=unchanged, disable=["fission"]))


def test_pass_that_loses_a_fetch_is_caught():
    with (
        mp.register_pass(lambda graph, request: mp.Graph()),
        pytest.raises(RuntimeError, match="exp"),
    ):
        mp.function(mp.exp)(np.ones(1))
