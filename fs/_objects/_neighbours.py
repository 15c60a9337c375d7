"""Confirms many objects with a page of a listing, instead of a request for each."""

import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import ClassVar, NamedTuple

from ...cache._base import Task, in_flight, shielded, start_afresh_after_forks
from .._stores import Backend, Listing, ObjectInfo

CROWD = 16  # a page costs about as much as asking about this many objects
_MAX_PROOF, _KEPT_PAGES = 4096, 16


class Page(NamedTuple):
    """All that a folder held, at any depth if `is_deep`, after one path and up to another."""

    folder: str
    is_deep: bool
    after: str
    last: str | None
    entries: Listing
    asked_at: float

    def file_at(self, path: str) -> ObjectInfo | None:
        entry = self.entries.get(path)
        return entry if entry and entry.is_file and entry.version else None

    def lacks(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        is_inside = folder == self.folder or (self.is_deep and folder.startswith(f"{self.folder}/"))
        # Some stores sort keys whole, and others folder by folder.
        is_covered = all(
            key(self.after) < key(path) and (self.last is None or key(path) <= key(self.last))
            for key in (str, lambda name: name.replace("/", "\0"))
        )
        return bool(name) and is_inside and is_covered and path not in self.entries


class Neighbours:
    _shared: ClassVar["weakref.WeakKeyDictionary[Backend, Neighbours]"] = (
        weakref.WeakKeyDictionary()
    )

    @classmethod
    def of(cls, backend: Backend, concurrency: int) -> "Neighbours":
        """Shared, since each `fsspec.open` makes a filesystem of its own."""
        shared = cls._shared.get(backend)
        return shared or cls._shared.setdefault(backend, cls(backend, concurrency))

    def __init__(self, backend: Backend, concurrency: int) -> None:
        self._concurrency = concurrency
        self._backend: Backend = weakref.proxy(backend)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._pages: deque[Page] = deque(maxlen=_KEPT_PAGES)
        self._missed: dict[str, None] = {}  # since the latest page
        self._served, self._proof = CROWD, CROWD
        self._listing: dict[str, Task[None]] = {}

    def pages_for(self, paths: Iterable[str]) -> Iterator[tuple[Page, list[str]]]:
        """New pages, each with the paths that it answers for, as long as they are worth it."""
        listed = sorted(filter(self._backend.is_listed, paths))
        for _, group in groupby(listed, lambda path: path.partition("/")[0]):
            left, after = list(group), ""
            while len(left) >= CROWD and (page := self._list(left, after=after)):
                reached = len(left) if page.last is None else bisect_right(left, page.last)
                yield page, [it for it in left[:reached] if page.file_at(it) or page.lacks(it)]
                left, after = left[reached:] if reached >= CROWD else [], page.last or ""

    def page_for(self, path: str, is_recent: Callable[[float], bool]) -> Page | None:
        """For paths that come one at a time: a page is fetched once a crowd of them has come."""
        if not self._backend.is_listed(path):
            return None
        if not (page := self._find(path, is_recent)):
            self._missed[path] = None
            needed = 2 if self._served >= 4 * CROWD else self._proof
            if not self._listing and len(self._missed) < needed:
                return None
            self._list_once()
            page = self._find(path, is_recent)
        self._served += page is not None
        return page

    def _find(self, path: str, is_recent: Callable[[float], bool]) -> Page | None:
        pages = (it for it in reversed(self._pages.copy()) if it.file_at(path) or it.lacks(path))
        return page if (page := next(pages, None)) and is_recent(page.asked_at) else None

    @shielded
    def _list_once(self) -> None:
        """Threads that miss meanwhile wait for the page."""
        ours = Task[None]()
        if (listing := self._listing.setdefault("", ours)) is not ours:
            listing.exception()
            return
        try:
            paths, was_useful = [*self._missed][-CROWD:], self._served >= CROWD
            self._proof = CROWD if was_useful else min(2 * self._proof, _MAX_PROOF)
            # A reader that has used up one folder is likely to go through those beside it.
            previous = self._pages[-1] if self._pages and was_useful else None
            within = previous.folder.rpartition("/")[0] if previous and not previous.last else ""
            if paths and (page := self._list(sorted(paths), within=within)):
                self._pages.append(page)
        finally:
            self._missed, self._served = {}, 0
            self._listing.clear()
            ours.set_result(None)

    @shielded
    def _list(self, paths: list[str], *, after: str = "", within: str = "") -> Page | None:
        """The page that starts just before the first of these sorted paths."""
        folder = paths[0].rpartition("/")[0]
        while folder and not paths[-1].startswith(f"{folder}/"):
            folder = folder.rpartition("/")[0]
        is_deep = any("/" in path[len(folder) + 1 :] for path in paths)
        if within and folder.startswith(f"{within}/"):
            folder, is_deep = within, True
        if not folder:
            return None
        for start in (max(after, paths[0][:-1])[len(folder) + 1 :], ""):  # not every store can skip
            asked_at = time.time()
            try:
                with in_flight(self._concurrency):
                    scan = self._backend.scan(folder, after=start, deep=is_deep, max_pages=1)
            except OSError:  # the objects may answer all the same, or else give their own errors
                return None
            if scan:
                last = scan.last and f"{folder}/{scan.last}"
                return Page(folder, is_deep, f"{folder}/{start}", last, scan.entries, asked_at)
        return None
