"""Tells formats apart by their content."""

import importlib
import re
from typing import Literal

from ..._errors import FormatError
from ..._npy import NPY_MAGIC
from .._layout import ByteSource, Contents

Kind = Literal["safetensors", "zip", "pickle", "npy", "gguf", "json", "bundle", "bundle state"]

_HEAD_BYTES = 512
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_SIGNATURES: dict[bytes, Kind] = {
    rb"GGUF": "gguf",
    re.escape(NPY_MAGIC): "npy",
    rb"PK\x03\x04|PK\x05\x06": "zip",
    rb".{4}\x00{4}\s*\{": "safetensors",
    rb"\x80[\x02-\x05]": "pickle",
    rb"(\xef\xbb\xbf|\xff\xfe)?\s*\{": "json",
    rb"(\xef\xbb\xbf)?\s*model_checkpoint_path\s*:": "bundle state",
}
_READERS = {
    "safetensors": "_safetensors",
    "zip": "_archives",
    "pickle": "_torch._legacy",
    "npy": "_numpy",
    "gguf": "_gguf",
}
_UNPACK = "unpack it first"
_EXPORT = "export its weights as safetensors"
_IMPOSTORS = {
    rb"\Z": "empty (0 bytes); download or save it again",
    rb"version https://git-lfs": (
        "a Git LFS pointer, not the file it stands for; run `git lfs pull`, "
        "or use the URL of the file itself"
    ),
    rb"/annex/objects/": "a git-annex pointer, not the file it stands for; run `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": (
        "an HTML page (an error, a login or a listing), not a checkpoint; "
        "use the URL of the file itself, and check your access"
    ),
    rb"(\xef\xbb\xbf)?\s*<(\?xml|Error)": (
        "an XML document, such as a store's error reply, not a checkpoint; download it again"
    ),
    rb"\x1f\x8b": f"gzip-compressed; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"Zstandard-compressed; {_UNPACK}",
    rb"\xfd7zXZ": f"xz-compressed; {_UNPACK}",
    rb"BZh\d": f"bzip2-compressed; {_UNPACK}",
    rb".{257}ustar": f"a tar archive; {_UNPACK}",
    rb"\x89HDF": f"an HDF5 (Keras .h5) file, which millpond does not read; {_EXPORT}",
    rb"lmgg|fmgg|tjgg": "a GGML file, older than GGUF; convert it with llama.cpp",
    rb"PAR1": "a Parquet file, not a checkpoint; use open_dataset",
    rb"\x08.\x12": f"a protocol buffer, such as an ONNX model or saved_model.pb; {_EXPORT}",
    rb"\x00{16}": "zeros where its header should be, as after a failed copy; download it again",
    rb".{8}\{\"": "a damaged safetensors file: its header length is absurd; download it again",
    rb"[\t\n\r -~]+\Z": "text, not a checkpoint; check the URL",
    rb".{1,8}\Z": "truncated to a few bytes; download or save it again",
}


class UnknownFormatError(FormatError):
    """The file is in none of the checkpoint formats."""


def sniff(source: ByteSource) -> Kind:
    """The file's format. If there is none, the error says what the file is instead."""
    head = source.read(0, min(_HEAD_BYTES, max(16, source.block_size)))
    for pattern, kind in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return kind
    if source.read(max(0, source.size - 8), source.size) == _TABLE_MAGIC:
        return "bundle"
    for pattern, verdict in _IMPOSTORS.items():
        if re.match(pattern, head, re.DOTALL):
            raise UnknownFormatError(f"{source.url} is {verdict}")
    raise UnknownFormatError(
        f"{source.url} starts with {head[:12]!r}, which is no safetensors, PyTorch, NumPy or GGUF "
        "file and no whole TensorFlow .index; check the URL, or download it again"
    )


def read_file(source: ByteSource) -> Contents:
    """The contents of a checkpoint that is complete in one file."""
    kind = sniff(source)
    if kind not in _READERS:
        raise FormatError(f"{source.url} is an index or other text, and holds no tensors itself")
    reader = importlib.import_module(f".{_READERS[kind]}", __package__)
    return reader.read_contents(source)
