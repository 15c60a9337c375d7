"""Byte ranges of a source, served from its blocks: copied, mapped or fetched ahead."""

import dataclasses
import io
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from ._config import CacheConfig
from ._counters import CacheStats, Waiting
from ._entry_file import PIECE_BYTES
from ._fetcher import Fetcher, Flight
from ._forks import ForkSafeLock, start_afresh_after_forks
from ._pacing import blocks_in_flight, prefetch_room, streams_to_disk
from ._pages import Region
from ._records import Records, Topic
from ._source import Source
from ._tiers import Tiers

MIN_MAPPED_BYTES = 2**16
_PIECE_EDGE = max(PIECE_BYTES, mmap.PAGESIZE)


class Blocks:
    _shared: ClassVar["weakref.WeakValueDictionary[object, Blocks]"] = weakref.WeakValueDictionary()
    _recent: ClassVar["deque[Blocks]"] = deque(maxlen=4)  # so that memory outlives one-off readers
    _sharing = ForkSafeLock()

    @classmethod
    def shared(cls, config: CacheConfig) -> "Blocks":
        """The cache of all this process's readers that agree on its place and size."""
        key = (config.cache_dir, config.memory_bytes, config.disk_bytes, config.concurrency)
        with cls._sharing:
            blocks = cls._shared.get(key) or cls._shared.setdefault(key, cls(config))
            if blocks not in cls._recent:
                cls._recent.append(blocks)
        return blocks

    def __init__(self, config: CacheConfig) -> None:
        self.stats = CacheStats()
        self.tiers = Tiers(config, self.stats)
        self.records = Records(self.tiers.disk)
        self.capacity_bytes = max(config.memory_bytes, config.disk_bytes)
        self._memory_bytes, self._concurrency = config.memory_bytes, config.concurrency
        self._fetcher = Fetcher(
            self.tiers, concurrency=config.concurrency, room_bytes=self.prefetch_bytes
        )
        self._regions: weakref.WeakValueDictionary[object, Region] = weakref.WeakValueDictionary()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        vars(self.stats).update(vars(CacheStats()))

    @property
    def prefetch_bytes(self) -> int:
        """How far fetching may run ahead of its reader without displacing itself."""
        return prefetch_room(self._memory_bytes if self.tiers.is_bypassing else self.capacity_bytes)

    def snapshot_stats(self) -> CacheStats:
        disk = self.tiers.disk
        return dataclasses.replace(self.stats, disk_bytes=disk.space.used_bytes() if disk else 0)

    def read_block(self, source: Source, index: int, start: int, stop: int) -> bytes:
        """Part of one block."""
        part = self.tiers.get(source, index, start, stop)
        if part is None:
            part = self._fetch(source, index)[start:stop]
        served = len(part)
        self.stats.bytes_served += served
        return part

    def read(self, source: Source, start: int, stop: int) -> bytes:
        """A range that is not empty and lies within the object."""
        index, offset = divmod(start, source.block_size)
        if offset + stop - start <= source.block_size:
            return self.read_block(source, index, offset, offset + stop - start)
        return filled_bytes(stop - start, partial(self.read_into, source, start))

    def read_into(self, source: Source, start: int, out: memoryview) -> None:
        stop, filled = start + len(out), 0
        for index, block in self._arrivals(source, source.blocks_of(start, stop)):
            first, last = source.part_of(index, start, stop)
            with out[filled : filled + last - first] as part:
                self._copy(source, index, block, first, part)
            filled += last - first
        self.stats.bytes_served += filled

    def map(self, source: Source, start: int, stop: int, *, writable: bool) -> memoryview:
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
        source: Source,
        start: int,
        stop: int,
        progress: Callable[[int], None] | None = None,
        *,
        bulk: bool = False,
    ) -> list[Flight]:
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
        flights = self._fetcher.request(source, missing, urgent=False, wants_bytes=False, bulk=bulk)
        for index, (flight, _) in flights.items() if progress else ():
            flight.add_done_callback(partial(report, index))
        return [flight for flight, _ in flights.values()]

    def wait_for(self, source: Source, index: int) -> None:
        """Have the block fetched if it is missing, ahead of any prefetch."""
        if not self.tiers.has(source, index):
            flights = self._fetcher.request(source, [index], urgent=True, wants_bytes=False)
            flight, is_ours = flights[index]
            if (error := self._await(flight)) and is_ours:
                raise error

    def cancel_prefetch(self, source: Source) -> None:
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

    def renew(self, source: Source, index: int) -> bool:
        """Whether the block is cached. If so, fetching its neighbours must not evict it."""
        if disk := self.tiers.disk:  # even if it is only on its way, from another process
            disk.space.touch(source.block_name(index), index >= source.resident_blocks)
        return self.tiers.has(source, index)

    def _await(self, flight: Flight) -> BaseException | None:
        with Waiting(self.stats):
            return flight.exception()

    def _fetch(self, source: Source, index: int) -> bytes:
        others_failed = False
        while True:
            flights = self._fetcher.request(source, [index], urgent=True, wants_bytes=True)
            flight, is_ours = flights[index]
            if self._await(flight) and not is_ours and not others_failed:
                others_failed = True  # their error need not be ours, so try once more
            elif (block := flight.result()) is not None:
                return block

    def _arrivals(self, source: Source, indexes: range) -> Iterator[tuple[int, bytes | None]]:
        """Each block once it is here, with its bytes if it came through memory.

        A bounded window of the blocks after it is on its way meanwhile.
        """
        window = blocks_in_flight(source.block_size, self._concurrency)
        via_disk = self.tiers.disk and streams_to_disk(
            len(indexes), window=window, block_size=source.block_size, room=self.prefetch_bytes
        )
        flights: dict[int, tuple[Flight, bool]] = {}
        upcoming, looked_at = iter(indexes), 0
        for done, index in enumerate(indexes):
            if (room := window - (looked_at - done)) > window // 8:
                batch = list(islice(upcoming, room))
                looked_at += len(batch)
                if missing := [ahead for ahead in batch if not self.renew(source, ahead)]:
                    flights |= self._fetcher.request(
                        source, missing, urgent=True, wants_bytes=not via_disk
                    )
            flight, is_ours = flights.pop(index, (None, False))
            usable = flight and (not self._await(flight) or is_ours)
            yield index, flight.result() if flight and usable else None

    def _copy(
        self, source: Source, index: int, block: bytes | None, start: int, out: memoryview
    ) -> None:
        if block is None and self.tiers.get_into(source, index, start, out):
            return
        out[:] = memoryview(block or self._fetch(source, index))[start : start + len(out)]

    def _assemble(self, source: Source, base: int, stop: int) -> Region:
        assert source.size is not None
        stop = min(stop + -stop % _PIECE_EDGE, source.size)  # only whole pieces can be verified
        indexes, region = source.blocks_of(base, stop), Region(stop - base, offset=base)
        mappable = source.block_size % mmap.PAGESIZE == 0 and Region.can_map(len(indexes))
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
            with region.view()[at : at + last - first] as out:
                self._copy(source, index, block, first, out)
        return region

    def _place(
        self,
        source: Source,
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
        with suppress(OSError), disk.pinned(name) as entry:
            if not entry:
                return False
            descriptor, trailer = entry
            if trailer.widen(first, last) != (first, last):
                return False
            region.place_file(at, descriptor, first, last - first)
            if not disk.is_as_written(name, descriptor):
                with region.view()[at : at + last - first] as mapped:
                    trailer.check(mapped, first, last)
            if is_hit:
                self.tiers.note_hit(name, passing=index >= source.resident_blocks)
            return True
        region.place_memory(at, last - first)
        return False


class _Filler(io.RawIOBase):
    def __init__(self, fill: Callable[[memoryview], object]) -> None:
        self._fill = fill

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        self._fill(buffer)
        return len(buffer)


def filled_bytes(count: int, fill: Callable[[memoryview], object]) -> bytes:
    """A `bytes` written in place, with no zeroing first and no copy afterwards."""
    return io.BufferedReader(_Filler(fill), 1).read(count)
