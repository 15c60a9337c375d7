"""All the tiers as one store of blocks, with the counts of its hits and misses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from .._counting import CacheStats
from .._disk import (
    DiskTier,
    Hold,
    Room,
    Tree,
    TreePlan,
    disk_charge,
    file_size,
    provide_tree,
    room_beside,
)
from .._settings import CacheConfig
from ._memory import MemoryTier
from ._source import BlockSource
from ._tier import BlockFile, BlockFiles, Tier
from ._whole_tier import WholeFiles

_MAX_UNREAD = 2**16


class Tiers:
    """Disk hits are not copied into the memory tier: the kernel's page cache already has them."""

    def __init__(self, config: CacheConfig, stats: CacheStats) -> None:
        self.stats = stats
        self.disk: DiskTier | None = None
        self._on_disk: list[Tier] = []  # in the order in which they are asked
        if config.disk_bytes:
            self.disk = DiskTier(config.cache_dir, config.disk_bytes, stats)
            self._on_disk = [BlockFiles(self.disk), WholeFiles(self.disk)]
        on_eviction = None if self.disk else partial(_count_evictions, stats)
        self.memory = MemoryTier(config.memory_bytes, on_eviction=on_eviction)
        self._all = [self.memory, *self._on_disk]
        self._unread: set[str] = set()  # prefetched, so that their first read is no hit
        self.is_bypassing = False  # whether the disk turned the latest block away

    def has(self, source: BlockSource, index: int) -> bool:
        return self.memory.has(source, index) or self.has_on_disk(source, index)

    def has_on_disk(self, source: BlockSource, index: int) -> bool:
        for tier in self._on_disk:  # noqa: SIM110 - a generator doubles the cost
            if tier.has(source, index):
                return True
        return False

    def read(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        """Part of a block, or None on a miss."""
        for tier in self._all:
            if (part := tier.read(source, index, start, stop)) is not None:
                self.note_hit(source, index, in_memory=tier is self.memory)
                return part
        return None

    def peek(self, source: BlockSource, index: int) -> bytes | None:
        """A whole block, which is not yet counted as a hit."""
        blocks = (tier.read(source, index, 0, source.block_length(index)) for tier in self._all)
        return next((block for block in blocks if block is not None), None)

    def read_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool:
        for tier in self._all:
            if tier.read_into(source, index, start, out):
                self.note_hit(source, index, in_memory=tier is self.memory)
                return True
        return False

    @contextmanager
    def pinned(self, source: BlockSource, index: int) -> Iterator[BlockFile | None]:
        """As `Tier.pinned`. Using the file is not yet counted as a hit."""
        for tier in self._on_disk:
            with tier.pinned(source, index) as file:
                if file:
                    yield file
            if file:
                return
        yield None

    def offer(self, source: BlockSource, index: int, block: bytes) -> None:
        """Store a block that arrived unasked, as part of a whole object."""
        self.note_unread(source.block_name(index))
        on_disk = self.write_to_disk(source, index, block)
        self.note_fetched(on_disk=on_disk)
        if not on_disk:
            self.memory.write(source, index, block)

    def accept(self, source: BlockSource, index: int, block: bytes) -> None:
        """Store a block that another process fetched. Others may be storing it here too."""
        if self.disk and not (self.has(source, index) or self.write_to_disk(source, index, block)):
            self.disk.folder.await_claim(source.block_name(index))
        if not self.has(source, index):
            self.memory.write(source, index, block)

    def discard(self, source: BlockSource, indexes: Iterable[int]) -> None:
        indexes = list(indexes)
        for tier in self._all:
            tier.discard(source, indexes)

    def holds(self) -> Iterable[Hold]:
        """The pins and leases in force."""
        return self.disk.folder.holds if self.disk else ()

    def provide_tree(self, plan: TreePlan) -> Tree | None:
        """None without a cache folder that can be used."""
        return provide_tree(self.disk, plan) if self.disk else None

    def room_for(self, sources: Iterable[BlockSource]) -> tuple[int, Room]:
        """The disk that all their blocks would take, and the room that there is for them."""
        assert self.disk
        charges = {
            source.block_name(index): disk_charge(
                file_size(source.block_length(index), source.label)
            )
            for source in sources
            if not (source.whole_file and self.disk.has(source.whole_file))
            for index in source.blocks_of(0, source.size or 0)
        }
        needed = sum(charges.values())
        return needed, room_beside(self.disk, charges, wanted=needed)

    def touch(self, source: BlockSource, index: int) -> None:
        if self.disk:
            self.disk.space.touch(source.block_name(index), source.is_passing(index))

    def note_hit(self, source: BlockSource, index: int, *, in_memory: bool = False) -> None:
        if (name := source.block_name(index)) in self._unread:
            self._unread.discard(name)
        else:
            self.stats.hits += 1
            self.stats.memory_hits += in_memory
        if self.disk:
            self.disk.space.touch(name, index >= source.resident_blocks)

    def note_unread(self, name: str) -> None:
        """Call it before the block is stored, since a reader may find it at once."""
        if len(self._unread) >= _MAX_UNREAD:
            self._unread.clear()
        self._unread.add(name)

    def note_fetched(self, *, on_disk: bool) -> None:
        self.stats.misses += 1
        self.is_bypassing = bool(self.disk and not on_disk)
        self.stats.bypasses += self.is_bypassing

    def publish_counts(self) -> None:
        if self.disk:
            self.disk.space.tally.publish()

    def write_to_disk(self, source: BlockSource, index: int, block: bytes | memoryview) -> bool:
        return any(tier.write(source, index, block) for tier in self._on_disk)

    def move(self, old: BlockSource, new: BlockSource, index: int) -> None:
        """Make a block on disk that of another source, which has the same bytes."""
        if self.disk:
            self.disk.rename(old.block_name(index), new.block_name(index), new.label)


def _count_evictions(stats: CacheStats, count: int) -> None:
    stats.evictions += count
