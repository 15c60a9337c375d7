"""The cache folder that processes share: entry files, locks, the ledger and eviction."""

from ._batches import Whole, write_together
from ._cap import disk_cap
from ._copies import (
    CHUNK_BYTES,
    FILES_AT_ONCE,
    TemporaryTree,
    Tree,
    TreePlan,
    check_link,
    check_names,
    is_file_name,
    lease_tree,
    pin_tree,
    provide_tree,
)
from ._entry_file import (
    PIECE_BYTES,
    DamageError,
    Trailer,
    file_size,
    read_payload,
    read_payload_into,
)
from ._eviction import Book, Loop, admit
from ._folder import FIXED_BYTES, Claim, disk_charge, record_charge
from ._holds import Hold
from ._ledger import Row, Totals
from ._maintenance import Holding, Maintenance, Removal
from ._recency import Awaited, is_awaited
from ._room import Room, room_beside
from ._tier import DiskTier, Draft
from ._whole_files import DATA, SUMS, is_tree, is_whole_file, reaches, read_sums, whole_file_name

__all__ = [
    "CHUNK_BYTES",
    "DATA",
    "FILES_AT_ONCE",
    "FIXED_BYTES",
    "PIECE_BYTES",
    "SUMS",
    "Awaited",
    "Book",
    "Claim",
    "DamageError",
    "DiskTier",
    "Draft",
    "Hold",
    "Holding",
    "Loop",
    "Maintenance",
    "Removal",
    "Room",
    "Row",
    "TemporaryTree",
    "Totals",
    "Trailer",
    "Tree",
    "TreePlan",
    "Whole",
    "admit",
    "check_link",
    "check_names",
    "disk_cap",
    "disk_charge",
    "file_size",
    "is_awaited",
    "is_file_name",
    "is_tree",
    "is_whole_file",
    "lease_tree",
    "pin_tree",
    "provide_tree",
    "reaches",
    "read_payload",
    "read_payload_into",
    "read_sums",
    "record_charge",
    "room_beside",
    "whole_file_name",
    "write_together",
]
