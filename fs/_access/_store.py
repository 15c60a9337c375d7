"""A URL's store, as checkpoints and datasets use it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from ...cache._base import Task, on_first_use
from ...cache._blocks import TieredCache, mark_loop
from ...cache._disk import disk_cap
from ...cache._settings import CacheConfig, ConfigLike, for_long_work, resolve_config
from .._fsspec import filesystem_over
from .._objects import (
    DEFAULT_BLOCK_SIZE,
    Blob,
    Catalog,
    LocalBlob,
    RemoteBlob,
    Url,
    clean_url,
    entry_in,
    is_plain_local,
    locate,
    prefetch_together,
)


class Store:
    """Hands out blobs. Safe across threads and forks, and picklable.

    This class reads local files in place; `_CachedStore` reads everything else.
    """

    is_local = True

    def __init__(self, config: CacheConfig) -> None:
        self.config = config

    @property
    def prefetch_bytes(self) -> int:
        """How far prefetching may run ahead without evicting itself."""
        return 2**40

    @on_first_use
    def disk_bytes(self) -> int:
        """The cache folder's cap, for planning: its own limit if it has one."""
        return disk_cap(self.config)

    @on_first_use
    def fs(self) -> AbstractFileSystem:
        """Cached info, ls, glob, find and exists; writes pass through."""
        return LocalFileSystem()

    def describe(self, path: str) -> str:
        """The path as a URL free of credentials, for messages."""
        return path

    def join(self, folder: str, name: str) -> str:
        """A path inside a folder. An HTTP query is kept, and the name is escaped for it."""
        return f"{folder.rstrip('/')}/{name}"

    def split(self, path: str) -> tuple[str, str]:
        """The folder and the name that `join` would make this path from."""
        folder, _, name = path.rpartition("/")
        return folder, name

    def is_top(self, path: str) -> bool:
        """Whether it is a folder with nothing beside it that can be asked for: a Hub repository."""
        return False

    def open(self, path: str) -> Blob:
        """The current version, within `max_staleness`. A folder is a FileNotFoundError too."""
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{path} does not exist or is not a file; check the path")
        return LocalBlob(path, block_size=self.config.block_size or DEFAULT_BLOCK_SIZE)

    def open_together(self, paths: Iterable[str]) -> dict[str, Blob]:
        """Those of `paths` that are files, at versions that were all current at one moment.

        Costs at most one concurrent round of metadata requests, and none when warm. To tie a file
        that was already read (an index) to others, include it and compare its version.
        """
        return {path: self.open(path) for path in paths if os.path.isfile(path)}

    def open_listed(self, paths: Iterable[str]) -> list[Blob]:
        """Many files, with one listing for each crowded folder instead of a request a file."""
        return [self.open(path) for path in paths]

    def prefetch_together(self, blobs: Iterable[Blob]) -> Sequence[tuple[Blob, Task]]:
        """Start fetching many small blobs, far more cheaply. Wait for the tasks, or cancel them.

        A task may end with its blob's bytes, which saves reading them.
        """
        return []

    def declare_loop(
        self, blobs: Sequence[Blob], *, window_bytes: int, windows: Iterable[tuple[int, int]] = ()
    ) -> None:
        """Say that these blobs are read over and over, `window_bytes` of them in use at a time.

        If they exceed the cache, a fixed share (the same in every process) stays resident and the
        rest takes turns in the window. The marks live on the blobs, and survive pickling.
        `windows` tells a trace what the window would be, by the bytes fetched ahead.
        """
        sources = [blob.source for blob in blobs if isinstance(blob, RemoteBlob)]
        mark_loop(sources, self.config, window_bytes=window_bytes)
        if sources and (recorder := sources[0].catalog.recorder):
            traces = [source.trace for source in sources if source.trace]
            recorder.loop(traces, sorted(windows) or [(window_bytes, window_bytes)])

    def recall(self, key: str) -> bytes | None:
        """Derived data, such as an index, that `remember` stored and that is still cached."""
        return TieredCache.shared(self.config).recall(key)

    def remember(self, key: str, value: bytes) -> None:
        """Cache derived data. `key` holds its format, and the identity and version it came from."""
        TieredCache.shared(self.config).remember(key, value)


class _CachedStore(Store):
    is_local = False

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog.config)
        self._catalog = catalog

    @property
    def prefetch_bytes(self) -> int:
        return self._catalog.cache.prefetch_bytes

    @on_first_use
    def fs(self) -> AbstractFileSystem:
        return filesystem_over(self._catalog)

    def describe(self, path: str) -> str:
        return self._catalog.backend.describe(path)

    def join(self, folder: str, name: str) -> str:
        return self._catalog.backend.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return self._catalog.backend.split(path)

    def is_top(self, path: str) -> bool:
        return self._catalog.backend.is_top(path)

    def open(self, path: str) -> Blob:
        return RemoteBlob.current(self._catalog, path)

    def open_together(self, paths: Iterable[str]) -> dict[str, Blob]:
        pinned = {self._catalog.pin(path): path for path in paths}
        return {
            pinned[path]: RemoteBlob.of_record(self._catalog, path, record)
            for path, record in self._catalog.together(pinned).items()
            if (entry := entry_in(record)) and entry.is_file
        }

    def open_listed(self, paths: Iterable[str]) -> list[Blob]:
        pinned = [self._catalog.pin(path) for path in paths]
        records = zip(pinned, self._catalog.each(pinned), strict=True)
        return [RemoteBlob.of_record(self._catalog, path, record) for path, record in records]

    def prefetch_together(self, blobs: Iterable[Blob]) -> Sequence[tuple[Blob, Task]]:
        own = (it for it in blobs if isinstance(it, RemoteBlob))
        return prefetch_together(self._catalog, own)


def open_store(
    url: Url,
    *,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> tuple[Store, str]:
    """The store that holds `url`, and the path in it. The path may be a glob.

    A Hub branch is resolved here, so that all paths made from the result name one commit.
    """
    store, path = open_store_to_write(
        url, config=config, storage_options=storage_options, **settings
    )
    return store, store._catalog.pin(path) if isinstance(store, _CachedStore) else path


def open_store_to_write(
    url: Url,
    *,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> tuple[Store, str]:
    """Like `open_store`, but a branch stays a branch, since nothing can be added to a commit."""
    resolved, url = resolve_config(config, settings), clean_url(url)
    if is_plain_local(url):
        return Store(resolved), str(LocalFileSystem._strip_protocol(url))
    catalog, path = locate(url, for_long_work(resolved), storage_options)
    return _CachedStore(catalog), path
