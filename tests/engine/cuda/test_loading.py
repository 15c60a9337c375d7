"""Checkpoints arrive on a GPU whole, through a bounded amount of the host's memory."""

import gc
import math
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import millpond.engine as mp
from millpond.tensor_io import open_checkpoint, save_checkpoint
from millpond.tensor_io._cuda import _staging
from millpond.tensor_io.checkpoints._loading import _batches, _gpu
from tests.engine.cuda.cases import BF16, draw
from tests.engine.cuda.emulator import stand_in

TENSORS = {
    "large": draw(301, 50),
    "narrow": draw(70, 90, dtype=BF16),
    "vector": np.arange(9000, dtype=np.int16),
    "scalar": np.array(True),
    "empty": draw(0, 3),
}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """So that these tensors go in many pieces, and each pinned buffer is used many times."""
    monkeypatch.setattr(_staging, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(_gpu, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(_batches, "_BATCH_BYTES", 6000)
    _staging._slots.cache_clear()
    yield
    _staging._slots.cache_clear()


@pytest.fixture
def url(origin):
    save_checkpoint(origin.bucket / "model.safetensors", TENSORS)
    return origin.s3("model.safetensors")


def assert_loaded(loaded, expected):
    assert list(loaded) == list(expected)
    for name, array in loaded.items():
        found = array.get() if hasattr(array, "get") else array
        np.testing.assert_array_equal(found, expected[name], strict=True)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"rank": 1, "world_size": 2, "split_axis": -1}]
)
def test_load_and_stream_give_what_they_give_on_the_cpu(gpu, url, options):
    with open_checkpoint(url, block_size=4096) as checkpoint:
        assert_loaded(checkpoint.load(device=gpu, **options), checkpoint.load(**options))
        assert_loaded(dict(checkpoint.stream(device=gpu, **options)), checkpoint.load(**options))


def test_compressed_and_transposed_tensors_load_too(gpu, tmp_path):
    tensors = {"large": TENSORS["large"], "turned": TENSORS["large"].T}
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / f"{save.__name__}.npz", **tensors)
        assert_loaded(open_checkpoint(tmp_path / f"{save.__name__}.npz").load(device=gpu), tensors)


def test_the_engine_takes_loaded_arrays_in_place(gpu, url):
    array = open_checkpoint(url).load("large", device=gpu)["large"]
    shared = mp.from_dlpack(array)
    assert (shared.device, shared.array.pointer) == (gpu, array.data.ptr)
    np.testing.assert_array_equal((shared * 2).numpy(), TENSORS["large"] * 2)


@pytest.fixture
def cuda_torch(gpu, request, monkeypatch):
    """On an emulated GPU, PyTorch's allocator gives CPU tensors that lie in that GPU's memory."""
    if request.node.callspec.params["gpu"] != "emulated":
        return

    def empty(shape, *, dtype, device):
        if not (nbytes := math.prod(shape) * dtype.itemsize):  # on the CPU too
            return torch.zeros(shape, dtype=dtype)
        assert device == gpu
        try:
            memory = stand_in.alloc(nbytes)
        except MemoryError:
            raise torch.cuda.OutOfMemoryError from None
        stored = stand_in.ndarray((nbytes,), np.uint8, memory)._shared()
        return torch.from_numpy(stored).view(dtype).reshape(shape)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stand_in.Stream.null)


def test_torch_gets_every_dtype(gpu, cuda_torch, tmp_path):
    tensors = TENSORS | {"tiny": draw(5).astype(ml_dtypes.float8_e4m3fn)}
    save_checkpoint(tmp_path / "model.safetensors", tensors)
    checkpoint = open_checkpoint(tmp_path / "model.safetensors")

    loaded = checkpoint.load(framework="torch", device=torch.device(gpu))

    for name, expected in checkpoint.load(framework="torch").items():
        assert loaded[name].dtype == expected.dtype
        assert torch.equal(loaded[name].cpu().float(), expected.float())
    with pytest.raises(TypeError, match="CuPy has no dtype for 'tiny'"):
        checkpoint.load(device=gpu)


def test_the_host_holds_only_a_few_pieces_and_pinned_buffers(emulator, url, monkeypatch):
    readers = _batches.Workers(2)
    monkeypatch.setattr(_batches, "_workers", lambda: readers)
    held, most, pinned_before = weakref.WeakValueDictionary(), [0], len(emulator.pinned)
    counting = threading.Lock()

    def upload(gpu, array, pointer, **options):
        with counting:
            held[pointer] = array
            most[0] = max(most[0], sum(each.nbytes for each in held.values()))
        _staging.upload(gpu, array, pointer, **options)

    monkeypatch.setattr(_gpu, "upload", upload)
    open_checkpoint(url).load(device="cuda:1")

    assert 0 < most[0] <= 2 * 4096
    assert emulator.counts["uploads"] > 4 * _staging.BUFFER_COUNT
    assert len(emulator.pinned) - pinned_before == _staging.BUFFER_COUNT


def test_uploads_start_before_the_fetch_ends(emulator, origin, monkeypatch):
    save_checkpoint(origin.bucket / "big.safetensors", {"w": np.zeros((2048, 512), np.float32)})
    monkeypatch.setattr(_gpu, "_PIECE_BYTES", 2**16)
    fetched = []
    monkeypatch.setattr(_gpu, "upload", lambda *_, **__: fetched.append(origin.stats()))
    checkpoint = open_checkpoint(origin.s3("big.safetensors"), block_size=2**16)
    checkpoint._prefetch_bytes = 2**18

    checkpoint.load(device="cuda:0")

    assert fetched[0]["bytes"] < origin.stats()["bytes"] / 2


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_a_full_gpu_is_found_before_the_fetch(gpu, cuda_torch, emulator, origin, url, framework):
    checkpoint = open_checkpoint(url, block_size=4096)
    gc.collect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "capacity_bytes", emulator.machine.used_bytes[0] + 70_000)
        with pytest.raises(MemoryError, match="cuda:0 is full: 12,600 more bytes are needed"):
            checkpoint.load(["large", "narrow"], framework=framework, device=gpu)
    assert not emulator.counts["uploads"]


def test_a_missing_or_unknown_device_is_an_error(emulator, url, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    checkpoint = open_checkpoint(url)
    with pytest.raises(ValueError, match="there is no cuda:2; this machine has cuda:0, cuda:1"):
        checkpoint.stream(device="cuda:2")
    with pytest.raises(ValueError, match="can use no GPU; install a build of it for CUDA"):
        checkpoint.load(framework="torch", device="cuda:0")
    with pytest.raises(ValueError, match="JAX has no device cuda:0"):
        checkpoint.load(framework="jax", device="cuda")
    with pytest.raises(NotImplementedError, match="mps"):
        checkpoint.load(framework="torch", device="mps")
