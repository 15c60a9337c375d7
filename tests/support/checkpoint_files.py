"""Checkpoints from each format's own writer, and a strict comparison of tensors."""

import io
import json
import pickle
import struct
import tarfile
import warnings

import numpy as np
import safetensors.numpy

from tests.support.tensor_bundle import write_bundle


def random_tensors(count=4, shape=(6, 32), seed=0):
    generator = np.random.default_rng(seed)
    return {f"layer{n:02}.weight": generator.random(shape, np.float32) for n in range(count)}


def assert_same(found, expected):
    """Names, dtypes, shapes and every byte."""
    assert sorted(found) == sorted(expected)
    for name, want in expected.items():
        got = np.asarray(found[name])
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        is_equal = got.tobytes() == want.tobytes()
        assert is_equal, name


def torch_to_numpy(tensor):
    import ml_dtypes  # noqa: F401  (registers the dtype names)
    import torch

    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    raw = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()
    return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))


def _as_torch(tensors):
    import torch

    return {name: torch.from_numpy(array) for name, array in tensors.items()}


def write_safetensors(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


def write_sharded(folder, tensors, shards=2):
    homes = {}
    for number, names in enumerate(np.array_split(list(tensors), shards), 1):
        file = f"model-{number:05}-of-{shards:05}.safetensors"
        safetensors.numpy.save_file({str(name): tensors[name] for name in names}, folder / file)
        homes |= dict.fromkeys(names, file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    return index


def write_torch(folder, tensors, **options):
    import torch

    torch.save(_as_torch(tensors), folder / "pytorch_model.bin", **options)
    return folder / "pytorch_model.bin"


def write_legacy_torch(folder, tensors):
    return write_torch(folder, tensors, _use_new_zipfile_serialization=False)


def write_tar_torch(folder, tensors):
    """PyTorch's first format, which it still reads but no longer writes. Storages are views."""
    import torch

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(numbers[id(value)]) if isinstance(value, np.ndarray) else None

    numbers = {id(array): 1000 + n for n, array in enumerate(tensors.values())}
    storages = records = pickle.dumps(len(tensors), 2)
    for n, array in enumerate(tensors.values()):
        kind = torch.from_numpy(array).storage_type()
        storages += pickle.dumps((n, "cpu", kind), 2) + struct.pack("<q", array.size + 1)
        storages += bytes(array.itemsize) + array.tobytes()
        layout = [array.ndim, *array.shape, *(it // array.itemsize for it in array.strides), 0]
        records += pickle.dumps((1000 + n, 500 + n, None), 2) + np.array(layout, "<i8").tobytes()
    storages += pickle.dumps([(500 + n, n, 1, it.size) for n, it in enumerate(tensors.values())], 2)
    Pickler(top := io.BytesIO(), 2).dump(tensors)
    members = {"pickle": top.getvalue(), "tensors": records, "storages": storages}
    with tarfile.open(folder / "net.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return folder / "net.pth"


def write_hdf5(folder, tensors):
    import h5py

    with h5py.File(folder / "tf_model.h5", "w") as file:
        file.update(tensors)
    return folder / "tf_model.h5"


def write_distributed(folder, tensors, **values):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        dcp.save(_as_torch(tensors) | values, checkpoint_id=folder, no_dist=True)
    return folder / ".metadata"


def write_tensorflow(folder, tensors):
    (folder / "checkpoint").write_text('model_checkpoint_path: "ckpt-1"\n')
    write_bundle(folder / "ckpt-1", tensors, shards=2)
    return folder / "ckpt-1.index"


def write_npz(folder, tensors):
    np.savez(folder / "arrays.npz", **tensors)
    return folder / "arrays.npz"


def write_compressed_npz(folder, tensors):
    np.savez_compressed(folder / "arrays.npz", **tensors)
    return folder / "arrays.npz"


def write_gguf(folder, tensors, *, quantization=None, add_keys=None, **options):
    import gguf

    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", **options)
    if add_keys:
        add_keys(writer)
    for name, array in tensors.items():
        kind = gguf.GGMLQuantizationType[quantization] if array.dtype == np.uint8 else None
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


WRITERS = {
    "safetensors": write_safetensors,
    "sharded": write_sharded,
    "torch": write_torch,
    "legacy_torch": write_legacy_torch,
    "distributed": write_distributed,
    "tensorflow": write_tensorflow,
    "npz": write_npz,
    "compressed_npz": write_compressed_npz,
    "gguf": write_gguf,
    "hdf5": write_hdf5,
}
