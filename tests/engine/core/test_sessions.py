"""Running graphs, whole and in stages."""

import numpy as np
import pytest

import millpond.engine as mp


@pytest.fixture
def graph():
    graph = mp.Graph()
    graph.add_op("add", [graph.placeholder(np.int32, (), name="feed"), np.int32(2)], name="add")
    return graph


def test_feed_plus_two(graph):
    result = mp.Session(graph).run(graph["add:0"], {graph["feed:0"]: 3})
    assert (result.dtype, result.shape, result) == (np.int32, (), 5)


def test_fetches_keep_their_nesting_and_any_tensor_can_be_fed(graph):
    doubled = graph["add:0"] * 2
    found = mp.Session(graph).run({"x": [doubled, "add:0"], "op": "multiply"}, {"add:0": 4})
    assert found == {"x": [8, 4], "op": None}


@pytest.mark.parametrize(
    "feeds", [{}, {"feed:0": [1, 2]}, {"feed:0": 1.5}, {"feed:0": 2**40}, {"feed": 1}]
)
def test_missing_or_unfit_feed_is_invalid(graph, feeds):
    with pytest.raises(ValueError, match="feed:0"):
        mp.Session(graph).run("add:0", feeds)


def test_open_shapes_are_fixed_by_each_run():
    graph = mp.Graph()
    x, y = graph.placeholder(float), graph.placeholder(float)
    total = mp.mean(x * y)
    session, fetches = mp.Session(graph), [total, *mp.gradients(total, x)]

    assert session.run(fetches, {x: 2, y: [1, 3]}) == [4, 2]
    assert session.run(fetches, {x: [[1], [2]], y: [2, 4]})[1].tolist() == [[1.5], [1.5]]
    with pytest.raises(ValueError, match="multiply"):
        session.run(total, {x: [1, 2], y: [1, 2, 3]})


def test_ops_added_later_run_on_the_same_session(graph):
    session = mp.Session(graph)
    session.run("add:0", {"feed:0": 3})
    assert session.run(-graph["add:0"], {"feed:0": 7}) == -9


def test_session_is_extended_from_bytes(graph):
    session, grown = mp.Session(graph), mp.Graph.from_bytes(graph.to_bytes())
    session.run("add:0", {"feed:0": 3})
    grown.add_op("negative", [grown["add:0"]], name="neg")

    session.extend(grown.to_bytes())

    assert session.run("neg:0", {"feed:0": 7}) == -9
    with pytest.raises(ValueError, match="damaged"):
        session.extend(grown.to_bytes()[:-1])
    other = mp.Graph()
    other.constant(1, name="add")
    with pytest.raises(ValueError, match="add"):
        session.extend(other.to_bytes())


@pytest.fixture
def staged():
    graph = mp.Graph()
    a, b = (graph.placeholder(np.int32, (), name=name) for name in "AB")
    graph.placeholder(np.int32, (), name="C")
    first = a + 2
    second = first + b
    return mp.Session(graph).partial_run([first, second], [a, b]), first, second


def test_partial_run_is_fed_in_stages(staged):
    run, first, second = staged
    assert run.run(first, {"A:0": 1}) == 3
    assert run.run(second, {"B:0": 4}) == 7


def test_partial_run_refuses_undeclared_repeated_and_missing_feeds(staged):
    run, first, second = staged
    run.run(first, {"A:0": 1})
    for fetch, feeds, culprit in (
        (second, {"C:0": 1, "B:0": 1}, "C:0"),
        (second, {"A:0": 1, "B:0": 1}, "A:0"),
        (second, {}, "B:0"),
        (first, {}, first.name),
    ):
        with pytest.raises(ValueError, match=culprit):
            run.run(fetch, feeds)
    assert run.run(second, {"B:0": 4}) == 7


def test_partial_run_runs_a_random_op_once():
    with mp.Graph() as graph:
        noise = mp.random_uniform(())
        shifted = noise + graph.placeholder(np.float32, (), name="x")
    run = mp.Session(graph).partial_run([noise, shifted], ["x:0"])
    assert run.run(noise) == run.run(shifted, {"x:0": 0})


def test_requested_device_is_set_after_building_and_read_back():
    graph = mp.Graph()
    least = mp.min(graph.constant([3, 2, 5]), 0)
    least.node.device = "/device:CPU:0"

    assert (least.node.device, mp.Session(graph).run(least)) == ("cpu", 2)
    with pytest.raises(ValueError, match="tpu:3"):
        least.node.device = "tpu:3"


def test_changing_a_loaded_edge_fails_that_session_only(graph):
    session = mp.Session(graph)
    session.run("add:0", {"feed:0": 3})
    graph.update_edge(graph["feed:0"], graph["add"], 1)

    with pytest.raises(RuntimeError, match="add"):
        session.run("add:0", {"feed:0": 3})
    assert mp.Session(graph).run("add:0", {"feed:0": 3}) == 6


def test_changing_a_device_matters_only_once_the_op_is_loaded(graph):
    session = mp.Session(graph)
    session.run("add:0", {"feed:0": 3})
    negated = -graph["add:0"]
    negated.node.device = "cpu"
    assert session.run(negated, {"feed:0": 3}) == -5

    graph["add"].device = "cpu"
    with pytest.raises(RuntimeError, match="add"):
        session.run("add:0", {"feed:0": 3})


def test_variables_live_in_the_session_and_follow_control_dependencies():
    graph = mp.Graph()
    counter = graph.variable(np.int64, (), name="counter")
    start, increment = counter.assign(10), counter.assign(counter.read() + 1)
    with graph.scope(after=[increment]):
        afterwards = counter.read()

    with mp.Session(graph) as session:
        session.run(start.node)
        assert [session.run(x) for x in (afterwards, afterwards, counter.read())] == [11, 12, 12]
    with pytest.raises(RuntimeError, match="counter"):
        mp.Session(graph).run(afterwards)
    with pytest.raises(RuntimeError, match="closed"):
        session.run(afterwards)
