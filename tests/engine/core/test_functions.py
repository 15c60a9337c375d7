"""Functions cut from graphs, and the library that names them."""

import gc

import numpy as np
import pytest

import millpond.engine as mp

cut = mp.Function.from_graph


@pytest.fixture
def graph():
    return mp.Graph()


def feeds(graph, names, dtype=np.int32):
    return [graph.placeholder(dtype, (), name=name) for name in names]


def results(function, *values):
    """The outputs, which must be the same at once, in a graph, and after saving."""
    eager = mp.tree_map(lambda x: x.tolist(), function(*values))
    with mp.Graph() as host:
        called = mp.Function.from_bytes(function.to_bytes())(*values)
    assert mp.tree_map(lambda x: x.tolist(), mp.Session(host).run(called)) == eager
    return eager


def scaling(name, factor, *, arity=1):
    graph = mp.Graph()
    inputs = feeds(graph, "xg"[:arity], np.float32)
    return cut(graph, name, inputs, [inputs[-1] * factor])


def test_constant(graph):
    assert results(cut(graph, "ten", [], [graph.constant(10)])) == 10


def test_function_outlives_its_graph():
    function = scaling("negate", -1)
    gc.collect()
    assert results(function, 3) == -3


def test_empty_body_repeated_output_and_no_output(graph):
    a, b = feeds(graph, "ab")
    assert results(cut(graph, "swap", [a, b], [b, a]), 2, 3) == (3, 2)
    total = a + b
    assert results(cut(graph, "twice", [a, b], [total, total]), 2, 3) == (5, 5)
    assert results(cut(graph, "nothing", [a, b], []), 2, 3) == ()


@pytest.fixture
def sums(graph):
    a, b, c = feeds(graph, "abc")
    graph.add_op("add", [graph.add_op("add", [a, b], name="add1").outputs[0], c], name="add2")
    return graph


def test_several_outputs_and_an_explicit_body(sums):
    whole = cut(sums, "f", ["a:0", "b:0", "c:0"], ["add1:0", "add2:0"])
    part = cut(sums, "f", ["add1:0", "c:0"], ["add2:0"], body=[sums["add2"]])
    assert (results(whole, 2, 10, 3), results(part, 2, 3)) == ((12, 15), 5)


def test_one_output_of_a_split(graph):
    x = graph.placeholder(np.int32, [6])
    assert results(cut(graph, "middle", [x], [mp.split(x, 3)[1]]), [1, 2, 3, 4, 5, 6]) == [3, 4]


def test_loop_in_a_function(graph):
    inputs = feeds(graph, "ab")
    a, _ = mp.while_loop(lambda a, b: a < b, lambda a, b: (a + b + 1, b), inputs)
    assert results(cut(graph, "chase", inputs, [a]), 2, 5) == 8


def test_output_names_win_clashes(sums):
    function = cut(
        sums, "f", ["a:0", "b:0", "c:0"], ["add1:0", "add2:0"], output_names=["add1", "add2"]
    )
    assert function.output_names == ("add1", "add2")
    assert [node.name for node in function.body] == ["add1_0", "add2_0"]


def test_control_edges_from_the_body_and_from_inputs_are_kept(sums):
    sums.add_control_edge(sums.constant(5, name="five").node, sums["add1"])
    sums.add_control_edge(sums["c"], sums["add1"])
    function = cut(sums, "f", ["a:0", "b:0", "c:0"], ["add2:0"])
    assert [node.name for node in function.graph["add1"].control_inputs] == ["five", "c"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "names", "culprit"),
    [
        ("a a b", "add1", "add1", None, "a:0"),
        ("a b", "add1 add1", "add1", ["same", "same"], "same"),
        ("a", "add1", "add1", None, "b:0"),
        ("a b", "add2", "add1", None, "add2"),
        ("a b", "add2", None, None, "placeholder c"),
    ],
)
def test_invalid_cut_names_the_culprit(sums, inputs, outputs, body, names, culprit):
    inputs, outputs = ([f"{name}:0" for name in text.split()] for text in (inputs, outputs))
    with pytest.raises(ValueError, match=culprit):
        cut(sums, "f", inputs, outputs, body=body and [sums[body]], output_names=names)


