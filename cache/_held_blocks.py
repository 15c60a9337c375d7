"""Block files that a busy reader keeps mapped: verified once, then read at the speed of memory."""

import os
import threading
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from ._blocks import Blocks
from ._entry_file import Trailer
from ._forks import start_afresh_after_forks
from ._pages import Region
from ._source import Source
from ._workers import Workers

_READS_BEFORE_HOLDING = 8  # verifying a whole block costs as much as a dozen small reads
_VERIFIED_AHEAD = 2
_PINNED_SHARE = 8  # open files pin at most one part in this many of disk_bytes
_MAX_HELD = 4096
# A held file is looked at again after any pause, and at intervals, in case it was tampered with.
_PAUSE_SECONDS, _TRUST_SECONDS = 0.0005, 0.1

_checkers = Workers(64)  # never queued, since the reader waits for each to start


class _HeldBlock:
    __slots__ = ("checked_at", "pages", "stamp", "verdict")
    count = 0  # in this process

    def __init__(self) -> None:
        _HeldBlock.count += 1
        self.checked_at = 0.0
        self.pages: Region
        self.stamp: tuple[int, int, int]
        self.verdict: Future[None] | None = None  # None once it is known to be intact

    def __del__(self) -> None:
        type(self).count -= 1


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_ctime_ns


class HeldBlocks:
    """One reader's. Whenever it answers None, the ordinary path serves the read."""

    def __init__(self, blocks: Blocks, source: Source, *, disk_bytes: int) -> None:
        self._blocks, self._source, self._disk = blocks, source, blocks.tiers.disk
        self._limit = min(_MAX_HELD, disk_bytes // _PINNED_SHARE // source.block_size)
        self._held: dict[int, _HeldBlock] = {}
        self._reads: Counter[int] = Counter()
        self._awake_since = self._awake_until = self._trusted_until = 0.0
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._next: dict[int, _HeldBlock] = {}  # being verified

    def pages(self, index: int) -> Region | None:
        if (block := self._held.get(index)) is None:
            return None
        now = monotonic()
        if now > self._awake_until or now > self._trusted_until:
            self._awake_since, self._trusted_until = now, now + _TRUST_SECONDS
        self._awake_until = now + _PAUSE_SECONDS
        if block.checked_at < self._awake_since:
            if not self._is_untouched(index, block):
                del self._held[index]
                return None
            block.checked_at = now
        return block.pages

    def note_scattered_read(self, index: int) -> None:
        self._reads[index] += 1
        if self._reads[index] >= _READS_BEFORE_HOLDING:
            del self._reads[index]
            self._hold(index, self._open(index))

    def advance_to(self, index: int) -> None:
        """For a reader in order: hold this block alone, and verify the next on another core."""
        if index in self._held or not self._limit:
            return
        block, ahead = self._next.get(index), range(index + 1, index + 1 + _VERIFIED_AHEAD)
        self._held, self._next = {}, {at: it for at, it in self._next.items() if at in ahead}
        if not block:
            self._blocks.wait_for(self._source, index)
            block = self._open(index)
        for at in ahead:
            if at not in self._next and (following := self._open(at, in_background=True)):
                self._next[at] = following
        self._hold(index, block)

    def release(self) -> None:
        self._held, self._next = {}, {}

    def _hold(self, index: int, block: _HeldBlock | None) -> None:
        # A damaged block is left to the ordinary path, which finds it out again and repairs it.
        if block and not (block.verdict and block.verdict.exception()):
            self._held[index] = block
            name, passing = self._source.block_name(index), index >= self._source.resident_blocks
            self._blocks.tiers.note_hit(name, passing=passing)

    def _open(self, index: int, *, in_background: bool = False) -> _HeldBlock | None:
        name = self._source.block_name(index)
        if not self._disk or _HeldBlock.count >= self._limit or not Region.can_map(1):
            return None
        with suppress(OSError), self._disk.pinned(name) as entry:
            if not entry:
                return None
            descriptor, trailer = entry
            block = _HeldBlock()
            block.stamp, block.pages = _stamp(os.fstat(descriptor)), Region(trailer.length)
            is_new = self._disk.is_as_written(name, descriptor)
            populate = is_new or not in_background  # else the other core takes the faults
            block.pages.place_file(0, descriptor, 0, trailer.length, populate=populate)
            if in_background and not is_new:
                block.verdict = _start_verifying(block.pages, trailer)
            elif not is_new:
                trailer.check(block.pages, 0, trailer.length)
            return block
        return None

    def _is_untouched(self, index: int, block: _HeldBlock) -> bool:
        assert self._disk
        name = self._source.block_name(index)
        self._disk.space.touch(name, index >= self._source.resident_blocks)
        try:
            return _stamp(os.stat(self._disk.folder.entry_path(name))) == block.stamp
        except OSError:
            return False


def _start_verifying(pages: Region, trailer: Trailer) -> "Future[None]":
    started = threading.Lock()
    started.acquire()

    def verify() -> None:
        started.release()
        trailer.check(pages, 0, trailer.length)

    verdict = _checkers.submit(verify)
    # Copying from a mapping never lets go of the GIL, so hand it over now. Hashing runs without it.
    started.acquire()
    return verdict
