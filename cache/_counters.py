"""What the cache has done in this process."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class CacheStats:
    """Counts since this process started or forked, for all readers with the same cache."""

    hits: int = 0  # block reads served without a fetch
    misses: int = 0  # blocks fetched
    requests: int = 0  # to the store, for data and metadata, retries included
    bytes_fetched: int = 0
    bytes_served: int = 0
    evictions: int = 0  # from disk, or from memory where there is no disk tier
    retries: int = 0  # repeated requests, after a fault or beside a stalled one
    repairs: int = 0  # damaged files found and dropped
    revalidations: int = 0  # expired answers asked for again
    stale_serves: int = 0  # expired answers used under `offline` or `stale_on_error`
    bypasses: int = 0  # blocks that the disk tier could not take
    disk_bytes: int = 0  # the folder's current size, from all processes
