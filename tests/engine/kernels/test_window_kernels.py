"""Convolution and pooling in float32, against torch in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import millpond.engine as mp
from tests.support.kernels import compile_for, normal, run_natively


@st.composite
def geometries(draw, dilations=3):
    axis = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, dilations))
    window = tuple(draw(st.lists(axis, min_size=1, max_size=3)))
    widths = tuple(draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in window)
    extra = st.integers(0, [300, 18, 4][len(window) - 1])
    spans = [(size - 1) * gap + 1 for size, _, gap in window]
    lengths = [
        max(span - sum(pair), 1) + draw(extra) for span, pair in zip(spans, widths, strict=True)
    ]
    return {"window": window, "widths": widths}, lengths


def padded(x, widths, value=0):
    return functional.pad(x, [n for pair in widths[::-1] for n in pair], value=value)


def with_gradients(function, *arrays):
    inputs = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]
    result = function(*inputs)
    upstream = normal(*result.shape)
    return (
        result.detach(),
        upstream,
        torch.autograd.grad(result, inputs, torch.tensor(upstream).double()),
    )


def check_convolution(attrs, lengths, batch, groups, channels, filters):
    sizes, strides, dilations = zip(*attrs["window"], strict=True)
    x, weight = (
        normal(batch, groups * channels, *lengths),
        normal(groups * filters, channels, *sizes),
    )
    bias, convolve = normal(groups * filters), getattr(functional, f"conv{len(sizes)}d")
    wanted, upstream, gradients = with_gradients(
        lambda x, w, b: convolve(padded(x, attrs["widths"]), w, b, strides, 0, dilations, groups),
        x,
        weight,
        bias,
    )
    attrs = attrs | {"groups": groups}
    found = run_natively("convolution", x, weight, bias, **attrs)
    found += run_natively("convolution_input", weight, upstream, lengths=tuple(lengths), **attrs)
    found += run_natively("convolution_weight", x, np.asfortranarray(upstream), **attrs)
    for ours, theirs in zip(found, [wanted, *gradients[:2]], strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=1e-5 * float(theirs.abs().max()) + 1e-6
        )


def check_pooling(kind, attrs, x):
    sizes, strides, _ = zip(*attrs["window"], strict=True)
    pool = getattr(functional, f"{kind}{len(sizes)}d")
    fill = -np.inf if kind == "max_pool" else 0
    wanted, upstream, (gradient,) = with_gradients(
        lambda x: pool(padded(x, attrs["widths"], fill), sizes, strides), x
    )
    np.testing.assert_allclose(run_natively(kind, x, **attrs)[0], wanted, rtol=1e-5, atol=1e-5)
    found = run_natively(f"{kind}_backward", x, upstream, of=(0,), **attrs)[0]
    np.testing.assert_allclose(found, gradient, rtol=1e-5, atol=1e-5)


@settings(max_examples=80)
@given(geometries(), st.integers(1, 3), st.integers(1, 3), *[st.sampled_from([1, 3, 8, 19])] * 2)
def test_convolution_and_its_gradients(geometry, batch, groups, channels, filters):
    check_convolution(*geometry, batch, groups, channels, filters)


@settings(max_examples=40)
@given(geometries(dilations=1), st.sampled_from(["max_pool", "avg_pool"]), st.integers(1, 9))
def test_pooling_and_its_gradient_with_ties(geometry, kind, channels):
    attrs, lengths = geometry
    check_pooling(kind, attrs, normal(2, channels, *lengths).round())


@pytest.mark.parametrize("side", [150, 320])
def test_planes_too_large_for_a_vector_of_them(side):
    attrs = {"window": ((2, 2, 1),) * 2, "widths": ((0, 1),) * 2}
    check_pooling("max_pool", attrs, normal(1, 5, side, side))


def test_a_nan_wins_its_window():
    x = np.array([[[1, np.nan, 5, np.nan, np.nan, 2, 3, 3, 1]]], np.float32)
    value, (gradient,) = mp.vjp(lambda x: mp.max_pool(x, 3), [x], np.ones((1, 1, 3), np.float32))
    np.testing.assert_array_equal(value.numpy(), [[[np.nan, np.nan, 3]]])
    np.testing.assert_array_equal(gradient.numpy(), [[[0, 1, 0, 1, 0, 0, 1, 0, 0]]])


def test_wider_vectors(monkeypatch):
    compile_for(monkeypatch, lanes=16, registers=32)
    attrs = {"window": ((3, 2, 1), (2, 1, 1)), "widths": ((1, 1), (0, 1))}
    check_convolution(attrs, [21, 20], 2, 1, 20, 70)
    check_pooling("max_pool", attrs, normal(2, 9, 21, 20))


def test_a_plan_can_be_replayed_with_other_inputs():
    def loss(x, weight):
        return mp.square(mp.max_pool(mp.conv(x, weight, padding=1), 2)).sum()

    traced = mp.function(mp.grad(loss, (0, 1)))
    for _ in range(2):
        x, weight = normal(2, 3, 6, 6), normal(4, 3, 3, 3)
        wide = mp.grad(loss, (0, 1))(x.astype(np.float64), weight.astype(np.float64))
        for found, wanted in zip(traced(x, weight), wide, strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-3)


def test_other_types_are_computed_from_patches_and_keep_their_type():
    def network(x, weight):
        return mp.avg_pool(mp.max_pool(mp.conv(x, weight, padding=1), 2), 2)

    arrays = [normal(2, 2, 4, 4).round(), normal(3, 2, 3, 3).round()]
    wanted = mp.value_and_grad(network, (0, 1))(*arrays)
    found = mp.value_and_grad(network, (0, 1))(*(each.astype(np.float16) for each in arrays))
    for ours, theirs in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        assert ours.dtype == np.float16
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_the_other_ops_of_a_large_layer_run_on_the_engines_threads():
    x, matrix = normal(300, 260), normal(260, 10)
    for left, right in [(x, matrix), (x.T, x), (x, x.T)]:
        found = run_natively("matmul", left, right)[0]
        np.testing.assert_allclose(found, left.astype(np.float64) @ right, rtol=1e-5, atol=1e-4)
    x[0, :2] = np.nan, -np.inf
    np.testing.assert_array_equal(run_natively("relu", x)[0], np.maximum(x, 0))
    chosen = run_natively("where", x > 0, x[0], np.zeros((), np.float32))[0]
    np.testing.assert_array_equal(chosen, np.where(x > 0, x[0], 0))
