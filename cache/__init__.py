"""Blocks in memory and on disk: eviction, freshness, settings and counters."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._counting import CacheStats
    from ._function_cache import BlockCache
    from ._records import OfflineError
    from ._settings import CacheConfig

__all__ = ["BlockCache", "CacheConfig", "CacheStats", "OfflineError"]

# Each name is imported on first use, so that a layer which needs only `_base` pays for no more.
_HOMES = {
    "BlockCache": "._function_cache",
    "CacheConfig": "._settings",
    "CacheStats": "._counting",
    "OfflineError": "._records",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
