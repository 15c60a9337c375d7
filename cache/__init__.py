"""Blocks in memory and on disk: eviction, freshness, settings and counters."""

from ._config import CacheConfig

__all__ = ["CacheConfig"]
