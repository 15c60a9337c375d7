"""Counts of what the cache does."""

from ._counters import CacheStats, Waiting, mean_latency, note_latency

__all__ = ["CacheStats", "Waiting", "mean_latency", "note_latency"]
