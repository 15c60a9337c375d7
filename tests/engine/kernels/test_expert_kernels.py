"""Routing and the experts' product, against sums written out in NumPy and finite differences."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import millpond.engine as mp
from millpond.engine._core import get_op
from millpond.engine._ops import ExpertTable, expert_linear, gated, mix_experts, route
from tests.support.kernels import normal, random, run_natively
from tests.support.weights import random_weight


def expected_product(x, values, choices, bias=None):
    rows = x if x.ndim > choices.ndim else x[..., None, :]
    result = (values[choices] @ rows[..., None].astype(np.float64))[..., 0]
    return result if bias is None else result + bias[choices]


def assert_close(found, expected, tolerance=2e-5):
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=tolerance * max(abs(expected).max(), 1)
    )


@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0", "MXFP4_SPLIT", "FP8"])
@settings(max_examples=10)
@given(
    tokens=st.sampled_from([1, 2, 17, 45]),
    k=st.integers(1, 3),
    columns=st.integers(1, 220),
    depth=st.sampled_from([32, 416]),
    is_shared=st.booleans(),
    is_stack=st.booleans(),
)
@example(tokens=45, k=3, columns=220, depth=416, is_shared=True, is_stack=True)
def test_each_row_meets_the_experts_that_it_chose(
    kind, tokens, k, columns, depth, is_shared, is_stack
):
    weight, bias = random_weight(kind, 5, columns, depth), normal(5, columns)
    choices = random.choice(5, (1, tokens, k), p=[0.6, 0.3, 0, 0.08, 0.02])
    x = normal(1, tokens, *(() if is_shared else (k,)), depth)
    parts = [weight] if is_stack else [weight.part(index) for index in range(5)]
    stored = [each.stored for each in parts] + [it for each in parts for it in each.scales]
    inputs, attrs = [x, choices, bias, *stored], {"transposed": True, "extras": ("bias",)}
    expected = expected_product(x, weight.values, choices, bias)
    assert_close(run_natively("expert_linear", *inputs, **attrs, **weight.attrs)[0], expected)
    assert_close(get_op("expert_linear").reference(*inputs, **attrs, **weight.attrs), expected)


@pytest.mark.parametrize("tokens", [1, 45])
def test_reduced_precision_stays_close(tokens):
    weight, x = random_weight("Q8_0", 4, 70, 896), normal(tokens, 896)
    choices = random.choice(4, (tokens, 2), p=[0.6, 0.35, 0, 0.05])
    found = expert_linear(x, weight.tensor(), choices, reduced=True)
    assert_close(found, expected_product(x, weight.values, choices), 0.01)


@pytest.mark.parametrize("tokens", [1, 30])
def test_stacks_are_read_in_place_in_either_layout_and_at_any_stride(tokens):
    stack, x, choices = normal(6, 40, 50), normal(tokens, 25), random.integers(3, size=(tokens, 2))
    for view, transposed in [(stack[::2, ::2, :25], True), (stack[3:, :25], False)]:
        for weights, layout in [(view, transposed), (view.mT, not transposed)]:
            (found,) = run_natively(
                "expert_linear", x, choices, weights, transposed=layout, extras=()
            )
            assert_close(found, expected_product(x, view if transposed else view.mT, choices))


@pytest.mark.parametrize("kind", ["float32", "FP8"])
@pytest.mark.parametrize("tokens", [1, 30])
def test_passes_over_a_table_of_some_experts_add_up_in_one_plan(tokens, kind):
    weight, bias, x = random_weight(kind, 6, 40, 32), normal(6, 40), normal(tokens, 32)
    choices = np.argsort(normal(tokens, 6))[:, :4].copy()
    table, total = ExpertTable(6, weight.part(0).tensor()), 0
    step = mp.function(lambda x, choices: expert_linear(x, table, choices, bias))
    for held in ([5, 0, 2], [4, 3, 1]):
        for expert in held:
            table.put(expert, weight.part(expert).stored, *weight.part(expert).scales)
        found = step(x, choices).numpy()
        assert_close(expert_linear(x.astype(np.float64), table, choices, bias), found)
        total += found
        for expert in held:
            table.remove(expert)
    assert_close(total, expected_product(x, weight.values, choices, bias))
    with pytest.raises(ValueError, match="must be contiguous"):
        table.put(0, np.asfortranarray(weight.stored[0]), *weight.part(0).scales)


def test_a_choice_that_names_no_matrix_gives_zeros():
    inputs = normal(1, 8), np.array([[-1, 2, 2**40, 1]]), normal(2, 4, 8)
    (found,) = run_natively("expert_linear", *inputs, transposed=True, extras=())
    assert found[0].any(-1).tolist() == [False, False, False, True]
    assert_close(found, get_op("expert_linear").reference(*inputs, transposed=True, extras=()))


@settings(max_examples=12)
@given(st.booleans(), st.booleans(), st.booleans(), st.integers(1, 3))
def test_gradients_agree_with_finite_differences(is_shared, is_stack, transposed, k):
    choices = random.integers(-1, 3, (3, k))

    def layer(x, weights, bias):
        weights = weights if is_stack else mp.unstack(weights)
        return mp.sin(expert_linear(x, weights, choices, bias, transposed=transposed))

    shapes = (3, 4) if is_shared else (3, k, 4), (3, 2, 4) if transposed else (3, 4, 2), (3, 2)
    mp.check_gradients(layer, *(normal(*shape, dtype=np.float64) for shape in shapes))


@pytest.mark.parametrize("kind", ["Q4_0", "FP8"])
@pytest.mark.parametrize("tokens", [1, 30])
def test_a_gradient_passes_through_quantized_experts(kind, tokens):
    weight, choices = random_weight(kind, 4, 40, 64), random.integers(4, size=(tokens, 2))
    upstream = normal(tokens, 2, 40)
    expected = expected_product(upstream, weight.values.mT, choices)
    found = mp.grad(lambda x: expert_linear(x, weight.tensor(), choices) * upstream)
    assert_close(found(normal(tokens, 64)), expected.sum(1))
    inputs = upstream, choices, weight.stored, *weight.scales
    (found,) = run_natively("expert_linear", *inputs, transposed=False, extras=(), **weight.attrs)
    assert_close(found, expected)


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan]), min_size=1, max_size=40
    ),
    st.integers(1, 40),
)
def test_ties_go_to_the_first_expert_and_none_is_chosen_twice(logits, k):
    k, keys = min(k, len(logits)), [np.inf if np.isnan(each) else each for each in logits]
    expected = sorted(range(len(logits)), key=lambda index: -keys[index])[:k]
    x = np.array(logits, np.float32)
    assert run_natively("top_k", x, k=k)[0].tolist() == expected
    assert get_op("top_k").reference(x, k=k).tolist() == expected


def torch_layer(x, router, first, second, normalize):
    import torch

    shares, choices = (x @ router.T).softmax(-1).topk(3)
    shares = shares / shares.sum(-1, keepdim=True) if normalize else shares
    both = torch.einsum("ti,tkoi->tko", x, first[choices])
    gate, up = both[..., ::2].clamp(max=2), both[..., 1::2].clamp(-2, 2)
    inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    return x + 0.5 * torch.einsum("tki,tkoi,tk->to", inner, second[choices], shares)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_whole_layer_is_one_native_call_and_has_torchs_gradients(normalize):
    import torch

    def layer(x, router, first, second):
        choices, shares = route(mp.linear(x, router), 3, normalize=normalize)
        inner = gated(expert_linear(x, first, choices), "gelu_sigmoid", interleaved=True, limit=2)
        return mix_experts(expert_linear(inner, second, choices), shares, addend=x, scale=0.5)

    arrays = [normal(5, 37), normal(19, 37) / 6, normal(19, 42, 37) / 3, normal(19, 37, 21)]
    inputs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    expected = torch_layer(*inputs, normalize)
    weights = [mp.tensor(each) for each in arrays[1:]]
    step = mp.function(lambda x: layer(x, *weights), optimize=False)
    assert_close(step(arrays[0]), expected.detach().numpy())
    assert step.plan(arrays[0]).step_count == 1
    found = mp.grad(lambda inputs: layer(*inputs) ** 2)(arrays)
    for ours, theirs in zip(found, torch.autograd.grad((expected**2).sum(), inputs), strict=True):
        assert_close(ours, theirs.numpy())


def test_gates_may_fill_the_first_half():
    x = normal(3, 2, 38)
    gate, up = np.split(x, 2, -1)
    assert_close(run_natively("gated", x, kind="silu")[0], gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: expert_linear(normal(2, 5), normal(3, 4, 6), np.zeros((2, 1), int)), "a row of 6"),
        (lambda: expert_linear(normal(5), [normal(4, 5), normal(3, 5)], [0]), "of one shape"),
        (lambda: expert_linear(normal(5), normal(3, 4, 5), [0], normal(2, 4)), "disagree"),
        (lambda: expert_linear(normal(5), normal(3, 4, 5), [0.5]), "must be integers"),
        (lambda: route(normal(2, 3), 4), "cannot choose 4"),
        (lambda: gated(normal(3), "silu"), "as many gates"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
