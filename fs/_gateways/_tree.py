"""What lies under one URL, by relative name, in the same terms for every store."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import unquote

from ...cache._records import OfflineError
from .._objects import Catalog, RemoteBlob, entry_in
from .._stores import FOLDER, Listing, ObjectInfo

_TIME_FIELDS = ("LastModified", "last_modified", "Last-Modified", "mtime", "updated")
# A way up, as some server or other reads it, or a store's own syntax for an earlier version.
_UNSAFE = re.compile(r"(?i)(^|[/\\])\.\.?($|[/\\;])|\0|\?(version_?id|generation)=")


class Found(NamedTuple):
    """A folder, or one version of a file."""

    path: str  # pinned
    entry: ObjectInfo
    since: float  # stands in for a version that the store does not give


def is_safe(name: str) -> bool:
    """Whether a relative name stays inside its folder, even if a store decodes it again."""
    return "" not in name.split("/") and not any(
        map(_UNSAFE.search, (name, once := unquote(name), unquote(once)))
    )


def modified_at(entry: ObjectInfo) -> float | None:
    for value in filter(None, map(entry.info("").get, _TIME_FIELDS)):
        if isinstance(value, int | float):
            return value
        if isinstance(value, datetime):
            return value.timestamp()
        for parse in (parsedate_to_datetime, datetime.fromisoformat):
            with suppress(ValueError):
                return parse(value).timestamp()
    return None


class Tree:
    """Names are relative to `root`, which "" stands for. Callers pass only safe ones."""

    def __init__(self, catalog: Catalog, root: str) -> None:
        self.catalog, self.root, self._backend = catalog, root, catalog.backend
        self.url = self._backend.describe(root)

    def path(self, name: str) -> str:
        return self._backend.join(self.root, name) if name else self.root

    def file(self, name: str, *, as_of: float | None = None) -> Found | None:
        path = self.catalog.pin(self.path(name), as_of=as_of)
        record = self.catalog.stat(path, as_of=as_of)
        entry = entry_in(record)
        return Found(path, entry, record.since) if entry and entry.is_file else None

    def file_or_folder(self, name: str) -> Found:
        try:
            found = self.file(name)
        except PermissionError:  # keys that may read only inside a folder may not ask for its name
            if not self.children(name):
                raise
            return Found(self.path(name), FOLDER, 0)
        if not found:
            path = self.catalog.pin(self.path(name))
            return Found(path, self.catalog.entry(path), 0)
        # A web server's page of links, or the empty object by which some tools mark a folder.
        is_marker = found.entry.size == 0 and not self._backend.stats_find_folders
        if is_marker or self._backend.may_be_index(found.path, found.entry):
            with suppress(FileNotFoundError, PermissionError, OfflineError):
                if self.children(name):
                    return Found(found.path, FOLDER, 0)
        return found

    def open(self, found: Found) -> RemoteBlob:
        return RemoteBlob.of(self.catalog, found.path, found.entry, since=found.since)

    def children(self, folder: str) -> dict[str, ObjectInfo]:
        """By name within the folder. A folder's name ends in a slash."""
        return self._relative(folder, self.catalog.ls(self.path(folder)))

    def descendants(self, folder: str) -> dict[str, ObjectInfo]:
        """Like `children`, to any depth."""
        return self._relative(folder, self.catalog.find(self.path(folder), None))

    def as_opened(self, listed: Sequence[tuple[str, ObjectInfo]]) -> list[ObjectInfo | None]:
        """Listed files' entries as `file` gives them, since some listings lack size or version."""
        if self._backend.lists_versions:
            return [entry for _, entry in listed]
        found = self.catalog.concurrently(self.file, [name for name, _ in listed])
        return [it and it.entry for it in found]

    def _relative(self, folder: str, listing: Listing) -> dict[str, ObjectInfo]:
        base = self.path(folder)
        return {
            name + "/" * (not entry.is_file): entry
            for path, entry in listing.items()
            if (
                name := self._backend.name_within(base, path if entry.is_file else path.rstrip("/"))
            )
            and is_safe(name)
        }
