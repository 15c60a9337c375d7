"""The cache folder that processes share: entry files, locks, the ledger and eviction."""

from ._batches import Whole, write_together
from ._cap import disk_cap
from ._entry_file import PIECE_BYTES, Trailer, file_size, read_payload, read_payload_into
from ._eviction import Book, Loop, admit
from ._folder import FIXED_BYTES, Claim, disk_charge, record_charge
from ._ledger import Row, Totals
from ._local_copies import TreeFile, provide_tree
from ._maintenance import Holding, Maintenance, Removal
from ._recency import Awaited, is_awaited
from ._tier import DiskTier, Draft

__all__ = [
    "FIXED_BYTES",
    "PIECE_BYTES",
    "Awaited",
    "Book",
    "Claim",
    "DiskTier",
    "Draft",
    "Holding",
    "Loop",
    "Maintenance",
    "Removal",
    "Row",
    "Totals",
    "Trailer",
    "TreeFile",
    "Whole",
    "admit",
    "disk_cap",
    "disk_charge",
    "file_size",
    "is_awaited",
    "provide_tree",
    "read_payload",
    "read_payload_into",
    "record_charge",
    "write_together",
]
