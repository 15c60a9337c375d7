"""Runs compiled kernels on the engine's one pool of threads."""

from ._pool import thread_count

__all__ = ["thread_count"]
