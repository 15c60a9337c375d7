"""What an open checkpoint gives: specs, arrays, slices, parts and frameworks' tensors."""

import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from millpond.tensor_io import open_checkpoint
from tests.support.checkpoint_files import (
    WRITERS,
    assert_same,
    random_tensors,
    torch_to_numpy,
    write_safetensors,
)
from tests.support.tensor_bundle import write_bundle

LARGE = random_tensors(2, (256, 256))
CUBE = np.arange(7 * 5 * 64, dtype=np.float32).reshape(7, 5, 64)
DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES += " complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


def overwrite_in_place(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(bytes(path.stat().st_size - 4096))


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_every_dtype_reaches_numpy_and_torch_unchanged(tmp_path, save):
    base = torch.arange(1.0, 7.0).reshape(2, 3)
    tensors = {name: base.to(getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {"scalar": torch.tensor(2.0, dtype=torch.bfloat16), "empty": torch.zeros(0, 4)}
    save(tensors, tmp_path / "file")
    expected = {name: torch_to_numpy(tensor) for name, tensor in tensors.items()}
    checkpoint = open_checkpoint(tmp_path / "file")
    assert_same(checkpoint, expected)
    for name, spec in checkpoint.specs.items():
        want = expected[name]
        assert (spec.dtype, spec.shape, spec.nbytes) == (want.dtype, want.shape, want.nbytes)
    loaded = checkpoint.load(framework="torch")
    assert_same({name: torch_to_numpy(tensor) for name, tensor in loaded.items()}, expected)


@pytest.mark.parametrize("kind", ["safetensors", "torch", "npz", "gguf"])
@settings(max_examples=15)
@given(
    tensors=st.dictionaries(
        st.text("aé层./ 0", min_size=1, max_size=5),
        arrays.arrays(
            st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8"]), arrays.array_shapes(max_side=4)
        ),
        max_size=4,
    )
)
def test_whatever_a_writer_saves_is_read_back(new_folder, kind, tensors):
    assert_same(open_checkpoint(WRITERS[kind](new_folder("a"), tensors)), tensors)


@pytest.mark.parametrize("kind", WRITERS)
def test_arrays_are_read_only_and_outlive_the_checkpoint_and_its_files(tmp_path, kind):
    with open_checkpoint(WRITERS[kind](tmp_path, LARGE)) as checkpoint:
        loaded = dict(checkpoint)
    with pytest.raises(ValueError, match="closed"):
        checkpoint["layer00.weight"]
    del checkpoint
    for file in tmp_path.iterdir():
        file.unlink()
    gc.collect()
    assert_same(loaded, LARGE)
    assert not any(array.flags.writeable for array in loaded.values())


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy_torch", "npz", "gguf"])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_tensors_are_the_files_own_pages_unless_mmap_is_off(tmp_path, kind, framework):
    path = WRITERS[kind](tmp_path, LARGE)
    mapped = open_checkpoint(path).load(framework=framework)
    copied = open_checkpoint(path, mmap=False).load(framework=framework)
    overwrite_in_place(path)
    assert not any(tensor[-1].any() for tensor in mapped.values())
    path.write_bytes(b"")
    assert_same(copied, LARGE)


def test_writing_to_a_torch_tensor_reaches_nothing_else(tmp_path):
    checkpoint = open_checkpoint(write_safetensors(tmp_path, LARGE))
    before = checkpoint.load(framework="torch")
    for tensor in checkpoint.load(framework="torch").values():
        assert not tensor.zero_().any()
    assert_same(before, LARGE)
    assert_same(open_checkpoint(tmp_path), LARGE)


def test_unaligned_tensors_are_mapped_and_torch_computes_on_them(tmp_path):
    data = safetensors.numpy.save(LARGE)
    length = int.from_bytes(data[:8], "little")
    path = tmp_path / "odd.safetensors"
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    path.write_bytes(header + data[8 + length :])
    checkpoint = open_checkpoint(path)
    assert not checkpoint["layer00.weight"].flags.aligned
    a, b = checkpoint.load(framework="torch").values()
    c, d = map(torch.from_numpy, LARGE.values())
    torch.testing.assert_close((a @ b).softmax(0) + a.mul_(2), (c @ d).softmax(0) + c * 2)


def test_jax_shares_aligned_pages_and_refuses_to_wrap_integers(tmp_path):
    import jax

    half = torch.arange(4, dtype=torch.bfloat16)
    tensors = {"large": torch.ones(2**18), "half": half, "step": torch.tensor(3)}
    torch.save(tensors | {"seed": torch.tensor(2**40)}, tmp_path / "file")
    checkpoint = open_checkpoint(tmp_path / "file")
    with pytest.raises(ValueError, match=r"'seed'.*jax_enable_x64"):
        checkpoint.load(framework="jax")
    loaded = checkpoint.load(tensors, framework="jax")
    assert all(isinstance(array, jax.Array) for array in loaded.values())
    assert_same({"half": loaded["half"]}, {"half": torch_to_numpy(half)})
    assert (loaded["step"], loaded["large"].sum()) == (3, 2**18)
    overwrite_in_place(tmp_path / "file")
    assert loaded["large"][-1] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", torch.bfloat16, ml_dtypes.bfloat16])
def test_dtype_rounds_floats_as_torch_does_and_leaves_integers(tmp_path, dtype):
    tensors = {"w": LARGE["layer00.weight"], "ids": np.array([257, 258])}
    loaded = open_checkpoint(write_safetensors(tmp_path, tensors)).load(dtype=dtype)
    assert_same(loaded, tensors | {"w": torch_to_numpy(torch.from_numpy(tensors["w"]).bfloat16())})


@pytest.mark.parametrize(
    ("options", "error", "culprit"),
    [
        ({"device": "cuda:99", "framework": "torch"}, ValueError, "GPU|cuda:99"),
        ({"framework": "tf"}, ValueError, "tf"),
        ({"dtype": "int8"}, ValueError, "int8"),
        ({"dtype": "bf16"}, ValueError, "bf16"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"names": ["layer0.weight"]}, KeyError, "did you mean 'layer0"),
    ],
)
def test_bad_option_is_refused_before_the_stream_starts(tmp_path, options, error, culprit):
    with pytest.raises(error, match=culprit):
        open_checkpoint(write_safetensors(tmp_path, LARGE)).stream(**options)


def test_stream_follows_the_order_given(tmp_path):
    checkpoint = open_checkpoint(write_safetensors(tmp_path, LARGE))
    names = list(LARGE)[::-1]
    assert [name for name, _ in checkpoint.stream(names, device="cpu")] == names
    assert list(checkpoint.load(names[0])) == names[:1]


@pytest.mark.parametrize("kind", WRITERS)
def test_pickled_checkpoint_reads_the_same(tmp_path, kind):
    checkpoint = open_checkpoint(WRITERS[kind](tmp_path, LARGE))
    assert_same(pickle.loads(pickle.dumps(checkpoint)), LARGE)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_ranks_get_the_parts_that_torch_chunk_gives(tmp_path, axis):
    checkpoint = open_checkpoint(write_safetensors(tmp_path, {"w": CUBE, "step": np.array(5)}))
    for rank in range(4):
        part = checkpoint.load(rank=rank, world_size=4, split_axis=lambda name: axis)
        chunks = [CUBE] * 4 if axis is None else torch.from_numpy(CUBE).chunk(4, axis)
        want = np.asarray(chunks[rank]) if rank < len(chunks) else CUBE[:, :0]
        assert_same(part, {"w": want, "step": np.array(5)})
        assert part["w"].flags.c_contiguous


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Checkpoints whose tensor "w" is CUBE, with blocks small enough for a slice to skip some."""
    tensors = {"w": CUBE, "other": CUBE[0]}
    paths = {kind: WRITERS[kind](tmp_path_factory.mktemp(kind), tensors) for kind in WRITERS}
    folder = tmp_path_factory.mktemp("layouts")
    torch.save(
        {"w": torch.from_numpy(np.repeat(CUBE.T, 2, 1)).permute(2, 1, 0)[:, ::2]}, folder / "v"
    )
    np.savez(folder / "swapped.npz", w=np.asfortranarray(CUBE).astype(">f4"))
    write_bundle(folder / "parts", {"w": CUBE}, row_parts={"w": [(0, 3), (3, 4), (4, 7)]})
    paths |= {name: folder / name for name in ("v", "swapped.npz", "parts")}
    return {name: open_checkpoint(path, block_size=128) for name, path in paths.items()}


ROWS = st.lists(st.integers(-7, 6), max_size=6) | arrays.arrays(bool, 7)
INDICES = arrays.basic_indices(CUBE.shape, allow_newaxis=True) | st.tuples(
    ROWS, st.slices(5) | st.integers(-5, 4), st.slices(64) | st.integers(0, 63)
)


@settings(max_examples=120)
@given(index=INDICES)
def test_slice_is_numpy_indexing_in_every_layout(layouts, index):
    for name, checkpoint in layouts.items():
        assert_same({name: checkpoint.slice("w")[index]}, {name: np.asarray(CUBE[index])})


def test_scattered_elements_are_gathered_in_bounded_steps(monkeypatch, tmp_path):
    monkeypatch.setattr("millpond.tensor_io.checkpoints._layout._entries._GATHER_BYTES", 600)
    checkpoint = open_checkpoint(write_safetensors(tmp_path, {"w": CUBE}), block_size=512)
    assert_same({"w": checkpoint.slice("w")[..., ::3]}, {"w": CUBE[..., ::3]})


@pytest.mark.parametrize("index", [7, -8, [0, 7], (0, 0, 0, 0), (0, [1]), 1.5, "a", (..., ...)])
def test_bad_index_is_an_index_error(layouts, index):
    with pytest.raises(IndexError):
        layouts["safetensors"].slice("w")[index]


@pytest.mark.parametrize("batch_bytes", [2**20, 2**30])
def test_large_load_keeps_its_order_and_tied_tensors_apart(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(
        "millpond.tensor_io.checkpoints._loading._batches._BATCH_BYTES", batch_bytes
    )
    tensors = {name: torch.from_numpy(a) for name, a in random_tensors(3, (512, 512)).items()}
    first = tensors["layer00.weight"]
    tensors |= {"tied": first, "rows": first[3:], "step": torch.tensor(1)}
    torch.save(tensors, tmp_path / "file")
    for names in (list(tensors), list(tensors)[::-1]):
        loaded = open_checkpoint(tmp_path / "file").load(names, framework="torch")
        assert list(loaded) == names
        for name in names:
            assert torch.equal(loaded[name], tensors[name])
            loaded[name].zero_()
