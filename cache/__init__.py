"""Blocks in memory and on disk: eviction, freshness, settings and counters."""

from ._counting import CacheStats
from ._function_cache import BlockCache
from ._records import OfflineError
from ._settings import CacheConfig

__all__ = ["BlockCache", "CacheConfig", "CacheStats", "OfflineError"]