def test_control_source_outside_the_function_is_invalid(sums):
    sums.add_control_edge(sums["c"], sums["add1"])
    with pytest.raises(ValueError, match="needs c"):
        cut(sums, "f", ["a:0", "b:0"], ["add1:0"], body=[sums["add1"]])


def test_input_from_an_op_with_several_outputs_needs_an_explicit_body(graph):
    first, second = mp.split(graph.constant([1, 2]), 2)
    total = first + second
    with pytest.raises(ValueError, match="split:0"):
        cut(graph, "f", [first, second], [total])
    assert results(cut(graph, "f", [first, second], [total], body=[total.node]), [3], [4]) == [7]


def test_nonexistent_output_is_out_of_range(sums):
    with pytest.raises(IndexError, match="add2"):
        cut(sums, "f", ["a:0", "b:0", "c:0"], ["add2:3"])


def test_call_checks_its_arguments():
    with pytest.raises(ValueError, match="takes 1"):
        scaling("f", 2)(1, 2)
    with pytest.raises(ValueError, match="input x"):
        scaling("f", 2)(mp.tensor(1.0))


def test_saving_keeps_names_attributes_and_description(graph):
    (x,) = feeds(graph, "x")
    notes = {"inline": True, "sizes": (1, 2.5), "dtype": np.dtype("int8")}
    function = cut(graph, "f", [x], [-x], output_names=["y"], description="Negates.", attrs=notes)

    loaded = mp.Function.from_bytes(function.to_bytes())

    assert (loaded.name, loaded.output_names, loaded.description) == ("f", ("y",), "Negates.")
    assert (loaded.attrs, str(loaded)) == (notes, str(function))
    for data in (b"\0\0\0\0", graph.to_bytes()):
        with pytest.raises(ValueError, match="function"):
            mp.Function.from_bytes(data)


def test_name_suffix_hashes_the_content():
    def name(value):
        graph = mp.Graph()
        return cut(graph, "f", [], [graph.constant(value)], append_hash=True).name

    assert name(1) == name(1) != name(2)
    assert name(1).startswith("f_")


def test_random_op_makes_a_function_stateful(graph):
    with graph:
        noise = mp.random_uniform((4,))
    function = cut(graph, "noise", [], [noise])
    assert (function.stateful, scaling("f", 2).stateful) == (True, False)
    assert function().tolist() != function().tolist()


def test_library_lists_sorted_names_and_refuses_another_body(graph):
    for name in "bab":
        graph.library.add(scaling(name, 2))
    assert (graph.library.names, graph.library.gradients) == (["a", "b"], [])
    with pytest.raises(ValueError, match="'a'"):
        graph.library.add(scaling("a", 3))


def test_gradient_links_persist_may_come_later_and_cannot_change(graph):
    library, gradient = graph.library, scaling("G", 5, arity=2)
    library.add(scaling("F", -1), gradient=gradient)
    library.add(scaling("F", -1))
    assert (library.names, library.gradients) == (["F", "G"], [("F", "G")])

    library.add(scaling("E", 2))
    library.add(scaling("E", 2), gradient=gradient)
    with pytest.raises(ValueError, match=r"'G2'.*'F'.*'G'"):
        library.add(scaling("F", -1), gradient=scaling("G2", 6, arity=2))
    loaded = mp.Graph.from_bytes(graph.to_bytes()).library
    assert (loaded.names, loaded.gradients) == (["E", "F", "G"], [("E", "G"), ("F", "G")])


def test_differentiating_a_call_uses_the_linked_gradient(graph):
    function, x = scaling("F", -1), graph.constant(3, np.float32)
    y = function(x)
    before = mp.gradients(y, x)
    graph.library.add(function, gradient=scaling("G", 5, arity=2))
    looped = mp.while_loop(lambda v: v > 0, lambda v: function(v), x)

    assert mp.Session(graph).run(before + mp.gradients(y, x) + mp.gradients(looped, x)) == [
        -1,
        5,
        5,
    ]


def test_traced_function_can_be_saved_with_what_it_closes_over():
    scale = mp.tensor([2.0, 3.0])
    assert results(mp.function(lambda x: x * scale).trace(np.ones(2)), [1, 2]) == [2, 6]
