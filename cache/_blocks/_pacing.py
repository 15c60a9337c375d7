"""How far fetches run ahead of a reader, and how blocks share requests.

These are plain arithmetic, so that `millpond tune` replays a trace with the same rules.
"""

import math

# Neighbouring misses merge into requests that grow once every connection has work.
_MIN_REQUEST_BYTES, _BULK_REQUEST_BYTES, _MAX_REQUEST_BYTES = 4 * 2**20, 8 * 2**20, 32 * 2**20
CHUNK_BYTES = 2**21  # written at a time: the page cache makes huge pages only of writes this large
_DISK_WINDOWS = 4
MAX_MERGED_BLOCKS = 8  # each holds a descriptor while its request runs
_MAX_WINDOW_BYTES, _STEP_BYTES = 2**28, 2**23  # of an open file's read-ahead
# A reader that began at the start is likely to go on to the end; one that jumped in is not.
_GROWTH_FROM_START, _GROWTH_AFTER_SEEK = 16, 2
IN_ORDER_PARTS = 4  # a file is being read in order once a run covers one such part of a block
BULK_DISTANCE_BYTES = _MAX_WINDOW_BYTES // 4


def prefetch_room(capacity_bytes: int) -> int:
    """How far prefetching may run ahead without evicting itself."""
    return capacity_bytes // 2


def loop_prefetch_room(capacity_bytes: int) -> int:
    """In a cache too small for a loop, what is fetched ahead takes room from what stays."""
    return capacity_bytes // 16


def has_room_for(dataset_bytes: int, disk_bytes: int) -> bool:
    """Whether a dataset may keep its blocks mapped, and go back to one for a record's start."""
    return dataset_bytes < 0.9 * disk_bytes


def blocks_per_request(backlog: int, block_size: int, concurrency: int, *, bulk: bool) -> int:
    """`backlog` counts the blocks that are wanted or on their way.

    They are spread over whole waves of requests, since one left over would have the link to itself.
    """
    most = max(1, min(_MAX_REQUEST_BYTES // block_size, MAX_MERGED_BLOCKS))
    least = (_BULK_REQUEST_BYTES if bulk else _MIN_REQUEST_BYTES) // block_size
    waves = max(1, math.ceil(backlog / (concurrency * most)))
    return min(max(math.ceil(backlog / (concurrency * waves)), least, 1), most)


def bytes_in_flight(memory_bytes: int, concurrency: int) -> int:
    """How much memory all replies may hold together. Those that stream always have enough."""
    return max(memory_bytes // 2, concurrency * CHUNK_BYTES)


def blocks_per_held_request(block_size: int, max_bytes: int, concurrency: int) -> int:
    """The most for a store whose replies are held whole, so that many still fit side by side."""
    return max(1, max(max_bytes // concurrency, _BULK_REQUEST_BYTES) // block_size)


def blocks_in_flight(block_size: int, concurrency: int) -> int:
    """How many blocks one long read has on their way."""
    return min(max(concurrency, concurrency * _MIN_REQUEST_BYTES // block_size), 1024)


def blocks_ahead_on_disk(window: int, *, block_size: int, room: int) -> int:
    """The window of a read whose blocks wait on disk. Longer requests cost less for each byte."""
    return max(window, min(_DISK_WINDOWS * window, room // 8 // block_size, 1024))


def streams_to_disk(blocks: int, *, window: int, block_size: int, room: int) -> bool:
    """Whether a read's blocks can wait for it on disk. If not, they come through memory."""
    return min(blocks, window) * block_size <= room


def read_ahead_end(start: int, stop: int, *, run_start: int, block_size: int, room: int) -> int:
    """Up to where to fetch for a read in a file that has been read in order since `run_start`."""
    growth = _GROWTH_AFTER_SEEK if run_start else _GROWTH_FROM_START
    window = min(max((start - run_start) * growth, stop - start), _MAX_WINDOW_BYTES, room)
    # In steps, so that neighbouring blocks share a request.
    step = block_size * max(1, min(window // 4, _STEP_BYTES) // block_size)
    return (start + window) // step * step
