"""The memory tier: a byte-weighted LRU of verified blocks."""

from collections.abc import Callable, Iterable

from .._base import Lru
from .._disk import is_awaited
from ._source import BlockSource
from ._tier import Tier


class MemoryTier(Tier):
    def __init__(self, limit: int, *, on_eviction: Callable[[int], None] | None = None) -> None:
        self._blocks, self._on_eviction = Lru[str, bytes](limit), on_eviction

    @property
    def size(self) -> int:
        return self._blocks.weight

    def has(self, source: BlockSource, index: int) -> bool:
        return source.block_name(index) in self._blocks

    def read(self, source: BlockSource, index: int, start: int, stop: int) -> bytes | None:
        block = self._blocks.get(source.block_name(index))
        return block and block[start:stop]

    def read_into(self, source: BlockSource, index: int, start: int, out: memoryview) -> bool:
        if block := self._blocks.get(source.block_name(index)):
            out[:] = memoryview(block)[start : start + len(out)]
        return bool(block)

    def write(self, source: BlockSource, index: int, block: bytes | memoryview) -> bool:
        return not source.retired and self.put(source.block_name(index), bytes(block))

    def discard(self, source: BlockSource, indexes: Iterable[int]) -> None:
        for index in indexes:
            self._blocks.discard(source.block_name(index))

    def get(self, name: str) -> bytes | None:
        return self._blocks.get(name)

    def put(self, name: str, value: bytes) -> bool:
        if not 0 < len(value) <= self._blocks.limit:
            return False
        displaced = self._blocks.put(name, value, len(value), spare=is_awaited)
        if displaced and self._on_eviction:
            self._on_eviction(displaced)
        return True
