"""The counts of all processes that have used a cache folder, the ended ones included.

`v1/counts` has 8 slots of 512 bytes. A process adds what it has counted since last time to any slot
whose lock is free, so a frozen process holds up nobody. A slot is 63 little-endian doubles, in the
order of `COUNTED` and then the latency buckets from number 32 on, and a u64 xxh3 of them.
A slot that fails its checksum counts as zeros.

The file is not mapped, since cutting it short would then crash every process that counts.
"""

import os
import struct
import time
from contextlib import suppress

from xxhash import xxh3_64_digest

from .._base import ForkSafeLock, shielded, start_afresh_after_forks
from .._counting import CacheStats
from ._folder import Folder

# Part of the format: add names only at the end.
COUNTED = (
    *("hits", "memory_hits", "misses", "requests", "bytes_fetched", "bytes_served", "evictions"),
    *("retries", "repairs", "revalidations", "stale_serves", "bypasses", "wait_seconds"),
    *("_latency_seconds", "shared_hits"),
)
_SLOTS, _SLOT_BYTES, _NUMBERS, _FIRST_BUCKET = 8, 512, 63, 32
_LAYOUT = struct.Struct(f"<{_NUMBERS}d")
_ZEROS = (0.0,) * _NUMBERS


def _as_numbers(stats: CacheStats) -> tuple[float, ...]:
    numbers = list(_ZEROS)
    numbers[: len(COUNTED)] = [getattr(stats, name) for name in COUNTED]
    numbers[_FIRST_BUCKET : _FIRST_BUCKET + len(stats._latency_counts)] = stats._latency_counts
    return tuple(numbers)


def _read_slot(descriptor: int, slot: int) -> tuple[float, ...] | None:
    """None if it is damaged, or half written."""
    data = os.pread(descriptor, _SLOT_BYTES, slot * _SLOT_BYTES)
    if not any(data):
        return _ZEROS
    is_intact = xxh3_64_digest(data[: _LAYOUT.size]) == data[_LAYOUT.size :]
    return _LAYOUT.unpack_from(data) if is_intact else None


class Tally:
    def __init__(self, folder: Folder, stats: CacheStats) -> None:
        self._folder, self._stats, self._path = folder, stats, f"{folder.root}/counts"
        self._turn = ForkSafeLock()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._published = _ZEROS

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def publish(self) -> None:
        """Add this process's news to the folder's counts. What fails now is added next time."""
        if not self._turn.is_mine() and _as_numbers(self._stats) != self._published:
            with suppress(OSError):
                self._publish()

    @shielded
    def _publish(self) -> None:
        with self._turn:
            if (current := _as_numbers(self._stats)) == self._published:
                return
            for slot in range(_SLOTS):
                if self._folder.locks.try_acquire(lock := f"counts-{slot}"):
                    try:
                        self._add(slot, current)
                        return
                    finally:
                        self._folder.locks.release(lock)

    def _add(self, slot: int, current: tuple[float, ...]) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            columns = zip(
                _read_slot(descriptor, slot) or _ZEROS, current, self._published, strict=True
            )
            data = _LAYOUT.pack(*(total + now - before for total, now, before in columns))
            os.pwrite(descriptor, data + xxh3_64_digest(data), slot * _SLOT_BYTES)
            self._published = current
        finally:
            os.close(descriptor)

    def totals(self) -> CacheStats:
        slots = [_ZEROS]
        with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as file:
            slots += [_settled_slot(file.fileno(), slot) for slot in range(_SLOTS)]
        sums, totals = [sum(column) for column in zip(*slots, strict=True)], CacheStats()
        for name, total in zip(COUNTED, sums, strict=False):
            setattr(totals, name, total if name.endswith("_seconds") else round(total))
        buckets = sums[_FIRST_BUCKET : _FIRST_BUCKET + len(totals._latency_counts)]
        totals._latency_counts = [round(count) for count in buckets]
        return totals


def _settled_slot(descriptor: int, slot: int) -> tuple[float, ...]:
    for _ in range(5):
        if numbers := _read_slot(descriptor, slot):
            return numbers
        time.sleep(0.002)
    return _ZEROS
