"""Each native layer kernel gives what its op's reference does, and is really the one that runs."""

import itertools
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import millpond.engine as mp
from millpond.engine._core import get_op
from millpond.engine._ops import ADAPTED_LINEAR, ADAPTER_GRADIENTS
from millpond.engine.kernels.cpu._attention import _step
from millpond.engine.kernels.cpu._attention._blocks import _emit_blocks
from millpond.engine.kernels.cpu._products._blocked import blocked_kernel
from millpond.engine.kernels.cpu._products._streaming import streaming_kernel
from millpond.engine.kernels.cpu._products._tiles import Types
from millpond.engine.kernels.cpu._threads import _pool
from millpond.engine.kernels.cpu.jit import _compiler, _target
from tests.support.kernels import compile_for, normal, random, run_natively, unaligned

DTYPES = [np.float32, np.float16, bfloat16]
RANKS = st.sampled_from([128, 129])  # the most that a product adds itself, and one more


def assert_matches_reference(name, *inputs, **attrs):
    op = get_op(name)
    wide = [each if each.dtype == np.int64 else each.astype(np.float64) for each in inputs]
    expected = op.reference(*wide, **attrs)
    found = run_natively(name, *inputs, **attrs)
    for ours, theirs in zip(found, expected if op.multiple else [expected], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * max(abs(theirs).max(), 1))


def assert_both_directions_match(name, *inputs, of, **attrs):
    assert_matches_reference(name, *inputs, **attrs)
    upstream = normal(*run_natively(name, *inputs, **attrs)[0].shape)
    assert_matches_reference(f"{name}_backward", *inputs, upstream, of=of, **attrs)


def check_linear(rows, columns, depth, dtype, transposed, extras=("bias", "addend")):
    weight = normal(*((columns, depth) if transposed else (depth, columns)), dtype=dtype)
    others = {"bias": unaligned(normal(columns, dtype=dtype)), "addend": normal(rows, columns)}
    inputs = normal(rows, depth), unaligned(weight), *(others[name] for name in extras)
    assert_matches_reference("linear", *inputs, transposed=transposed, extras=extras, scale=0.5)


@settings(max_examples=200)
@given(
    st.integers(1, 4) | st.integers(5, 70),
    st.integers(1, 450),
    st.integers(1, 900),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.sampled_from([(), ("bias",), ("addend",), ("bias", "addend")]),
)
def test_linear_on_unaligned_weights(rows, columns, depth, dtype, transposed, extras):
    check_linear(rows, columns, depth, dtype, transposed, extras)


def test_linear_with_more_rows_than_a_tile():
    check_linear(2100, 130, 20, bfloat16, transposed=True)


@pytest.mark.parametrize("rows", [1, 9])
def test_linear_reads_transposed_and_sliced_operands_in_place(rows):
    attrs = {"transposed": False, "extras": (), "scale": 1.0}
    assert_matches_reference("linear", normal(40, rows + 1).T[:rows], normal(50, 40).T, **attrs)
    assert_matches_reference("linear", normal(rows, 60)[:, :40], normal(40, 90)[:, 5:55], **attrs)


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 450), st.integers(1, 900), st.integers(1, 19) | RANKS)
def test_an_adapter_and_its_gradients(rows, columns, depth, rank):
    check_adapter(rows, columns, depth, rank)


@pytest.mark.parametrize("lanes", [4, 8])
def test_an_adapter_with_narrower_vectors(monkeypatch, lanes):
    compile_for(monkeypatch, lanes=lanes, registers=16)
    check_adapter(41, 203, 421, 6)


def check_adapter(rows, columns, depth, rank):
    x, up, upstream = normal(rows, depth), normal(columns, rank), normal(rows, columns)
    inputs = x, normal(columns, depth, dtype=bfloat16), upstream, normal(rank, depth), up
    attrs = {"transposed": True, "extras": ("addend",), "scale": 0.5}
    assert_matches_reference(ADAPTED_LINEAR, *inputs, factor=0.25, **attrs)
    narrow = normal(rows, rank)
    pull = 0.25 * upstream.astype(np.float64) @ up
    found = run_natively(ADAPTER_GRADIENTS, x, upstream, narrow, up, factor=0.25)
    for ours, theirs in zip(found, [pull, pull.T @ x, upstream.T @ narrow], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * max(abs(theirs).max(), 1))


