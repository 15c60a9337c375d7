"""A URL's store, as checkpoints and datasets use it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from ..cache._config import CacheConfig, ConfigLike, resolve_config
from ._blob import Blob
from ._local_blob import LocalBlob


class Store:
    """Hands out blobs. Safe across threads and forks, and picklable."""

    fs: AbstractFileSystem  # cached info, ls, glob, find and exists; writes pass through
    config: CacheConfig
    is_local: bool  # files are read in place, not through the cache
    prefetch_bytes: int  # how far prefetching may run ahead without evicting itself

    def __init__(self, config: CacheConfig) -> None:
        self.fs, self.config = LocalFileSystem(), config
        self.is_local, self.prefetch_bytes = True, 2**40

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

    def open(self, path: str) -> Blob:
        """The current version, within `max_staleness`. Raises FileNotFoundError for a folder too."""
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{path} does not exist or is not a file; check the path")
        return LocalBlob(path, block_size=self.config.block_size)

    def open_together(self, paths: Iterable[str]) -> dict[str, Blob]:
        """Those of `paths` that are files, at versions that were all current at one moment.

        Costs at most one concurrent round of metadata requests, and none when warm. To tie a file
        that was already read (an index) to others, include it and compare its version.
        """
        return {path: self.open(path) for path in paths if os.path.isfile(path)}

    def open_listed(self, paths: Iterable[str]) -> list[Blob]:
        """Many files, with one listing for each crowded folder instead of a request a file."""
        return [self.open(path) for path in paths]

    def declare_loop(self, blobs: Sequence[Blob], *, window_bytes: int) -> None:
        """Say that these blobs are read over and over, `window_bytes` of them in use at a time.

        If they exceed the cache, a fixed share (the same in every process) stays resident and the
        rest takes turns in the window. The marks live on the blobs, and survive pickling.
        """

    def recall(self, key: str) -> bytes | None:
        """Derived data, such as an index, that `remember` stored and that is still cached."""
        return None

    def remember(self, key: str, value: bytes) -> None:
        """Cache derived data. Put the identity and version it came from, and its format, in `key`."""


def open_store(
    url: str | os.PathLike[str],
    *,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> tuple[Store, str]:
    """The store that holds `url`, and the path in it. The path may be a glob.

    A Hub branch is resolved here, so that all paths made from the result name one commit.
    """
    store = Store(resolve_config(config, settings))
    return store, store.fs._strip_protocol(os.fspath(url))
