"""How checkpoints, datasets and models reach objects, whether local or cached."""

from ._sharing import Ticket, accept_block
from ._store import Store, open_store, open_store_to_write
from ._uploading import Uploader

__all__ = ["Store", "Ticket", "Uploader", "accept_block", "open_store", "open_store_to_write"]