@pytest.mark.parametrize(("columns", "depth"), [(7, 32), (200, 3328)])
def test_a_reduced_product_with_a_weight_as_a_gradient_meets_it(columns, depth):
    """Whole numbers so small are exact in bfloat16, and nearly so as scaled int16."""
    x, weight = (random.integers(-9, 9, it) for it in ((41, depth), (depth, columns)))
    narrow, down = normal(41, 8), normal(8, columns)
    inputs = x.astype(np.float32), unaligned(weight.astype(bfloat16)), narrow, down.T
    attrs = {"transposed": False, "extras": ("narrow", "up"), "scale": 0.5, "reduced": True}
    expected = 0.5 * x @ weight + narrow @ down
    (found,) = run_natively("linear", *inputs, **attrs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding(dtype):
    table, ids = unaligned(normal(11, 21, dtype=dtype)), np.array([[0, 10, 3], [3, 3, 1]])
    assert_matches_reference("embedding", table, ids)
    assert_matches_reference("embedding", table, ids, normal(2, 3, 21))


def test_an_index_out_of_range_gives_nan_and_reads_nothing():
    ids = np.array([-1, 2, 2**40])
    for name, source in (("embedding", normal(3, 5)), ("token_losses", normal(3, 5))):
        (result,) = run_natively(name, source, ids)
        assert np.isnan(result).reshape(3, -1).all(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("centered", [False, True])
def test_norms(dtype, centered):
    parameters = [unaligned(normal(75, dtype=dtype)) for _ in range(1 + centered)]
    x = normal(2, 90, 75) + 3
    assert_both_directions_match(
        "normalize", x, *parameters, of=(0,), centered=centered, epsilon=0.1
    )


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "gelu_sigmoid", "relu"])
def test_activations(kind):
    x = normal(300, 37) * 3
    assert_both_directions_match("activate", x, of=(0,), kind=kind)
    assert_both_directions_match("activate", x, normal(300, 37), of=(0, 1), kind=kind)
    extremes = np.array([-1e4, -100, 0, 100, 1e4, np.nan], np.float32)
    (found,) = run_natively("activate", extremes, kind=kind)
    np.testing.assert_allclose(found, [0, 0, 0, 100, 1e4, np.nan], atol=1e-30)


@pytest.mark.parametrize("size", [2, 10, 64])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(size, interleaved):
    inputs = normal(2, 5, 3 * size), normal(2, 5, size)
    assert_both_directions_match("rope", *inputs, of=(0,), interleaved=interleaved)
    inputs = normal(2, 5, 300)[..., 7 : 7 + 3 * (size + 11)], inputs[1]
    attrs = {"interleaved": interleaved, "head_size": size + 11}
    assert_both_directions_match("rope", *inputs, of=(0,), **attrs)


def test_rows_may_be_slices_of_wider_ones():
    x, other = normal(2, 3, 50)[..., 5:42], normal(2, 3, 40)[..., :37]
    assert_matches_reference("normalize", x, normal(37), centered=False, epsilon=0.1)
    assert_matches_reference("activate", x, other, kind="silu")
    assert_matches_reference("gated", x, other, kind="silu", limit=1.0)
    assert_matches_reference("gated", x[..., 1:], kind="silu")


def test_token_losses():
    logits, labels = normal(40, 333) * 30, random.integers(333, size=40)
    assert_both_directions_match("token_losses", logits, labels, of=(0,))
    uniform = np.broadcast_to(np.float32(0.5), 40)
    assert_matches_reference("token_losses_backward", logits, labels, uniform, of=(0,))


