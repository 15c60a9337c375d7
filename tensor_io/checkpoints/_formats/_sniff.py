"""Tells formats apart by their content, and hands a file to its format's reader."""

import re

from ..._errors import FormatError
from .._layout import ByteSource, Contents, Folder, Manifest, parsing
from ._registry import FORMATS, MARKER_REACH_BYTES, CheckpointFormat

_HEAD_BYTES = 512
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
    rb"lmgg|fmgg|tjgg": "a GGML file, older than GGUF; convert it with llama.cpp",
    rb"PAR1": "a Parquet file, not a checkpoint; use open_dataset",
    rb"\x08.\x12": f"a protocol buffer, such as saved_model.pb; {_EXPORT}",
    rb"\x00{16}": "zeros where its header should be, as after a failed copy; download it again",
    rb".{8}\{\"": "a damaged safetensors file: its header length is absurd; download it again",
    rb"[\t\n\r -~]+\Z": "text, not a checkpoint; check the URL",
    rb".{1,8}\Z": "truncated to a few bytes; download or save it again",
}


class UnknownFormatError(FormatError):
    """The file is in none of the checkpoint formats."""


def sniff(source: ByteSource) -> CheckpointFormat:
    """The file's format. If there is none, the error says what the file is instead."""
    head = source.read(0, min(_HEAD_BYTES, max(16, source.block_size)))
    for format in (*FORMATS, _ANY_ZIP):
        if not format.magic or not re.match(format.magic, head, re.DOTALL):
            continue
        if not format.marker or format.marker in source.read(0, MARKER_REACH_BYTES):
            return format
    tail = source.read(max(0, source.size - 8), source.size)
    for format in FORMATS:
        if format.end_magic == tail:
            return format
    for pattern, verdict in _IMPOSTORS.items():
        if re.match(pattern, head, re.DOTALL):
            raise UnknownFormatError(f"{source.url} is {verdict}")
    names = ", ".join(dict.fromkeys(format.name for format in FORMATS))
    raise UnknownFormatError(
        f"{source.url} starts with {head[:12]!r}, and is no whole file of a format that millpond "
        f"reads ({names}); check the URL, or download it again"
    )


def read_file(source: ByteSource) -> Contents:
    """The contents of a checkpoint that is complete in one file."""
    format = sniff(source)
    if not format.read_contents:
        raise FormatError(f"{source.url} is an index or other text, and holds no tensors itself")
    return format.read_contents(source).in_format(format.name)


def read_manifest(
    format: CheckpointFormat, source: ByteSource, name: str, folder: Folder
) -> Manifest | None:
    """The other files that the file called `name` needs, or None if it needs no others."""
    if format.read_folder:
        manifest = format.read_folder(source, name, folder)
    else:
        manifest = format.read_manifest(source, name) if format.read_manifest else None
    if manifest is None:
        return None
    return Manifest(manifest.files, lambda blobs: manifest.assemble(blobs).in_format(format.name))


def _read_zip(source: ByteSource) -> Contents:
    from ._zip import read_members

    with parsing(source.url, "PyTorch, Keras or .npz archive"):
        members = read_members(source)
    for format in FORMATS:
        pattern, read = format.zip_member, format.read_members
        if pattern and read and any(re.fullmatch(pattern, it, re.DOTALL) for it in members or [""]):
            return read(source.url, members).in_format(format.name)
    raise FormatError(
        f"{source.url} is a zip archive holding {', '.join(list(members)[:3]):.200}, not a "
        "PyTorch, Keras or .npz file; unpack it, or export its weights as safetensors"
    )


# Which kind of archive it is shows only in the directory at its end, which costs another block.
_ANY_ZIP = CheckpointFormat("zip", magic=rb"PK\x03\x04|PK\x05\x06", read_contents=_read_zip)
