"""`CachedFileSystem`: any fsspec filesystem, read through the cache and written past it."""

import copy
import dataclasses
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.chained import ChainedFileSystem
from fsspec.utils import stringify_path

from ...cache._base import digest, on_first_use
from ...cache._counting import CacheStats
from ...cache._records import OfflineError
from ...cache._settings import (
    CacheConfig,
    ConfigLike,
    fsspec_options,
    resolve_config,
    without_prefix,
)
from .._objects import Catalog, Gathered, KeepingCatalog, RemoteBlob, gather
from .._stores import Listing, ObjectInfo, Target, target_of
from .._stores.transport import library_errors, status_of
from ._coroutines import Coroutines
from ._keywords import heeding_keywords, spelled_out
from ._listed_files import ListedFiles
from ._reading import ReadingFileSystem
from ._written_file import WrittenFile

# Not on the class: callers would then rebuild a filesystem from its JSON, without live options.
_AS_COROUTINES = {"async_impl": True, "asynchronous": True, "loop": None}

_REMEMBERED_ABSENCES = 16


@heeding_keywords
class CachedFileSystem(ReadingFileSystem, ChainedFileSystem, Coroutines):
    """Caches `fs`, or the filesystem that `target_protocol` and `target_options` describe.

    `config` is a `CacheConfig` or a config file's path, and `settings` override it.
    """

    protocol = "millpond"
    _strip_tokenize_options = ("fo",)

    def __init__(
        self,
        fs: AbstractFileSystem | None = None,
        *,
        config: ConfigLike = None,
        target_protocol: str | None = None,
        target_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        settings.pop("fo", None)  # fsspec's name for the path that it will ask for
        if settings.pop("asynchronous", None):
            vars(self).update(_AS_COROUTINES)
        if (fs is None) == (target_protocol is None):
            raise ValueError(
                "millpond needs one filesystem to cache; pass fs=, or put millpond:: before a URL"
            )
        if fs is not None:
            spec = target_of(fs)
        else:
            options = dict(target_options or {})
            if target_protocol in ("http", "https"):  # fsspec hands on only the URL's own scheme
                options = settings.pop("http", {}) | settings.pop("https", {}) | options
            spec = Target(str(target_protocol), options)
        resolved = resolve_config(config, _without_fsspec_defaults(settings))
        super().__init__(KeepingCatalog(spec, resolved))

    def __reduce__(self) -> tuple[Any, ...]:
        # With the settings as resolved here, whatever files and variables the receiver has.
        return (
            filesystem_over,
            (self._catalog, type(self), self._fs_token),
            {"storage_args": self.storage_args, "storage_options": self.storage_options}
            | (_AS_COROUTINES if self.async_impl else {}),
        )

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        options = dict(self.storage_options)  # fsspec can encode neither a config nor None
        if isinstance(options.get("config"), CacheConfig):
            options = dataclasses.asdict(options.pop("config")) | options
        plain = copy.copy(self)
        plain.storage_options = {name: it for name, it in options.items() if it is not None}
        return AbstractFileSystem.to_dict(plain, include_password=include_password)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(item) for item in path]
        return without_prefix(str(stringify_path(path)))

    @property
    def fs(self) -> AbstractFileSystem:
        """The filesystem behind the cache."""
        return self._backend.target

    @property
    def config(self) -> CacheConfig:
        return self._catalog.config

    def stats(self) -> CacheStats:
        return self._catalog.cache.snapshot_stats()

    def prefetch(self, paths: str | Iterable[str], *, wait: bool = True) -> None:
        """Bring files, folders or globs into the cache, as far as they fit."""
        from .._jobs import download
        from .._objects import require_files, select

        chosen = self._catalog.concurrently(
            lambda path: require_files(select(self._catalog, path), path),
            self._strip([paths] if isinstance(paths, str | os.PathLike) else list(paths)),
        )
        blobs = [blob for selection in chosen for blob in selection.blobs().values()]
        download(blobs, room_bytes=self._catalog.cache.capacity_bytes, wait=wait)

    def snapshot(self, prefix: str) -> AbstractFileSystem:
        """A read-only filesystem of what is under `prefix` now. Paths are spelled as here."""
        from ._snapshot import Snapshot

        return Snapshot.take(self._catalog, self._strip(prefix))

    def invalidate_cache(self, path: str | None = None) -> None:
        """Confirm the path, and all below it, with the store at its next use. None means all."""
        self._catalog.invalidate(None if path is None else self._strip(path))
        super().invalidate_cache(path)

    def _entry(self, path: str, *, refresh: bool = False) -> ObjectInfo:
        as_of = time.time() if refresh else None
        return self._catalog.entry(self._catalog.pin(path, as_of=as_of), as_of=as_of)

    def _children(self, path: str, *, refresh: bool) -> Listing:
        listing = self._catalog.ls(path, as_of=time.time() if refresh else None)
        ListedFiles.note_listing(self._backend, listing)
        return listing

    def _descendants(self, path: str, maxdepth: int | None, *, stem: str, refresh: bool) -> Listing:
        as_of = time.time() if refresh else None
        listing = self._catalog.find(path, maxdepth, stem=stem, as_of=as_of)
        ListedFiles.note_listing(self._backend, listing)
        return listing

    def _blob(self, path: str) -> RemoteBlob:
        return RemoteBlob.current(self._catalog, path)

    def _at_version(self, path: str, keywords: Mapping[str, object]) -> str | None:
        first, *others = keywords.items()
        return None if others else self._backend.at_version(self._strip(path), *first)

    @contextmanager
    def _past_the_cache(
        self, path: Any, keywords: Iterable[str]
    ) -> Iterator[tuple[AbstractFileSystem, Any]]:
        """The store's filesystem and the path in its spelling, for a read with these keywords."""
        paths = self._strip(path if isinstance(path, list | tuple) else [path])
        url = self._backend.describe(paths[0]) if paths else self._backend.url("")
        if self._is_offline(paths):
            raise OfflineError(
                f"a read of {url} with {spelled_out(keywords)} goes to the store, and offline is "
                "set; unset it, or name the version in the path"
            )
        with library_errors(url, retried=True):
            self.fs.invalidate_cache()
            yield self.fs, self._for_store(path)

    def _is_offline(self, paths: Iterable[str]) -> bool:
        return self.config.offline or any(self._catalog.config_for(it).offline for it in paths)

    def _gather(self, wholes: Mapping[str, bool]) -> Mapping[str, Gathered]:
        return gather(self._catalog, wholes)

    # Writes.

    @contextmanager
    def _changing(self, *targets: Any, below: bool = False) -> Iterator[AbstractFileSystem]:
        """The store's filesystem. Afterwards, even after a failure, the targets are forgotten.

        `below` says that they may be folders or globs, which takes a pass over all records.
        """
        paths = [
            path
            for it in targets
            for path in self._strip(it if isinstance(it, list | tuple) else [it])
        ]
        url = self._backend.describe(paths[0]) if paths else self._backend.url("")
        if self._is_offline(paths):
            raise OfflineError(f"cannot change {url} while offline is set; unset it to write")
        try:
            with library_errors(url, retried=True):
                self.fs.invalidate_cache()
                try:
                    yield self.fs
                except OSError as error:
                    if status_of(error) == 412:  # a write's only condition is to be the first
                        raise FileExistsError("it exists already") from None
                    raise
        finally:
            for path in paths:
                if below and self._backend.is_pattern(path):
                    self._catalog.invalidate(re.split(r"[*?\[]", path)[0].rpartition("/")[0])
                self._catalog.invalidate(path, below=below)

    def _for_store(self, path: Any) -> Any:
        """The path as given, since a trailing slash matters to `put` and `copy`."""
        if isinstance(path, list | tuple):
            return [self._for_store(item) for item in path]
        return without_prefix(str(stringify_path(path)))

    def _open(self, path: str, mode: str = "rb", *args: Any, **options: Any) -> Any:
        if mode == "rb":
            ListedFiles.note_open(self._catalog, blob := self._blob(path))
            return self._file_of(path, blob)
        options = {name: value for name, value in options.items() if value is not None}
        with self._changing(path) as store:
            if "x" in mode and store.exists(path):  # most stores would only say so on closing
                raise FileExistsError("it exists already")
            store = store if options.get("autocommit", True) else self._backend.deferring_target
            file = store._open(path, mode=mode, **options)
        return WrittenFile(file, partial(self._note_written, path, mode))

    def exists(self, path: str, **options: Any) -> bool:
        if not (is_there := super().exists(path, **options)):
            self._found_absent.append(self._strip(path))
        return is_there

    @on_first_use
    def _found_absent(self) -> deque[str]:
        return deque(maxlen=_REMEMBERED_ABSENCES)

    def _note_written(self, path: str, mode: str) -> None:
        # One rank of a job checks for a file and writes beside it, and another rank then makes it.
        folder = self._backend.split(path)[0]
        for absent in set(self._found_absent.copy()):
            if self._backend.split(absent)[0] == folder:
                with suppress(ValueError):  # another thread was quicker
                    self._found_absent.remove(absent)
                self._catalog.invalidate(absent, below=False)
        if "+" in mode:
            self._backend.note_edit(path)
        self._catalog.invalidate(path, below=False)

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **options: Any) -> None:
        if self._intrans:  # only a file that we opened can be held back
            super().pipe_file(path, value, mode, **options)
            return
        with self._changing(path) as store:
            store.pipe_file(self._strip(path), value, mode=mode, **options)

    def pipe(self, path: Any, value: bytes | None = None, **options: Any) -> None:
        if self._intrans:
            super().pipe(path, value, **options)
            return
        values = path if isinstance(path, dict) else {path: value}
        with self._changing(list(values)) as store:
            store.pipe({self._strip(name): data for name, data in values.items()}, **options)

    def put_file(self, lpath: str, rpath: str, *args: Any, **options: Any) -> None:
        with self._changing(rpath) as store:
            store.put_file(lpath, self._strip(rpath), *args, **options)

    def put(self, lpath: Any, rpath: Any, *args: Any, **options: Any) -> None:
        with self._changing(rpath, below=True) as store:
            store.put(lpath, self._for_store(rpath), *args, **options)

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        with self._changing(path2) as store:
            store.cp_file(self._strip(path1), self._strip(path2), **options)

    def copy(self, path1: Any, path2: Any, *args: Any, **options: Any) -> None:
        with self._changing(path2, below=True) as store:
            store.copy(self._for_store(path1), self._for_store(path2), *args, **options)

    def mv(self, path1: Any, path2: Any, *args: Any, **options: Any) -> None:
        with self._changing(path1, path2, below=True) as store:
            store.mv(self._for_store(path1), self._for_store(path2), *args, **options)

    def rm_file(self, path: str) -> None:
        with self._changing(path) as store:
            store.rm_file(self._strip(path))

    def rm(self, path: Any, *args: Any, **options: Any) -> None:
        with self._changing(path, below=True) as store:
            store.rm(self._for_store(path), *args, **options)

    def touch(self, path: str, *args: Any, **options: Any) -> None:
        with self._changing(path) as store:
            store.touch(self._strip(path), *args, **options)

    def mkdir(self, path: str, *args: Any, **options: Any) -> None:
        with self._changing(path) as store:
            store.mkdir(self._strip(path), *args, **options)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with self._changing(path) as store:
            store.makedirs(self._strip(path), exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        with self._changing(path, below=True) as store:
            store.rmdir(self._strip(path))

    def sign(self, path: str, expiration: int = 100, **options: Any) -> str:
        return self.fs.sign(self._strip(path), expiration, **options)


def filesystem_over(
    catalog: Catalog, kind: type[CachedFileSystem] = CachedFileSystem, token: str | None = None
) -> CachedFileSystem:
    fs: Any = object.__new__(kind)
    ReadingFileSystem.__init__(fs, catalog)
    fs.storage_args, fs.storage_options = (), {}
    fs._fs_token_ = token or digest(catalog.backend.subject(""), catalog.config)
    return fs


def _without_fsspec_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec adds its config to a filesystem's arguments, where it would outrank `config=`."""
    options = fsspec_options()
    return {name: it for name, it in arguments.items() if options.get(name, options) is not it}
