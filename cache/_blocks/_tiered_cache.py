"""Byte ranges of a source, served from its blocks: copied, mapped or fetched ahead."""

import dataclasses
import io
import logging
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, ClassVar

from .._base import ForkSafeLock, Region, first_done, prefer_huge_pages, start_afresh_after_forks
from .._counting import CacheStats, Waiting
from .._disk import PIECE_BYTES, disk_cap
from .._records import Records, Topic
from .._settings import CacheConfig
from ._fetcher import Fetcher, PendingFetch
from ._pacing import blocks_ahead_on_disk, blocks_in_flight, prefetch_room, streams_to_disk
from ._source import BlockSource
from ._staging import Staging
from ._tiers import Tiers

MIN_MAPPED_BYTES = 2**16
_PIECE_EDGE = max(PIECE_BYTES, mmap.PAGESIZE)
_STALL_SECONDS = 5.0
_USABLE_SHARE = 0.9  # of the disk's cap; the rest is for records and whatever else is being read
_COPY_WARNING_SECONDS = 600.0

_log = logging.getLogger("millpond.cache")


class TieredCache:
    """The cache itself: serves ranges from the tiers, and has the fetcher bring what they lack.

    All of a process's readers that agree on the folder and the sizes share one.
    """

    _shared: ClassVar["weakref.WeakValueDictionary[object, TieredCache]"] = (
        weakref.WeakValueDictionary()
    )
    _recent: ClassVar["deque[TieredCache]"] = deque(
        maxlen=4
    )  # so that memory outlives one-off readers
    _sharing = ForkSafeLock()

    @classmethod
    def shared(cls, config: CacheConfig) -> "TieredCache":
        """The cache of all this process's readers that agree on its place and size."""
        key = (config.cache_dir, config.memory_bytes, config.disk_bytes, config.concurrency)
        with cls._sharing:
            cache = cls._shared.get(key) or cls._shared.setdefault(key, cls(config))
            if cache not in cls._recent:
                cls._recent.append(cache)
        return cache

    def __init__(self, config: CacheConfig) -> None:
        self.stats = CacheStats()
        self.tiers = Tiers(config, self.stats)
        self.records = Records(self.tiers.disk)
        self.disk_bytes = disk_cap(config)
        self.capacity_bytes = max(config.memory_bytes, self.disk_bytes)
        self._memory_bytes, self._concurrency = config.memory_bytes, config.concurrency
        self._fetcher = Fetcher(self.tiers, config, room_bytes=self.prefetch_bytes)
        self._regions: weakref.WeakValueDictionary[object, Region] = weakref.WeakValueDictionary()
        self._mapped_bytes = 0  # a lost update only misjudges how far to fetch ahead
        self._next_copy_warning = 0.0
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        vars(self.stats).update(vars(CacheStats()))

    @property
    def prefetch_bytes(self) -> int:
        """How far fetching may run ahead of its reader without displacing itself."""
        return prefetch_room(self._memory_bytes if self.tiers.is_bypassing else self.capacity_bytes)

    @property
    def unmapped_bytes(self) -> float:
        """How much more the disk can hold, beside the blocks that this process's views pin."""
        return self.disk_bytes * _USABLE_SHARE - self._mapped_bytes if self.tiers.disk else math.inf

    def snapshot_stats(self) -> CacheStats:
        disk = self.tiers.disk
        return dataclasses.replace(self.stats, disk_bytes=disk.space.used_bytes() if disk else 0)

    def read_block(self, source: BlockSource, index: int, start: int, stop: int) -> bytes:
        """Part of one block."""
        part = self.tiers.read(source, index, start, stop)
        if part is None:
            part = self._fetch(source, index)[start:stop]
        served = len(part)
        self.stats.bytes_served += served
        return part

    def read(self, source: BlockSource, start: int, stop: int) -> bytes:
        """A range that is not empty and lies within the object."""
        index, offset = divmod(start, source.block_size)
        if offset + stop - start <= source.block_size:
            return self.read_block(source, index, offset, offset + stop - start)
        return filled_bytes(stop - start, partial(self.read_into, source, start))

    def read_into(self, source: BlockSource, start: int, out: memoryview) -> None:
        stop, filled = start + len(out), 0
        indexes, staging = source.blocks_of(start, stop), self.staging(source)
        for index, block in self._arrivals(source, indexes):
            first, last = source.part_of(index, start, stop)
            block, started = block or staging.take(index, indexes.stop), monotonic()
            with out[filled : filled + last - first] as part:
                self._copy(source, index, block, first, part)
            staging.note_block(monotonic() - started)
            filled += last - first
        self.stats.bytes_served += filled

    def staging(self, source: BlockSource) -> Staging:
        return Staging(self.tiers, source, memory_bytes=self._memory_bytes)

    def map(self, source: BlockSource, start: int, stop: int, *, writable: bool) -> memoryview:
        """The range as block files side by side in memory; what cannot be mapped is copied."""
        if stop - start < MIN_MAPPED_BYTES:
            data = self.read(source, start, stop)
            return memoryview(bytearray(data) if writable else data)
        base, key = start - start % _PIECE_EDGE, (source.key, start, stop)
        region = None if writable else self._regions.get(key)
        if region is None:
            region = self._assemble(source, base, stop)
            if writable:
                region.allow_writes()
            else:
                self._regions[key] = region
        self.stats.bytes_served += stop - start
        view = region.view()[start - base : stop - base]
        return view if writable else view.toreadonly()

    def prefetch(
        self,
        source: BlockSource,
        start: int,
        stop: int,
        progress: Callable[[int], None] | None = None,
        *,
        bulk: bool = False,
    ) -> list[PendingFetch]:
        """`bulk` says that the range is far ahead of its reader, so fewer requests will do."""

        def report(index: int, _: object = None) -> None:
            if progress:
                first, last = source.part_of(index, start, stop)
                progress(last - first)

        missing = []
        for index in source.blocks_of(start, stop):
            if self.capacity_bytes >= source.block_size and not self.renew(source, index):
                missing.append(index)
            else:
                report(index)
        if not missing:
            return []
        fetches = self._fetcher.request(source, missing, urgent=False, wants_bytes=False, bulk=bulk)
        for index, (fetch, _) in fetches.items() if progress else ():
            fetch.add_done_callback(partial(report, index))
        return [fetch for fetch, _ in fetches.values()]

    def wait_for(self, source: BlockSource, index: int) -> None:
        """Have the block fetched if it is missing, ahead of any prefetch."""
        wait_out = source.patience()
        while not self.tiers.has(source, index):
            fetches = self._fetcher.request(source, [index], urgent=True, wants_bytes=False)
            fetch, is_ours = fetches[index]
            if not ((error := self._await(source, fetch)) and is_ours):
                return
            wait_out(error)

    def has_or_awaits(self, source: BlockSource, index: int) -> bool:
        return self._fetcher.is_bringing(source, index) or self.tiers.has(source, index)

    def cancel_prefetch(self, source: BlockSource) -> None:
        self._fetcher.cancel(source)

    def recall(self, key: str) -> bytes | None:
        """Derived data that `remember` stored, if it is still cached."""
        name, disk = Topic("derived", key).name, self.tiers.disk
        if disk and (value := disk.read(name)) is not None:
            disk.space.touch(name)
            return value
        return self.tiers.memory.get(name)

    def remember(self, key: str, value: bytes) -> None:
        name, disk = Topic("derived", key).name, self.tiers.disk
        if not (disk and disk.write(name, value, "derived")):
            self.tiers.memory.put(name, value)

    def renew(self, source: BlockSource, index: int) -> bool:
        """Whether the block is cached. If so, fetching its neighbours must not evict it."""
        self.tiers.touch(source, index)  # even if it is only on its way, from another process
        return self.tiers.has(source, index)

    def _await(self, source: BlockSource, fetch: PendingFetch) -> BaseException | None:
        if fetch.done():
            return fetch.exception()
        # Unlike `isEnabledFor`, this takes no lock that Ctrl-C could leave held.
        started, is_logged = monotonic(), _log.getEffectiveLevel() <= logging.DEBUG
        with Waiting(self.stats):
            while not first_done([fetch], _STALL_SECONDS if is_logged else None):
                _log.debug("stall: block %d of %s has not come yet", fetch.index, source)
        if is_logged:
            waited = monotonic() - started
            _log.debug("a reader waited %.3f s for block %d of %s", waited, fetch.index, source)
        return fetch.exception()

    def _fetch(self, source: BlockSource, index: int) -> bytes:
        others_failed, wait_out = False, source.patience()
        while True:
            fetches = self._fetcher.request(source, [index], urgent=True, wants_bytes=True)
            fetch, is_ours = fetches[index]
            if (error := self._await(source, fetch)) and not is_ours and not others_failed:
                others_failed = True  # their error need not be ours, so try once more
            elif error:
                wait_out(error)
            elif (block := fetch.result()) is not None:
                return block

    def _arrivals(self, source: BlockSource, indexes: range) -> Iterator[tuple[int, bytes | None]]:
        """Each block once it is here, with its bytes if it came through memory.

        A bounded window of the blocks after it is on its way meanwhile.
        """
        window = blocks_in_flight(source.block_size, self._concurrency)
        spare_bytes = int(min(self.prefetch_bytes, self.unmapped_bytes))
        via_disk = self.tiers.disk and streams_to_disk(
            len(indexes), window=window, block_size=source.block_size, room=spare_bytes
        )
        if via_disk:
            window = blocks_ahead_on_disk(window, block_size=source.block_size, room=spare_bytes)
        fetches: dict[int, tuple[PendingFetch, bool]] = {}
        done = looked_at = 0
        wait_out = source.patience()
        while done < len(indexes):
            if (room := window - (looked_at - done)) > window // 8:
                batch = indexes[looked_at : looked_at + room]
                looked_at += len(batch)
                if missing := [ahead for ahead in batch if not self.renew(source, ahead)]:
                    fetches |= self._fetcher.request(
                        source, missing, urgent=True, wants_bytes=not via_disk
                    )
            fetch, is_ours = fetches.pop(indexes[done], (None, False))
            if (error := fetch and self._await(source, fetch)) and is_ours:
                wait_out(error)
                looked_at = done  # the rest of the window has failed too
                continue
            yield indexes[done], fetch.result() if fetch and not error else None
            done, wait_out = done + 1, source.patience()

    def _copy(
        self, source: BlockSource, index: int, block: bytes | None, start: int, out: memoryview
    ) -> None:
        if block is None and self.tiers.read_into(source, index, start, out):
            return
        out[:] = memoryview(block or self._fetch(source, index))[start : start + len(out)]

    def _assemble(self, source: BlockSource, base: int, stop: int) -> Region:
        assert source.size is not None
        stop = min(stop + -stop % _PIECE_EDGE, source.size)  # only whole pieces can be verified
        indexes, region = source.blocks_of(base, stop), Region(stop - base, offset=base)
        mappable = source.block_size % mmap.PAGESIZE == 0 and Region.can_map(len(indexes))
        if self.tiers.disk and not Region.can_map(len(indexes)):
            why = "this process maps too many blocks; raise block_size or vm.max_map_count"
            self._warn_of_copies(source, why)
        for index, block in self._arrivals(source, indexes):
            first, last = source.part_of(index, base, stop)
            at = index * source.block_size + first - base
            place = partial(self._place, source, index, first, last, region, at)
            if mappable and self.tiers.disk:
                if place(is_hit=block is None):  # else it came with its own fetch
                    continue
                if block is None and not self.tiers.has(source, index):  # damaged or evicted
                    block = self._fetch(source, index)
                    if place(is_hit=False):
                        continue
                if not self.tiers.has_on_disk(source, index):
                    why = "the disk cache has no room for them; raise disk_bytes, or free its disk"
                    self._warn_of_copies(source, why)
            with region.view()[at : at + last - first] as out:
                self._copy(source, index, block, first, out)
        self._count_mapped(region.file_bytes)
        weakref.finalize(region, self._count_mapped, -region.file_bytes).atexit = False
        return region

    def _count_mapped(self, count: int) -> None:
        self._mapped_bytes += count

    def _warn_of_copies(self, source: BlockSource, why: str) -> None:
        if monotonic() >= self._next_copy_warning:
            self._next_copy_warning = monotonic() + _COPY_WARNING_SECONDS
            _log.warning(
                "parts of %s are copied into this process's own memory, and not shared: %s",
                source,
                why,
            )

    def _place(
        self,
        source: BlockSource,
        index: int,
        first: int,
        last: int,
        region: Region,
        at: int,
        *,
        is_hit: bool,
    ) -> bool:
        """Map and verify part of a block's file. If that fails, leave plain memory there."""
        disk, name = self.tiers.disk, source.block_name(index)
        assert disk
        with suppress(OSError), self.tiers.pinned(source, index) as file:
            if not file:
                return False
            descriptor, trailer, _ = file
            if trailer.widen(first, last) != (first, last):
                return False
            region.place_file(at, descriptor, trailer.offset + first, last - first)
            if not disk.is_as_written(name, descriptor):
                with region.view()[at : at + last - first] as mapped:
                    trailer.check(mapped, first, last)
            if is_hit:
                self.tiers.note_hit(source, index)
            return True
        region.place_memory(at, last - first)
        return False


class _Filler(io.RawIOBase):
    def __init__(self, fill: Callable[[memoryview], object]) -> None:
        self._fill = fill

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        prefer_huge_pages(buffer)
        self._fill(buffer)
        return len(buffer)


def filled_bytes(count: int, fill: Callable[[memoryview], object]) -> bytes:
    """A `bytes` written in place, with no zeroing first and no copy afterwards."""
    return io.BufferedReader(_Filler(fill), 1).read(count)
