"""The cache in front of any fsspec filesystem."""

from ._errors import ObjectChangedError, StoreUnreachableError
from ._filesystem import CachedFileSystem
from ._local_path import local_path

__all__ = ["CachedFileSystem", "ObjectChangedError", "StoreUnreachableError", "local_path"]
