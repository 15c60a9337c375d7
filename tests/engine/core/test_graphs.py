"""Building, editing, importing, saving and printing graphs."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import millpond.engine as mp


@pytest.fixture
def graph():
    return mp.Graph()


def test_op_has_a_name_type_inputs_outputs_and_consumers(graph):
    feed = graph.placeholder(np.int32, (), name="feed")
    three = graph.constant(3, np.int32)
    add = graph.add_op("add_n", [feed, three], name="add")

    assert (add.name, add.type, add.device, graph["add"]) == ("add", "add_n", "", add)
    assert [each.name for each in add.input_list("inputs")] == ["feed:0", three.name]
    assert (len(add.inputs), len(add.outputs), len(add.output_list("sum"))) == (2, 1, 1)
    assert feed.consumers == [(add, 0)]
    assert feed.node.attr("dtype") == mp.add_n(feed, 3).dtype == np.int32
    for look_up in (add.input_list, add.output_list, add.attr):
        with pytest.raises(ValueError, match="bogus"):
            look_up("bogus")


def test_names_are_unique(graph):
    x = graph.placeholder(float, name="negative_1")
    assert [(-x).node.name for _ in range(2)] == ["negative", "negative_2"]
    with pytest.raises(ValueError, match="negative_1"):
        graph.placeholder(float, name="negative_1")


def test_unknown_op_type_is_not_found(graph):
    with pytest.raises(KeyError, match="frobnicate"):
        graph.add_op("frobnicate")


def test_checks_run_at_build_time_and_add_nothing(graph):
    two, three = graph.placeholder(np.int32, [2]), graph.placeholder(np.int32, [3])
    for build, culprit in (
        (lambda: two + three, "add"),
        (lambda: mp.softmax(two), "softmax"),
        (lambda: graph.add_op("exp", [two]), "exp"),
        (lambda: two + mp.tensor(np.int32([1, 2])), "eager"),
        (lambda: two + mp.Graph().placeholder(np.int32, [2], name="alien"), "alien"),
    ):
        with pytest.raises(ValueError, match=culprit):
            build()
    assert len(graph.nodes) == 2


def test_shapes_only_get_sharper(graph):
    x = graph.placeholder(np.float32, name="x")
    assert x.spec.shape is None
    for shape, expected in (([2, None], (2, None)), ([2, 3], (2, 3)), ([None, None], (2, 3))):
        x.set_shape(shape)
        assert x.shape == expected
    with pytest.raises(ValueError, match="x:0"):
        x.set_shape([2, 5])


def test_variable_handle_carries_its_values_shape_and_dtype(graph):
    variable = graph.variable(np.float32, name="v")
    variable.dtype, variable.shape = np.int32, [2, None]

    loaded = mp.Variable(mp.Graph.from_bytes(graph.to_bytes())["v:0"])

    assert (loaded.dtype, loaded.shape) == (np.int32, (2, None)) == variable.read().spec
    with pytest.raises(ValueError, match="disagree"):
        variable.shape = [3, 1]


def test_control_dependencies_are_listed_at_both_ends_and_carry_no_data(graph):
    first = graph.constant(1).node
    then = graph.add_op("negative", [graph.constant(2)], control_inputs=[first])

    assert (then.control_inputs, first.control_outputs) == ([first], [then])
    assert (len(then.inputs), first.outputs[0].consumers) == (1, [])
    with pytest.raises(ValueError, match="cycle"):
        graph.add_control_edge(then, first)


def test_update_edge_rewires_one_input_and_both_consumer_lists(graph):
    one = graph.constant(1)
    total = one + 2
    negated = -total

    graph.update_edge(one, negated.node, 0)

    assert total.consumers == []
    assert one.consumers == [(total.node, 0), (negated.node, 0)]
    assert mp.Session(graph).run(negated) == -1


def test_edge_may_come_from_an_op_made_later(graph):
    negated = -graph.constant(1)
    graph.update_edge(graph.constant(4) + 1, negated.node, 0)
    assert mp.Session(mp.Graph.from_bytes(graph.to_bytes())).run(negated.name) == -5


def test_bad_edges_are_refused(graph):
    one = graph.constant(1, name="one")
    node = (-one).node
    with pytest.raises(IndexError, match="negative"):
        graph.update_edge(one, node, 1)
    with pytest.raises(IndexError, match="one"):
        graph.update_edge(graph["one:1"], node, 0)
    for source in (graph.constant([1, 2]), graph.constant(1.0), node.outputs[0] + 1):
        with pytest.raises(ValueError, match="negative"):
            graph.update_edge(source, node, 0)


@pytest.fixture
def saved():
    source = mp.Graph()
    source.placeholder(np.int32, (), name="feed")
    source.add_op("negative", [source.constant(3, np.int32, name="scalar")], name="neg")
    return source.to_bytes()


def test_import_puts_the_ops_under_a_prefix(graph, saved):
    graph.import_bytes(saved, prefix="p")
    assert [node.name for node in graph.nodes] == ["p/feed", "p/scalar", "p/neg"]
    with pytest.raises(ValueError, match="p/feed"):
        graph.import_bytes(saved, prefix="p")


def test_import_rewires_mapped_tensors_and_reports_unused_mappings(graph, saved):
    seven = graph.constant(7, np.int32)

    imported = graph.import_bytes(saved, prefix="p", input_map={"scalar:0": seven, "fake:0": seven})

    assert graph["p/neg"].inputs[0] is seven is imported["scalar:0"]
    assert imported["scalar"] is graph["p/scalar"]
    assert imported.unused_mappings == ["fake:0"]
    assert mp.Session(graph).run("p/neg:0") == -7


def test_added_control_dependencies_land_on_the_imported_roots(graph, saved):
    first = graph.constant(0).node
    graph.import_bytes(saved, prefix="p", control_inputs=[first])
    found = [graph[f"p/{name}"].control_inputs for name in ("feed", "scalar", "neg")]
    assert found == [[first], [first], []]


def test_control_inputs_can_be_remapped(graph, saved):
    source = mp.Graph.from_bytes(saved)
    source.add_control_edge(source["feed"], source["neg"])
    first = graph.constant(0).node
    graph.import_bytes(source.to_bytes(), prefix="p", input_map={"^feed": first})
    assert graph["p/neg"].control_inputs == [first]


def test_failed_import_leaves_the_graph_as_it_was(graph, saved):
    graph.constant(0, name="neg")
    with pytest.raises(ValueError, match="neg"):
        graph.import_bytes(saved)
    assert [node.name for node in graph.nodes] == ["neg"]


def test_unparseable_bytes_and_newer_versions_are_invalid(graph, saved):
    with pytest.raises(ValueError, match="not a graph"):
        graph.import_bytes(b"\0\0\0\0")
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        graph.import_bytes(saved[:8] + struct.pack("<I", 2) + saved[12:])


@given(st.data())
def test_any_changed_or_missing_byte_is_noticed(data):
    source = mp.Graph()
    mp.exp(source.constant([1.0, 2.0]))
    damaged = bytearray(source.to_bytes())
    position = data.draw(st.integers(0, len(damaged) - 1))
    if data.draw(st.booleans()):
        del damaged[position:]
    else:
        damaged[position] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ValueError, match="graph"):
        mp.Graph.from_bytes(bytes(damaged))


def test_saving_is_repeatable_and_keeps_weights_devices_and_shapes(graph):
    weight = mp.Weight(lambda: np.ones(2, mp.bfloat16), dtype=mp.bfloat16, shape=[2])
    x = graph.placeholder(np.float32, name="x")
    with graph.scope("layer", device="CPU:0"):
        y = x * weight
    y.set_shape([2])
    padded = mp.pad(y, 1, constant_values=-np.inf)

    loaded = mp.Graph.from_bytes(graph.to_bytes())

    assert loaded.to_bytes() == graph.to_bytes()
    assert (loaded["layer/multiply"].device, loaded[y.name].shape) == ("cpu", (2,))
    assert mp.Session(loaded).run(padded.name, {"x:0": [3, 4]}).tolist() == [-np.inf, 3, 4, -np.inf]


def test_graph_prints_one_op_a_line(graph):
    x = graph.placeholder(np.float32, [None, 2], name="x")
    with graph.scope(after=[x]):
        mp.sum(x, 0)
    x * 2
    assert str(graph).splitlines() == [
        "x: float32[?,2] = placeholder()",
        "sum: float32[2] = sum(x, axis=(0,), keepdims=False) after x",
        "constant: float32[] = constant(value=2.)",
        "multiply: float32[?,2] = multiply(x, constant)",
    ]


def test_control_codes_in_names_are_printed_as_text(graph):
    graph.placeholder(float, (), name="a\x1b[2J")
    assert str(graph) == r"a\x1b[2J: float64[] = placeholder()"
    assert "\x1b" not in graph.to_dot()


def test_graphviz_export_has_edges_clusters_and_escaped_labels(graph):
    x = graph.placeholder(np.float32, (), name='a"b')
    with graph.scope(after=[x]):
        mp.while_loop(lambda x: x < 3, lambda x: x + 1, x)
    dot = graph.to_dot()

    assert dot.startswith("digraph {")
    assert dot.count("subgraph cluster_") + 1 == dot.count("{") == dot.count("}") == 3
    for expected in ('"a\\"b\\nplaceholder"', 'n0 -> n1 [label="float32[]"]', "n1 [style=dashed]"):
        assert expected in dot
