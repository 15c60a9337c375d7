"""A second tier, on storage that hosts share: asked after the local disk, and before the store."""

from ._pruning import prune_shared
from ._store import FolderStore, SharedStore, Stored
from ._tier import SharedCache

__all__ = ["FolderStore", "SharedCache", "SharedStore", "Stored", "prune_shared"]
