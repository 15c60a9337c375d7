"""Blocks in memory and on disk: eviction, freshness, settings and counters."""

from ._block_cache import BlockCache
from ._config import CacheConfig
from ._counters import CacheStats
from ._freshness import OfflineError

__all__ = ["BlockCache", "CacheConfig", "CacheStats", "OfflineError"]
