"""Saved graphs and GraphDefs. Small ones are also run, which may fail but must not crash."""

import json
import math
import struct
import warnings
from contextlib import suppress

import numpy as np
import xxhash
from google.protobuf import json_format

import millpond.engine as mp
from millpond.engine._graphs import _saving  # noqa: F401  (for the fuzzer to instrument)
from millpond.engine._graphs._tensorflow._messages import messages
from tests.engine.core.graph_defs import Builder
from tests.engine.cuda.cases import CASES

from .damage import document

_ARRAYS = bytes([1, 0, 0, 0, 0, 0, 0, 0]) * 512
_SMALL_ELEMENTS = 10**5


def saved_graph(header, arrays=_ARRAYS):
    """As docs/graphs.md lays it out."""
    checksum = xxhash.xxh3_64_intdigest(header + arrays)
    return struct.pack("<8sIQQ", b"MPGRAPH\n", 1, len(header), checksum) + header + arrays


def header_of(graph):
    data = graph.to_bytes()
    return data[28 : 28 + int.from_bytes(data[12:20], "little")]


def use_graph(header):
    graph = mp.Graph.from_bytes(saved_graph(header))
    assert mp.Graph.from_bytes(saved := graph.to_bytes()).to_bytes() == saved
    _show_and_run(graph)


def _show_and_run(graph):
    assert all(line.isprintable() for line in f"{graph}\n{graph.to_dot()}".split("\n"))
    if _is_quick(graph):
        tensors = [output for node in graph.nodes for output in node.outputs]
        fed = [it for it in tensors if it.node.type == "placeholder"]
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            feeds = {it: np.ones([n or 2 for n in it.spec.shape or ()], it.dtype) for it in fed}
            mp.Session(graph).run(tensors, feeds)


def _is_quick(graph):
    """A graph is a program, which may rightly take any time and memory."""
    for node in graph.nodes:
        shapes = [it.spec.shape or () for it in node.outputs]
        has_sizes_as_values = node.type in ("while", "arange", "broadcast_to_sizes")
        if has_sizes_as_values or (node.type.startswith("random") and node.inputs[1:]):
            return False
        if any(math.prod(n or 2 for n in it) > _SMALL_ELEMENTS for it in shapes):
            return False
        if (
            node.type != "placeholder"
            and _has_large_number(list(node.attrs.values()))
            and (any(it.spec.shape is None or None in it.spec.shape for it in node.outputs))
        ):
            return False
        if not all(_is_quick(function.graph) for function in node.functions()):
            return False
    return True


def _has_large_number(value):
    if isinstance(value, list | tuple):
        return any(map(_has_large_number, value))
    return isinstance(value, int) and abs(value) > 100


def graph_seeds():
    graphs = [_one_op(name, cases) for name, cases in CASES.items() if name in mp.list_ops()]
    with (graph := mp.Graph()):
        x, total = graph.placeholder("float32", [None, 2]), graph.variable("float32", [2])
        y = mp.cond(x.sum() > 0, mp.exp, mp.tanh, x)
        mp.while_loop(lambda n, it: n < 3, lambda n, it: (n + 1, it * x), (0, y))
        with graph.scope("a/b", after=[y]):
            total.assign(mp.split(x, 2, 1)[0].sum(0) + graph.constant([1, 2], "float32"))
    with (inner := mp.Graph()):
        x = inner.placeholder("float32", [200, 100])
        square = mp.Function.from_graph(inner, "square", [x], [mp.exp(x * x) + x])
    with (calling := mp.Graph()):
        calling.library.add(square, gradient=square)
        square(calling.placeholder("float32", [200, 100]))
    fused = mp.optimize_graph(inner, [inner.nodes[-1].outputs[0]])
    return [header_of(it) for it in (*graphs, graph, calling, fused)]


