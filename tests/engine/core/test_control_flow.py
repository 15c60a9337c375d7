"""Loops and branches, on values, in traces and in graphs."""

import numpy as np
import pytest

import millpond.engine as mp


def in_a_graph(function):
    def run(*values):
        graph = mp.Graph()
        inputs = [graph.placeholder(np.asarray(x).dtype, np.shape(x)) for x in values]
        names = mp.tree_map(lambda result: result.name, function(*inputs))
        feeds = {each.name: value for each, value in zip(inputs, values, strict=True)}
        return mp.Session(mp.Graph.from_bytes(graph.to_bytes())).run(names, feeds)

    return run


@pytest.fixture(params=["eager", "traced", "graph"])
def call(request):
    wrap = {"eager": lambda f: f, "traced": mp.function, "graph": in_a_graph}[request.param]
    return lambda f, *values: mp.tree_map(lambda x: x.tolist(), wrap(f)(*map(mp.tensor, values)))


def chase(a, b):
    return mp.while_loop(lambda a, b: a < b, lambda a, b: (a + b + 1, b), (a, b))


def nested(a, b):
    def body(a, b):
        _, b = mp.while_loop(lambda i, b: i < 3, lambda i, b: (i + 2, b + 1), (a, b), name="inner")
        return a + b, b

    return mp.while_loop(lambda a, b: a < 6, body, (a, b), name="outer")


def squaring(x):
    return mp.while_loop(lambda x: x < 10, lambda x: x * x, x)


def test_loop_runs_while_its_condition_holds(call):
    assert call(chase, -9, 2) == (3, 2)
    assert call(chase, 5, 2) == (5, 2)
    assert call(nested, 0, 0) == (8, 3)


def test_variables_may_be_taken_as_one_nest(call):
    def count(n):
        pair = mp.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + s[0]), (0, 0))
        return mp.while_loop(lambda s: s["x"] < 9, lambda s: {"x": s["x"] * 2}, {"x": pair[1]})

    assert call(count, 4) == {"x": 12}


def test_names_nest():
    graph = mp.Graph()
    nested(graph.constant(0), graph.constant(0))
    inner = graph["outer"].attr("body").graph["outer/body/inner"]
    assert inner.attr("cond").graph["outer/body/inner/cond/less"].type == "less"
    assert "outer/body/inner/cond/less" in str(graph)


def test_gradients_follow_the_iterations_actually_run(call):
    counting = mp.grad(lambda i: mp.while_loop(lambda i: i < 10, lambda i: i + 1, i))
    assert call(counting, 0.0) == 1
    assert call(mp.value_and_grad(squaring), 2.0) == (16, 32)
    assert call(mp.value_and_grad(squaring), 11.0) == (11, 1)


def test_loop_has_gradients_of_higher_orders(call):
    second = mp.grad(mp.grad(squaring))
    assert (call(second, 2.0), call(mp.grad(second), 2.0)) == (48, 48)


def recurrent(x, w):
    def step(i, h):
        h = mp.cond(i % 2 == 0, lambda: mp.tanh(h @ w), lambda: h * x)
        return i + 1, mp.while_loop(lambda j, g: j < i, lambda j, g: (j + 1, mp.sin(g)), (0, h))[1]

    return mp.while_loop(lambda i, h: i < 4, step, (0, x))[1]


def test_nested_control_flow_gives_gradients_to_what_it_closes_over(call):
    x, w = np.random.default_rng(0).normal(size=(2, 2, 2))
    found = call(mp.grad(recurrent, (0, 1)), x, w)
    for argnum in (0, 1):
        expected = mp.numerical_gradient(recurrent, x, w, argnum=argnum)
        np.testing.assert_allclose(found[argnum], expected.numpy(), rtol=1e-5)
    mp.check_gradients(mp.function(recurrent), x, w)


def test_variable_may_grow_but_then_has_no_gradient():
    def doubling(x):
        return mp.while_loop(lambda x: x.sum() < 7, lambda x: mp.concatenate([x, x]), x)

    assert mp.function(doubling)(np.ones(1)).shape == (8,)
    with pytest.raises(NotImplementedError, match="changes shape"):
        mp.function(mp.grad(doubling))(np.ones(1))


def test_loop_that_draws_random_numbers_needs_a_seed_for_its_gradient():
    def noisy(x, seeded):
        def step(i, x):
            return i + 1, x * mp.random_uniform((), seed=i if seeded else None)

        return mp.while_loop(lambda i, x: i < 3, step, (0, x))[1]

    traced = mp.function(mp.value_and_grad(noisy))
    value, gradient = traced(np.float64(1), True)
    assert float(value) == pytest.approx(float(gradient))
    with pytest.raises(ValueError, match="seed"):
        traced(np.float64(1), False)


def abandon(x):
    raise ValueError("abandoned")


@pytest.mark.parametrize(
    ("changes", "culprit"),
    [
        (lambda x: {"init": ()}, "variable"),
        (lambda x: {"cond": None}, "condition"),
        (lambda x: {"cond": lambda v: None}, "condition"),
        (lambda x: {"body": lambda v: None}, "body"),
        (lambda x: {"body": abandon}, "abandoned"),
        (lambda x: {"name": ""}, "name"),
        (lambda x: {"cond": lambda v: v + 1}, "boolean scalar"),
        (lambda x: {"cond": lambda v: mp.stack([v, v]) < 1}, "boolean scalar"),
        (lambda x: {"body": lambda v: x}, "x:0"),
        (lambda x: {"body": lambda v: v.astype(np.float32)}, "float32"),
        (lambda x: {"init": (x, 1), "body": lambda a, b: (a,)}, "2 items"),
    ],
)
def test_invalid_loop_leaves_the_outer_graph_untouched(changes, culprit):
    graph = mp.Graph()
    x = graph.placeholder(np.int32, (), name="x")
    arguments = {"cond": lambda v: v < 3, "body": lambda v: v + x, "init": x, **changes(x)}
    with pytest.raises(ValueError, match=culprit):
        mp.while_loop(**arguments)
    assert (graph.nodes, x.consumers) == ([x.node], [])


def test_only_the_chosen_branch_runs_and_has_a_gradient(call):
    def pick(x, i):
        return mp.cond(i < 2, lambda x: x[i] ** 2, lambda x: x.sum(), x)

    assert call(mp.value_and_grad(pick), [3.0, 4.0], 1) == (16, [0, 8])
    assert call(mp.value_and_grad(pick), [3.0, 4.0], 9) == (7, [1, 1])


def test_branch_sees_the_same_random_numbers_in_its_gradient(call):
    def noisy(x):
        return mp.cond(x.sum() > 0, lambda: mp.dropout(x, 0.5), lambda: x)

    value, gradient = call(mp.value_and_grad(noisy), np.ones(40))
    assert value == gradient
    assert set(value) == {0, 2}


@pytest.mark.parametrize("if_false", [lambda x: (x, x), lambda x: x > 0, lambda x: None])
def test_branches_must_agree(if_false):
    x = mp.Graph().placeholder(float, ())
    with pytest.raises(ValueError, match="if_false"):
        mp.cond(x > 0, lambda x: x, if_false, x)
