"""One record for each checkpoint format. A format's own code is imported when a file needs it."""

import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._npy import NPY_MAGIC
from .._layout import ByteSource, Contents, Folder, Manifest

MARKER_REACH_BYTES = 128


class CheckpointFormat(NamedTuple):
    """How to recognize a format, how to find it in a folder, and which function reads it."""

    name: str  # as `millpond inspect` shows it

    # Content alone decides a file's format. The first record that matches wins.
    magic: bytes | None = None  # a pattern for the file's start
    marker: bytes = b""  # must also lie near the start, where formats share their magic
    end_magic: bytes | None = None  # the last 8 bytes, for a format with no magic at its start
    zip_member: str | None = None  # a pattern for a member's name, for a kind of zip archive

    # Names only choose a file in a folder. Plain HTTP has no listings, so the usual names are
    # asked for first, in the order of the records.
    model_names: tuple[str, ...] = ()  # asked for in the first round of requests
    other_names: tuple[str, ...] = ()
    folder_names: tuple[str, ...] = ()  # next: these make a listed folder one checkpoint
    last_names: tuple[str, ...] = ()  # asked for, after those, if a listing gives no choice
    suffixes: Mapping[str, int] = {}  # each with its rank; in a listing the lowest rank wins
    first_part_opens_all: bool = False  # NAME-00001-of-0000N stands for all N files

    # A format has one of these. `read_folder` may also come before `read_contents`.
    read_contents: Callable[[ByteSource], Contents] | None = None  # the file holds the tensors
    read_members: Callable[[str, Mapping[str, ByteSource]], Contents] | None = None  # a zip does
    read_manifest: Callable[[ByteSource, str], Manifest] | None = None  # it names files that do
    read_folder: Callable[[ByteSource, str, Folder], Manifest | None] | None = None  # in rounds
    read_pointer: Callable[[ByteSource], str] | None = None  # it names the file to open instead


def _lazy(module: str, function: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(module, __package__), function)(*args)


def _with_index(name: str) -> tuple[str, str]:
    # A single file comes before its index, as in transformers, so that both see the same
    # checkpoint while one replaces the other.
    return name, f"{name}.index.json"


_PICKLE = rb"\x80[\x02-\x05]"
_JSON = rb"(\xef\xbb\xbf|\xff\xfe)?\s*\{"

FORMATS = (
    CheckpointFormat(
        "gguf",
        magic=rb"GGUF",
        suffixes={".gguf": 4},
        first_part_opens_all=True,
        read_contents=_lazy("._gguf", "read_contents"),
    ),
    CheckpointFormat(
        "npy",
        magic=re.escape(NPY_MAGIC),
        suffixes={".npy": 6},
        read_contents=_lazy("._numpy", "read_npy"),
    ),
    CheckpointFormat(
        "safetensors",
        magic=rb".{4}\x00{4}\s*\{",
        model_names=_with_index("model.safetensors"),
        other_names=(
            *_with_index("diffusion_pytorch_model.safetensors"),
            "adapter_model.safetensors",
        ),
        suffixes={".safetensors.index.json": 1, ".safetensors": 2},
        read_contents=_lazy("._safetensors", "read_contents"),
    ),
    CheckpointFormat(
        "pytorch",
        zip_member=r"[^/]*/data\.pkl",
        model_names=_with_index("pytorch_model.bin"),
        suffixes={".pt": 4, ".pth": 4, ".ckpt": 4, ".bin": 5},
        read_members=_lazy("._torch", "read_archive"),
    ),
    CheckpointFormat(
        "keras",
        zip_member=r"model\.weights\.h5",
        last_names=("model.keras",),
        suffixes={".keras": 8},
        read_members=_lazy("._hdf5", "read_keras"),
    ),
    CheckpointFormat(
        "npz",
        zip_member=r".*\.npy|",  # or no member at all, which numpy.savez writes for no arrays
        suffixes={".npz": 6},
        read_members=_lazy("._numpy", "read_npz"),
    ),
    CheckpointFormat(
        "pytorch distributed",
        magic=_PICKLE,
        marker=b"torch.distributed.checkpoint.metadata",
        other_names=(".metadata",),
        folder_names=("__0.metadata",),
        read_folder=_lazy("._torch", "read_ranks"),
    ),
    CheckpointFormat(
        "pytorch",
        magic=_PICKLE + rb"|L119547037146038801333356L",  # its first value, in protocols 0 and 1
        read_contents=_lazy("._torch", "read_legacy"),
    ),
    CheckpointFormat(
        "hdf5",
        magic=rb"\x89HDF\r\n\x1a\n",
        last_names=(
            *_with_index("tf_model.h5"),
            "model.weights.h5",
            "model.weights.json",
            "model.h5",
        ),
        suffixes={".weights.json": 7, ".h5": 8, ".hdf5": 8},
        read_contents=_lazy("._hdf5", "read_contents"),
    ),
    CheckpointFormat(
        "flax",
        magic=rb"([\x81-\x8f]|\xde..|\xdf\0...)[\xa1-\xbf\xd9]",  # a map whose first key is text
        last_names=(*_with_index("flax_model.msgpack"), "diffusion_flax_model.msgpack"),
        suffixes={".msgpack": 8},
        read_folder=_lazy("._orbax", "read_aggregate"),
        read_contents=_lazy("._flax", "read_contents"),
    ),
    CheckpointFormat(
        "onnx",
        magic=rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",  # its version, then a field
        last_names=("model.onnx",),
        suffixes={".onnx": 9},
        read_manifest=_lazy("._onnx", "read_model"),
    ),
    CheckpointFormat(
        "diffusers pipeline",
        magic=_JSON,
        marker=b'"_class_name"',
        folder_names=("model_index.json",),
        read_folder=_lazy("._diffusers", "read_pipeline"),
    ),
    CheckpointFormat(
        "orbax",
        magic=_JSON + rb'\s*"tree_metadata"',
        folder_names=("_METADATA",),
        read_folder=_lazy("._orbax", "read_tree_folder"),
    ),
    CheckpointFormat(
        "orbax",
        magic=_JSON + rb'\s*"(item_handlers|init_timestamp_nsecs)"',
        folder_names=("_CHECKPOINT_METADATA",),
        read_folder=_lazy("._orbax", "read_step"),
    ),
    CheckpointFormat(
        "JSON index",
        magic=_JSON,
        suffixes={".index.json": 3},
        read_manifest=_lazy("._sharded", "read_json_index"),
    ),
    CheckpointFormat(
        "tensorflow",
        end_magic=bytes.fromhex("57fb808b247547db"),
        other_names=("variables/variables.index",),
        suffixes={".index": 4},
        read_manifest=_lazy("._tensorflow", "read_bundle"),
    ),
    CheckpointFormat(
        "tensorflow",
        magic=rb"(\xef\xbb\xbf)?\s*model_checkpoint_path\s*:",
        other_names=("checkpoint",),
        read_pointer=_lazy("._tensorflow", "latest_index_name"),
    ),
    CheckpointFormat(
        "pytorch",
        magic=rb"(\./\./@PaxHeader|sys_info|pickle|tensors|storages)\0",  # a tar's first member
        read_contents=_lazy("._torch", "read_tar"),
    ),
)

CHECKPOINT_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
