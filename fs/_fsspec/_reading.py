"""The reading half of the fsspec interface, for any filesystem that can hand out blobs."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import stringify_path

from ...cache._base import digest, replacing
from ...cache._blocks import ReadAhead
from ...cache._records import OfflineError
from ...cache._settings import without_prefix
from .._objects import Catalog, Gathered, RemoteBlob, chunks_of
from .._stores import FolderPath, Listing, ObjectInfo
from .._stores.transport import HiddenError, ObjectChangedError, missing_error
from ._file import CachedFile

_MAX_LOOK_AHEAD_BYTES = 2**28

# From `get` to `get_file`, past fsspec's loop between them: its read-ahead, and each path's step.
_copying: ContextVar[tuple[ReadAhead, dict[str, int]] | None] = ContextVar("copying", default=None)


class ReadingFileSystem(AbstractFileSystem):
    """fsspec's reading methods, for a subclass that can find a path's blob."""

    cachable = False  # what is worth sharing lives outside the instance, and settings may change

    def __init__(self, catalog: Catalog) -> None:
        super().__init__()
        self._catalog, self._backend = catalog, catalog.backend
        self.root_marker = self._backend.root_marker
        # Lets `fsspec.open_local` ask for a path. On the class, it would make Hugging Face datasets
        # drop the scheme and look for the rest on the local disk.
        self.local_file = True
        # fsspec declares these on the class, but the answers depend on the store.
        vars(self).update(_strip_protocol=self._strip, _parent=self._parent_of)

    def _entry(self, path: str, *, refresh: bool = False) -> ObjectInfo:
        raise NotImplementedError

    def _children(self, path: str, *, refresh: bool) -> Listing:
        raise NotImplementedError

    def _descendants(self, path: str, maxdepth: int | None, *, stem: str, refresh: bool) -> Listing:
        raise NotImplementedError

    def _blob(self, path: str) -> RemoteBlob:
        raise NotImplementedError

    def _gather(self, wholes: Mapping[str, bool]) -> Mapping[str, Gathered]:
        """What can be had of these paths more cheaply than by `_blob`. True asks for all bytes."""
        return {}

    def _strip(self, path: Any) -> Any:
        if isinstance(path, list | tuple):
            return [self._strip(item) for item in path]
        if isinstance(path, FolderPath):
            return path
        text = str(stringify_path(path))
        return self._backend.strip(without_prefix(text))

    def _parent_of(self, path: str) -> str:
        return self._backend.split(self._strip(path))[0]

    def unstrip_protocol(self, name: str) -> str:
        return f"millpond::{self._backend.url(self._strip(name))}"

    # Questions. Unlike fsspec's own, these never take an outage for absence.

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        path = self._strip(path)
        return self._entry(path, refresh=bool(options.get("refresh"))).info(path)

    def _type(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except FileNotFoundError:
            return None

    def exists(self, path: str, **options: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        path = self._strip(path)
        with suppress(FileNotFoundError):
            entry = self._entry(path)
            if self._backend.may_be_index(path, entry):
                return bool(self._children(path, refresh=False))
            return not entry.is_file
        return False

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        found = self._children(self._strip(path), refresh=bool(options.get("refresh")))
        return [entry.info(name) for name, entry in found.items()] if detail else list(found)

    def walk(self, path: str, *args: Any, on_error: Any = "omit", **options: Any) -> Any:
        def omit_unless_outage(error: OSError) -> None:
            if isinstance(error, ConnectionError | OfflineError):
                raise error

        on_error = omit_unless_outage if on_error == "omit" else on_error
        return super().walk(path, *args, on_error=on_error, **options)

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        *,
        _stem: str = "",  # from `glob`, which has no use for names that start otherwise
        **options: Any,
    ) -> Any:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError(f"maxdepth is {maxdepth}; set it to 1 or more")
        refresh = bool(options.get("refresh"))
        found = self._descendants(self._strip(path), maxdepth, stem=_stem, refresh=refresh)
        names = sorted(name for name, entry in found.items() if withdirs or entry.is_file)
        return {name: found[name].info(name) for name in names} if detail else names

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        if self._backend.is_pattern(stripped := self._strip(path)):
            stem = re.split(r"[*?\[]", stripped)[0].rpartition("/")[2]
            return super().glob(str(stringify_path(path)), maxdepth, _stem=stem, **options)
        found = {stripped: self.info(stripped)} if self.exists(stripped) else {}
        return found if options.get("detail") else list(found)  # a URL's "?" is no wildcard

    def expand_path(self, path: Any, *args: Any, **options: Any) -> list[str]:
        paths = self._strip(path if isinstance(path, list | tuple) else [path])
        folders = {it.rstrip("/"): it for it in paths if isinstance(it, FolderPath)}
        try:
            found = self._strip(super().expand_path(path, *args, **options))
            return list(dict.fromkeys(folders.get(name) or name for name in found))
        except HiddenError:
            raise
        except FileNotFoundError:  # which quotes the paths, signatures and all
            raise missing_error(", ".join(map(self._backend.describe, paths))) from None

    def modified(self, path: str) -> datetime:
        return self._time(
            path, "LastModified", "last_modified", "mtime", "Last-Modified", "created"
        )

    def created(self, path: str) -> datetime:
        return self._time(path, "created", "creation_time", "ctime")

    def _time(self, path: str, *fields: str) -> datetime:
        info = self.info(path)
        for value in filter(None, map(info.get, fields)):
            if isinstance(value, str):
                return parsedate_to_datetime(value)
            return value if isinstance(value, datetime) else datetime.fromtimestamp(value, UTC)
        raise NotImplementedError(
            f"the store gives no such time for {self._backend.describe(path)}"
        )

    def ukey(self, path: str) -> str:
        blob = self._blob(self._strip(path))
        return digest(blob.identity, blob.version, blob.size)

    def checksum(self, path: str) -> int:
        return int(self.ukey(path), 16)

    # Data.

    def _open(self, path: str, mode: str = "rb", *args: Any, **options: Any) -> Any:
        return self._file_of(path, self._blob(path))

    def _file_of(self, path: str, blob: RemoteBlob) -> CachedFile:
        from .._jobs import copy_of_file

        return CachedFile(self, path, blob, partial(copy_of_file, self._catalog, blob))

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        path = self._strip(path)
        with suppress(ObjectChangedError):  # nothing was handed out yet, so take the new version
            found = self._gather({path: True}).get(path) if not start and end is None else None
            return self._slice_of(found or self._blob(path), start, end)
        return self._slice_of(self._blob(path), start, end)

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **options: Any,
    ) -> list[Any]:
        """All ranges of one path come from one version. Blocks merge them, so `max_gap` is moot."""
        if not isinstance(paths, list):
            raise TypeError(f"paths is a {type(paths).__name__}; pass a list")
        starts, ends = (
            it if isinstance(it, Iterable) else [it] * len(paths) for it in (starts, ends)
        )
        spans = list(zip(self._strip(paths), starts, ends, strict=True))
        results = self._read_spans(spans)
        if any(isinstance(result, ObjectChangedError) for result in results):
            results = self._read_spans(spans)
        for result in results:
            if on_error == "raise" and isinstance(result, OSError):
                raise result
        return results

    def _slice_of(self, found: Gathered, start: int | None, end: int | None) -> bytes:
        if isinstance(found, OSError):
            raise found
        if isinstance(found, RemoteBlob):
            return found.allow_pages().read(*slice(start, end).indices(found.size)[:2])
        self._catalog.cache.stats.bytes_served += len(part := found[start:end])
        return part

    def _blobs(self, paths: Iterable[str]) -> dict[str, RemoteBlob | OSError]:
        def attempt(path: str) -> RemoteBlob | OSError:
            try:
                return self._blob(path)
            except OSError as error:
                return error

        unique = list(dict.fromkeys(paths))
        return dict(zip(unique, self._catalog.concurrently(attempt, unique), strict=True))

    def _read_spans(self, spans: Sequence[tuple[str, Any, Any]]) -> list[bytes | OSError]:
        wholes = {path: False for path, _, _ in spans}
        wholes |= {path: True for path, start, end in spans if not start and end is None}
        blobs = dict(self._gather(wholes))
        blobs |= self._blobs(path for path in wholes if path not in blobs)
        results: list[bytes | OSError] = []

        def spans_of(path: str, start: Any, end: Any) -> list[tuple[RemoteBlob, int, int]]:
            if not isinstance(blob := blobs[path], RemoteBlob):
                return []
            return [(blob.allow_pages(), *slice(start, end).indices(blob.size)[:2])]

        window_bytes = min(_MAX_LOOK_AHEAD_BYTES, self._catalog.cache.prefetch_bytes)
        with ReadAhead(itertools.starmap(spans_of, spans), window_bytes) as ahead:
            for step, (path, start, end) in enumerate(spans):
                if isinstance(blobs[path], RemoteBlob) and not ahead.has_asked_for_all:
                    ahead.reach(step)
                try:
                    results.append(self._slice_of(blobs[path], start, end))
                except OSError as error:
                    results.append(error)
                    blobs[path] = error  # its other ranges would only wait to fail the same way
        return results

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        start, end = options.get("start"), options.get("end")
        is_one = not isinstance(path, list | tuple)
        if is_one and not recursive and not self._backend.is_pattern(self._strip(path)):
            return self.cat_file(path, start, end)
        paths = self.expand_path(path, recursive=recursive)
        if is_one and paths == [self._strip(path)]:
            return self.cat_file(paths[0], start, end)
        if recursive:
            paths = [name for name in paths if not self.isdir(name)]
        found = zip(paths, self.cat_ranges(paths, start, end, on_error=on_error), strict=True)
        return {name: it for name, it in found if on_error != "omit" or not isinstance(it, OSError)}

    def get(
        self, rpath: Any, lpath: Any, recursive: bool = False, *args: Any, **options: Any
    ) -> None:
        if isinstance(rpath, str) and "?" in rpath and not self._backend.is_pattern(rpath):
            if os.path.isdir(lpath) or str(lpath).endswith("/"):  # fsspec takes a query for a glob
                lpath = os.path.join(lpath, os.path.basename(self._backend.split(rpath)[1]))
            rpath, lpath = [rpath], [os.fspath(lpath)]
        # fsspec copies one file after another, so have the small ones arrive together.
        paths = self.expand_path(rpath, recursive=recursive, maxdepth=options.get("maxdepth"))
        blobs = {path: it for path, it in self._blobs(paths).items() if isinstance(it, RemoteBlob)}
        # Half the room, since the file that is being copied reads ahead by itself too.
        window_bytes = min(_MAX_LOOK_AHEAD_BYTES, self._catalog.cache.prefetch_bytes // 2)
        with ReadAhead(([(it, 0, it.size)] for it in blobs.values()), window_bytes) as ahead:
            copying = copy_context()
            copying.run(_copying.set, (ahead, {path: step for step, path in enumerate(blobs)}))
            copying.run(super().get, rpath, lpath, recursive, *args, **options)

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **options: Any,
    ) -> None:
        if outfile is None and hasattr(lpath, "write"):
            outfile = lpath
        if outfile is None and self.isdir(rpath):
            os.makedirs(lpath, exist_ok=True)
            return
        blob = self._blob(path := self._strip(rpath))
        if (copying := _copying.get()) and path in copying[1]:
            copying[0].reach(copying[1][path])
        callback.set_size(blob.size)
        with nullcontext(outfile) if outfile is not None else replacing(lpath) as file:
            for chunk in chunks_of(blob, ahead_bytes=self._catalog.cache.prefetch_bytes):
                file.write(chunk)
                callback.relative_update(len(chunk))
