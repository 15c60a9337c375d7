"""Products with quantized weights, and with rounded activations, against the `gguf` package."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import millpond.engine as mp
from millpond.engine._core import get_op
from millpond.engine._ops import ENCODINGS, QuantizedWeight
from millpond.engine.kernels.cpu._products._rounding import can_round_for
from millpond.engine.kernels.cpu.jit._target import host
from tests.support.gguf_files import decode, encode
from tests.support.kernels import compile_for, normal, run_natively, unaligned

PORTABLE = {"cpu": "x86-64", "features": "", "lanes": 4, "registers": 16} if host().is_x86 else {}


def weights(columns, depth, kind):
    """As stored, and their values."""
    if kind == "bfloat16":
        stored = normal(columns, depth, dtype=bfloat16)
        return stored, stored.astype(np.float32)
    stored = encode(normal(columns, depth), kind)
    return stored, decode(stored, kind)


def rounded(x, kind):
    if kind == "bfloat16":
        return x.astype(bfloat16).astype(np.float32) if len(x) > 1 else x
    return decode_levels(x.reshape(-1, 32)).reshape(x.shape)


def decode_levels(runs):
    top = abs(runs).max(-1, keepdims=True)
    return np.rint(runs * (127 / top).astype(np.float64)) * top / 127


def check_product(kind, rows, columns, depth, *, reduced=False, is_rounded=False):
    x, (stored, values) = normal(rows, depth), weights(columns, depth, kind)
    bias, addend = normal(columns), normal(rows, columns)
    attrs = {"transposed": True, "extras": ("bias", "addend"), "scale": 0.5, "reduced": reduced}
    attrs["encoding"] = kind if kind in ENCODINGS else None
    (found,) = run_natively("linear", x, unaligned(stored), bias, addend, **attrs)
    left = rounded(x, kind) if is_rounded else x
    expected = 0.5 * left.astype(np.float64) @ values.T + bias + addend
    # A lone result may be near zero because its terms cancel, and float32 rounds each of those.
    scale = max(abs(it).max() for it in (expected, bias, addend))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * scale)


SIZES = {"rows": st.sampled_from([1, 7, 20, 41]), "columns": st.integers(1, 300)}


@pytest.mark.parametrize("kind", ENCODINGS)
@settings(max_examples=8)
@given(**SIZES, blocks=st.integers(1, 7))
@example(rows=41, columns=200, blocks=13)
def test_quantized_products_are_exact(kind, rows, columns, blocks):
    check_product(kind, rows, columns, blocks * max(ENCODINGS[kind][0], 96))


@pytest.mark.parametrize("kind", ["bfloat16", "Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K"])
@settings(max_examples=8)
@given(**SIZES, blocks=st.integers(1, 4))
@example(rows=41, columns=200, blocks=13)
def test_reduced_precision_rounds_the_activations_and_nothing_else(kind, rows, columns, blocks):
    if not can_round_for(kind, host()):
        pytest.skip("this processor has no dot instruction for these weights")
    depth = blocks * (256 if kind.endswith("K") else 224)
    check_product(kind, rows, columns, depth, reduced=True, is_rounded=True)


@pytest.mark.parametrize("kind", ["bfloat16", "Q5_0", "Q8_0"])
def test_without_dot_instructions_reduced_precision_is_full(monkeypatch, kind):
    if not PORTABLE:
        pytest.skip("needs LLVM's x86 back end")
    compile_for(monkeypatch, **PORTABLE)
    for rows in (1, 41):
        check_product(kind, rows, 70, 512, reduced=True)


@pytest.mark.skipif(not can_round_for("Q8_0", host()), reason="needs the int8 dot instruction")
def test_int8_at_the_width_of_avx_vnni(monkeypatch):
    compile_for(monkeypatch, lanes=8, registers=16)
    for rows in (3, 41):
        check_product("Q8_0", rows, 70, 2048, reduced=True, is_rounded=True)


@pytest.mark.parametrize("rows", [7, 41])
@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0"])
def test_rounding_keeps_zeros_and_spreads_a_nan_only_along_its_row(kind, rows):
    x, (stored, _) = normal(rows, 64), weights(9, 64, kind)
    x[0], x[1, 5] = 0, np.nan
    attrs = {"transposed": True, "extras": (), "scale": 1.0, "reduced": True}
    (found,) = run_natively("linear", x, stored, encoding=kind if kind == "Q8_0" else None, **attrs)
    assert (found[0] == 0).all()
    assert np.isnan(found[1]).all()
    assert np.isfinite(found[2:]).all()


@pytest.mark.parametrize("kind", ENCODINGS)
def test_rows_are_dequantized_and_a_bad_id_gives_nan(kind):
    (stored, values), ids = weights(5, 512, kind), np.array([[4, 0, 5], [-1, 2, 2]])
    (found,) = run_natively("quantized_rows", unaligned(stored), ids, encoding=kind)
    is_valid = (ids >= 0) & (ids < 5)
    np.testing.assert_allclose(found[is_valid], values[ids[is_valid]], atol=1e-6)
    assert np.isnan(found[~is_valid]).all()
    reference = get_op("quantized_rows").reference(stored, ids[is_valid], encoding=kind)
    np.testing.assert_allclose(reference, values[ids[is_valid]], atol=1e-6)


def test_a_gradient_passes_through_a_quantized_weight():
    (stored, values), upstream = weights(5, 64, "Q4_0"), normal(3, 5)
    weight = QuantizedWeight(lambda: stored, encoding="Q4_0", shape=stored.shape)
    gradient = mp.grad(lambda x: (mp.linear(x, weight) * upstream).sum())(mp.tensor(normal(3, 64)))
    np.testing.assert_allclose(gradient.numpy(), upstream @ values, atol=1e-5)


def test_rows_of_partial_blocks_are_refused():
    weight = QuantizedWeight(lambda: np.zeros((2, 35), np.uint8), encoding="Q8_0", shape=(2, 35))
    with pytest.raises(ValueError, match="whole blocks of 34 bytes"):
        mp.linear(mp.tensor(normal(1, 32)), weight)
