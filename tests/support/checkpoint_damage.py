"""One way into each checkpoint parser, with valid seeds, for property tests and the fuzzer.

Whatever the bytes, a target returns or raises FormatError. Targets behind a checksum take the bytes
that it covers and compute it, so that damage reaches the parser.
"""

import argparse
import collections
import io
import json
import zipfile
from contextlib import suppress

import numpy as np

from millpond.fs._objects import Blob
from millpond.tensor_io import Checkpoint
from millpond.tensor_io.checkpoints._formats import read_file
from millpond.tensor_io.checkpoints._formats._sharded import read_json_index
from millpond.tensor_io.checkpoints._formats._tensorflow import read_bundle
from millpond.tensor_io.checkpoints._formats._torch import read_distributed
from millpond.tensor_io.checkpoints._layout._byte_sources import ByteRange
from millpond.tensor_io.checkpoints._tools import summarize
from tests.support import checkpoint_files as files
from tests.support import tensor_bundle

SEPARATOR = b"<next part>"
SMALL_BYTES = 2**20


class BytesBlob(Blob):
    path = url = identity = "sample"
    version, block_size = "1", 256

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read(self, start, stop):
        assert 0 <= start <= self.size
        return self.data[start:stop]

    def map(self, start, stop, *, writable=False):
        return memoryview(bytearray(self.read(start, stop)))

    def prefetch(self, start, stop, *, progress=None):
        assert 0 <= start <= stop <= self.size

    def cancel_prefetch(self):
        pass


def use(contents):
    """Does what users do, and checks that each tensor is as its spec says."""
    checkpoint = Checkpoint(contents, url="", version="", blobs=[], prefetch_bytes=999, mmap=True)
    json.dumps(summarize(checkpoint), allow_nan=False)
    for name, spec in checkpoint.specs.items():
        with suppress(NotImplementedError):
            array = checkpoint[name]
            assert (array.dtype, array.shape) == (spec.dtype, spec.shape)
            if spec.shape and 0 < spec.nbytes < SMALL_BYTES:
                assert checkpoint.slice(name)[1::2].shape == array[1::2].shape
    return checkpoint


def source(data):
    return ByteRange(BytesBlob(data))


def single_file(data):
    return use(read_file(source(data)))


def assemble(manifest, shard):
    return use(manifest.assemble(dict.fromkeys(manifest.files, BytesBlob(shard))))


def torch_pickle(data):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("a/data.pkl", data)
        for key in range(3):
            writer.writestr(f"a/data/{key}", bytes(range(48)))
    return single_file(archive.getvalue())


def json_index(data):
    index, _, shard = data.partition(SEPARATOR)
    return assemble(read_json_index(source(index), "a.json"), shard)


def distributed(data):
    metadata, _, shard = data.partition(SEPARATOR)
    return assemble(read_distributed(source(metadata), ".metadata"), shard)


def bundle(data):
    index, _, shard = data.partition(SEPARATOR)
    return assemble(read_bundle(source(index), "a.index"), shard)


def bundle_entries(data):
    *parts, shard = data.split(SEPARATOR)
    items = list(zip(parts[::2], parts[1::2], strict=False))
    return bundle(tensor_bundle.table(items) + SEPARATOR + shard)


TARGETS = {
    "safetensors": single_file,
    "index": json_index,
    "torch": single_file,
    "legacy_torch": single_file,
    "pickle": torch_pickle,
    "distributed": distributed,
    "bundle": bundle,
    "bundle_entries": bundle_entries,
    "npy": single_file,
    "npz": single_file,
    "gguf": single_file,
}


def make_seeds(folder):
    """Valid inputs for each target."""
    import torch

    tensors = files.random_tensors(2, (3, 4)) | {"step": np.array([7])}

    def written(writer, content=tensors, **options):
        return writer(folder, content, **options).read_bytes()

    def saved(value, **options):
        torch.save(value, buffer := io.BytesIO(), **options)
        return buffer.getvalue()

    def npy(array):
        np.save(buffer := io.BytesIO(), array)
        return buffer.getvalue()

    def add_keys(writer):
        writer.add_array("tokens", ["a", "é"])
        writer.add_array("nested", [[1, 2], [3]])

    base = torch.arange(12.0).reshape(3, 4)
    rich = {
        "views": [base, base.T, base[1:, ::2]],
        "wide": torch.nn.Parameter(torch.ones(6, dtype=torch.complex64).conj()),
        "new": torch.ones(24, dtype=torch.uint16),
        "values": (argparse.Namespace(a={1, 2}), np.arange(3), np.float32(1), b"\xff", 1j),
        "others": (collections.deque([1]), collections.Counter("ab"), torch.device("cpu", 0)),
    }
    metadata = written(files.write_distributed, epoch=3)
    index = written(files.write_sharded, shards=1)
    items, (shard,) = tensor_bundle.bundle_items(
        tensors | {"text": b"abc"}, row_parts={"layer00.weight": [(0, 1), (1, 3)]}
    )
    quantized = tensors | {"q": np.arange(68, dtype=np.uint8).reshape(2, 34)}
    return {
        "safetensors": [written(files.write_safetensors)],
        "index": [index + SEPARATOR + written(files.write_safetensors)],
        "torch": [saved(rich)],
        "legacy_torch": [saved(rich, _use_new_zipfile_serialization=False)],
        "pickle": [
            zipfile.ZipFile(io.BytesIO(saved(rich, pickle_protocol=n))).read("archive/data.pkl")
            for n in (2, 5)
        ],
        "distributed": [metadata + SEPARATOR + (folder / "__0_0.distcp").read_bytes()],
        "bundle": [tensor_bundle.table(items) + SEPARATOR + shard],
        "bundle_entries": [SEPARATOR.join([*(part for item in items for part in item), shard])],
        "npy": [npy(np.asfortranarray(np.ones((3, 2), ">i4"))), npy(np.zeros(2, "i2,3f4"))],
        "npz": [
            written(writer, tensors | {"label": np.array(["a", "é"])})
            for writer in (files.write_npz, files.write_compressed_npz)
        ],
        "gguf": [written(files.write_gguf, quantized, quantization="Q8_0", add_keys=add_keys)],
    }
