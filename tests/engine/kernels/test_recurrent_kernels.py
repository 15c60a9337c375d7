"""Linear attention's parts, against the recurrence written out in torch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from torch.nn import functional

import millpond.engine as mp
from millpond.engine._core import get_op
from millpond.engine._ops import causal_conv, delta_rule
from tests.support.kernels import normal, run_natively

CHUNKS = st.lists(st.sampled_from([1, 1, 2, 9, 70]), min_size=1, max_size=3)


def recurrence(query, key, value, step, strength, rate, bias, *, key_heads, tiled):
    heads = len(rate)
    owners = [head % key_heads if tiled else head * key_heads // heads for head in range(heads)]
    query, key = (each.unflatten(-1, (key_heads, -1))[:, :, owners] for each in (query, key))
    query, key = (each / (each.square().sum(-1, True) + 1e-6).sqrt() for each in (query, key))
    decays, value = (
        (rate * functional.softplus(step + bias)).exp(),
        value.unflatten(-1, (heads, -1)),
    )
    state, results = torch.zeros(len(key), heads, key.shape[-1], value.shape[-1]), []
    for t in range(key.shape[1]):
        state = state * decays[:, t, :, None, None]
        error = value[:, t] - torch.einsum("bhk,bhkv->bhv", key[:, t], state)
        state = state + torch.einsum("bhk,bhv,bh->bhkv", key[:, t], error, strength[:, t].sigmoid())
        results.append(torch.einsum("bhk,bhkv->bhv", query[:, t], state).flatten(1))
    return torch.stack(results, 1) / key.shape[-1] ** 0.5


def delta_inputs(tokens, group, key_size, value_size, dtype=np.float32):
    widths = [2 * key_size, 2 * key_size, 2 * group * value_size, 2 * group, 2 * group]
    joined = normal(2, tokens, sum(widths), dtype=dtype) * 2
    rates = -np.geomspace(0.01, 16, 2 * group, dtype=dtype)
    return [*np.split(joined, np.cumsum(widths)[:-1], -1), rates, normal(2 * group, dtype=dtype)]


def as_torch(arrays):
    return [torch.tensor(each.astype(np.float64), requires_grad=True) for each in arrays]


def check_whole_and_by_chunks(name, sequences, parameters, state, chunks, expected, **attrs):
    def both(name, *inputs, states=((), ())):
        (found,) = run_natively(name, *inputs, *states[0], **attrs)
        return [found, get_op(name).reference(*inputs, *states[1], **attrs)]

    np.testing.assert_allclose(both(name, *sequences, *parameters), [expected] * 2, atol=3e-5)
    states = np.zeros((2, 1, *state), np.float32)
    for start, stop in itertools.pairwise(np.cumsum([0, *chunks])):
        inputs = [each[:, start:stop] for each in sequences]
        found = both(f"cached_{name}", *inputs, *parameters, states=states)
        np.testing.assert_allclose(found, [expected[:, start:stop]] * 2, atol=3e-5)


@settings(max_examples=12)
@given(CHUNKS, st.integers(1, 2), st.sampled_from([3, 16]), st.sampled_from([1, 37]), st.booleans())
@example([70, 1, 70], 2, 16, 37, True)
def test_the_delta_rule_is_its_recurrence(chunks, group, key_size, value_size, tiled):
    inputs, attrs = (
        delta_inputs(sum(chunks), group, key_size, value_size),
        {"key_heads": 2, "tiled": tiled},
    )
    expected = recurrence(*as_torch(inputs), **attrs).detach().numpy()
    state = 2, 2 * group, key_size, value_size
    check_whole_and_by_chunks(
        "delta_rule", inputs[:5], inputs[5:], state, chunks, expected, **attrs
    )


@settings(max_examples=6)
@given(st.sampled_from([1, 5, 64, 131]), st.integers(1, 2), st.booleans(), st.booleans())
@example(131, 2, False, True)
def test_the_delta_rules_gradients_are_torchs(tokens, group, tiled, keys_are_alike):
    arrays, attrs = delta_inputs(tokens, group, 8, 5), {"key_heads": 2, "tiled": tiled}
    if keys_are_alike:  # which makes the triangular systems as hard as they can be
        arrays[1] += 50
        arrays[4] += 5
    found = mp.grad(lambda inputs: mp.sin(delta_rule(*inputs, **attrs)))(arrays)
    inputs = as_torch(arrays)
    expected = torch.autograd.grad(recurrence(*inputs, **attrs).sin().sum(), inputs)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(theirs.abs().max().item(), 0.01))


@settings(max_examples=10)
@given(CHUNKS, st.sampled_from([3, 300]), st.sampled_from([2, 4]))
def test_the_convolution_is_torchs(chunks, channels, taps):
    x, weight = normal(2, sum(chunks), 310)[..., :channels], normal(channels, taps, dtype=bfloat16)
    given, factors = as_torch([x, weight[:, None]])
    padded = functional.conv1d(given.mT, factors, padding=taps - 1, groups=channels)
    expected = functional.silu(padded).mT[:, : sum(chunks)].detach().numpy()
    check_whole_and_by_chunks(
        "causal_conv", [x], [weight], (2, taps - 1, channels), chunks, expected
    )


def test_a_state_of_another_size_is_refused():
    with pytest.raises(ValueError, match="disagree"):
        causal_conv(normal(1, 2, 3), normal(3, 4), state=normal(1, 4, 3))
    with pytest.raises(ValueError, match="no 3 key heads"):
        delta_rule(*delta_inputs(2, 1, 4, 4), key_heads=3)
