"""Which blocks of a loop stay resident when the loop is larger than the cache."""

import math
import time
from collections.abc import Sequence

from .._disk import FIXED_BYTES, disk_cap, disk_charge, file_size
from .._settings import CacheConfig
from ._source import BlockSource
from ._tiered_cache import TieredCache

_RECORD_BYTES = 24 * 2**10  # for each object: its version, and an index or two


def resident_blocks(
    blocks: Sequence[int], costs: Sequence[int], *, capacity_bytes: int, window_bytes: int
) -> list[float] | None:
    """Each object's part of the resident share, in proportion to its size. None if all fits.

    An object has `blocks` blocks, which take `costs` bytes of disk each.
    """
    total = sum(count * cost for count, cost in zip(blocks, costs, strict=True))
    records = min(_RECORD_BYTES * len(blocks), capacity_bytes // 8)
    usable = capacity_bytes * 0.995 - FIXED_BYTES - records
    if total <= max(usable, 0):
        return None
    share, owed, parts = max(0.0, usable - window_bytes) / total, 0.0, list[float]()
    for count, cost in zip(blocks, costs, strict=True):
        owed += count * cost * share
        resident = min(count, int(owed // cost))
        owed -= resident * cost
        parts.append(math.inf if resident == count else resident)
    return parts


def mark_loop(sources: Sequence[BlockSource], config: CacheConfig, *, window_bytes: int) -> None:
    if not (disk := TieredCache.shared(config).tiers.disk):
        return
    blocks = [len(source.blocks_of(0, source.size or 0)) for source in sources]
    costs = [disk_charge(file_size(it.block_length(0), it.label)) for it in sources]
    parts = resident_blocks(
        blocks, costs, capacity_bytes=disk_cap(config), window_bytes=window_bytes
    )
    began = time.time()
    for number, source in enumerate(sources):
        source.resident_blocks = parts[number] if parts else math.inf
        source.window_bytes, source.loop_began = window_bytes if parts else 0, began
        for index in range(int(min(parts[number], blocks[number])) if parts else 0):
            disk.space.touch(source.block_name(index))  # so that strangers are evicted first
