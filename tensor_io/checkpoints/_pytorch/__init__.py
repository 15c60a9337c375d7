"""The reader and the writer that plug into `torch.distributed.checkpoint`."""

from ._reader import StorageReader
from ._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
