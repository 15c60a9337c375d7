"""A weighted LRU without a lock, so that no fork, Ctrl-C or signal handler can find it held."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Lru(Generic[Key, Value]):
    """Keys are strings, numbers or tuples of them.

    Python switches threads and runs handlers only at calls and loops. The statements that change
    an entry and `weight` together have neither between them.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.weight = limit, 0
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def items(self) -> list[tuple[Key, Value]]:
        return [(key, value) for key, (value, _) in dict.copy(self._entries).items()]

    def get(self, key: Key) -> Value | None:
        if key not in self._entries:
            return None
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:  # another thread has just displaced it
            return None

    def put(
        self, key: Key, value: Value, weight: int = 1, *, spare: Callable[[Key], bool] | None = None
    ) -> int:
        """Returns how many entries it displaced. Those to `spare` go only after all others."""
        self.discard(key)
        if weight > self.limit:
            return 0
        displaced, chances = 0, len(self._entries) if spare else 0
        while self.weight + weight > self.limit and self._entries:
            try:
                oldest = next(iter(self._entries))
            except (RuntimeError, StopIteration):  # another thread changed the order just then
                continue
            if spare and chances and spare(oldest):
                chances -= 1
                self.get(oldest)
            else:
                displaced += self.discard(oldest)
        if key not in self._entries:  # else another thread has just put it
            self._entries[key] = value, weight
            self.weight += weight
        return displaced

    def discard(self, key: Key) -> bool:
        if key not in self._entries:
            return False
        entry = self._entries[key]  # held, so that no finalizer runs half-way
        del self._entries[key]
        self.weight -= entry[1]
        return True

    def clear(self) -> None:
        for key, _ in self.items():
            self.discard(key)
