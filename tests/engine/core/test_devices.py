"""Virtual devices, placement, and graphs partitioned among devices."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import millpond.engine as mp
from tests.engine.core.test_ops import CASES, assert_agree, inputs_of, with_gradients
from tests.engine.core.test_passes import STEPS
from tests.engine.core.test_plans import BUMP, LARGE

WAYS = {"eager": lambda f: f, "traced": mp.function, "plain": mp.function(optimize=False)}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def test_asking_for_two_cpus_lists_two():
    code = (
        "import millpond.engine as mp; "
        "print(mp.list_devices('cpu'), mp.virtual_devices('CPU:0', 2), mp.list_devices('CPU'))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout == "['cpu'] ['cpu', 'cpu:1'] ['cpu', 'cpu:1']\n"


def test_virtual_accelerators_share_their_hardware_and_renumber_nothing(sealed):
    assert mp.virtual_devices("sealed:0", 2) == mp.virtual_devices("sealed:2", 2)
    assert mp.virtual_devices("sealed:0", 2) == ["sealed:0", "sealed:2"]
    assert mp.list_devices("sealed") == ["sealed:0", "sealed:1", "sealed:2"]
    assert mp.tensor([1], "sealed:2").tolist() == [1]
    assert [backend.crossings for backend in sealed] == [2, 0]


@pytest.mark.parametrize(("device", "count", "culprit"), [("cpu", 0, "0"), ("tpu", 2, "tpu")])
def test_impossible_virtual_devices_are_invalid(device, count, culprit):
    with pytest.raises(ValueError, match=culprit):
        mp.virtual_devices(device, count)


def test_moving_copies_and_staying_does_not(devices):
    x = mp.tensor([1.0, 2.0])
    moved = x.to(f"/device:{devices[1].upper()}")

    assert (moved.device, moved.tolist()) == (devices[1], [1, 2])
    assert not np.shares_memory(moved.numpy(), x.numpy())
    assert moved.to(devices[1]) is mp.tensor(moved) is moved
    assert repr(moved) == f"tensor([1., 2.], dtype=float64, device='{devices[1]}')"


def test_op_runs_with_its_first_input_that_is_not_on_the_cpu(devices, way):
    def mix(a, b, c):
        return [a + 1, a + b, c * b, mp.zeros_like(c), b.to("cpu") + a, *mp.identity_n([a, c])]

    inputs = [mp.tensor([n + 2.0], device) for n, device in enumerate(devices)]
    found = way(mix)(*inputs)
    assert [x.item() for x in found] == [3, 5, 12, 0, 5, 2, 4]
    assert [x.device for x in found] == [devices[n] for n in (0, 1, 2, 2, 0, 0, 2)]


def test_function_is_traced_for_each_placement(devices):
    traced = mp.function(lambda x: x + 1)
    assert [traced(mp.ones(1, device=device)).device for device in devices] == devices


@pytest.mark.parametrize("size", [2, LARGE])
def test_gradients_return_to_their_sources_devices(devices, way, size):
    def pipeline(x, w):
        return ((x * 2).to(devices[2]) * w).to("cpu").sum()

    gradient = way(mp.grad(pipeline, (0, 1)))
    for n in (3.0, 4.0):
        found = gradient(mp.full(size, n), mp.full(size, 5.0, device=devices[1]))
        assert [(x.device, x[-1].item()) for x in found] == [("cpu", 10), (devices[1], 2 * n)]


@pytest.mark.parametrize("name", ["mask", "reshape", "split", "conv", "layer_norm", "reshape_to"])
def test_views_and_open_shapes_work_in_an_accelerators_memory(sealed, way, name):
    ours, _, shapes = CASES[name]
    run = way(with_gradients(ours))
    for seed in range(2):
        inputs = inputs_of(shapes, seed)
        found = run(*(mp.tensor(x, "sealed:1") for x in inputs))
        assert_agree(found, [x.numpy() for x in with_gradients(ours)(*inputs)])
        assert {x.device for x in found} == {"sealed:1"}


def test_minimum_is_the_same_on_any_requested_device(devices):
    for device in devices:
        graph = mp.Graph()
        least = mp.min(graph.placeholder(np.int32, [3], name="x"), 0)
        least.node.device = device
        assert (least.node.device, mp.Session(graph).run(least, {"x:0": [3, 2, 5]})) == (device, 2)


def test_graph_is_partitioned_with_one_copy_for_each_tensor_and_device(sealed):
    def spread(x):
        near = mp.sin(x)
        far = near.to("sealed:0")
        return (far * 2 + near.to("sealed:0")).to("cpu") - near

    traced, x = mp.function(spread), np.arange(3.0)
    traced(x)
    before = sealed[0].crossings
    np.testing.assert_allclose(traced(x).numpy(), 2 * np.sin(x))

    partitions = traced.plan(x).partitions
    assert {device: sorted(n.type for n in nodes) for device, nodes in partitions.items()} == {
        "cpu": ["sin", "subtract", "transfer"],
        "sealed:0": ["add", "constant", "multiply", "transfer"],
    }
    assert sealed[0].crossings - before == 2  # the constant went once, with the first run


def test_partitioned_graph_is_saved_run_in_stages_and_differentiated(devices):
    graph = mp.Graph()
    x = graph.placeholder(float, [None], name="x")
    with graph.scope(device=devices[1]):
        hidden = x * graph.placeholder(float, (), name="w")
    with graph.scope(device=devices[2]):
        y = mp.square(hidden) + 1
    feeds = {"x:0": [1, 2], "w:0": 3}

    for each in (graph, mp.optimize_graph(graph, [y])):
        loaded = mp.Graph.from_bytes(each.to_bytes())
        fetches = [loaded[y.name], *mp.gradients(loaded[y.name], ["x:0", "w:0"])]
        session = mp.Session(loaded)
        for run in (session, session.partial_run(fetches, feeds)):
            assert [x.tolist() for x in run.run(fetches, feeds)] == [[10, 37], [18, 36], 30]


def test_variable_lives_on_its_device(sealed):
    graph = mp.Graph()
    with graph.scope(device="sealed:1"):
        counter = graph.variable(np.int64, ())
    start, increment = counter.assign(1), counter.assign(counter.read() * 2)
    session = mp.Session(graph)
    session.run(start.node), session.run(increment.node)

    before = sealed[1].crossings
    session.run(increment.node)
    assert sealed[1].crossings == before
    assert session.run(counter.read()) == 4


@pytest.mark.parametrize(("resident", "uploads"), [(True, 1), (False, 3)])
def test_resident_weight_is_sent_once(sealed, way, resident, uploads):
    weight = mp.Weight(
        lambda: np.ones(2), dtype=float, shape=[2], resident=resident, device="sealed:0"
    )
    run = way(lambda: mp.exp(weight))
    assert [run().device for _ in range(3)] == ["sealed:0"] * 3
    assert sealed[0].crossings == uploads


def test_copy_is_renewed_after_its_source_changes_in_place(way):
    other = mp.virtual_devices("cpu", 2)[1]

    def step(counter):
        before = counter.to(other) * 1
        mp.apply(BUMP, counter)
        return before, counter.to(other) * 1

    assert [x.item() for x in way(step)(mp.zeros(()))] == [0, 1]


def test_change_in_place_is_never_made_to_a_copy():
    other, graph = mp.virtual_devices("cpu", 2)[1], mp.Graph()
    bump = graph.add_op(BUMP, [graph.placeholder(float, (), name="x")], device=other)
    session, feeds = mp.Session(graph), {"x:0": 0}
    for run in (session, session.partial_run(bump, feeds)):
        with pytest.raises(ValueError, match="in place"):
            run.run(bump, feeds)


def test_pass_runs_once_for_all_partitions_and_its_error_leaves_none_running(devices):
    calls = []

    def fails_the_second_time(graph, request):
        calls.append(request.function_name)
        if len(calls) > 1:
            raise RuntimeError("ran twice")
        return graph

    @mp.function
    def double(v):
        return v.to(devices[1]) + v.to(devices[2])

    with mp.register_pass(fails_the_second_time):
        assert (double(np.float32(2)).item(), calls) == (4, ["double"])
        assert double.plan(np.float32(2)).partitions.keys() == set(devices[1:])
        with pytest.raises(RuntimeError, match="ran twice"):
            double(np.float64(2))
    assert double(np.float64(2)).item() == 4


def test_plugin_sees_only_graphs_of_its_device_type_and_may_place_ops(sealed):
    def move_everything(graph, request, state):
        for node in graph.nodes:
            node.device = "sealed:1"
        return graph

    with mp.register_plugin(mp.Plugin(device_type="sealed", optimize=move_everything)):
        found = [mp.function(mp.exp)(mp.zeros((), device=at)) for at in ("cpu", "sealed:0")]
    assert [(x.device, x.item()) for x in found] == [("cpu", 1), ("sealed:1", 1)]


def test_optimizer_state_lies_with_the_parameters(devices, way):
    optimizer, parameters = mp.AdamW(0.5, weight_decay=0), {"w": mp.ones(2, device=devices[1])}
    found = way(optimizer.update)(parameters, parameters, optimizer.init(parameters))
    assert found[0]["w"].tolist() == pytest.approx([0.5, 0.5])
    assert {found[0]["w"].device, found[1]["mean"]["w"].device} == {devices[1]}


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2)),
        min_size=4,
        max_size=7,
    )
)
def test_random_programs_give_the_same_results_however_they_are_placed(devices, program):
    def run(x, y, places):
        values = [x, y]
        for step, first, second, place in program:
            moved = values[-first % len(values)].to(places[place])
            values.append(step(moved, values[-second % len(values)]))
        return values[-2:]

    both, inputs = mp.value_and_grad(run, (0, 1)), inputs_of([(3, 3)] * 2)
    expected = both(*inputs, ["cpu"] * 3)
    for way in WAYS.values():
        mp.tree_map(
            lambda a, b: np.testing.assert_allclose(a.numpy(), b.numpy(), 1e-9, 1e-12, strict=True),
            expected,
            way(both)(*inputs, devices),
        )
