"""A dataset's files as numbered chunks of samples, and the index that counts them."""

from ._catalog import ChunkCatalog, each_header
from ._index_file import IndexFile, publish_index
from ._limits import (
    FREE_EXPANSION_BYTES,
    MAX_CHUNK_SAMPLES,
    MAX_EXPANSION,
    expansion_limit,
    too_expanded,
)
from ._prefetch import Prefetcher, cache_capacity, prefetch_distance
from ._recent import Recent
from ._selection import SelectedShard, select
from ._shard import (
    CHUNK_BYTES,
    EMPTY_CHUNK,
    NUMBERING,
    RELEASED_NUMBERING,
    Buffer,
    Chunk,
    Cursor,
    Damage,
    Sample,
    Shard,
    ShardIndex,
    Span,
    Summary,
    append,
    damage_in,
    numbering_in,
    sizes_in,
)

__all__ = [
    "CHUNK_BYTES",
    "EMPTY_CHUNK",
    "FREE_EXPANSION_BYTES",
    "MAX_CHUNK_SAMPLES",
    "MAX_EXPANSION",
    "NUMBERING",
    "RELEASED_NUMBERING",
    "Buffer",
    "Chunk",
    "ChunkCatalog",
    "Cursor",
    "Damage",
    "IndexFile",
    "Prefetcher",
    "Recent",
    "Sample",
    "SelectedShard",
    "Shard",
    "ShardIndex",
    "Span",
    "Summary",
    "append",
    "cache_capacity",
    "damage_in",
    "each_header",
    "expansion_limit",
    "numbering_in",
    "prefetch_distance",
    "publish_index",
    "select",
    "sizes_in",
    "too_expanded",
]
