"""The fused layers give torch's values, and its gradients to the second order."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import millpond.engine as mp
from millpond.engine import _ops as layers
from millpond.engine._ops import attention

IDS = np.array([[0, 3, 3], [1, 2, 0]])


def torch_attention(query, key, value, **options):
    heads = [each.unflatten(-1, (-1, 3)).transpose(1, 2) for each in (query, key, value)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        mixed = functional.scaled_dot_product_attention(*heads, enable_gqa=True, **options)
    return mixed.transpose(1, 2).flatten(2)


def torch_rope(x, rotation):
    turned = torch.complex(*x.unflatten(-1, (-1, 4)).chunk(2, -1))
    turned = turned * torch.complex(*rotation[..., None, :].chunk(2, -1))
    return torch.cat([turned.real, turned.imag], -1).flatten(-2)


def torch_sinks(query, key, value, sinks):
    query, key, value = (
        each.unflatten(-1, (-1, 3)).transpose(1, 2) for each in (query, key, value)
    )
    ages = torch.arange(5)[:, None] - torch.arange(5)
    scores = (query @ key.mT / 3**0.5).exp() * ((ages >= 0) & (ages < 2))
    weights = scores / (scores.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    return (weights @ value).transpose(1, 2).flatten(2)


def torch_partial_rope(x, rotation):
    first, rest = x.unflatten(-1, (-1, 7)).split([4, 3], -1)
    turned = torch_rope(first.flatten(-2), rotation).unflatten(-1, (-1, 4))
    return torch.cat([turned, rest], -1).flatten(-2)


CASES = {  # name: (ours, torch's, the inputs' shapes)
    "linear": (
        lambda x, w, b, a: layers.linear(x, w, b, addend=a, scale=0.5),
        lambda x, w, b, a: 0.5 * x @ w.T + b + a,
        [(2, 3, 5), (4, 5), (4,), (2, 3, 4)],
    ),
    "plain linear": (
        lambda x, w: layers.linear(x, w, transposed=False),
        torch.matmul,
        [(5,), (5, 4)],
    ),
    "adapted linear": (
        lambda x, w, n, u: layers.linear(x, w, low_rank=(n, u)),
        lambda x, w, n, u: x @ w.T + n @ u.T,
        [(6, 5), (4, 5), (6, 2), (4, 2)],
    ),
    "adapter on many rows": (
        lambda x, w, b, a, d, u: layers.adapted_linear(
            x, w, b, (d, u, 0.25), transposed=True, addend=a, scale=0.5, reduced=False
        ),
        lambda x, w, b, a, d, u: 0.5 * x @ w.T + b + a + 0.25 * x @ d.T @ u.T,
        [(2, 9, 5), (4, 5), (4,), (2, 9, 4), (2, 5), (4, 2)],
    ),
    "embedding": (lambda t: layers.embedding(t, IDS), lambda t: t[IDS], [(4, 5)]),
    "rms_norm": (
        layers.rms_norm,
        lambda x, w: functional.rms_norm(x, [5], w, 1e-6),
        [(3, 5), (5,)],
    ),
    "layer_norm": (
        layers.layer_norm,
        lambda x, w, b: functional.layer_norm(x, [5], w, b),
        [(2, 3, 5), (5,), (5,)],
    ),
    "gated silu": (
        lambda x, y: layers.activate(x, "silu", times=y),
        lambda x, y: functional.silu(x) * y,
        [(3, 5), (3, 5)],
    ),
    "gelu": (layers.gelu, functional.gelu, [(3, 5)]),
    "silu": (layers.silu, functional.silu, [()]),
    "gelu_tanh": (
        lambda x: layers.gelu(x, approximate=True),
        lambda x: functional.gelu(x, approximate="tanh"),
        [(3, 5)],
    ),
    "rope": (layers.rope, torch_rope, [(2, 3, 8), (2, 3, 4)]),
    "partial rope": (
        lambda x, rotation: layers.rope(x, rotation, head_size=7),
        torch_partial_rope,
        [(2, 3, 14), (2, 3, 4)],
    ),
    "causal_conv": (
        layers.causal_conv,
        lambda x, w: functional.silu(
            functional.conv1d(x.mT, w[:, None], padding=3, groups=3).mT[:, :5]
        ),
        [(2, 5, 3), (3, 4)],
    ),
    "attention with sinks": (
        lambda q, k, v, sinks: attention(q, k, v, heads=2, window=2, sinks=sinks),
        torch_sinks,
        [(2, 5, 6), (2, 5, 3), (2, 5, 3), (2,)],
    ),
    "token_losses": (
        lambda x: layers.token_losses(x, IDS[0]),
        lambda x: functional.cross_entropy(x, torch.tensor(IDS[0]), reduction="none"),
        [(3, 5)],
    ),
    "causal attention": (
        lambda *qkv: attention(*qkv, heads=4),
        lambda *qkv: torch_attention(*qkv, is_causal=True),
        [(2, 5, 12), (2, 5, 6), (2, 5, 6)],
    ),
    "attention to another sequence": (
        lambda *qkv: attention(*qkv, heads=2, causal=False),
        torch_attention,
        [(1, 5, 6), (1, 3, 6), (1, 3, 6)],
    ),
    "one tensor as all three": (
        lambda x: attention(x, x, x, heads=2),
        lambda x: torch_attention(x, x, x, is_causal=True),
        [(1, 4, 6)],
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-9)])
@pytest.mark.parametrize("wrap", [lambda f: f, mp.function], ids=["eager", "traced"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_two_orders_of_gradient(case, wrap, dtype, tolerance):
    ours, theirs, shapes = CASES[case]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]

    first = mp.grad(lambda inputs: mp.sin(ours(*inputs)))
    second = mp.grad(lambda inputs: sum(mp.sin(each).sum() for each in first(inputs)))
    found = wrap(lambda inputs: [ours(*inputs), *first(inputs), *second(inputs)])(arrays)

    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    value = theirs(*inputs)
    gradients = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
    curvatures = torch.autograd.grad(sum(each.sin().sum() for each in gradients), inputs)
    for result, expected in zip(found, [value, *gradients, *curvatures], strict=True):
        assert result.dtype == dtype
        np.testing.assert_allclose(result.numpy(), expected.detach(), tolerance, tolerance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.linear(np.ones((2, 3)), np.ones((4, 5))), "linear.*disagree"),
        (lambda: layers.rms_norm(np.ones((2, 3)), np.ones(4)), "as long as"),
        (lambda: layers.activate(np.ones(2), "mish"), "use one of silu"),
        (lambda: layers.rope(np.ones((2, 6)), np.ones((2, 4))), "whole heads"),
        (lambda: attention(*[np.ones((1, 2, 6))] * 3, heads=4), "into 4 heads"),
        (lambda: attention(np.ones((1, 3, 6)), *[np.ones((1, 2, 6))] * 2, heads=2), "no key"),
    ],
)
def test_inputs_that_do_not_fit_never_reach_a_kernel(call, message):
    with pytest.raises(ValueError, match=message):
        call()
