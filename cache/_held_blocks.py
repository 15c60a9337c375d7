"""Block files that a busy reader keeps open: verified once, then read like any local file."""

import mmap
import os
import resource
from collections import Counter
from concurrent.futures import Future
from functools import partial
from time import monotonic

from ._blocks import Blocks
from ._forks import start_afresh_after_forks
from ._source import Source
from ._workers import Workers

_READS_BEFORE_HOLDING = 8  # verifying a whole block costs as much as a few dozen small reads
_CHECKED_AHEAD = 3
_PINNED_SHARE = 8  # open files pin at most one part in this many of disk_bytes
_MAX_HELD = 4096
# A held file is looked at again after any pause, and at intervals, in case it was tampered with.
_PAUSE_SECONDS, _TRUST_SECONDS = 0.001, 0.1

_checkers = Workers(2)


class _HeldBlock:
    count = 0  # in this process
    descriptor = -1

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)  # which shares the pin
        _HeldBlock.count += 1
        self.stamp, self.checked_at = self.current_stamp(), 0.0

    def __del__(self, close: object = os.close) -> None:
        if self.descriptor >= 0 and callable(close):
            type(self).count -= 1
            close(self.descriptor)

    def current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_ctime_ns


class HeldBlocks:
    """One reader's. Whenever it answers None, the ordinary path serves the read."""

    def __init__(self, blocks: Blocks, source: Source, *, disk_bytes: int) -> None:
        self._blocks, self._source, self._stats = blocks, source, blocks.stats
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        descriptors = _MAX_HELD if descriptors < 0 else min(_MAX_HELD, descriptors // 4)
        self._limit = min(descriptors, disk_bytes // _PINNED_SHARE // source.block_size)
        self._held: dict[int, _HeldBlock] = {}
        self._reads: Counter[int] = Counter()
        self._last_read = self._awake_since = 0.0
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._coming: dict[int, Future[_HeldBlock | None]] = {}

    def descriptor(self, index: int) -> int | None:
        if (block := self._held.get(index)) is None:
            return None
        now = monotonic()
        if now - self._last_read > _PAUSE_SECONDS or now - self._awake_since > _TRUST_SECONDS:
            self._awake_since = now
        self._last_read = now
        if block.checked_at < self._awake_since:
            if block.current_stamp() != block.stamp:
                del self._held[index]
                return None
            block.checked_at = now
            self._blocks.renew(self._source, index)
        return block.descriptor

    def note_scattered_read(self, index: int) -> None:
        self._reads[index] += 1
        if self._reads[index] >= _READS_BEFORE_HOLDING:
            del self._reads[index]
            if block := self._open(index):
                self._held[index] = block

    def advance_to(self, index: int) -> None:
        """For a reader in order: hold this block alone, and verify the next on another core."""
        if index in self._held or not self._limit:
            return
        coming = self._coming.pop(index, None)
        self._held = {}
        self._coming = {at: future for at, future in self._coming.items() if at > index}
        disk, source = self._blocks.tiers.disk, self._source
        for ahead in range(index + 1, index + 1 + min(_CHECKED_AHEAD, self._limit - 1)):
            name = source.block_name(ahead)
            if ahead not in self._coming and disk and disk.has(name) and not disk.just_wrote(name):
                self._coming[ahead] = _checkers.submit(partial(self._open, ahead))
        if not (block := coming and coming.result()):
            self._blocks.wait_for(source, index)
            block = self._open(index)
        if block:
            self._held[index] = block

    def release(self) -> None:
        self._held, self._coming = {}, {}

    def _open(self, index: int) -> _HeldBlock | None:
        disk, name = self._blocks.tiers.disk, self._source.block_name(index)
        if not disk or _HeldBlock.count >= self._limit:
            return None
        with disk.pinned(name) as entry:
            if not entry:
                return None
            descriptor, trailer = entry
            block = _HeldBlock(descriptor)
            if not disk.is_as_written(name, descriptor):
                with mmap.mmap(descriptor, trailer.length, prot=mmap.PROT_READ) as pages:
                    trailer.check(pages, 0, trailer.length)
            self._blocks.tiers.note_hit(name, passing=index >= self._source.resident_blocks)
            return block
        return None
