"""The checkpoint formats. Each turns a file's headers into `Contents`, and fetches no tensor."""

from ._shards import MAX_SHARDS, Manifest, checked_shard_name, merge_files, read_json_index
from ._sniff import UnknownFormatError, read_file, sniff

__all__ = [
    "MAX_SHARDS",
    "Manifest",
    "UnknownFormatError",
    "checked_shard_name",
    "merge_files",
    "read_file",
    "read_json_index",
    "sniff",
]
