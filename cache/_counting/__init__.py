"""Counts of what the cache does."""

from ._counters import CacheStats, Waiting, note_latency

__all__ = ["CacheStats", "Waiting", "note_latency"]
