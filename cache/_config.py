"""Pickles from release 0.1.0 look for `CacheConfig` here."""

from ._settings import CacheConfig

__all__ = ["CacheConfig"]
