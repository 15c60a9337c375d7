"""The encoders' kernels, against torch."""

import numpy as np
import pytest
import torch

from millpond.engine._ops import JOINED_ATTENTION, PREPARED_LINEAR
from millpond.engine.kernels.cpu._prepared import prepare_matrix
from millpond.engine.kernels.cpu._prepared._product import _emit_product
from millpond.engine.kernels.cpu.jit._compiler import compile_object
from millpond.engine.kernels.cpu.jit._target import Target, host
from tests.support.kernels import compile_for, normal, run_natively

needs_bytes = pytest.mark.skipif(not host().has("avx2"), reason="bytes are multiplied with AVX2")


def product(x, weight, bias, *addend, reduced=False, activation=None):
    matrix = prepare_matrix(weight, bias, reduced=reduced)
    return run_natively(PREPARED_LINEAR, x, *addend, matrix=matrix, activation=activation)[0]


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("sizes", [{}, {"lanes": 16, "registers": 32}], ids=["here", "wide"])
def test_products_of_any_shape(monkeypatch, reduced, sizes):
    if not reduced:
        compile_for(monkeypatch, **sizes)
    for rows, inputs, outputs in [(1, 1, 1), (5, 7, 17), (49, 300, 70), (200, 64, 32)]:
        x, weight, bias = normal(rows, inputs), normal(outputs, inputs), normal(outputs)
        addend = normal(rows, outputs)
        found = product(x, weight, bias, addend, reduced=reduced)
        tolerance = (0.1 if reduced else 1e-5) * inputs**0.5
        np.testing.assert_allclose(found, x @ weight.T + bias + addend, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("reduced", "tolerance"), [(False, 2e-6), (True, 4e-4)])
def test_gelu_over_its_whole_range(reduced, tolerance):
    points = np.append(np.linspace(-8, 8, 4001), [-1e30, np.nan]).astype(np.float32)
    weight = np.zeros((len(points), 1), np.float32)
    found = product(weight[:1], weight, points, reduced=reduced, activation="gelu")[0]
    wanted = torch.nn.functional.gelu(torch.tensor(points).double())
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


@needs_bytes
def test_sums_of_bytes_never_overflow():
    signs = np.array([[1] * 64, [-1] * 64, [1, 1, -1, -1] * 16, [1, 0, 0, 0] * 16], np.float32)
    weight = np.concatenate([signs, signs * (1 + normal(4, 64) / 50)])
    x = np.concatenate([signs, -signs, abs(signs)])
    found = product(x, weight, np.zeros(8, np.float32), reduced=True)
    np.testing.assert_allclose(found, x @ weight.T, rtol=0.02, atol=0.5)


@needs_bytes
def test_a_nan_reaches_only_its_own_row_of_a_reduced_product():
    x = normal(3, 70)
    x[1, 5] = np.nan
    found = product(x, normal(20, 70), normal(20), reduced=True)
    assert np.isnan(found).sum(1).tolist() == [0, 20, 0]


@pytest.mark.skipif(not host().is_x86, reason="LLVM may lack the target")
@pytest.mark.parametrize(
    ("cpu", "features", "lanes"),
    [("alderlake", "+avx2,+avxvnni", 8), ("icelake-server", "+avx2,+avx512f,+avx512vnni", 16)],
)
def test_bytes_compile_for_processors_with_a_dot_instruction(cpu, features, lanes):
    target = Target(host().triple, cpu, features, lanes, 2 * lanes)
    assert compile_object((_emit_product, True, False, None), "product", target)


@pytest.mark.parametrize(("size", "is_biased"), [(5, True), (10, False), (32, True), (256, False)])
def test_attention_stays_within_each_text(size, is_biased):
    lengths, heads = (1, 3, 3, 17, 300, 2), 3
    joined, bias = normal(sum(lengths), 9 * size), normal(2 * 300 - 1, heads) * is_biased
    inputs = [*np.split(joined, 3, axis=1), *[bias] * is_biased]
    wanted = []
    for text in torch.tensor(joined).split(lengths):
        ages = np.arange(len(text))[:, None] - np.arange(len(text))
        mask = torch.tensor(bias[ages + 299]).permute(2, 0, 1)
        parts = text.reshape(len(text), 3, heads, -1).permute(1, 2, 0, 3)
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts, attn_mask=mask)
        wanted.append(mixed.transpose(0, 1).flatten(1))
    attrs = {"lengths": lengths, "heads": heads}
    native = run_natively(JOINED_ATTENTION, *inputs, **attrs)[0]
    for found in (native, JOINED_ATTENTION.reference(*inputs, **attrs)):
        np.testing.assert_allclose(found, torch.cat(wanted), rtol=0, atol=1e-5)
