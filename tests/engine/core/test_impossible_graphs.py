"""Files that are well formed, but describe a graph that cannot be or that would cost too much."""

import json
import tracemalloc

import numpy as np
import pytest

import millpond.engine as mp
from tests.engine.core.graph_defs import Builder
from tests.fuzz.documents.graphs import header_of, saved_graph

F32 = {"dtype": "float32"}


def node(name, op, *inputs, shapes=(None,), **attrs):
    fields = {"name": name, "op": op, "inputs": inputs, "attrs": attrs, "shapes": shapes}
    return fields | {"after": [], "device": ""}


def placeholder(name, *shape):
    return node(name, "placeholder", dtype=F32, shape={"tuple": shape})


def constant(name, shape, offset=0):
    return node(name, "constant", value={"array": F32 | {"shape": shape, "offset": offset}})


def graph_of(nodes):
    return {"nodes": nodes, "library": [], "gradients": []}


def load(*nodes, functions=()):
    header = json.dumps({"functions": functions, "graph": graph_of(nodes)}).encode()
    return mp.Graph.from_bytes(saved_graph(header, bytes(64)))


def nested_calls(depth, calls=1):
    def function(number):
        inner = {"function": number - 1}
        body = [node(f"call{n}", "call", shapes=[], function=inner) for n in range(calls)]
        fields = {"name": f"f{number}", "graph": graph_of(body if number else [])}
        return fields | dict.fromkeys(("inputs", "outputs", "output_names"), ()) | rest

    rest = {"description": "", "attrs": {"dict": {}}}
    call = node("y", "call", shapes=[], function={"function": depth - 1})
    return load(call, functions=[function(number) for number in range(depth)])


X, WIDE = placeholder("x", 2, 4), placeholder("wide", 2, 400)
EVERYTHING = {"tuple": [None, None, 1]}
BACKWARD = {"of": {"tuple": [0]}, "kind": "silu"}
IMPOSSIBLE = {
    "an offset past any file": [constant("c", [1], 2**70)],
    "a negative size": [constant("c", [-1])],
    "arrays that share their bytes": [constant("a", [16]), constant("b", [16])],
    "a size that is text": [placeholder("x", "2")],
    "more axes than an array has": [placeholder("x", *[1] * 65)],
    "an input that is not there": [node("y", "negative", "x:0")],
    "a function that is not there": [node("y", "call", function={"function": -1})],
    "countless parts": [X, node("y", "split", "x:0", sections=2**40, axis=0)],
    "countless sizes": [
        X,
        placeholder("n", 2**40),
        node("s", "cast", "n:0", dtype={"dtype": "int64"}),
        node("y", "reshape_to", "x:0", "s:0"),
    ],
    "a gradient of another shape": [
        X,
        WIDE,
        node("y", "activate_backward", "wide:0", "x:0", **BACKWARD),
    ],
    "more slices than axes": [X, node("y", "slice", "x:0", key={"tuple": [EVERYTHING] * 3})],
    "a weight that is not in the file": [node("y", "external", value=None)],
}


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_impossible_graph_is_a_value_error(name):
    with pytest.raises(ValueError, match="not valid"):
        load(*IMPOSSIBLE[name])


def test_an_unknown_op_is_both_missing_and_invalid():
    with pytest.raises(KeyError, match="register_op") as caught:
        load(node("y", "frobnicate"))
    assert isinstance(caught.value, ValueError)


def test_functions_nest_to_the_limit_and_each_is_printed_once():
    assert str(nested_calls(128, calls=2)).count("function f0(") == 1
    with pytest.raises(ValueError, match="nested more than 128 deep"):
        nested_calls(129)


def test_a_deep_name_costs_memory_in_proportion_to_its_length():
    tracemalloc.start()
    graph = load(placeholder("a/" * 20_000 + "x"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 10**6  # each prefix on its own would make 400 MB
    assert (graph.is_taken("a/a"), graph.is_taken("a/b")) == (True, False)
    assert json.loads(header_of(graph))["graph"]["nodes"][0]["name"].endswith("a/x")


HUGE, WINDOW = 2**31 - 1, {"strides": [1] * 4, "ksize": [1] * 4, "padding": "SAME"}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Split", [0, "x"], {"num_split": HUGE}),
        ("Unpack", ["x"], {"num": HUGE, "axis": 1}),
        ("OneHot", [0, HUGE, 1, 0], {}),
        ("MaxPool", ["x"], WINDOW),
        ("AvgPool", ["x"], WINDOW),
        ("Tile", ["x", [1, 2, 1, 1]], {}),
    ],
)
def test_one_node_of_a_graph_def_cannot_ask_for_gigabytes(op, inputs, attrs):
    builder = Builder()
    builder.placeholder("x", [-1, HUGE, 2, 1])
    builder.add("y", op, *inputs, **attrs)
    with pytest.raises(ValueError, match="limit for a file of its size"):
        builder.load()


def test_a_short_list_of_values_cannot_be_repeated_into_gigabytes():
    builder = Builder()
    proto = builder.add("y", "Const").attr.add(key="value").value.tensor
    proto.dtype = 1
    proto.float_val.extend([1, 2])
    proto.tensor_shape.dim.add(size=2**29 - 1)
    with pytest.raises(ValueError, match="bytes of constants"):
        builder.load()


def test_an_axis_is_not_worked_out_from_a_huge_tensor():
    builder = Builder()
    builder.placeholder("x", [2])
    builder.add("numbers", "Range", 0, HUGE, 1)
    builder.add("axis", "Min", "numbers", 0)
    builder.add("y", "Sum", "x", "axis")
    with pytest.raises(NotImplementedError, match="large tensor"):
        builder.load()


def test_sizes_still_come_from_the_shape_of_a_large_constant():
    builder = Builder()
    builder.constant("weights", np.ones((300, 300)))
    builder.add("sizes", "Shape", "weights")
    builder.add("y", "Fill", "sizes", 1)
    assert builder.load()["y:0"].shape == (300, 300)
