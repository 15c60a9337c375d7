"""A snapshot as ordinary files, for tools that take only paths."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ...cache._base import digest
from ...cache._disk import TreeFile, provide_tree
from ...cache._settings import ConfigLike, for_long_work, resolve_config
from .._objects import (
    Catalog,
    Progress,
    RemoteBlob,
    Selection,
    Url,
    chunks_of,
    clean_url,
    is_plain_local,
    locate,
    require_files,
    select,
)
from .._stores.transport import ObjectChangedError, missing_error


def local_path(
    url: Url,
    *,
    include: str | Sequence[str] | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> str:
    """The path of a read-only copy of a file or folder, which lasts until this process exits.

    `include` keeps only the names within a folder that match one of its patterns, in which `*`
    matches slashes too. A local path is returned as it is.
    """
    resolved, url = resolve_config(config, settings), clean_url(url)
    if is_plain_local(url):
        if not os.path.exists(path := str(LocalFileSystem._strip_protocol(url))):
            raise missing_error(path)
        return path
    catalog, path = locate(url, for_long_work(resolved), storage_options)
    patterns = [include] if isinstance(include, str) else include
    with suppress(ObjectChangedError):  # which has voided the listing, so list again
        return copy_of(_select(catalog, path, patterns))
    return copy_of(_select(catalog, path, patterns))


def _select(catalog: Catalog, path: str, include: Sequence[str] | None) -> Selection:
    selection = select(catalog, path, include=include)
    if not selection.files and include is not None:
        url = catalog.backend.describe(path)
        raise FileNotFoundError(f"no file in {url} matches {list(include)}; check both")
    return require_files(selection, path)


def copy_of(selection: Selection, *, lease: float = 0, progress: Progress | None = None) -> str:
    blobs = selection.blobs()
    if selection.is_single_file:
        return copy_of_file(selection.catalog, *blobs.values(), lease=lease, progress=progress)
    label = selection.catalog.backend.describe(selection.root)
    return _provide(selection.catalog, label, blobs, lease, progress)


def copy_of_file(
    catalog: Catalog, blob: RemoteBlob, *, lease: float = 0, progress: Progress | None = None
) -> str:
    name = catalog.backend.split(blob.path)[1].rpartition("/")[2] or "file"
    return os.path.join(_provide(catalog, blob.url, {name: blob}, lease, progress), name)


def _provide(
    catalog: Catalog,
    label: str,
    blobs: Mapping[str, RemoteBlob],
    lease: float,
    progress: Progress | None,
) -> str:
    key = digest([(name, blob.identity, blob.version, blob.size) for name, blob in blobs.items()])
    # The copy takes its room first, and the blocks that feed it must fit in what is left.
    spare = max(0, catalog.cache.capacity_bytes - sum(blob.size for blob in blobs.values()))
    room = max(spare, catalog.config.memory_bytes) // 2 // min(len(blobs), 8)
    files = {
        name: TreeFile(blob.size, partial(chunks_of, blob, ahead_bytes=room, progress=progress))
        for name, blob in blobs.items()
    }
    return str(provide_tree(catalog.cache.tiers.disk, key, label, files, lease=lease))
