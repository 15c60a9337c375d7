"""Every op against NumPy and torch, and every gradient against finite differences."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import millpond.engine as mp
from millpond.engine._core import no_gradient

LABELS = np.array([2, 0, 3])
INDEX = np.array([[1, 1, 0, 2], [2, 0, 0, 1]])
MASK = np.array([True, False, True])
t = torch.tensor

UNARY = {
    **{
        name: getattr(torch, name)
        for name in """negative abs square sign floor ceil round reciprocal sqrt rsqrt exp expm1 log
        log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh erf sigmoid relu""".split()  # noqa: SIM905
    },
    "softplus": F.softplus,
    "identity": torch.clone,
    "copy": torch.clone,
}
BINARY = {
    **{
        name: getattr(torch, name)
        for name in """add subtract multiply divide remainder maximum minimum logaddexp
        arctan2""".split()  # noqa: SIM905
    },
    "power": torch.pow,
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor"),
}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
    "logsumexp": torch.logsumexp,
    "var": functools.partial(torch.var, correction=0),
    "std": functools.partial(torch.std, correction=0),
}


def same(function, *shapes):
    return function, function, shapes


# name: (ours, torch's, the arguments' shapes)
CASES = {
    **{name: (getattr(mp, name), f, [(3, 2)]) for name, f in UNARY.items()},
    **{name: (getattr(mp, name), f, [(3, 1, 2), (2, 1)]) for name, f in BINARY.items()},
    **{
        name: (lambda x, n=name: getattr(mp, n)(x, 0), lambda x, f=f: f(x, 0), [(3, 2)])
        for name, f in REDUCTIONS.items()
    },
    "operators": same(lambda x, y: (2 - x) / y**3 + 2**x * -y - 1 / x + x**2, (3, 2), (2,)),
    "where": (
        lambda x, y: mp.where(x > y, x, y * 2),
        lambda x, y: x.where(x > y, y * 2),
        [(3, 2), (2,)],
    ),
    "clip": (lambda x: mp.clip(x, 0.3, 0.6), lambda x: x.clip(0.3, 0.6), [(3, 4)]),
    "elu": (lambda x: mp.elu(x - 0.5), lambda x: F.elu(x - 0.5), [(3, 4)]),
    "leaky_relu": (lambda x: mp.leaky_relu(x - 0.5), lambda x: F.leaky_relu(x - 0.5), [(3, 4)]),
    "add_n": (lambda x, y: mp.add_n(x, y, x), lambda x, y: 2 * x + y, [(3,), (3,)]),
    "identity_n": (lambda x, y: mp.identity_n([x, y])[1] * x, torch.mul, [(3,), (3,)]),
    "cumsum": (lambda x: mp.cumsum(x, 1), lambda x: x.cumsum(1), [(3, 4)]),
    "reshape": same(lambda x: x.T.reshape(-1, 2), (3, 4)),
    "moveaxis": (lambda x: mp.moveaxis(x, 0, -1), lambda x: x.moveaxis(0, -1), [(3, 2, 4)]),
    "squeeze": (lambda x: mp.squeeze(mp.expand_dims(x, 0), 2), lambda x: x[None, :, 0], [(3, 1)]),
    "broadcast": (lambda x: mp.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4), [(3, 1)]),
    "reshape_to": (lambda x: mp.reshape(x, mp.shape(x.T)), lambda x: x.reshape(2, 3), [(3, 2)]),
    "broadcast_to_sizes": (
        lambda x: mp.broadcast_to(x[0], mp.shape(x)),
        lambda x: x[0].expand(3, 2),
        [(3, 2)],
    ),
    "slice": same(lambda x: x[1:, None, ::2, -1], (3, 4, 2)),
    "flip": (lambda x: mp.flip(x, 1), lambda x: x.flip(1), [(3, 2)]),
    "index": same(lambda x: x[:, [1, 1, 0], [0, 0, 1]], (3, 2, 2)),
    "mask": same(lambda x: x[MASK], (3, 2)),
    "take": (lambda x: mp.take(x, INDEX, 1), lambda x: x[:, INDEX], [(3, 3)]),
    "take_along_axis": (
        lambda x: mp.take_along_axis(x, INDEX, 0),
        lambda x: x.gather(0, t(INDEX)),
        [(3, 4)],
    ),
    "scatter_add": (
        lambda x, y: mp.scatter_add(x, [0, 2, 0], y),
        lambda x, y: x.index_add(0, t([0, 2, 0]), y),
        [(3, 2), (3, 2)],
    ),
    "scatter": (
        lambda x, y: mp.scatter(x, [0, 2, 0], y),
        lambda x, y: torch.stack([y[2], x[1], y[1]]),
        [(3, 2), (3, 2)],
    ),
    "sort": (mp.sort, lambda x: x.sort().values, [(3, 4)]),
    "concatenate": (
        lambda *x: mp.concatenate(x),
        lambda *x: torch.cat(x),
        [(3, 2), (0, 2), (1, 2)],
    ),
    "stack": (lambda *x: mp.stack(x, 1), lambda *x: torch.stack(x, 1), [(3, 2), (3, 2)]),
    "split": (lambda x: mp.split(x, [1, 3], 1)[1], lambda x: x[:, 1:3], [(3, 4)]),
    "pad": (lambda x: mp.pad(x, [(1, 0), (0, 2)]), lambda x: F.pad(x, (0, 2, 1, 0)), [(3, 2)]),
    "tile": (lambda x: mp.tile(x, (2, 1, 3)), lambda x: x.tile(2, 1, 3), [(3, 2)]),
    "repeat": (lambda x: mp.repeat(x, 2, 0), lambda x: x.repeat_interleave(2, 0), [(3, 2)]),
    "roll": (lambda x: mp.roll(x, 2, 0), lambda x: x.roll(2, 0), [(3, 2)]),
    "triangles": (
        lambda x: mp.tril(x) + 2 * mp.triu(x, 2),
        lambda x: x.tril() + 2 * x.triu(2),
        [(3, 4)],
    ),
    "matmul": same(lambda a, b: a @ b, (3, 1, 2, 3), (2, 3, 2)),
    "matmul_by_matrix": same(lambda a, b: a @ b, (3, 2, 3), (3, 2)),
    "matmul_vectors": same(lambda a, b, c: a @ b @ c, (3,), (3, 2), (2,)),
    "matmul_empty": same(lambda a, b: a @ b, (3, 0), (0, 2)),
    "outer": (mp.outer, torch.outer, [(3,), (2,)]),
    "softmax": (lambda x: mp.softmax(x, 0), lambda x: x.softmax(0), [(3, 4)]),
    "log_softmax": (mp.log_softmax, lambda x: x.log_softmax(-1), [(3, 4)]),
    "cross_entropy": (
        lambda x: mp.cross_entropy(x, LABELS),
        lambda x: F.cross_entropy(x, t(LABELS)),
        [(3, 4)],
    ),
    "binary_cross_entropy": (
        mp.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        [(3, 2), (3, 2)],
    ),
    "mean_squared_error": (mp.mean_squared_error, F.mse_loss, [(3, 2), (3, 2)]),
    "mean_absolute_error": (mp.mean_absolute_error, F.l1_loss, [(3, 2), (3, 2)]),
    "huber_loss": (
        functools.partial(mp.huber_loss, delta=0.2),
        functools.partial(F.huber_loss, delta=0.2),
        [(3, 2), (3, 2)],
    ),
    "conv": (
        functools.partial(mp.conv, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        functools.partial(F.conv2d, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        [(2, 2, 3, 3), (4, 1, 2, 2), (4,)],
    ),
    "conv_same": (
        functools.partial(mp.conv, padding="same"),
        functools.partial(F.conv1d, padding="same"),
        [(2, 2, 4), (2, 2, 3)],
    ),
    "max_pool": (
        lambda x: mp.max_pool(x, 3, stride=2, padding=1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        [(2, 1, 4, 3)],
    ),
    "avg_pool": (
        lambda x: mp.avg_pool(x, 2, padding=1),
        lambda x: F.avg_pool2d(x, 2, 2, 1),
        [(2, 1, 4, 3)],
    ),
    "batch_norm": (
        mp.batch_norm,
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        [(3, 2, 2), (2,), (2,)],
    ),
    "layer_norm": (
        mp.layer_norm,
        lambda x, w, b: F.layer_norm(x, (4,), w, b),
        [(3, 4), (4,), (4,)],
    ),
    "rms_norm": (mp.rms_norm, lambda x, w: F.rms_norm(x, (4,), w, 1e-6), [(3, 4), (4,)]),
    "gelu": (mp.gelu, F.gelu, [(3, 2)]),
    "silu": (mp.silu, F.silu, [(3, 2)]),
    "linear": (mp.linear, F.linear, [(3, 2), (4, 2), (4,)]),
}
NEED_STATIC_SHAPES = {
    "einsum": (
        functools.partial(mp.einsum, "...ij,jk,kl->...li"),
        functools.partial(torch.einsum, "...ij,jk,kl->...li"),
        [(2, 2, 3), (3, 2), (2, 4)],
    ),
    "einsum_diagonal": (
        functools.partial(mp.einsum, "iji,kk->ij"),
        functools.partial(torch.einsum, "iji,kk->ij"),
        [(2, 3, 2), (3, 3)],
    ),
    "tensordot": (mp.tensordot, torch.tensordot, [(2, 3, 2), (3, 2, 4)]),
    "attention": (
        lambda *x: mp.attention(*x, heads=1),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
        [(1, 3, 2)] * 3,
    ),
}
ALL_CASES = {**CASES, **NEED_STATIC_SHAPES}


def inputs_of(shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.uniform(0.1, 0.9, shape)) for shape in shapes]


def with_gradients(function):
    """The value, then the gradients of a sum in which each element counts differently."""

    def weighted(*inputs):
        value = function(*inputs)
        return mp.sin(value), value

    def run(*inputs):
        gradients, value = mp.grad(weighted, range(len(inputs)), has_aux=True)(*inputs)
        return [value, *gradients]

    return run


def torch_results(function, inputs):
    leaves = [t(x, requires_grad=True) for x in inputs]
    value = function(*leaves)
    gradients = torch.autograd.grad(value.sin().sum(), leaves)
    return [x.detach().numpy() for x in (value, *gradients)]


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-9, atol=1e-10, strict=True)


def slope(function, count):
    def run(*inputs):
        gradients = mp.grad(lambda *x: mp.sin(function(*x)), range(count))(*inputs)
        return sum(mp.sum(mp.sin(gradient)) for gradient in gradients)

    return run


@pytest.mark.parametrize("name", ALL_CASES)
def test_value_and_gradients_agree_with_torch_eager_and_traced(name):
    ours, theirs, shapes = ALL_CASES[name]
    traced = mp.function(with_gradients(ours))
    for seed in range(2):  # the second run replays the plan
        inputs = inputs_of(shapes, seed)
        expected = torch_results(theirs, inputs)
        assert_agree(with_gradients(ours)(*inputs), expected)
        assert_agree(traced(*inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_saved_graph_with_an_open_batch_size_agrees_with_torch(name):
    ours, theirs, shapes = CASES[name]
    graph, inputs = mp.Graph(), inputs_of(shapes)
    declared = [(None, *shapes[0][1:]), *shapes[1:]]
    xs = [graph.placeholder(np.float64, shape) for shape in declared]
    value = ours(*xs)
    names = [each.name for each in (value, *mp.gradients(mp.sin(value), xs))]

    session = mp.Session(mp.Graph.from_bytes(graph.to_bytes()))
    found = session.run(names, {x.name: array for x, array in zip(xs, inputs, strict=True)})

    assert_agree(found, torch_results(theirs, inputs))


@pytest.mark.parametrize("name", ALL_CASES)
def test_first_and_second_gradients_agree_with_finite_differences(name):
    ours, _, shapes = ALL_CASES[name]
    inputs = inputs_of(shapes)
    mp.check_gradients(lambda *x: mp.sin(ours(*x)), *inputs)
    mp.check_gradients(slope(ours, len(inputs)), *inputs, argnums=0, rtol=1e-3, atol=1e-4)


def test_the_cases_reach_every_differentiable_op():
    reached = set()
    for ours, _, shapes in ALL_CASES.values():
        graph = mp.Graph()
        known = shapes[0] if ours in [case[0] for case in NEED_STATIC_SHAPES.values()] else None
        for first in (shapes[0], known or (None, *shapes[0][1:])):
            xs = [graph.placeholder(np.float64, shape) for shape in (first, *shapes[1:])]
            mp.gradients(ours(*xs), xs)
        reached.update(node.type for node in graph.nodes)
    records = [mp.get_op(name) for name in mp.list_ops() if not name.startswith("test_")]
    differentiable = {op.name for op in records if op.gradient not in (None, no_gradient)}
    # These are not functions of arrays alone, or serve the models; each has tests of its own.
    elsewhere = {"assign_variable", "barrier", "call", "cond", "custom_gradient", "fused", "while"}
    elsewhere |= {"embedding", "rope", "rope_backward", "token_losses", "token_losses_backward"}
    elsewhere |= {"adamw_step", "quantized_rows", "transfer"}
    elsewhere |= {
        "causal_conv",
        "delta_rule",
        "expert_linear",
        "gated",
        "mix_experts",
        "route_shares",
    }
    elsewhere |= {"patches", "add_patches"}

    assert differentiable - reached - elsewhere == set()


@settings(max_examples=80)
@given(
    st.sampled_from(sorted(BINARY)),
    arrays.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=4),
)
def test_broadcasting_agrees_with_torch_on_random_shapes(name, shapes):
    inputs = inputs_of(shapes.input_shapes)
    assert_agree(with_gradients(getattr(mp, name))(*inputs), torch_results(BINARY[name], inputs))


@settings(max_examples=60)
@given(st.sampled_from(sorted(UNARY)), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
def test_unary_ops_agree_with_torch_on_random_shapes(name, shape):
    inputs = inputs_of([shape])
    traced = mp.function(with_gradients(getattr(mp, name)))
    assert_agree(traced(*inputs), torch_results(UNARY[name], inputs))


@settings(max_examples=60)
@given(arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3))
def test_matmul_agrees_with_torch_on_random_shapes(shapes):
    inputs = inputs_of(shapes.input_shapes)
    assert_agree(with_gradients(mp.matmul)(*inputs), torch_results(torch.matmul, inputs))


@settings(max_examples=60)
@given(
    st.sampled_from(["sum", "prod", "max", "min", "mean", "logsumexp"]), st.booleans(), st.data()
)
def test_reductions_agree_with_torch_on_random_shapes(name, keepdims, data):
    shape = data.draw(arrays.array_shapes(min_side=0 if name in ("sum", "prod") else 1, max_side=3))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    inputs = inputs_of([shape])
    found = with_gradients(lambda x: getattr(mp, name)(x, axis, keepdims=keepdims))(*inputs)
    assert_agree(found, torch_results(lambda x: REDUCTIONS[name](x, axis, keepdims), inputs))


@settings(max_examples=120)
@given(st.data())
def test_indexing_follows_numpy(data):
    x = np.arange(120.0).reshape(2, 3, 4, 5)
    entry = st.one_of(
        st.integers(-2, 1),
        st.slices(2),
        st.none(),
        st.lists(st.integers(-2, 1), min_size=2, max_size=2),
        st.just(np.array([[0], [1], [1]])),
    )
    key = data.draw(st.lists(entry, max_size=4))
    if data.draw(st.booleans()):
        key.insert(data.draw(st.integers(0, len(key))), ...)
    counts = np.zeros_like(x)
    np.add.at(counts, tuple(key), 1)

    value, gradient = mp.function(mp.value_and_grad(lambda x: x[tuple(key)]))(x)

    assert_agree([value, gradient], [x[tuple(key)], counts])


DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]


@pytest.mark.parametrize("name", ["add", "multiply", "divide", "maximum", "less", "logical_and"])
def test_result_types_are_numpys(name):
    for first in DTYPES:
        x = np.array([1, 3], first)
        for y in (*(np.array([2, 1], second) for second in DTYPES), 2, 2.5, True):
            found = getattr(mp, name)(mp.tensor(x), y).numpy()
            np.testing.assert_array_equal(found, getattr(np, name)(x, y), strict=True)


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "max", "cumsum", "argmax", "any", "sqrt", "argsort"]
)
def test_one_argument_result_types_are_numpys(name):
    for dtype in DTYPES:
        x = np.array([1, 4, 0], dtype)
        found, expected = getattr(mp, name)(x).numpy(), getattr(np, name)(x)
        np.testing.assert_array_equal(found, expected, strict=True)


def test_narrow_floats_accumulate_in_float32_and_keep_their_type():
    ones = mp.ones(4096, mp.bfloat16)
    for total in (mp.sum(ones), ones @ ones, mp.cumsum(ones)[-1], mp.mean(ones * 4096.0)):
        assert (total.dtype, float(total)) == (mp.bfloat16, 4096)
    assert (ones + np.float16(1)).dtype == np.float32


def test_gradient_has_the_dtype_of_its_input():
    gradient = mp.grad(lambda x: x * np.float64(3))(np.ones(2, mp.bfloat16))
    assert (gradient.dtype, gradient.astype(float).tolist()) == (mp.bfloat16, [3, 3])


@pytest.mark.parametrize("values", [[2.0, 0.0, 3.0], [0.0, 5.0, 0.0]])
def test_product_has_right_gradients_at_zeros(values):
    mp.check_gradients(mp.prod, np.array(values))
    mp.check_gradients(mp.grad(mp.prod), np.array(values))


@pytest.mark.parametrize(
    ("call", "kind", "culprit"),
    [
        (lambda x: x + mp.ones(4), ValueError, r"add.*\[2,3\].*\[4\]"),
        (lambda x: x @ x, ValueError, "matmul"),
        (lambda x: x.reshape(4, -1), ValueError, "reshape"),
        (lambda x: x[2], IndexError, "index 2"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: mp.take(x, [7]), IndexError, "7"),
        (lambda x: x[mp.ones(1)], TypeError, "integers"),
        (lambda x: mp.sum(x, 2), ValueError, "axis 2"),
        (lambda x: mp.max(x[:0]), ValueError, "empty"),
        (lambda x: mp.tensor(["a"]), TypeError, "U1"),
        (lambda x: x.to("cuda:999"), ValueError, "cuda:999"),
        (lambda x: mp.tensor(x, "cpu:999"), ValueError, "cpu:999"),
    ],
)
def test_bad_arguments_name_the_culprit(call, kind, culprit):
    with pytest.raises(kind, match=culprit):
        call(mp.ones((2, 3)))


def test_membership_looks_at_every_element():
    assert (1 in mp.eye(2), 2 in mp.eye(2)) == (True, False)


def test_seeded_random_ops_depend_only_on_the_seed():
    def draw(seed):
        return mp.random_normal((50,), seed=seed) + mp.random_integers((50,), 0, 9, seed=seed)

    traced = mp.function(draw)
    assert draw(1).tolist() == draw(1).tolist() == traced(np.int64(1)).tolist()
    assert draw(1).tolist() != traced(np.int64(2)).tolist()


def test_unseeded_random_ops_draw_anew_in_each_replay_and_follow_set_seed():
    def pair():
        return [mp.random_uniform(()), mp.random_uniform(())]

    runs = []
    for function in (pair, mp.function(pair)):
        mp.set_seed(5)
        runs.append([float(x) for _ in range(3) for x in function()])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 6


def test_random_ops_have_their_distributions():
    uniform = mp.random_uniform((20_000,), 2, 4, seed=0).numpy()
    normal = mp.random_normal((20_000,), 1, 3, seed=0).numpy()
    dropped = mp.dropout(mp.ones(20_000), 0.25, seed=0).numpy()

    assert 2 <= uniform.min() < uniform.max() <= 4
    assert [uniform.mean(), normal.mean(), normal.std()] == pytest.approx([3, 1, 3], abs=0.06)
    assert set(dropped) == {0, 1 / 0.75}
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    for dtype, step in ((mp.bfloat16, 2**-8), (np.float16, 2**-11)):
        assert mp.random_uniform((50_000,), dtype=dtype, seed=0).numpy().max() == 1 - step


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (5, 6), (-(2**62), 2**63 - 99)])
def test_random_integers_scale_a_fraction_of_128_bits(low, high):
    pairs = np.random.PCG64([7]).random_raw((200, 2)).tolist()
    expected = [low + ((a * 2**64 + b) * (high - low) >> 128) for a, b in pairs]
    assert mp.random_integers((200,), low, high, seed=7).tolist() == expected


@pytest.mark.parametrize(("low", "high"), [(3, 3), (-1, 5), (0, 257)])
def test_random_integers_need_a_range_that_their_dtype_holds(low, high):
    with pytest.raises(ValueError, match="must hold some integers, and only those of uint8"):
        mp.random_integers((2,), low, high, dtype=np.uint8)
