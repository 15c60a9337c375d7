"""The cache in front of any fsspec filesystem."""

from ._errors import ObjectChangedError

__all__ = ["ObjectChangedError"]
