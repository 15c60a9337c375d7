"""The checkpoint formats. Each turns a file's headers into `Contents`, and fetches no tensor."""

from ._registry import CHECKPOINT_SUFFIXES, FORMATS
from ._sharded import NUMBERED_SHARD, SAVED_SHARD, merge_files
from ._sniff import UnknownFormatError, read_file, read_manifest, sniff

__all__ = [
    "CHECKPOINT_SUFFIXES",
    "FORMATS",
    "NUMBERED_SHARD",
    "SAVED_SHARD",
    "UnknownFormatError",
    "merge_files",
    "read_file",
    "read_manifest",
    "sniff",
]
