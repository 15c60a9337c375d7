"""How streamed weights use the disk cache, which may be smaller than they are."""

from collections.abc import Sequence

from ....fs._access import Store
from ....fs._objects import RemoteBlob
from ._pieces import Piece

_AHEAD_BYTES = 128 * 2**20  # enough for every connection to have work
_EDGE_BLOCKS = 3  # a piece's ends fall inside blocks, and a table's row takes one more


def plan_disk(store: Store, pieces: Sequence[Piece], *, layer_bytes: int) -> int:
    """Declares the loop, and marks the pieces that pass through it. Returns how far to fetch ahead.

    The cache keeps a fixed share of each file. The rest takes turns in a window, which holds the
    piece in use and those on their way.
    """
    blobs = list({id(span.blob): span.blob for piece in pieces for span in piece.spans}.values())
    if store.is_local:
        return 0
    largest, disk_bytes = max(piece.size for piece in pieces), store.disk_bytes
    ahead = max(0, min(max(layer_bytes, _AHEAD_BYTES), (disk_bytes - largest) // 4))
    edges = _EDGE_BLOCKS * blobs[0].block_size
    passing = max(ahead, largest) + largest + edges
    store.declare_loop(blobs, window_bytes=passing)
    for piece in pieces:
        piece.stays_on_disk = disk_bytes > 0 and all(
            stop <= blob.source.resident_blocks * blob.block_size
            for blob, _, stop in piece.spans
            if isinstance(blob, RemoteBlob)
        )
    if all(piece.stays_on_disk for piece in pieces):
        return store.prefetch_bytes
    return ahead if disk_bytes else min(store.prefetch_bytes, _AHEAD_BYTES)