@settings(max_examples=40)
@given(
    queries=st.sampled_from([1, 3, 4, 48, 49, 100]),
    earlier=st.sampled_from([0, 7, 600]),
    size=st.sampled_from([5, 32, 256]),
    group=st.integers(1, 3),
    mask=st.sampled_from([(False, 0), (True, 0), (True, 1), (True, 30), (True, 550)]),
    has_sinks=st.booleans(),
)
def test_attention(queries, earlier, size, group, mask, has_sinks):
    joined = normal(2, queries + earlier, 4 * size)
    query, key, value = normal(2, queries, 2 * group * size), *np.split(joined, 2, axis=-1)
    attrs = {"heads": 2 * group, "scale": 2 / size**0.5, "causal": mask[0], "window": mask[1]}
    sinks = [normal(2 * group, dtype=bfloat16) * 4] if has_sinks else []
    assert_both_directions_match("attention", query, key, value, *sinks, of=(0, 1, 2), **attrs)


CACHED = {"heads": 4, "scale": 0.3, "causal": True, "window": 0}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("tokens", [1, 60])
def test_cached_attention_serves_sequences_at_different_positions(tokens, dtype):
    new = normal(2, tokens, 48), normal(2, tokens, 24), normal(2, tokens, 24)
    cache, starts = normal(2, 2, 2, 700, 12, dtype=dtype), np.array([0, 700 - tokens])
    expected_cache = cache.copy()
    expected = get_op("cached_attention").reference(*new, expected_cache, starts, **CACHED)
    (found,) = run_natively("cached_attention", *new, cache, starts, **CACHED)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(cache, expected_cache)


@settings(max_examples=25)
@given(
    window=st.sampled_from([1, 5, 40]),
    spare=st.sampled_from([0, 3]),
    chunks=st.lists(st.sampled_from([1, 1, 2, 7, 50]), min_size=1, max_size=6),
    dtype=st.sampled_from([np.float32, np.float16]),
)
def test_a_ring_cache_gives_the_attention_of_the_whole_sequence(window, spare, chunks, dtype):
    query, sinks, attrs = normal(2, sum(chunks), 48), normal(4), CACHED | {"window": window}
    key, value = normal(2, 2, sum(chunks), 24, dtype=dtype).astype(np.float32)
    expected = get_op("attention").reference(query, key, value, sinks, **attrs)
    caches = np.full((2, 2, 2, 2, window + spare, 12), np.nan, dtype)
    for start, stop in itertools.pairwise(np.cumsum([0, *chunks])):
        new, starts = [each[:, start:stop] for each in (query, key, value)], np.full(2, start)
        (found,) = run_natively("cached_attention", *new, caches[0], starts, sinks, **attrs)
        reference = get_op("cached_attention").reference(*new, caches[1], starts, sinks, **attrs)
        np.testing.assert_allclose([found, reference], [expected[:, start:stop]] * 2, atol=1e-5)
        np.testing.assert_array_equal(*caches)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(("keys", "window"), [(1, 0), (1300, 0), (1300, 600)])
def test_one_query_shares_its_keys_out_among_threads(monkeypatch, threads, keys, window):
    monkeypatch.setattr(_step, "thread_count", lambda: threads)
    attrs = {"heads": 15, "scale": 0.4, "causal": True, "window": window}
    assert_matches_reference("attention", normal(1, 1, 600), *normal(2, 1, keys, 120), **attrs)


@pytest.mark.parametrize(("tokens", "start"), [(2, -1), (2, 9), (2, 2**62), (1, -1), (1, 10)])
def test_a_position_outside_the_cache_writes_nothing(tokens, start):
    new, cache = (normal(1, tokens, 48), *normal(2, 1, tokens, 24)), normal(2, 1, 2, 10, 12)
    before, attrs = cache.copy(), CACHED | {"window": 11 if start in (9, 10) else 4}
    (found,) = run_natively("cached_attention", *new, cache, np.array([start]), **attrs)
    assert np.isnan(found).all()
    np.testing.assert_array_equal(cache, before)


