"""A read-only view of a store, as one listing showed it."""

import errno
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NoReturn, Self

from ...cache._base import digest
from .._objects import Catalog, RemoteBlob, Selection, require_files, select
from .._stores import FOLDER, Listing, ObjectInfo
from ._keywords import heeding_keywords, spelled_out
from ._reading import ReadingFileSystem


@heeding_keywords
class Snapshot(ReadingFileSystem):
    """Reading a file that the store has since replaced gives cached bytes, or an error."""

    protocol = "millpond-snapshot"

    def __init__(self, selection: Selection, root: str) -> None:
        super().__init__(selection.catalog)
        self._selection, self._root = selection, root
        self._names: dict[str, str] = {}  # of the files, by path
        self._folders: defaultdict[str, Listing] = defaultdict(dict)
        self._opened: dict[str, RemoteBlob] = {}  # which fixes objects that have no version
        for name, chosen in selection.files.items():
            path, entry = self._backend.join(root, name), chosen.entry
            self._names[path] = name
            for _ in name.split("/"):
                parent = self._backend.split(path)[0]
                self._folders[parent][path] = entry
                path, entry = parent, FOLDER

    @classmethod
    def take(cls, catalog: Catalog, prefix: str) -> Self:
        selection = require_files(select(catalog, prefix, fresh=True), prefix)
        # The root as the caller spells it, which on the Hub is without the commit.
        root = prefix
        while catalog.backend.is_pattern(root) and not catalog.backend.is_pattern(selection.root):
            root = catalog.backend.split(root)[0]
        if selection.is_single_file:
            root = catalog.backend.split(prefix)[0]
        return cls(selection, root)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._selection, self._root)

    @property
    def _fs_token(self) -> Any:
        return digest([(it.path, it.entry.token) for it in self._selection.files.values()])

    def unstrip_protocol(self, name: str) -> str:
        return self._strip(name)  # no URL stands for a snapshot

    def _entry(self, path: str, *, refresh: bool = False) -> ObjectInfo:
        if path in self._names:
            return self._selection.files[self._names[path]].entry
        if path.rstrip("/") in self._folders or path in self._folders:
            return FOLDER
        raise FileNotFoundError(
            f"{self._backend.describe(path)} is not in the snapshot; take a new one to see it"
        )

    def _children(self, path: str, *, refresh: bool) -> Listing:
        entry = self._entry(path)
        return {path: entry} if entry.is_file else self._folders[path.rstrip("/") or path]

    def _descendants(self, path: str, maxdepth: int | None, *, stem: str, refresh: bool) -> Listing:
        if not self.exists(path):
            return {}
        found, level, depth = {path: self._entry(path)}, [path.rstrip("/") or path], 0
        while level and depth != maxdepth:
            below = {name: it for at in level for name, it in self._folders.get(at, {}).items()}
            found |= below
            level, depth = list(below), depth + 1
        return found

    def _blob(self, path: str) -> RemoteBlob:
        if not self._entry(path).is_file:
            raise FileNotFoundError(
                f"{self._backend.describe(path)} is a folder; name a file in it"
            )
        if (blob := self._opened.get(path)) is None:
            blob = self._selection.blob(self._names[path])
            if blob.source.survey:
                blob = self._opened.setdefault(path, blob)
        return blob

    def _open(self, path: str, mode: str = "rb", *args: Any, **options: Any) -> Any:
        return super()._open(path) if mode == "rb" else self._refuse()

    def _at_version(self, path: str, keywords: Iterable[str]) -> None:
        return None

    def _past_the_cache(self, path: Any, keywords: Iterable[str]) -> NoReturn:
        raise ValueError(
            f"a snapshot has one version of each file, and cannot heed {spelled_out(keywords)}; "
            "read through its filesystem instead"
        )

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "a snapshot is read-only; write through its filesystem")

    mkdir = makedirs = rmdir = rm = rm_file = cp_file = put_file = _refuse
