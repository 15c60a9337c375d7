"""The memory tier: a byte-weighted LRU of verified blocks."""

import threading

from cachetools import LRUCache

from .._base import start_afresh_after_forks


class MemoryTier:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._empty()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        if self._lock.locked():  # a thread of the parent was half-way through a change
            self._empty()

    def _empty(self) -> None:
        self._lock = threading.Lock()  # even a read changes an LRUCache
        self._blocks = LRUCache[str, bytes](self._limit, getsizeof=len)

    @property
    def size(self) -> int:
        return int(self._blocks.currsize)

    def has(self, name: str) -> bool:
        return name in self._blocks

    def get(self, name: str) -> bytes | None:
        if name not in self._blocks:
            return None
        with self._lock:
            return self._blocks.get(name)

    def put(self, name: str, block: bytes) -> int:
        """Returns how many blocks it displaced."""
        if not 0 < len(block) <= self._limit:
            return 0
        with self._lock:
            expected = len(self._blocks) + (name not in self._blocks)
            self._blocks[name] = block
            return expected - len(self._blocks)

    def discard(self, name: str) -> None:
        with self._lock:
            self._blocks.pop(name, None)
