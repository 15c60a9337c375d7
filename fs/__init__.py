"""The cache in front of any fsspec filesystem."""

from ._fsspec import CachedFileSystem
from ._jobs import local_path, release_path
from ._released_names import register_former_modules
from ._stores.transport import ObjectChangedError, StoreUnreachableError

__all__ = [
    "CachedFileSystem",
    "ObjectChangedError",
    "StoreUnreachableError",
    "local_path",
    "release_path",
]

register_former_modules()
