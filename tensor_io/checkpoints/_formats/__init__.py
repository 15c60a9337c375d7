"""The checkpoint formats. Each turns a file's headers into `Contents`, and fetches no tensor."""

from ._names import SAVED_SHARD, NumberedShard, has_variant, part_classes, weights_names
from ._registry import CHECKPOINT_SUFFIXES, FORMATS
from ._sharded import merge_files
from ._sniff import UnknownFormatError, read_file, read_manifest, sniff

__all__ = [
    "CHECKPOINT_SUFFIXES",
    "FORMATS",
    "SAVED_SHARD",
    "NumberedShard",
    "UnknownFormatError",
    "has_variant",
    "merge_files",
    "part_classes",
    "read_file",
    "read_manifest",
    "sniff",
    "weights_names",
]
