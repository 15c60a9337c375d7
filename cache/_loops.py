"""Which blocks of a loop stay resident when the loop is larger than the cache."""

import math
import time
from collections.abc import Sequence

from ._blocks import Blocks
from ._config import CacheConfig
from ._entry_file import file_size
from ._folder import FIXED_BYTES, disk_charge
from ._source import Source

_RECORD_BYTES = 24 * 2**10  # for each object: its version, and an index or two


def mark_loop(sources: Sequence[Source], config: CacheConfig, *, window_bytes: int) -> None:
    """Give each source its part of the loop's resident share, in proportion to its size."""
    capacity_bytes, disk = config.disk_bytes, Blocks.shared(config).tiers.disk
    if not disk:
        return
    blocks = [len(source.blocks_of(0, source.size or 0)) for source in sources]
    costs = [disk_charge(file_size(it.block_length(0), it.label)) for it in sources]
    total = sum(count * cost for count, cost in zip(blocks, costs, strict=True))
    records = min(_RECORD_BYTES * len(sources), capacity_bytes // 8)
    usable = capacity_bytes * 0.995 - FIXED_BYTES - records
    share = max(0.0, usable - window_bytes) / total if total > max(usable, 0) else 1.0
    owed, began = 0.0, time.time()
    for source, count, cost in zip(sources, blocks, costs, strict=True):
        owed += count * cost * share
        resident = count if share == 1 else min(count, int(owed // cost))
        owed -= resident * cost
        source.resident_blocks = math.inf if resident == count else resident
        source.window_bytes, source.loop_began = window_bytes if share < 1 else 0, began
        for index in range(resident if share < 1 else 0):
            disk.space.touch(source.block_name(index))  # so that strangers are evicted first
