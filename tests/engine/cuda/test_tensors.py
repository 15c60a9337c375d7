"""Tensors on a GPU: moving them, plans as CUDA graphs, training, DLPack, and what goes wrong."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import millpond.engine as mp
from millpond.engine._core import install_backends
from millpond.engine._ops import activate, cached_attention, embedding, quantized_rows, token_losses
from millpond.engine.kernels.cuda import _products
from millpond.tensor_io._cuda import _driver, _staging
from tests.engine.cuda.cases import BF16, draw, quantized
from tests.engine.cuda.emulator import stand_in


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), tolerance, tolerance)


@settings(max_examples=60)
@given(st.data())
def test_chains_of_views_follow_numpy(gpu, data):
    expected = np.arange(120).reshape(2, 3, 4, 5)
    found = mp.tensor(expected, gpu)
    for _ in range(3):
        key = data.draw(arrays.basic_indices(expected.shape, allow_newaxis=True, max_dims=5))
        expected, found = np.asarray(expected[key]), found[key]
        axes = data.draw(st.permutations(range(expected.ndim)))
        expected, found = expected.transpose(axes), mp.transpose(found, axes)
        size = expected.size
        first = data.draw(st.sampled_from([n for n in range(1, 121) if not size % n]))
        shape = data.draw(st.sampled_from([expected.shape, (first, size // first)]))
        expected, found = expected.reshape(shape), found.reshape(shape)
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_a_tensor_on_a_gpu_is_a_copy_and_host_operands_follow_it(gpu):
    values = np.arange(4.0)
    x = mp.tensor(values, "cuda")
    values[:] = -1
    x.numpy()[:] = -2

    total = x + np.ones(4) + mp.ones(4)

    assert (total.device, total.tolist()) == (gpu, [2, 3, 4, 5])
    assert mp.grad(lambda y: (x * y).sum())(mp.ones(4)).device == "cpu"


def test_tensors_and_gradients_cross_between_gpus(emulator):
    def loss(x):
        return ((x * 2).T.to("cuda:1") ** 2).sum()

    x = np.arange(6.0).reshape(2, 3)
    traced = mp.function(mp.value_and_grad(loss))
    for run in (mp.value_and_grad(loss), traced, traced, traced):
        value, gradient = run(mp.tensor(x := x + 1, "cuda:0"))
        assert (value.device, gradient.device) == ("cuda:1", "cuda:0")
        assert (float(value), gradient.tolist()) == (4 * (x**2).sum(), (8 * x).tolist())


def test_control_flow_recomputation_and_dropout_have_the_cpus_gradients(gpu):
    def loss(x):
        _, y = mp.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, mp.sin(y) * x), (0, x))
        y = mp.cond(y.sum() > 0, mp.recompute(mp.tanh), mp.exp, y)
        return mp.dropout(y, 0.3, seed=1).sum()

    traced = mp.function(mp.grad(loss))
    for x in (np.linspace(0.1, 1, 9), np.linspace(-2, -1, 9), np.linspace(2, 3, 9)):
        for run in (mp.grad(loss), traced):
            found = run(mp.tensor(x, gpu))
            assert found.device == gpu
            close(found, mp.grad(loss)(x), 1e-12)


def test_a_plan_fuses_elementwise_ops_and_replays_as_one_graph(emulator):
    def body(x):
        return mp.softmax(mp.tanh(x * 2 + 1) * x).sum(0)

    traced = mp.function(body)
    for _ in range(3):
        x = draw(4, 4096)
        emulator.counts.clear()
        close(traced(mp.tensor(x, "cuda:0")), body(mp.tensor(x)))
    assert (emulator.counts["graphs"], emulator.counts["replayed fused"]) == (1, 1)


def gated(x, a, b, c):
    return [activate(mp.linear(x, a), "gelu", times=mp.linear(x, b)), mp.linear(x, c)]


def chained(x, a, b, c):
    return [mp.linear(x, b, addend=mp.linear(x, a)), mp.linear(x, c)]


def into_the_inputs_buffer(x, a, b, c):
    doubled = x + x
    return [activate(mp.linear(doubled, a), "silu", times=mp.linear(doubled, b))]


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("body", [gated, chained, into_the_inputs_buffer])
def test_products_are_joined_only_where_that_changes_nothing(gpu, body, rows):
    weights = [draw(columns, 64, dtype=BF16, scale=0.1) for columns in (63, 63, 7)]
    placed = [mp.tensor(weight, gpu) for weight in weights]
    traced = mp.function(lambda x: body(x, *placed), optimize=False)
    for _ in range(3):
        x = draw(rows, 64)
        expected = body(*map(mp.tensor, [x, *weights]))
        for ours, theirs in zip(traced(mp.tensor(x, gpu)), expected, strict=True):
            close(ours, theirs)


def test_a_product_with_bfloat16_weights_rounds_no_activation(gpu):
    x = draw(32, 8) * np.float32(10) ** np.arange(-16, 16, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(mp.linear(mp.tensor(x, gpu), np.eye(8, dtype=BF16)).numpy(), x)


def test_reduced_precision_rounds_the_activations_once(gpu):
    x = draw(32, 8)
    found = mp.linear(mp.tensor(x, gpu), np.eye(8, dtype=BF16), reduced=True)
    np.testing.assert_array_equal(found.numpy(), x.astype(BF16).astype(np.float32))


def test_a_plan_keeps_no_widened_weight(emulator):
    weight = mp.tensor(draw(256, 256, dtype=np.dtype(np.float16)), "cuda:0")
    traced, x = mp.function(lambda x: mp.linear(x, weight)), mp.tensor(draw(17, 256), "cuda:0")
    gc.collect()
    before = emulator.machine.used_bytes[0]
    close(traced(x), traced(x))
    assert emulator.machine.used_bytes[0] - before < 2 * weight.size


def test_a_large_weight_is_widened_in_parts(gpu, monkeypatch):
    monkeypatch.setattr(_products, "_MAX_WIDENED_BYTES", 3 * 8 * 4)
    x, weight, bias = draw(20, 8), draw(10, 8, dtype=np.dtype(np.float16)), draw(10)
    close(mp.linear(mp.tensor(x, gpu), weight, bias), x @ weight.astype(np.float32).T + bias)


@pytest.mark.parametrize("traced", [False, True])
def test_adamw_follows_torch(gpu, traced):
    start, optimizer = draw(5, 7), mp.AdamW(0.05, weight_decay=0.1)
    ours, theirs = mp.tensor(start, gpu), torch.tensor(start)
    state, reference = optimizer.init(ours), torch.optim.AdamW([theirs], 0.05, weight_decay=0.1)
    update = mp.function(optimizer.update) if traced else optimizer.update
    for _ in range(4):
        theirs.grad = torch.tensor(gradient := draw(5, 7))
        reference.step()
        ours, state = update(ours, gradient, state)
    assert (ours.device, state["mean"].device) == (gpu, gpu)
    close(ours, theirs)


def test_threads_share_a_gpu_and_a_traced_function(gpu):
    traced = mp.function(lambda x: mp.cumsum(x * 2))

    def work(number):
        return [traced(mp.tensor([number, n], gpu)).tolist()[1] for n in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[2 * (a + b) for b in range(5)] for a in range(8)]


def test_bad_indices_raise_in_each_run_and_leave_the_gpu_usable(gpu):
    x, take = mp.tensor(np.arange(6.0).reshape(2, 3), gpu), mp.function(mp.take)
    for index in (1, 0, 6, -7, -6):
        if -6 <= index < 6:
            assert take(x, np.array([0, index])).tolist() == [0, index % 6]
            continue
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            take(x, np.array([0, index]))
    with pytest.raises(IndexError, match="18446744073709551615"):
        x[np.array([2**64 - 1], np.uint64)]
    with pytest.raises(ValueError, match="label 3 is outside"):
        mp.cross_entropy(x, np.array([0, 3]))


def test_unchecked_ids_and_a_full_cache_give_nan_and_touch_nothing(gpu):
    table, ids = mp.tensor(draw(2, 4), gpu), np.array([-1, 2])
    packed = mp.tensor(quantized(2, 32, "Q4_0"), gpu)
    results = [
        embedding(table, ids),
        token_losses(table, ids * 2),
        quantized_rows(packed, ids, "Q4_0"),
    ]
    for dtype, tokens in [(np.float32, 1), (np.float32, 2), (np.float64, 2)]:
        cache, new = mp.zeros((2, 2, 1, 8, 4), dtype, device=gpu), np.ones((2, tokens, 4), dtype)
        results.append(cached_attention(new, new, new, cache, np.array([9 - tokens, -1]), heads=1))
        assert not cache.numpy().any()
    assert all(np.isnan(result.numpy()).all() for result in results)


def test_nothing_falls_back_to_the_cpu(gpu):
    op = mp.Op("test_host_only", lambda x: x + 1)
    with pytest.raises(NotImplementedError, match="test_host_only has no cuda kernel"):
        mp.apply(op, mp.ones(2, device=gpu))
    with pytest.raises(NotImplementedError, match="at most 8 axes"):
        mp.copy(mp.ones((2,) * 9, device=gpu).T)
    narrow = mp.tensor(np.arange(3).astype("float8_e4m3fn"), gpu)
    assert narrow[::-1].numpy().astype(int).tolist() == [2, 1, 0]
    with pytest.raises(NotImplementedError, match="float8_e4m3fn"):
        narrow + narrow


def test_a_full_gpu_says_so_and_serves_again(gpu):
    with pytest.raises(MemoryError, match=r"cuda:0 is full: 8,796,093,022,208 more bytes.* free"):
        mp.zeros(2**40, device=gpu)
    assert float(mp.ones(3, device=gpu).sum()) == 3


def test_memory_goes_back_when_tensors_and_plans_do(emulator):
    gc.collect()
    before = emulator.machine.used_bytes[0]
    traced = mp.function(mp.grad(lambda x: mp.sort(x @ x).sum()))
    for _ in range(2):
        traced(mp.ones((30, 30), device="cuda:0"))
    assert emulator.machine.used_bytes[0] > before
    del traced
    gc.collect()
    assert emulator.machine.used_bytes[0] == before


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def finish_cleaning_up():
    """Each GPU has a thread that destroys its events and graphs."""
    gc.collect()
    for gpu in _driver.find_gpus():
        gpu._destroyer.submit(lambda: None).result()


@pytest.fixture
def counts(emulator):
    """Of the calls to CUDA, without those that clean up after earlier tests."""
    finish_cleaning_up()
    emulator.counts.clear()
    return emulator.counts


def test_using_one_gpu_leaves_the_others_and_a_threads_own_choice_alone(counts):
    def work():
        x = mp.ones((2, 2), device="cuda:1")
        return float((x @ x).sum()), stand_in.getDevice()

    assert in_a_new_thread(work) == (8, 1)
    assert not counts["chose 0"]
    assert in_a_new_thread(lambda: stand_in.setDevice(0) or work()) == (8, 0)


def test_threads_that_only_wait_or_clean_up_take_nothing_of_another_gpu(counts):
    def replayed():
        double = mp.function(lambda x: (x + x).sum() * 2, optimize=False)
        return [double for _ in range(2) if double(mp.ones(3, device="cuda:1"))]

    for _ in range(2 * _staging.BUFFER_COUNT):  # so that each waits for an earlier one's buffer
        in_a_new_thread(lambda: mp.tensor([1.0], "cuda:1"))
    plans = in_a_new_thread(replayed)
    in_a_new_thread(lambda: plans.clear() or gc.collect())
    finish_cleaning_up()
    assert counts["graphs"]
    assert not counts["chose 0"]


def test_pytorch_is_left_to_remember_a_device_that_has_no_context_yet(counts, monkeypatch):
    guarded = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda n: guarded.append(n) or nullcontext())
    in_a_new_thread(lambda: mp.ones(2, device="cuda:1").numpy())
    assert (guarded, counts["chose 0"]) == ([1], 0)


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [(2, MemoryError, "cuda:0 is full; use a"), (46, ValueError, "cuda:0 cannot be used")],
)
def test_a_gpu_that_another_process_fills_or_holds_says_so(emulator, status, error, message):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "refusals", {0: status})
        with pytest.raises(error, match=message):
            in_a_new_thread(lambda: mp.tensor([1.0], "cuda:0"))


def test_missing_cuda_libraries_name_the_extra(emulator, emulated_gpus, monkeypatch):
    def get_function(*_):
        raise RuntimeError("Failure finding libnvrtc.so")

    def cublas(_):
        raise ImportError("Failure finding libcublas.so")

    x = mp.tensor(np.eye(2), "cuda:0")
    broken = type("Cuda", (SimpleNamespace,), {"cublas": property(cublas)})(**vars(stand_in.cuda))
    monkeypatch.setattr(emulated_gpus[0], "_cuda", broken)
    monkeypatch.setattr(stand_in.RawModule, "get_function", get_function)
    with pytest.raises(ImportError, match=r"needs cuBLAS .*millpond\[cuda\]"):
        x @ x
    with pytest.raises(ImportError, match=r"needs NVRTC .*millpond\[cuda\]"):
        emulated_gpus[0].compile("__global__ void idle(float*) {}", ["idle"])


def _no_driver():
    raise stand_in.CUDARuntimeError(35)


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (None, r"needs CuPy, which is not installed; run pip install \"millpond\[cuda\]\""),
        (_no_driver, r"no GPU can be used \(error 35\); check nvidia-smi"),
        (lambda: 0, "no GPU can be used"),
    ],
)
def test_a_missing_gpu_is_an_error_that_says_what_to_do(emulator, monkeypatch, count, message):
    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=stand_in.CUDARuntimeError)
    cupy = count and SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    _driver._found.clear()
    install_backends("cuda", None)

    with pytest.raises(ValueError, match=message):
        mp.tensor([1.0], "cuda:0")
    assert mp.list_devices("cuda") == []


def test_gpus_are_found_through_cupy(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    _driver._found.clear()
    install_backends("cuda", None)

    assert mp.list_devices("cuda") == ["cuda:0", "cuda:1"]
    with pytest.raises(ValueError, match=r"'cuda:2' is not available.*cuda:1"):
        mp.tensor([1.0], "cuda:2")


class Foreign:
    """Another library's array, which knows a tensor only by DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, BF16, np.float64])
def test_dlpack_shares_memory_and_keeps_it_alive(gpu, dtype):
    values = draw(2, 3, dtype=np.dtype(dtype))
    x = mp.tensor(values, gpu)
    shared = [mp.from_dlpack(Foreign(x)), mp.from_dlpack(x.__dlpack__())]
    turned = mp.from_dlpack(Foreign(x.T))
    assert [(y.device, y.array.pointer) for y in shared] == [(gpu, x.array.pointer)] * 2
    with pytest.raises(BufferError, match="row-major"):
        x.T.__dlpack__(copy=False)
    del x
    for y in (*shared, turned.T):
        np.testing.assert_array_equal(mp.copy(y).numpy(), values, strict=True)


def test_dlpack_copies_to_the_host_when_asked(gpu):
    assert np.from_dlpack(mp.tensor([1, 2], gpu), device="cpu").tolist() == [1, 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
def test_dlpack_with_torch_on_any_of_its_streams(dtype):
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            theirs = torch.ones(2**24, dtype=dtype, device="cuda:0") * 3
            ours = mp.from_dlpack(theirs)
            assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
            assert torch.equal(torch.from_dlpack(ours + ours), theirs * 2)
