"""A dataset's files as numbered chunks of samples, and the index that counts them."""

from ._catalog import ChunkCatalog, each_header
from ._index_file import adopt_index, publish_index
from ._prefetch import RENEWALS, Prefetcher, cache_capacity, prefetch_distance
from ._recent import Recent
from ._shard import (
    CHUNK_BYTES,
    EMPTY_CHUNK,
    Buffer,
    Chunk,
    Cursor,
    Damage,
    Sample,
    Shard,
    ShardIndex,
    Summary,
    append,
    damage_in,
)

__all__ = [
    "CHUNK_BYTES",
    "EMPTY_CHUNK",
    "RENEWALS",
    "Buffer",
    "Chunk",
    "ChunkCatalog",
    "Cursor",
    "Damage",
    "Prefetcher",
    "Recent",
    "Sample",
    "Shard",
    "ShardIndex",
    "Summary",
    "adopt_index",
    "append",
    "cache_capacity",
    "damage_in",
    "each_header",
    "prefetch_distance",
    "publish_index",
]
