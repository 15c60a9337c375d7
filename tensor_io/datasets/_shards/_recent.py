"""What random access has loaded lately."""

import os
import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from cachetools import LRUCache


class Recent:
    """A weighted LRU that is safe across threads, and starts empty in another process."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._empty()

    def _empty(self) -> None:
        self._lock = threading.Lock()  # guards _entries
        self._entries: LRUCache = LRUCache(self.capacity, getsizeof=itemgetter(1))
        self._pid = os.getpid()

    def _guard(self) -> threading.Lock:
        if self._pid != os.getpid():  # a fork may have caught the lock held
            self._empty()
        return self._lock

    def __reduce__(self) -> tuple:
        return Recent, (self.capacity,)

    def get(self, key: Hashable) -> Any:
        with self._guard():
            return self._entries.get(key, (None,))[0]

    def pop(self, key: Hashable) -> Any:
        with self._guard():
            return self._entries.pop(key, (None,))[0]

    def put(self, key: Hashable, value: object, *, weight: int) -> None:
        with self._guard():
            self._entries[key] = value, min(weight, self.capacity)
