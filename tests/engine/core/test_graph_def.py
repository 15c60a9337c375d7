"""Importing TensorFlow's frozen graphs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import millpond.engine as mp
from tests.engine.core.graph_defs import TYPE_CODES, Builder

RANDOM = np.random.default_rng(0)


def value_and_gradient(builder, x):
    graph = builder.load()
    (gradient,) = mp.gradients(mp.square(graph["y:0"]), graph["x:0"])
    return mp.Session(graph).run(["y:0", gradient], {"x:0": x})


@pytest.mark.corpus
def test_every_corpus_graph_gives_tensorflows_outputs_and_gradients(corpus, corpus_expected):
    def check(found, expected):
        wanted = np.array(expected["value"], expected["dtype"])
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)

    assert corpus_expected["graphs"]
    for path, case in corpus_expected["graphs"].items():
        graph = mp.import_graph_def((corpus / path).read_bytes())
        feeds = {name: np.array(x["value"], x["dtype"]) for name, x in case["feeds"].items()}
        ys, xs = ([graph[name] for name in case["gradients"][role]] for role in ("ys", "xs"))
        names = [gradient.name for gradient in mp.gradients(ys, xs)]
        for each in (graph, mp.Graph.from_bytes(graph.to_bytes())):
            session = mp.Session(each)
            for name, expected in case["fetches"].items():
                check(session.run(name, feeds), expected)
            for name, x, value in zip(names, xs, case["gradients"]["values"], strict=True):
                check(session.run(name, feeds), {"value": value, "dtype": x.dtype})


def channels_first(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


FILTERS, VECTORS = RANDOM.normal(size=(3, 3, 4, 2)), RANDOM.uniform(1, 2, (4, 4))
ONE, TWO = [1, 1, 1, 1], [1, 2, 2, 1]
t = torch.tensor

# op: (further inputs, attributes, the same in torch), on an input of shape [2, 6, 6, 4]
CASES = {
    "Conv2D": (
        [FILTERS],
        {"strides": TWO, "padding": "SAME"},  # the odd row of padding goes at the end
        channels_first(
            lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), t(FILTERS).permute(3, 2, 0, 1), stride=2)
        ),
    ),
    "DepthwiseConv2dNative": (
        [FILTERS],
        {"strides": ONE, "padding": "VALID"},
        channels_first(
            lambda x: F.conv2d(x, t(FILTERS).permute(2, 3, 0, 1).reshape(8, 1, 3, 3), groups=4)
        ),
    ),
    "MaxPool": (
        [],
        {"ksize": TWO, "strides": TWO, "padding": "VALID"},
        channels_first(lambda x: F.max_pool2d(x, 2)),
    ),
    "AvgPool": (
        [],
        {"ksize": [1, 3, 3, 1], "strides": ONE, "padding": "SAME"},
        channels_first(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    ),
    "FusedBatchNormV3": (
        list(VECTORS),
        {"is_training": False, "epsilon": 0.125},
        channels_first(lambda x: F.batch_norm(x, *t(VECTORS[[2, 3, 0, 1]]), eps=0.125)),
    ),
    "StridedSlice": (
        [[0, 1, 0, 0, -1], [0, 5, 0, 0, 0], [1, 2, 1, 1, 1]],
        {
            "begin_mask": 1,
            "end_mask": 1,
            "new_axis_mask": 4,
            "ellipsis_mask": 8,
            "shrink_axis_mask": 16,
        },
        lambda x: x[:, 1:5:2, None, ..., -1],
    ),
    "Slice": ([[0, 1, 2, 0], [-1, 2, 3, -1]], {}, lambda x: x[:, 1:3, 2:5]),
    "Pad": ([[[0, 0], [1, 2], [0, 0], [0, 1]]], {}, lambda x: F.pad(x, (0, 1, 0, 0, 1, 2))),
    "Mean": ([[0, 2]], {"keep_dims": True}, lambda x: x.mean((0, 2), keepdim=True)),
    "Max": ([-1], {}, lambda x: x.amax(-1)),
    "Transpose": ([[0, 3, 1, 2]], {}, lambda x: x.permute(0, 3, 1, 2)),
    "GatherV2": ([[2, 0, 2], 1], {}, lambda x: x[:, [2, 0, 2]]),
    "GatherNd": ([[[1, 2], [0, 5]]], {}, lambda x: x[[1, 0], [2, 5]]),
    "Tile": ([[2, 1, 1, 3]], {}, lambda x: x.repeat(2, 1, 1, 3)),
    "ConcatV2": (["x", 0], {}, lambda x: torch.cat([x, x])),
    "Pack": (["x"], {"axis": 2}, lambda x: torch.stack([x, x], 2)),
    "Unpack": ([], {"axis": 3, "num": 4}, lambda x: x[..., 0]),
    "SplitV": ([[-1, 4], 1], {}, lambda x: x[:, :2]),
    "ExpandDims": ([-1], {}, lambda x: x[..., None]),
    "ReverseV2": ([[1]], {}, lambda x: x.flip(1)),
    "Cumsum": (
        [1],
        {"exclusive": True, "reverse": True},
        lambda x: x.flip(1).cumsum(1).flip(1) - x,
    ),
    "BatchMatMulV2": (["x"], {"adj_y": True}, lambda x: x @ x.mT),
    "BiasAdd": ([VECTORS[0]], {}, lambda x: x + t(VECTORS[0])),
    "LeakyRelu": ([], {"alpha": 0.25}, lambda x: F.leaky_relu(x, 0.25)),
    "Selu": ([], {}, F.selu),
    "Relu6": ([], {}, F.relu6),
    "Softsign": ([], {}, F.softsign),
    "LogSoftmax": ([], {}, lambda x: x.log_softmax(-1)),
    "Maximum": ([VECTORS[0]], {}, lambda x: x.maximum(t(VECTORS[0]))),
    "SquaredDifference": ([VECTORS[0]], {}, lambda x: (x - t(VECTORS[0])) ** 2),
}


@pytest.mark.parametrize("op", CASES)
def test_op_agrees_with_torch_when_the_batch_size_is_open(op):
    operands, attrs, reference = CASES[op]
    builder = Builder()
    builder.placeholder("x", [-1, 6, 6, 4])
    builder.add("y", op, "x", *operands, **attrs)
    x = t(np.random.default_rng(1).normal(0, 4, (2, 6, 6, 4)), requires_grad=True)
    expected = reference(x)
    expected.square().sum().backward()

    value, gradient = value_and_gradient(builder, x.detach().numpy())

    np.testing.assert_allclose(value, expected.detach().numpy(), atol=1e-9, strict=True)
    np.testing.assert_allclose(gradient, x.grad.numpy(), atol=1e-9, strict=True)


def test_reshape_to_a_computed_batch_size_keeps_the_other_sizes_known():
    builder = Builder()
    builder.placeholder("x", [-1, 6])
    builder.add("sizes", "Shape", "x")
    builder.add("batch", "StridedSlice", "sizes", [0], [1], [1], shrink_axis_mask=1)
    builder.add("target", "Pack", "batch", 2, 3)
    builder.add("y", "Reshape", "x", "target")
    x = np.random.default_rng(0).normal(size=(5, 6))

    assert builder.load()["y:0"].shape == (None, 2, 3)
    value, gradient = value_and_gradient(builder, x)
    np.testing.assert_array_equal(value, x.reshape(5, 2, 3))
    np.testing.assert_allclose(gradient, 2 * x)


def test_loop_that_calls_a_function_is_differentiated():
    builder = Builder()
    builder.placeholder("x", [])
    builder.add("y", "While", "x", cond="small", body="step")
    builder.function("small", ["v"], ["less:z:0"]).add("less", "Less", "v", np.float64(10))
    builder.function("step", ["v"], ["call:output:0"]).add(
        "call", "PartitionedCall", "v", f="square"
    )
    builder.function("square", ["v"], ["mul:z:0"]).add("mul", "Mul", "v", "v")

    assert value_and_gradient(builder, 2.0) == [16, 2 * 16 * 32]


def test_short_value_list_repeats_its_last_value():
    builder = Builder()
    proto = builder.add("y", "Const").attr.add(key="value").value.tensor
    proto.dtype = TYPE_CODES["float32"]
    proto.float_val.extend([1, 2])
    proto.tensor_shape.dim.add(size=4)

    assert mp.Session(builder.load()).run("y:0").tolist() == [1, 2, 2, 2]


def test_all_unsupported_ops_are_named_in_one_error():
    builder = Builder()
    builder.placeholder("x", [])
    builder.add("a", "FFT", "x")
    builder.add("b", "Switch", "x", "x")
    builder.add("c", "PartitionedCall", "x", f="inner")
    builder.function("inner", ["v"], ["d:y:0"]).add("d", "Digamma", "v")

    with pytest.raises(NotImplementedError, match=r"Digamma.*FFT.*Switch"):
        builder.load()


@pytest.mark.parametrize("data", [b"", b"\xff\xff\xff\xff", b'node { name: "x" }'])
def test_bytes_that_are_no_graph_def_are_invalid(data):
    with pytest.raises(ValueError, match="GraphDef"):
        mp.import_graph_def(data)


@pytest.mark.parametrize(("source", "culprit"), [("missing", "missing"), ("y", "cycle")])
def test_broken_edge_is_invalid(source, culprit):
    builder = Builder()
    builder.add("y", "Neg", source)
    with pytest.raises(ValueError, match=culprit):
        builder.load()


def test_endless_or_explosive_calls_are_refused_before_they_are_expanded():
    for callee_of, message in (
        (lambda n: f"f{n}", "calls itself"),
        (lambda n: f"f{n + 1}", "limit"),
    ):
        builder = Builder()
        builder.add("y", "PartitionedCall", f="f0")
        builder.function("f30", [], [])
        for level in range(30):
            function = builder.function(f"f{level}", [], [])
            for name in "ab":
                function.add(name, "PartitionedCall", f=callee_of(level))
        with pytest.raises(ValueError, match=message):
            builder.load()
