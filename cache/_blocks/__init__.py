"""Objects as blocks: the tiers that hold them, fetching, mapping and reading ahead."""

from ._fetcher import PendingFetch
from ._handles import BlockHandles
from ._intake import Arrival, Intake, Ticket
from ._loops import mark_loop, resident_blocks
from ._pacing import (
    BULK_DISTANCE_BYTES,
    IN_ORDER_PARTS,
    blocks_ahead_on_disk,
    blocks_in_flight,
    blocks_per_request,
    has_room_for,
    loop_prefetch_room,
    prefetch_room,
    read_ahead_end,
    streams_to_disk,
)
from ._paging import MIN_PAGE_BYTES, PagePlanner, Stretch, has_pages
from ._read_ahead import ReadAhead, RunningTotal
from ._run_ahead import RunAhead
from ._source import BlockSource, RangeIgnoredError, Reader
from ._sparse import SparseReader
from ._tiered_cache import MIN_MAPPED_BYTES, TieredCache, filled_bytes

__all__ = [
    "BULK_DISTANCE_BYTES",
    "IN_ORDER_PARTS",
    "MIN_MAPPED_BYTES",
    "MIN_PAGE_BYTES",
    "Arrival",
    "BlockHandles",
    "BlockSource",
    "Intake",
    "PagePlanner",
    "PendingFetch",
    "RangeIgnoredError",
    "ReadAhead",
    "Reader",
    "RunAhead",
    "RunningTotal",
    "SparseReader",
    "Stretch",
    "Ticket",
    "TieredCache",
    "blocks_ahead_on_disk",
    "blocks_in_flight",
    "blocks_per_request",
    "filled_bytes",
    "has_pages",
    "has_room_for",
    "loop_prefetch_room",
    "mark_loop",
    "prefetch_room",
    "read_ahead_end",
    "resident_blocks",
    "streams_to_disk",
]
