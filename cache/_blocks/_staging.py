"""Has other threads read blocks from the disk for a reader in order that is slow to do so itself.

That is so on a cold disk, and beside a thread that computes: there, each system call hands over
the GIL, and getting it back takes 5 ms.
"""

import os
from functools import partial

from .._base import Task, Workers
from ._source import BlockSource
from ._tiers import Tiers

_SLOW_SECONDS, _SLOW_RATE, _SLOW_BLOCKS = 0.003, 10**9, 3
_MAX_BLOCKS, _SHARE_OF_MEMORY = 8, 8

_readers = Workers(_MAX_BLOCKS)


class Staging:
    """Starts once several blocks in a row were slow to read."""

    def __init__(self, tiers: Tiers, source: BlockSource, *, memory_bytes: int) -> None:
        self._tiers, self._source = tiers, source
        self._depth = min(_MAX_BLOCKS, memory_bytes // _SHARE_OF_MEMORY // source.block_size)
        self._slow_blocks = 0
        self._staged: dict[int, Task[bytes | None]] = {}

    def note_block(self, seconds: float) -> None:
        """How long the reader took to read a block that was there."""
        if self._slow_blocks < _SLOW_BLOCKS:
            is_slow = seconds > _SLOW_SECONDS + self._source.block_size / _SLOW_RATE
            self._slow_blocks = self._slow_blocks + 1 if is_slow else 0

    def take(self, index: int, stop: int) -> bytes | None:
        """The block's verified bytes, or None. The blocks up to `stop` are to follow."""
        if self._slow_blocks < _SLOW_BLOCKS or self._depth < 2:
            return None
        staged, self._staged = self._staged, {}
        for ahead in range(index, min(index + self._depth, stop)):
            task = staged.get(ahead)
            is_ours = task and task.process == os.getpid()
            if not (task and is_ours) or (task.done() and task.result() is None):
                task = _readers.submit(partial(self._tiers.peek, self._source, ahead))
            self._staged[ahead] = task
        if (block := self._staged.pop(index).result()) is not None:
            self._tiers.note_hit(self._source, index)
        return block
