"""Belady's rule: with the future known, give up what is needed last.

It may keep part of a block, which makes it the exact floor on bytes when blocks differ in size.
"""

import heapq

from ._steps import MAP, Steps


def best_possible(sample: Steps, room_bytes: int) -> tuple[float, float]:
    """The fewest bytes that any cache with this much room could fetch, and how many blocks."""
    reads = [(it.block.name, it.block.size, it.weight) for it in sample.steps if it.action <= MAP]
    upcoming, next_uses = dict[str, int](), [0] * len(reads)
    for at in range(len(reads) - 1, -1, -1):
        next_uses[at] = upcoming.get(name := reads[at][0], len(reads))
        upcoming[name] = at
    held, farthest = dict[str, float](), list[tuple[int, str]]()
    free, fetched_bytes, fetched_blocks = room_bytes / sample.stride, 0.0, 0.0
    for (name, size, weight), next_use in zip(reads, next_uses, strict=True):
        if missing := size - held.get(name, 0):
            weight = weight if name in held else 1  # every block's first fetch is in the sample
            fetched_bytes += weight * missing
            fetched_blocks += weight * missing / size
            held[name], free = size, free - missing
        heapq.heappush(farthest, (-next_use, name))  # its earlier entry lies in the past, below all
        while free < 0 and farthest:
            victim = farthest[0][1]
            if held[victim] > -free:
                held[victim], free = held[victim] + free, 0
            else:
                held[victim], free = 0, free + held[victim]
                heapq.heappop(farthest)
    return fetched_bytes * sample.stride, fetched_blocks * sample.stride