def test_what_a_kernel_declines_goes_to_the_reference():
    from millpond.engine._ops import linear

    x, weight = normal(3, 5, dtype=np.float64), normal(4, 5)
    np.testing.assert_allclose(linear(mp.tensor(x), mp.tensor(weight)).numpy(), x @ weight.T)
    assert linear(mp.tensor(normal(0, 5)), mp.tensor(weight)).shape == (0, 4)


@pytest.fixture
def compiled_for(monkeypatch):
    return lambda **changes: compile_for(monkeypatch, **changes)


WIDTHS = {"as on Arm": (4, 32), "as on AVX2": (8, 16), "as on AVX-512": (16, 32)}


@pytest.mark.parametrize(
    "name", [name for name in WIDTHS if WIDTHS[name][0] != _target.host().lanes]
)
def test_kernels_are_right_at_other_vector_widths(compiled_for, name):
    compiled_for(lanes=WIDTHS[name][0], registers=WIDTHS[name][1])
    attrs = {"heads": 2, "scale": 0.4, "causal": True, "window": 30}
    assert_matches_reference("attention", normal(1, 70, 42), *normal(2, 1, 150, 21), **attrs)
    for rows in (3, 31):
        for transposed in (False, True):
            check_linear(rows, 150, 77, bfloat16, transposed)
    test_norms(np.float16, centered=True)
    test_token_losses()


on_x86 = pytest.mark.skipif(not _target.host().is_x86, reason="needs LLVM's x86 back end")


@on_x86
def test_every_float16_is_widened_exactly_on_a_processor_without_the_instruction(compiled_for):
    compiled_for(cpu="x86-64", features="", lanes=4, registers=16)
    table = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    (found,) = run_natively("embedding", table, np.array([0]))
    np.testing.assert_array_equal(found, table.astype(np.float32))


@on_x86
def test_a_float16_cache_is_rounded_exactly_on_a_processor_without_the_instruction(compiled_for):
    compiled_for(cpu="x86-64", features="", lanes=4, registers=16)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (halves + np.roll(halves, 1)) / 2
        values = np.stack([halves, ties, ties * 1.0001, halves * 3]).reshape(1024, 1, 256)
        expected = values.astype(np.float16)
    cache, attrs = np.zeros((2, 1024, 1, 1, 256), np.float16), CACHED | {"heads": 1}
    run_natively("cached_attention", values, values, values, cache, np.zeros(1024, int), **attrs)
    np.testing.assert_array_equal(cache[0, :, 0], expected)


@pytest.mark.parametrize(
    "target",
    [
        _target.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+f16c", 16, 32),
        _target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32),
        _target.Target("arm64-apple-darwin", "apple-m1", "", 4, 32),
    ],
    ids=lambda target: target.cpu,
)
def test_kernels_compile_for_other_processors_and_need_no_compiler_runtime(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip("this llvmlite lacks the back end")
    kernels = [(_emit_blocks, "float16"), (_pool._emit_runner,), (_pool._emit_worker,)]
    kernels += [blocked_kernel(Types("float16", True)), streaming_kernel(Types("Q5_0", True), 1)]
    kernels += [streaming_kernel(Types("MXFP4", True), 1)]
    if target.is_x86:
        kernels += [blocked_kernel(Types("Q4_K", True, rounding="shorts"))]
    for kernel in kernels:
        code = _compiler.compile_object(kernel, "kernel_name", target)
        assert b"kernel_name" in code
        assert not re.search(rb"__(extend|trunc|gnu_|aarch64_|atomic|sync_)", code)


def test_a_written_out_expression_is_one_native_step():
    from millpond.engine._ops import fuse

    x, weight = normal(3, 2, 20), normal(10, dtype=bfloat16)

    def gate(x):
        return fuse("multiply", ("sigmoid", x[..., 10:]), ("add", mp.tensor(weight), 1.0))

    step = mp.function(gate, optimize=False)
    expected = (weight.astype(np.float32) + 1) / (1 + np.exp(-x[..., 10:]))
    np.testing.assert_allclose(step(x), expected, atol=1e-6)
    assert step.plan(x).step_count == 1
