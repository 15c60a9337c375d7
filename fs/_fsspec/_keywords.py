"""Keywords that a store's own filesystem takes, and that may choose other content than the path's.

Dropping one would give another version's bytes. A keyword that names one file's version becomes
part of the path, where the store can spell it so. Any other call goes to the store, past the cache.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

# fsspec's own, and those that only tune how a store's client transfers.
_HARMLESS = frozenset(
    {"assume_literal", "autocommit", "batch_size", "block_size", "blocksize", "cache_options"}
    | {"cache_type", "callback", "chunk_size", "chunksize", "concurrency", "consistency", "detail"}
    | {"end", "expand_info", "fill_cache", "max_concurrency", "maxdepth", "on_error", "recursive"}
    | {"refresh", "size", "start", "timeout", "topdown", "total", "update_cache", "withdirs"}
)
_ON_ONE_FILE = ("_open", "cat_file", "get_file", "info", "exists", "lexists")
_ON_MANY = ("cat", "cat_ranges", "get", "ls", "walk", "find", "glob", "du", "expand_path")


def heeding_keywords(filesystem: _Class) -> _Class:
    """Guards the reading methods. The class supplies `_at_version` and `_past_the_cache`."""
    for name in _ON_ONE_FILE + _ON_MANY:
        setattr(filesystem, name, _heeding(getattr(filesystem, name), name))
    return filesystem


def spelled_out(keywords: Iterable[str]) -> str:
    """Their names alone, since a value may be a credential."""
    return ", ".join(f"{keyword}=" for keyword in keywords)


def _heeding(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    _, path_name, *others = inspect.signature(method).parameters
    known = _HARMLESS | {path_name, *others}

    @functools.wraps(method)
    def heed(self: Any, *args: Any, **options: Any) -> Any:
        if not options or known.issuperset(options):
            return method(self, *args, **options)
        choices = {
            keyword: value
            for keyword, value in options.items()
            if keyword not in known and value is not None and value is not False
        }
        if not choices or (name == "_open" and _mode(*args[1:], **options) != "rb"):
            return method(self, *args, **options)
        path, *rest = args or [options.pop(path_name)]
        if name in _ON_ONE_FILE and (versioned := self._at_version(path, choices)):
            plain = {keyword: it for keyword, it in options.items() if keyword not in choices}
            return method(self, versioned, *rest, **plain)
        if name == "cat_file":  # s3fs has `version_id` where fsspec has `start`
            options, rest = dict(zip(("start", "end"), rest, strict=False)) | options, []
        with self._past_the_cache(path, choices) as (store, own_path):
            return getattr(store, name)(own_path, *rest, **options)

    return heed


def _mode(mode: str = "rb", *args: Any, **options: Any) -> str:
    return mode
