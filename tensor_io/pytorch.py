"""Storage for `torch.distributed.checkpoint`, on any URL and through the cache."""

from .checkpoints._pytorch import StorageReader, StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
