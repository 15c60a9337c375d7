"""Keeps what a process needs beside its budget within the bound that docs/memory.md states."""

from collections.abc import Iterable

from ....cache._settings import CacheConfig, ConfigLike, resolve_config
from ....fs._objects import RemoteBlob
from ._pieces import Piece

_MEMORY_TIER_BYTES = 32 * 2**20
_CONCURRENCY = 16
_FREE_DOWNLOAD_BYTES, _MOST_DOWNLOAD_BYTES = 64 * 2**20, 96 * 2**20
_FREE_VOCABULARY, _BYTES_FOR_EACH_TOKEN = 2**16, 1000


def lean_config(config: ConfigLike) -> CacheConfig:
    """Streamed blocks would fill the memory tier, and be gone from it before their next use.
    And each request under way holds a few megabytes."""
    resolved = resolve_config(config, {})
    memory_bytes = min(resolved.memory_bytes, _MEMORY_TIER_BYTES)
    concurrency = min(resolved.concurrency, _CONCURRENCY)
    return resolve_config(resolved, {"memory_bytes": memory_bytes, "concurrency": concurrency})


def unusual_bytes(pieces: Iterable[Piece], vocabulary_size: int) -> int:
    """An estimate for a large tokenizer, and for the buffers of a long download, which the
    allocator keeps."""
    blobs = {id(span.blob): span.blob for piece in pieces for span in piece.spans}.values()
    missing = sum(
        min(blob.block_size, blob.size - start)
        for blob in blobs
        if isinstance(blob, RemoteBlob)
        for start in range(0, blob.size, blob.block_size)
        if not blob.has_range(start, start + 1)
    )
    buffers = min(max(missing - _FREE_DOWNLOAD_BYTES, 0), _MOST_DOWNLOAD_BYTES)
    return buffers + max(vocabulary_size - _FREE_VOCABULARY, 0) * _BYTES_FOR_EACH_TOKEN
