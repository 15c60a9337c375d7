"""Gradients as ops added to a graph."""

import sys

import numpy as np
import pytest

import millpond.engine as mp

OPAQUE = mp.register_op(mp.Op("test_opaque", np.negative))


@pytest.fixture
def graph():
    return mp.Graph()


def run(fetches):
    return [each.tolist() for each in mp.Session(fetches[0].graph).run(fetches)]


@pytest.mark.parametrize("start", [None, 1, 2])
def test_matrix_product(graph, start):
    a, b = graph.constant([[1.0, 2], [3, 4]]), graph.constant(np.eye(2))
    dx = start and [graph.constant(np.full((2, 2), float(start)))]
    expected = np.array([[[1, 1], [1, 1]], [[4, 4], [6, 6]]]) * (start or 1)
    assert run(mp.gradients([a @ b], [a, b], dx)) == expected.tolist()


def test_separate_calls_several_ys_and_starting_gradients(graph):
    x, y = graph.constant(3.0), graph.constant(7.0)
    product = x * y
    assert run(mp.gradients(product, x) + mp.gradients(product, y)) == [7, 3]
    assert run(mp.gradients([product, x + y], [x, y])) == [8, 4]
    assert run(mp.gradients([product, x + y], [x, y], dx=[2, 10])) == [24, 16]


def test_intermediate_unconnected_and_higher_order_gradients(graph):
    x = graph.constant(2.0)
    square = x * x
    by_square, by_x, by_other = mp.gradients(square * x, [square, x, graph.constant(1.0)])
    assert by_other is None
    assert run([by_square, by_x, *mp.gradients(by_x, x)]) == [2, 12, 12]


def test_new_ops_live_under_a_fresh_prefix(graph):
    x = graph.constant(3.0)
    y = x * x
    for prefix in ("gradients/", "gradients_1/"):
        before = len(graph.nodes)
        mp.gradients(y, x)
        assert {node.name[: len(prefix)] for node in graph.nodes[before:]} == {prefix}


@pytest.mark.parametrize(
    "prefixes", [("g", "g_1"), ("s/g", "s/g_1"), ("s/g", "s_1/g"), ("g", "g/sub")]
)
def test_unused_prefixes_are_accepted(graph, prefixes):
    x = graph.constant(3.0)
    for prefix in prefixes:
        assert mp.gradients(x * x, x, prefix=prefix)[0].name.startswith(f"{prefix}/")


@pytest.mark.parametrize(("first", "second"), [("g", "g"), ("g/sub", "g"), ("g", None)])
def test_used_prefix_is_invalid(graph, first, second):
    x = graph.constant(3.0)
    (made,) = mp.gradients(x * x, x, prefix=first)
    second = second or made.node.name
    with pytest.raises(ValueError, match=second):
        mp.gradients(x * x, x, prefix=second)


@pytest.mark.parametrize("dx", [None, [1.0]])
def test_op_without_a_gradient_is_named_and_nothing_is_left_behind(graph, dx):
    x = graph.constant(3.0)
    y = mp.exp(mp.apply(OPAQUE, x))
    before = graph.nodes
    with pytest.raises(KeyError, match="test_opaque"):
        mp.gradients(y, x, dx, prefix="g")
    assert graph.nodes == before
    assert run(mp.gradients(y * x, y, dx, prefix="g")) == [3]


def python_calls(function):
    """How many calls `function` makes: a measure of time that a busy machine does not blur."""
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def deep_gradient(depth):
    graph = mp.Graph()
    x = y = graph.placeholder(float, ())
    for level in range(depth):
        y = mp.sin(y) if level % 2 else y + x
    return mp.Session(graph).run([y, *mp.gradients(y, x)], {x: 0.0})


def test_graph_10000_ops_deep_builds_differentiates_and_runs():
    assert deep_gradient(10_000) == [0, 5001]


def test_work_is_linear_in_the_depth():
    small, large = (python_calls(lambda n=depth: deep_gradient(n)) for depth in (100, 400))
    assert large < 4.1 * small
