"""How checkpoints, datasets and models reach objects, whether local or cached."""

from ._sharing import Ticket, accept_block
from ._store import Store, open_store

__all__ = ["Store", "Ticket", "accept_block", "open_store"]
