"""Web servers."""

from ._backend import HttpBackend

__all__ = ["HttpBackend"]
