"""What the cache has done in this process."""

from bisect import bisect_left
from dataclasses import dataclass
from time import monotonic

LATENCY_EDGES = tuple(0.001 * 2**power for power in range(15))  # seconds


@dataclass(kw_only=True)
class CacheStats:
    """Counts since this process started or forked, for all readers with the same cache."""

    hits: int = 0  # block reads served without a fetch
    memory_hits: int = 0  # those of the hits that the memory tier served; the disk served the rest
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
    shared_hits: int = 0  # those of the misses that came from `shared_cache`, not from the store
    wait_seconds: float = 0.0  # that readers stood waiting for the store, summed over threads
    disk_bytes: int = 0  # the folder's current size, from all processes

    def __post_init__(self) -> None:
        self._latency_counts = [0] * (len(LATENCY_EDGES) + 1)
        self._latency_seconds = 0.0


def note_latency(stats: CacheStats, seconds: float) -> None:
    """How long a request for data took to be answered."""
    stats._latency_counts[bisect_left(LATENCY_EDGES, seconds)] += 1
    stats._latency_seconds += seconds


def mean_latency(stats: CacheStats) -> float | None:
    """In seconds, or None before the first answer."""
    answers = sum(stats._latency_counts)
    return stats._latency_seconds / answers if answers else None


class Waiting:
    """A context in which a reader waits for the store."""

    __slots__ = ("_started", "_stats")

    def __init__(self, stats: CacheStats) -> None:
        self._stats, self._started = stats, monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        waited = monotonic() - self._started  # first, since no call may interrupt an increment
        self._stats.wait_seconds += waited
