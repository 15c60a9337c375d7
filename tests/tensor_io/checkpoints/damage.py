"""One way into each checkpoint parser, with valid seeds, for property tests and the fuzzer.

Whatever the bytes, a target returns or raises FormatError. Targets behind a checksum take the bytes
that it covers and compute it, so that damage reaches the parser.
"""

import argparse
import collections
import io
import json
import warnings
import zipfile
from contextlib import suppress

import google_crc32c
import numpy as np

from millpond.fs._objects import Blob
from millpond.tensor_io import Checkpoint, FormatError
from millpond.tensor_io.checkpoints._formats import read_file, read_manifest, sniff
from millpond.tensor_io.checkpoints._formats._onnx import read_model
from millpond.tensor_io.checkpoints._formats._orbax._codecs import decompress
from millpond.tensor_io.checkpoints._formats._orbax._ocdbt import read_store
from millpond.tensor_io.checkpoints._formats._sharded import read_json_index
from millpond.tensor_io.checkpoints._formats._tensorflow import read_bundle
from millpond.tensor_io.checkpoints._formats._torch import read_distributed
from millpond.tensor_io.checkpoints._layout import Folder, MissingFileError
from millpond.tensor_io.checkpoints._layout._byte_sources import ByteRange
from millpond.tensor_io.checkpoints._tools import summarize
from tests.support import checkpoint_files as files
from tests.support import tensor_bundle
from tests.support.checkpoint_samples import files_of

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


def snappy_index(data):
    """Its data block is the bytes given, and the blocks after it are sound."""
    block, _, shard = data.partition(SEPARATOR)
    given = iter([block])
    index = tensor_bundle.table([(b"z", b"")], compress=lambda it: next(given, literal(it)))
    return bundle(index + SEPARATOR + shard)


def literal(data):
    return bytes([len(data), 4 * len(data) - 4]) + data


def onnx(data):
    model, _, outside = data.partition(SEPARATOR)
    return assemble(read_model(source(model), "a.onnx"), outside)


def folder_of(blobs):
    def look_up(names, are_required):
        if are_required and not blobs.keys() >= set(names):
            raise FormatError("a file is missing")
        return {name: blobs[name] for name in names if name in blobs}

    return Folder(look_up)


def several_files(data):
    """Names and contents in turn, starting with the file to open."""
    parts = data.split(SEPARATOR)
    pairs = zip(parts[::2], parts[1::2], strict=False)
    blobs = {name.decode("latin-1"): BytesBlob(content) for name, content in pairs}
    name, folder = next(iter(blobs), ""), folder_of(blobs)
    root = ByteRange(blobs.get(name, BytesBlob(b"")))
    try:
        manifest = read_manifest(sniff(root), root, name, folder)
    except MissingFileError as cause:
        raise FormatError("a file is missing") from cause
    return use(manifest.assemble(folder.open(manifest.files)) if manifest else read_file(root))


def ocdbt_record(magic, body):
    record = bytes.fromhex(magic) + (len(body) + 18).to_bytes(8, "little") + b"\0\0" + body
    return record + google_crc32c.value(record).to_bytes(4, "little")


def ocdbt_node(data):
    """A store whose only version has this body in its root, at the height that the body gives."""
    node = ocdbt_record("0cdb20de", data)
    version = b"\1\1" + data[:1] + b"\0\0" + tensor_bundle.varint(len(node)) + b"\1"
    return ocdbt_store(bytes(21) + b"\1\1\0n" + version, node)


def ocdbt_manifest(data):
    body, _, node = data.partition(SEPARATOR)
    return ocdbt_store(body, node)


def ocdbt_store(manifest_body, others):
    manifest = BytesBlob(ocdbt_record("0cdb3a2a", manifest_body))
    blobs = collections.defaultdict(lambda: BytesBlob(others + bytes(2**14)))
    blobs["manifest.ocdbt"] = manifest
    store = read_store(Folder(lambda names, _: {name: blobs[name] for name in names}))
    return [value.read(0, value.size) for value in store.values()]


def joined_files(first, files):
    files = {first: files[first]} | files
    return SEPARATOR.join(part for name, it in files.items() for part in (name.encode(), it))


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
    "tar_torch": single_file,
    "snappy": snappy_index,
    "onnx": onnx,
    "flax": single_file,
    "orbax": several_files,
    "ocdbt_manifest": ocdbt_manifest,
    "ocdbt_node": ocdbt_node,
    "pipeline": several_files,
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
    with warnings.catch_warnings(action="ignore"):  # that typed storages are deprecated
        tar = written(files.write_tar_torch).rstrip(b"\0") + bytes(1024)
    inline, external = (files_of("onnx", sample) for sample in ("inline", "external"))
    store = files_of("orbax", "ocdbt")
    (node,) = (data for name, data in store.items() if name.startswith("d/"))
    part = {"a/model.safetensors": written(files.write_safetensors)}
    pipeline = {"model_index.json": b'{"_class_name": "A", "a": ["b", "C"], "d": [null, null]}'}

    def body(record):
        return decompress("zstd", record[14:-4], SMALL_BYTES)

    def orbax(root, sample):
        stored = files_of("orbax", sample).items()
        unread = ("_sharding", "ocdbt.process_0/manifest", "commit")
        return joined_files(root, {k: it for k, it in stored if not k.startswith(unread)})

    return {
        "tar_torch": [tar],
        "snappy": [tensor_bundle.snappy(tensor_bundle.block(items)) + SEPARATOR + shard],
        "onnx": [
            inline["model.onnx"],
            external["model.onnx"] + SEPARATOR + external["model.onnx_data"],
        ],
        "flax": [files_of("flax", sample)["flax_model.msgpack"] for sample in ("plain", "chunked")],
        "orbax": [
            *(orbax("_METADATA", sample) for sample in ("files", "files_zarr3")),
            orbax("_CHECKPOINT_METADATA", "items/5"),
        ],
        "ocdbt_manifest": [body(store["manifest.ocdbt"]) + SEPARATOR + node],
        "ocdbt_node": [body(node)],
        "pipeline": [joined_files("model_index.json", pipeline | part)],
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