def _one_op(name, cases):
    case = min(cases, key=lambda it: (not all(x.size for x in it.inputs), _weight(it)))
    graph = mp.Graph()
    graph.add_op(name, [graph.placeholder(it.dtype, it.shape) for it in case.inputs], case.attrs)
    return graph


def _weight(case):
    """Float32 reaches the native kernels."""
    return all(it.dtype != np.float32 for it in case.inputs), sum(it.size for it in case.inputs)


def use_graph_def(data):
    message = document(data, lambda it: json_format.ParseDict(it, messages()["GraphDef"]()))
    _show_and_run(mp.import_graph_def(message.SerializeToString()))


def graph_def_seeds():
    f64, ones = np.dtype("float64"), [1, 1, 1, 1]
    windows = {"strides": ones, "padding": "SAME"}
    nodes = [
        ("Conv2D", ["x", np.ones((2, 2, 2, 2))], windows | {"dilations": ones}),
        ("DepthwiseConv2dNative", ["x", np.ones((2, 2, 2, 1))], windows),
        ("AvgPool", ["x"], windows | {"ksize": [1, 2, 2, 1]}),
        ("MaxPool", ["x"], windows | {"ksize": [1, 2, 2, 1], "data_format": "NHWC"}),
        ("FusedBatchNormV3", ["x", *[np.ones(2)] * 4], {"is_training": False}),
        ("StridedSlice", ["x", [0, 1], [1, 3], [1, 2]], {"shrink_axis_mask": 1, "end_mask": 2}),
        ("Slice", ["x", [0, 1], [-1, 2]], {}),
        ("Split", [1, "x"], {"num_split": 2}),
        ("SplitV", ["x", [-1, 1], 1], {}),
        ("Unpack", ["x"], {"num": 4, "axis": 1}),
        ("Tile", ["x", [1, 2, 1, 2]], {}),
        ("Reshape", ["x", [-1, 32]], {}),
        ("OneHot", [[0, 1], 3, 1, 0], {"axis": -1}),
        ("GatherNd", ["x", [[0, 1]]], {}),
        ("GatherV2", ["x", [0], 1], {}),
        ("Cumsum", ["x", 1], {"exclusive": True, "reverse": True}),
        ("PadV2", ["x", [[0, 1]] * 4, np.float64(1)], {}),
        ("Einsum", ["x", "x"], {"equation": "abcd,abce->abde"}),
        ("Cast", ["x"], {"DstT": f64}),
        ("SparseSoftmaxCrossEntropyWithLogits", [np.ones((2, 3)), [0, 1]], {}),
        ("Sum", ["x", "axes"], {"keep_dims": True}),
        ("Fill", ["sizes", 1], {}),
        ("While", ["x"], {"cond": "small", "body": "square"}),
        ("If", [1, "x"], {"then_branch": "square", "else_branch": "square"}),
        ("PartitionedCall", ["x"], {"f": "square"}),
    ]
    return [_graph_def(*node) for node in nodes]


def _graph_def(op, inputs, attrs):
    builder, given = Builder(), [it for it in inputs if isinstance(it, str)]
    builder.placeholder("x", [3 if op == "Einsum" else -1, 4, 4, 2])
    builder.add("y", op, *inputs, **attrs)
    if "axes" in given:
        builder.add("axes", "Range", 0, 2, 1)
    if "sizes" in given:
        builder.add("count", "Size", "x")
        builder.add("sizes", "Pack", "count", 2)
    if "square" in attrs.values():
        builder.function("square", ["v"], ["mul:z:0"]).add("mul", "Mul", "v", "v")
        builder.function("small", ["v"], ["less:z:0"]).add("less", "Less", 1, 0)
    for node in builder.nodes:  # as listed values, which are easier to damage than packed ones
        for tensor in (it.value.tensor for it in node.attr if it.value.tensor.dtype == 3):
            tensor.int_val.extend(np.frombuffer(tensor.tensor_content, np.int32))
            tensor.ClearField("tensor_content")
    return json.dumps(json_format.MessageToDict(builder.message)).encode()
