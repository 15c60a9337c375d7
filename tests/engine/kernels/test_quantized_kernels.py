"""Products with quantized weights or rounded activations, against `gguf`'s values and torch's."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import millpond.engine as mp
from millpond.engine import _ops
from millpond.engine._core import get_op
from millpond.engine._ops import ENCODINGS, SCALED_ENCODINGS, QuantizedWeight
from millpond.engine.kernels.cpu._products import _operands, _rounding
from millpond.engine.kernels.cpu._products._rounding import (
    BYTES,
    ONE_BYTE,
    ONE_DIGIT,
    PAIRS,
    SHORTS,
    choose_rounding,
)
from millpond.engine.kernels.cpu.jit._target import host
from tests.support.gguf_files import decode
from tests.support.kernels import compile_for, normal, run_natively, unaligned
from tests.support.weights import fp8_values, mxfp4_values, random_weight

PORTABLE = {"cpu": "x86-64", "features": "", "lanes": 4, "registers": 16} if host().is_x86 else {}
AVX2 = {"cpu": "haswell", "features": "+avx2,+fma,+f16c", "lanes": 8, "registers": 16}
QUANTIZED = [*ENCODINGS, *SCALED_ENCODINGS]


def rounded(x, rounding):
    if rounding == PAIRS:
        return x.astype(bfloat16).astype(np.float32)
    if rounding not in (BYTES, ONE_BYTE):
        return x
    runs = x.reshape(-1, 32)
    top = abs(runs).max(-1, keepdims=True)
    return (np.rint(runs * (127 / top).astype(np.float64)) * top / 127).reshape(x.shape)


def multiply(x, weight, *extras, scale=1.0, **attrs):
    names = ("scales",) * len(weight.scales) + ("bias", "addend")[: len(extras)]
    inputs = x, *map(unaligned, (weight.stored, *weight.scales)), *extras
    attrs = {"transposed": True, "extras": names, "scale": scale, **weight.attrs, **attrs}
    return run_natively("linear", *inputs, **attrs)[0]


def check_product(kind, rows, columns, depth, *, reduced_on=None, **options):
    x, weight = normal(rows, depth), random_weight(kind, columns, depth, **options)
    bias, addend = normal(columns), normal(rows, columns)
    found = multiply(x, weight, bias, addend, scale=0.5, reduced=bool(reduced_on))
    options = {"transposed": True, "streamed_rows": rows * (rows <= 16), "reduced": True}
    rounding = reduced_on and choose_rounding(kind, reduced_on, **options)
    expected = 0.5 * rounded(x, rounding).astype(np.float64) @ weight.values.T + bias + addend
    # A lone result may be near zero because its terms cancel, but their rounding errors do not.
    spread = 0.5 * np.sqrt(np.square(x, dtype=np.float64) @ np.square(weight.values.T))
    scale = max(abs(it).max() for it in (expected, 3 * spread, bias, addend))
    tolerance = 6e-4 if rounding in (SHORTS, ONE_DIGIT) else 2e-5
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def whole_blocks(kind, count):
    return count * max(ENCODINGS.get(kind, [32])[0], 224)


SIZES = {"rows": st.sampled_from([1, 7, 20, 41]), "columns": st.integers(1, 300)}


@pytest.mark.parametrize("kind", QUANTIZED)
@settings(max_examples=5)
@given(**SIZES, blocks=st.integers(1, 4))
@example(rows=41, columns=200, blocks=7)
@example(rows=1, columns=200, blocks=3)
def test_quantized_products_are_exact(kind, rows, columns, blocks):
    check_product(kind, rows, columns, whole_blocks(kind, blocks))


@pytest.mark.parametrize("outlier", [1, 1e4, 2 - 2**-23])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_one_row_is_as_precise_as_float32_arithmetic(size, outlier):
    x, weight = normal(1, 2048).clip(-1, 1) * size, random_weight("Q8_0", 200, 2048)
    x[0, 64:68] = -outlier * size
    weight.stored[0, 70:74] = 128  # with the above, the largest products that there can be
    values = decode(weight.stored, "Q8_0")
    exact = x.astype(np.float64) @ values.T
    in_float32 = (x * values).cumsum(1)[:, -1]
    assert np.std(multiply(x, weight) - exact) <= np.std(in_float32 - exact)


@pytest.mark.parametrize("reduced", [False, True])
def test_one_row_keeps_zeros_and_hides_no_nan_or_infinity(reduced):
    x, weight = np.zeros((1, 64), np.float32), random_weight("Q8_0", 9, 64)
    assert not multiply(x, weight, reduced=reduced).any()
    for x[0, 5] in (np.nan, np.inf):
        assert not np.isfinite(multiply(x, weight, reduced=reduced)).any()


@pytest.mark.parametrize("block", [(1, 992), (300, 992), (48, 32), (1, 256)])
@pytest.mark.parametrize("rows", [1, 41])
def test_fp8_scales_may_be_by_row_by_matrix_or_by_any_block(rows, block):
    check_product("FP8", rows, 300, 992, block=block)


@pytest.mark.parametrize(("depth", "block"), [(40, (1, 40)), (96, (2, 48)), (64, (3, 16))])
def test_fp8_that_no_kernel_takes_is_still_multiplied(depth, block):
    x, weight = normal(3, depth), random_weight("FP8", 7, depth, block=block)
    np.testing.assert_allclose(mp.linear(x, weight.tensor()), x @ weight.values.T, atol=1e-4)


def test_every_fp8_value_and_every_mxfp4_exponent_is_decoded_exactly():
    codes, ids = np.arange(256, dtype=np.uint8)[None], np.array([0])
    scales, attrs = np.ones((1, 1), np.float32), {"encoding": "FP8", "block": (1, 256)}
    cases = [([codes, ids, scales], attrs, fp8_values(codes, scales, (1, 256)))]
    pairs, exponents = np.tile(codes, 16)[:, : 252 * 16], codes[:, :252]
    cases += [
        ([pairs, ids, exponents], {"encoding": "MXFP4_SPLIT"}, mxfp4_values(pairs, exponents))
    ]
    for inputs, attrs, expected in cases:
        np.testing.assert_array_equal(run_natively("quantized_rows", *inputs, **attrs)[0], expected)
        np.testing.assert_array_equal(
            get_op("quantized_rows").reference(*inputs, **attrs), expected
        )


REDUCED = ["bfloat16", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS", "MXFP4_SPLIT", "FP8"]


@pytest.mark.parametrize("kind", REDUCED)
@settings(max_examples=5)
@given(rows=st.sampled_from([1, 20, 41]), columns=SIZES["columns"], blocks=st.integers(1, 4))
@example(rows=41, columns=200, blocks=7)
@example(rows=7, columns=20, blocks=2)
def test_reduced_precision_rounds_no_more_than_it_says(kind, rows, columns, blocks):
    check_product(kind, rows, columns, whole_blocks(kind, blocks), reduced_on=host())


@pytest.mark.skipif(not host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_reduced_precision_with_avx2_alone(monkeypatch, kind):
    compile_for(monkeypatch, **AVX2)
    for rows in (1, 41):
        check_product(kind, rows, 70, 2048, reduced_on=host()._replace(**AVX2))


@pytest.mark.parametrize("transposed", [False, True])
def test_int16_sums_cannot_overflow_and_take_any_magnitude(transposed):
    x, weight = np.ones((24, 1536), np.float32), np.ones((40, 1536), np.float32)
    x[1], x[2], x[3, 1:], weight[1], weight[2, 1:] = -1e12, 1e-12, 0, -1e-6, 0
    stored = weight if transposed else weight.T.copy()
    found = mp.linear(x, stored, transposed=transposed, reduced=True).numpy()
    np.testing.assert_allclose(found, x.astype(np.float64) @ weight.T, rtol=1e-3)


@pytest.mark.parametrize("kind", ["bfloat16", "Q5_0", "Q8_0", "IQ4_NL", "FP8"])
def test_without_dot_instructions_reduced_precision_is_full(monkeypatch, kind):
    if not PORTABLE:
        pytest.skip("needs LLVM's x86 back end")
    compile_for(monkeypatch, **PORTABLE)
    for rows in (1, 41):
        check_product(kind, rows, 70, 512, reduced_on=host()._replace(**PORTABLE))


@pytest.mark.skipif(
    not (host().has("avx512vnni") or host().has("avxvnni")), reason="needs the int8 dot instruction"
)
def test_int8_at_the_width_of_avx_vnni(monkeypatch):
    compile_for(monkeypatch, lanes=8, registers=16)
    for rows in (3, 41):
        check_product("Q8_0", rows, 70, 2048, reduced_on=host())


def spelled_out_bytes(total, unsigned, signed):
    products = (unsigned.reinterpret(8).extend() & 255) * signed.reinterpret(8).extend()
    return sum((products.shuffle(products, range(n, products.lanes, 4)) for n in range(4)), total)


def spelled_out_pairs(total, left, right):
    code = total.code
    for half in (lambda bits: bits << 16, lambda bits: bits & -65536):
        total = total + code.from_bits(half(code.bits(left))) * code.from_bits(
            half(code.bits(right))
        )
    return total


@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0", "Q2_K", "MXFP4_SPLIT"])
def test_the_kernels_for_avx512s_dot_instructions_on_any_processor(monkeypatch, kind):
    capable = host()._replace(features="+avx512vnni,+avx512bf16")
    compile_for(monkeypatch, lanes=16, registers=32, features=f"{host().features},")  # cached apart
    monkeypatch.setattr(_operands, "host", lambda: capable)
    monkeypatch.setattr(_rounding, "add_byte_products", spelled_out_bytes)
    monkeypatch.setattr(_rounding, "add_pair_products", spelled_out_pairs)
    for rows in (2, 41):
        check_product(kind, rows, 70, 3328, reduced_on=capable)


@pytest.mark.parametrize("rows", [7, 41])
@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0"])
def test_rounding_keeps_zeros_and_spreads_a_nan_only_along_its_row(kind, rows):
    x = normal(rows, 64)
    x[0], x[1, 5] = 0, np.nan
    found = multiply(x, random_weight(kind, 39, 64), reduced=True)
    assert (found[0] == 0).all()
    assert np.isnan(found[1]).all()
    assert np.isfinite(found[2:]).all()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_rows_are_dequantized_and_a_bad_id_gives_nan(kind):
    weight, ids = random_weight(kind, 5, 512), np.array([[4, 0, 5], [-1, 2, 2]])
    inputs = unaligned(weight.stored), ids, *weight.scales
    (found,) = run_natively("quantized_rows", *inputs, **weight.attrs)
    is_valid = (ids >= 0) & (ids < 5)
    np.testing.assert_allclose(found[is_valid], weight.values[ids[is_valid]], atol=1e-6)
    assert np.isnan(found[~is_valid]).all()
    inputs = weight.stored, ids[is_valid], *weight.scales
    reference = get_op("quantized_rows").reference(*inputs, **weight.attrs)
    np.testing.assert_allclose(reference, weight.values[ids[is_valid]], atol=1e-6)
    looked_up = _ops.embedding(weight.tensor(), mp.tensor([4, 1]))
    np.testing.assert_allclose(looked_up, weight.values[[4, 1]], atol=1e-6)


@pytest.mark.parametrize("kind", ["Q4_0", *SCALED_ENCODINGS])
def test_a_gradient_passes_through_a_quantized_weight(kind):
    weight, upstream, bias = random_weight(kind, 5, 64), normal(3, 5), normal(5)
    gradients = mp.grad(lambda x, b: mp.linear(x, weight.tensor(), b) * upstream, argnums=(0, 1))
    by_x, by_bias = gradients(normal(3, 64), bias)
    np.testing.assert_allclose(by_x, upstream @ weight.values, atol=1e-5)
    np.testing.assert_allclose(by_bias, upstream.sum(0), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": None}, "scales go with FP8"),
        ({"scales": mp.ones((2, 1), np.float32)}, "disagree"),
        ({"scales": mp.ones((1, 1), np.uint8)}, "cannot be uint8"),
        ({"block": (0, 128)}, "share a scale"),
    ],
)
def test_scales_that_do_not_fit_are_refused(options, message):
    options = {"scales": mp.ones((1, 1), np.float32), "block": (128, 128)} | options
    stored = np.zeros((2, 32), np.uint8)
    weight = QuantizedWeight(lambda: stored, encoding="FP8", shape=(2, 32), **options)
    with pytest.raises(ValueError, match=message):
        mp.linear(normal(1, 32), weight)


def test_rows_of_partial_blocks_are_refused():
    weight = QuantizedWeight(lambda: np.zeros((2, 35), np.uint8), encoding="Q8_0", shape=(2, 35))
    with pytest.raises(ValueError, match="whole blocks of 34 bytes"):
        mp.linear(mp.tensor(normal(1, 32)), weight)
