"""A snapshot as ordinary files, for tools that take only paths."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ...cache._disk import TemporaryTree, Tree, TreePlan
from ...cache._records import OfflineError
from ...cache._settings import ConfigLike, resolve_config
from .._objects import Catalog, RemoteBlob, Url, clean_url, file_keep, is_plain_local
from .._stores.transport import missing_error
from ._requests import Request, again_if_changed
from ._trees import build, plan_for, plan_for_file

_in_use: dict[str, list[Tree | TemporaryTree]] = {}  # by path, once for each time it was given out
_temporary_paths: dict[str, str] = {}  # by the key of their plan


def local_path(
    url: Url,
    *,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> str:
    """The path of a read-only copy of a file or folder, which lasts until `release_path` or exit.

    Of the names within a folder, it keeps those that match a pattern of `include` and none of
    `exclude`. In a pattern, `*` matches slashes too. A local path is returned as it is.
    """
    resolved, url = resolve_config(config, settings), clean_url(url)
    if is_plain_local(url):
        if not os.path.exists(path := str(LocalFileSystem._strip_protocol(url))):
            raise missing_error(path)
        return path
    request = Request.of(
        url, resolved, include=include, exclude=exclude, storage_options=storage_options
    )
    try:
        return again_if_changed(lambda: _copy(request), [request])
    except ConnectionError:
        if request.catalog.config_for(request.choice.path).stale_on_error:
            with suppress(OfflineError):  # the store went down part of the way through an update
                return _copy(request.offline())
        raise


def release_path(path: str | os.PathLike[str]) -> None:
    """Let the copy that `local_path` gave be evicted, once each call that gave it is released.

    Any other path, and one that is released already, is left alone.
    """
    with suppress(KeyError, IndexError):
        _in_use[os.path.normpath(path)].pop()


def copy_of_file(catalog: Catalog, blob: RemoteBlob) -> str:
    return _use(catalog, plan_for_file(catalog, blob))


def _copy(request: Request) -> str:
    version = request.version_for_copy()
    tree = _tree(request.catalog, plan := plan_for(version))
    file_keep(request.catalog, version.keep)
    return _hand_out(tree, plan)


def _use(catalog: Catalog, plan: TreePlan) -> str:
    return _hand_out(_tree(catalog, plan), plan)


def _tree(catalog: Catalog, plan: TreePlan) -> Tree | TemporaryTree:
    for tree in _in_use.get(_temporary_paths.get(plan.key, ""), [])[:1]:
        if tree.path.exists():
            return tree
    return build(catalog, plan)


def _hand_out(tree: Tree | TemporaryTree, plan: TreePlan) -> str:
    path = str(tree.path)
    if isinstance(tree, TemporaryTree):
        _temporary_paths[plan.key] = path
    users = _in_use.setdefault(path, [])
    if isinstance(tree, Tree):  # the newest lock does for all, and mappings are limited in number
        users[:] = [tree] * len(users)
    users.append(tree)
    return path
