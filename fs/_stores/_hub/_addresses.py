"""The signed addresses to which the Hub redirects. Each redirect counts against a rate limit."""

from collections.abc import Callable

from cachetools import LRUCache, TTLCache

from ....cache._base import ForkSafeLock, start_afresh_after_forks

_REUSE_SECONDS = 600  # they are signed for an hour

File = tuple[str, str | None]  # its address on the Hub, and its version


class Addresses:
    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._known: TTLCache[File, str] = TTLCache(1024, _REUSE_SECONDS)
        self._finding: LRUCache[File, ForkSafeLock] = LRUCache(1024)
        self._tags: LRUCache[File, str] = LRUCache(1024)

    def get(self, file: File) -> str | None:
        with self._lock:
            return self._known.get(file)

    def find(self, file: File, ask: Callable[[], str]) -> str:
        """Of many threads that start on one file, one asks."""
        with self._lock:
            finding = self._finding.get(file) or self._finding.setdefault(file, ForkSafeLock())
        with finding:
            if not (address := self.get(file)):
                address = ask()
                with self._lock:
                    self._known[file] = address
            return address

    def forget(self, file: File, url: str) -> None:
        with self._lock:
            if self._known.get(file) == url:
                self._known.pop(file, None)

    def tag_of(self, file: File) -> str | None:
        """The ETag that came with bytes which were then confirmed to be of that version."""
        with self._lock:
            return self._tags.get(file)

    def vouch(self, file: File, tag: str) -> None:
        with self._lock:
            self._tags[file] = tag
