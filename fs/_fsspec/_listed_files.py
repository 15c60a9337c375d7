"""Reads ahead across files, for a reader that opens the small files of a listing in order."""

import weakref
from typing import Any, ClassVar

from ...cache._base import Task, start_afresh_after_forks
from ...cache._counting import Waiting
from .._objects import Catalog, RemoteBlob, gather_soon
from .._stores import Backend, Listing

_SMALL_BYTES = 2**19
_LEAST_FILES, _MAX_LISTED = 16, 2**17
_PROOF = 8  # files opened in order, before any is fetched ahead
_MAX_AHEAD = 64


class ListedFiles:
    """The latest long listing of a store. No more is fetched ahead than has been opened in order.

    Threads share it without a lock, since a lost update costs only a fetch ahead.
    """

    _shared: ClassVar["weakref.WeakKeyDictionary[Backend, ListedFiles]"] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, listing: Listing) -> None:
        self._listing, self._paths, self._places = listing, list[str](), dict[str, int]()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._errands: dict[str, Task[Any]] = {}
        self._opened = set[int]()  # places in the run, which threads open a little out of order
        self._first = self._last = self._asked_to = 0

    @classmethod
    def note_listing(cls, backend: Backend, listing: Listing) -> None:
        """By store, since each `fsspec.open` makes a filesystem of its own."""
        if backend.lists_versions and _LEAST_FILES <= len(listing) <= _MAX_LISTED:
            known = cls._shared.get(backend)
            if not known or known._listing.keys() != listing.keys():
                cls._shared[backend] = cls(listing)

    @classmethod
    def note_open(cls, catalog: Catalog, blob: RemoteBlob) -> None:
        """Waits for the file if it is being fetched ahead."""
        listed = cls._shared.get(catalog.backend)
        if listed and 0 < blob.size <= _SMALL_BYTES and blob.path in listed._listing:
            listed._open(catalog, blob)

    def _open(self, catalog: Catalog, blob: RemoteBlob) -> None:
        errand = self._errands.pop(blob.path, None)
        if not errand and catalog.cache.tiers.has(blob.source, 0):
            return
        if self._is_in_run(blob.path):
            errand = errand or _send(catalog, blob.path)
            self._fetch_ahead(catalog)
        if errand and not errand.done():
            with Waiting(catalog.cache.stats):
                errand.exception()  # if it fails, the read fetches the file or gives the error

    def _is_in_run(self, path: str) -> bool:
        if not self._places:
            files = (name for name, it in self._listing.items() if it.is_file)
            self._paths = paths = sorted(files)
            self._places = {name: place for place, name in enumerate(paths)}
        if (place := self._places.get(path)) is None:
            return False
        is_near = self._first - _MAX_AHEAD <= place <= self._last + _MAX_AHEAD
        if not (self._opened and is_near):
            self.start_afresh()
            self._first = self._last = place
        self._opened.add(place)
        self._first, self._last = min(self._first, place), max(self._last, place)
        # Readers that take turns at the files, or filter most out, leave gaps.
        return len(self._opened) >= max(_PROOF, 0.75 * (self._last + 1 - self._first))

    def _fetch_ahead(self, catalog: Catalog) -> None:
        ahead = min(len(self._opened), _MAX_AHEAD, catalog.cache.prefetch_bytes // _SMALL_BYTES)
        since = max(self._asked_to, self._last + 1)
        if since - self._last > 3 * ahead // 4:  # so that they go in batches
            return
        self._asked_to = until = self._last + 1 + ahead
        coming = self._paths[since:until]
        small = [path for path in coming if 0 < (self._listing[path].size or 0) <= _SMALL_BYTES]
        catalog.recall.stats(small, are_read=True)  # so that their records are written together
        for path in small:
            if errand := _send(catalog, path):
                self._errands[path] = errand


def _send(catalog: Catalog, path: str) -> Task[Any] | None:
    errand = gather_soon(catalog, path)
    return errand if isinstance(errand, Task) else None
