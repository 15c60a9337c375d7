"""What the records already say about a path: its own, or those of listings that cover it."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ...cache._records import Record, Records, Topic
from ...cache._settings import CacheConfig
from .._stores import Backend, ObjectInfo

ABSENT = "absent"
MAX_RECORDED_DEPTH = 4  # deeper searches are answered from one of unlimited depth
# A folder has any number of searches by a stem. They count only while its "stems" record stands,
# which also names the latest.
_STEMS = "stems"
_KINDS = ("stat", "folder", "ls", "find", "commit", "kept", _STEMS)
_KINDS += tuple(f"find{depth}" for depth in range(1, MAX_RECORDED_DEPTH + 1))
_MAX_HINTED_FOLDERS, _MAX_HINTS_A_FOLDER, _MAX_STEMS = 4096, 4, 16
_MAX_ADOPTED = 256

# The kinds of search that this process has made, by folder. Others are not worth looking for.
_hints: dict[str, tuple[str, ...]] = {}


def search_kind(depth: int | None, stem: str = "") -> str:
    return f"find{depth or ''}" + (stem and f" {stem}")


class _Cover(NamedTuple):
    listing: Record
    folder: str
    kind: str


class Recall:
    """Gives records of any age. `is_fresh` only tells when to stop looking for a later one."""

    def __init__(
        self,
        backend: Backend,
        records: Records,
        config_for: Callable[[str], CacheConfig],
        is_fresh: Callable[[str, Record], bool],
    ) -> None:
        self._backend, self._records = backend, records
        self._config_for, self._is_fresh = config_for, is_fresh

    def topic(self, kind: str, path: str) -> Topic:
        return Topic(kind, self._backend.subject(path))

    def forget(self, path: str, *, below: bool) -> None:
        subjects = self._backend.subjects_showing(path)
        self._records.forget([Topic(kind, name) for name in subjects for kind in _KINDS])
        for prefix in self._backend.prefixes_below(path) if below else ():
            self._records.forget([], under=prefix)

    def note_search(self, kind: str, path: str) -> None:
        """Call before the search is made."""
        if " " in kind and not self._config_for(path).offline:
            stems = self._records.get(topic := self.topic(_STEMS, path))
            stems = stems or Record([], None, now := time.time(), now)
            if kind not in stems.value:
                self._records.put(topic, stems._replace(value=[kind, *stems.value][:_MAX_STEMS]))
        if len(_hints) >= _MAX_HINTED_FOLDERS:
            _hints.clear()
        subject = self._backend.subject(path)
        others = [it for it in _hints.get(subject, ()) if it != kind]
        _hints[subject] = (kind, *others)[:_MAX_HINTS_A_FOLDER]

    def own(self, kind: str, path: str) -> Record | None:
        record = self._records.get(self.topic(kind, path))
        if record and " " in kind:
            stems = self._records.get(self.topic(_STEMS, path))
            return record if stems and stems.since <= record.confirmed else None
        return record

    def listing(self, kind: str, path: str) -> Record | None:
        """Without the store, a search of a folder above answers too, so a fetched one is whole."""
        best, inner = self.own(kind, path), None
        for search, folder, _ in self._whole_searches(path) if self._does_without(path) else ():
            if _is_later(search, best):
                best, inner = search, path.rstrip("/")[len(folder) :]
        if not best or inner is None:
            return best
        names = {
            name[len(inner) :]: entry
            for name, entry in best.value.items()
            if name == inner or name.startswith(f"{inner}/")
        }
        if not names:
            return best._replace(value=None)
        if kind == "ls" and any(name.strip("/") for name in names):
            names = {name: it for name, it in names.items() if name.rstrip("/").count("/") == 1}
        elif kind == "ls":
            names = {name: it for name, it in names.items() if ObjectInfo(*it).is_file}
        return best._replace(value=names)

    def stat(self, path: str) -> Record | None:
        """The path's own record or a listing that covers it, whichever is later."""
        return self.stats([path])[path]

    def stats(self, paths: Iterable[str], *, are_read: bool = False) -> dict[str, Record | None]:
        """A file that only a search knows gets a record of its own, unless very many are asked for.

        Otherwise a write anywhere under the searched folder would leave it unknown offline.
        """
        covers: dict[tuple[str, bool], list[_Cover]] = {}
        adopted: list[tuple[Topic, Record]] = []
        records = {path: self._stat(path, covers, adopted) for path in paths}
        if adopted and (are_read or len(adopted) <= _MAX_ADOPTED):
            self._records.put_many(adopted)
        return records

    def _stat(
        self,
        path: str,
        covers: dict[tuple[str, bool], list[_Cover]],
        adopted: list[tuple[Topic, Record]],
    ) -> Record | None:
        best = own = self._records.get(topic := self.topic("stat", path))
        folder, _ = self._backend.split(path)
        if not (self._backend.lists_versions and folder and self._backend.is_listed(path)):
            return own
        does_without, is_from_search = self._does_without(path), False
        for is_thorough in (False, True):
            if is_thorough and best and not does_without and self._is_fresh(path, best):
                break
            if (found := covers.get((folder, is_thorough))) is None:
                look = self._whole_searches if is_thorough else self._likely_listings
                found = covers[folder, is_thorough] = list(look(folder))
                found += self._partial_searches(folder) if is_thorough and does_without else ()
            of_itself = self._whole_searches(path, count=1) if is_thorough and does_without else ()
            for listing, base, kind in (*found, *of_itself):
                if _is_later(listing, best):
                    name, names = path.rstrip("/")[len(base) :], listing.value or {}
                    entry = names.get(name) or names.get(f"{name}/")
                    if entry or kind == "ls" or (kind == "find" and does_without and listing.value):
                        best, is_from_search = _seen_in(listing, entry, own), kind != "ls"
        is_new = best and best.value and not (own and own.version == best.version)
        if best and is_new and is_from_search and not self._config_for(path).offline:
            adopted.append((topic, best))
        return best

    def _does_without(self, path: str) -> bool:
        config = self._config_for(path)
        return config.offline or config.stale_on_error

    def _likely_listings(self, folder: str) -> Iterator[_Cover]:
        if listing := self.own("ls", folder):
            yield _Cover(listing, folder.rstrip("/"), "ls")
        for above in _upwards(folder) if _hints else ():
            for kind in _hints.get(self._backend.subject(above), ()):
                if search := self.own(kind, above):
                    yield _Cover(search, above, kind)

    def _partial_searches(self, folder: str) -> Iterator[_Cover]:
        for above in _upwards(folder):
            stems = self._records.get(self.topic(_STEMS, above))
            depths = map(search_kind, range(1, MAX_RECORDED_DEPTH + 1))
            for kind in (*depths, *(stems.value if stems else ())):
                if search := self.own(kind, above):
                    yield _Cover(search, above, kind)

    def _whole_searches(self, folder: str, *, count: int | None = None) -> Iterator[_Cover]:
        for above in islice(_upwards(folder), count):
            for topic in {self.topic("find", above), self.topic("find", f"{above}/")}:
                if (search := self._records.get(topic)) and search.value:
                    yield _Cover(search, above, "find")


def _upwards(path: str) -> Iterator[str]:
    path = path.rstrip("/")
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def _seen_in(listing: Record, entry: list | None, own: Record | None) -> Record:
    token = ObjectInfo(*entry).token if entry else ABSENT
    if own and token is not None and own.version == token:
        return listing._replace(
            value=own.value, version=token, since=own.since, replaced=own.replaced
        )
    return listing._replace(value=entry, version=token, since=listing.confirmed, replaced=bool(own))


def _is_later(record: Record, other: Record | None) -> bool:
    return not other or record.confirmed > other.confirmed
