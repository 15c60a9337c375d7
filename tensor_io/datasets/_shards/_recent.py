"""What random access has loaded lately."""

from collections.abc import Hashable
from typing import Any

from ....cache._base import Lru, start_afresh_after_forks


class Recent:
    """A weighted LRU that is safe across threads, and starts empty in another process."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._entries: Lru[Hashable, Any] = Lru(self.capacity)

    def __reduce__(self) -> tuple:
        return Recent, (self.capacity,)

    def get(self, key: Hashable) -> Any:
        return self._entries.get(key)

    def pop(self, key: Hashable) -> Any:
        """Of threads that pop one key at once, only one gets its value."""
        box = self._entries.get(key)
        self._entries.discard(key)
        try:
            return box.pop() if box else None
        except IndexError:
            return None

    def put(self, key: Hashable, value: object, *, weight: int) -> None:
        self._entries.put(key, value, min(weight, self.capacity))

    def leave(self, key: Hashable, value: object, *, weight: int) -> None:
        """Put a value that can be used only once, for `pop`."""
        self.put(key, [value], weight=weight)
