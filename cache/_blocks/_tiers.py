"""Memory and disk as one store of blocks."""

from .._counting import CacheStats
from .._disk import DiskTier
from .._settings import CacheConfig
from ._memory import MemoryTier
from ._source import BlockSource

_MAX_UNREAD = 2**16


class Tiers:
    """Disk hits are not copied into the memory tier: the kernel's page cache already has them."""

    def __init__(self, config: CacheConfig, stats: CacheStats) -> None:
        self.stats = stats
        self.memory = MemoryTier(config.memory_bytes)
        self.disk: DiskTier | None = None
        if config.disk_bytes:
            self.disk = DiskTier(config.cache_dir, config.disk_bytes, stats)
        self._unread: set[str] = set()  # prefetched, so that their first read is no hit
        self.is_bypassing = False  # whether the disk turned the latest block away

    def has(self, source: BlockSource, index: int) -> bool:
        name = source.block_name(index)
        return self.memory.has(name) or bool(self.disk and self.disk.has(name))

    def get(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        """Part of a block, or None on a miss."""
        name = source.block_name(index)
        if (block := self.memory.get(name)) is not None:
            part = block[start:stop]
        elif not self.disk or (part := self.disk.read(name, start, stop)) is None:
            return None
        self.note_hit(name, passing=index >= source.resident_blocks, in_memory=block is not None)
        return part

    def get_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool:
        name = source.block_name(index)
        if (block := self.memory.get(name)) is not None:
            out[:] = memoryview(block)[start : start + len(out)]
        elif not (self.disk and self.disk.read_into(name, start, out)):
            return False
        self.note_hit(name, passing=index >= source.resident_blocks, in_memory=block is not None)
        return True

    def note_hit(self, name: str, *, passing: bool, in_memory: bool = False) -> None:
        if name in self._unread:
            self._unread.discard(name)
        else:
            self.stats.hits += 1
            self.stats.memory_hits += in_memory
        if self.disk:
            self.disk.space.touch(name, passing)

    def note_fetched(self, name: str, *, unread: bool, on_disk: bool) -> None:
        self.stats.misses += 1
        self.is_bypassing = bool(self.disk and not on_disk)
        self.stats.bypasses += self.is_bypassing
        if unread:
            if len(self._unread) >= _MAX_UNREAD:
                self._unread.clear()
            self._unread.add(name)

    def publish_counts(self) -> None:
        if self.disk:
            self.disk.space.tally.publish()

    def keep_in_memory(self, source: BlockSource, index: int, block: bytes) -> None:
        if not source.retired:
            displaced = self.memory.put(source.block_name(index), block)
            self.stats.evictions += 0 if self.disk else displaced

    def offer(self, source: BlockSource, index: int, block: bytes) -> None:
        """Store a block that arrived unasked, as part of a whole object."""
        name, passing = source.block_name(index), index >= source.resident_blocks
        on_disk = bool(self.disk) and (
            self.disk.has(name) or self.disk.write(name, block, source.label, passing=passing)
        )
        self.note_fetched(name, unread=True, on_disk=on_disk)
        if not on_disk:
            self.keep_in_memory(source, index, block)
