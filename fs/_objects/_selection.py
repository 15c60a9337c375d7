"""The files that a URL stands for (a file, a folder or a glob), with their versions fixed."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from fsspec.utils import glob_translate

from ...cache._records import Record
from .._stores import ObjectInfo
from .._stores.transport import missing_error
from ._catalog import Catalog, entry_in
from ._remote_blob import RemoteBlob

_MAGIC = re.compile(r"[*?\[]")


class Chosen(NamedTuple):
    path: str
    entry: ObjectInfo
    since: float


@dataclass(frozen=True)
class Selection:
    catalog: Catalog
    root: str  # the folder that holds the files; pinned
    files: dict[str, Chosen]  # by name within `root`
    is_single_file: bool = False

    def blob(self, name: str) -> RemoteBlob:
        path, entry, since = self.files[name]
        return RemoteBlob.of(self.catalog, path, entry, since=since)

    def blobs(self) -> dict[str, RemoteBlob]:
        names = list(self.files)
        return dict(zip(names, self.catalog.concurrently(self.blob, names), strict=True))


class Choice(NamedTuple):
    """A path, and patterns for the names within it. In those, `*` matches slashes too."""

    path: str
    include: Sequence[str] | None = None
    exclude: Sequence[str] = ()

    def select(self, catalog: Catalog, *, fresh: bool = False) -> Selection:
        return select(catalog, self.path, include=self.include, exclude=self.exclude, fresh=fresh)


def select(
    catalog: Catalog,
    path: str,
    *,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    fresh: bool = False,
) -> Selection:
    """Empty if nothing is there."""
    backend, as_of = catalog.backend, time.time() if fresh else None
    path = catalog.pin(path, as_of=as_of)
    if not backend.is_pattern(path):
        return _select_literal(catalog, path, include, exclude, as_of)
    root = path[: path.rfind("/", 0, len(_MAGIC.split(path)[0])) + 1]
    pattern = path.removeprefix(root)
    depth = None if "**" in pattern else pattern.count("/") + 1
    matches = re.compile(glob_translate(pattern)).match
    root = backend.strip(root)
    found = _files_under(catalog, root, depth, as_of, stem=_MAGIC.split(pattern)[0])
    found = {
        name: it
        for name, it in found.items()
        if matches(name) and _is_included(name, include, exclude)
    }
    if not found and "*" not in pattern:  # brackets may be part of a name
        return _select_literal(catalog, path, include, exclude, as_of)
    return _fix_versions(catalog, root, found, as_of)


def require_files(selection: Selection, path: str) -> Selection:
    if selection.files:
        return selection
    backend = selection.catalog.backend
    if backend.is_pattern(path):
        raise FileNotFoundError(f"no file matches {backend.describe(path)}; check the pattern")
    raise missing_error(backend.describe(path))


def _select_literal(
    catalog: Catalog,
    path: str,
    include: Sequence[str] | None,
    exclude: Sequence[str],
    as_of: float | None,
) -> Selection:
    backend = catalog.backend
    record = catalog.stat(path, as_of=as_of)
    entry = entry_in(record)
    is_file = entry is not None and entry.is_file
    found: dict[str, Chosen] = {}
    if not entry or not is_file or backend.may_be_index(path, entry):
        found = _files_under(catalog, path, None, as_of)
    if entry and is_file and not found:
        folder, name = backend.split(path)
        return Selection(catalog, folder, {name: Chosen(path, entry, record.since)}, True)
    if not found and include and not backend.lists_versions:
        # A web server may list nothing, yet answer for the names that are spelled out.
        literal = [name for name in include if not _MAGIC.search(name)]
        found = {
            name: Chosen(backend.join(path, name), ObjectInfo(None, {}), 0) for name in literal
        }
    found = {name: chosen for name, chosen in found.items() if _is_included(name, include, exclude)}
    return _fix_versions(catalog, path, found, as_of)


def _is_included(name: str, include: Sequence[str] | None, exclude: Sequence[str]) -> bool:
    def matches(pattern: str) -> bool:
        return fnmatchcase(name, f"{pattern}*" if pattern.endswith("/") else pattern)

    return (include is None or any(map(matches, include))) and not any(map(matches, exclude))


def _files_under(
    catalog: Catalog, root: str, depth: int | None, as_of: float | None, stem: str = ""
) -> dict[str, Chosen]:
    now = time.time()
    return {
        name: Chosen(path, entry, now)
        for path, entry in sorted(catalog.find(root, depth, stem=stem, as_of=as_of).items())
        if entry.is_file and (name := catalog.backend.name_within(root, path))
    }


def _fix_versions(
    catalog: Catalog, root: str, found: dict[str, Chosen], as_of: float | None
) -> Selection:
    if catalog.backend.lists_versions and all(it.entry.version for it in found.values()):
        return Selection(catalog, root, found)
    paths = [chosen.path for chosen in found.values()]
    records: dict[str, Record]
    if as_of is None:
        records = catalog.together(paths)
    else:
        asked = catalog.concurrently(partial(catalog.stat, as_of=as_of), paths)
        records = dict(zip(paths, asked, strict=True))
    files = {}
    for name, (path, _, _) in found.items():
        record = records.get(path) or catalog.stat(path)  # which raises the reason for the gap
        if (entry := entry_in(record)) and entry.is_file:
            files[name] = Chosen(path, entry, record.since)
    return Selection(catalog, root, files)
