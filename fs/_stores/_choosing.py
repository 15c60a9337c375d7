"""From a scheme and options, or the user's own filesystem, to the backend that reads it."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import fsspec.config
from fsspec import AbstractFileSystem
from fsspec.utils import get_protocol

from ...cache._base import ForkSafeLock, Lru
from ...cache._counting import CacheStats
from ._backend import Backend, Target
from ._table import STORES, kind_of

_READING_METHODS = {"cat_file", "_cat_file", "info", "_info", "open", "_open"}
_STORE_VARIABLES = ("AWS_", "HF_", "AZURE_", "STORAGE_EMULATOR", "GOOGLE_", "SSL_CERT")

_shared: Lru[object, Backend] = Lru(32)
_sharing = ForkSafeLock()


def target_of(fs: AbstractFileSystem) -> Target:
    protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
    return Target(protocol, dict(fs.storage_options), fs)


def backend_for(spec: Target, stats: CacheStats) -> Backend:
    """Shared where possible, since each holds connections."""
    if spec.instance is not None:
        return _make(spec, stats)
    spec = spec._replace(options=_with_fsspec_config(spec))
    variables = [
        (name, os.environ[name]) for name in os.environ if name.startswith(_STORE_VARIABLES)
    ]
    place = os.getcwd() if kind_of(spec.protocol).is_archive else None
    key = (spec.protocol, _hashable(spec.options), tuple(variables), place, id(stats))
    with _sharing:
        if not (backend := _shared.get(key)):
            _shared.put(key, backend := _make(spec, stats))
        return backend


def _hashable(value: object) -> object:
    """Live objects count by identity; a shared backend keeps them alive, so ids are not reused."""
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    return value if value is None or isinstance(value, str | int | float) else ("id", id(value))


def _with_fsspec_config(spec: Target) -> dict[str, Any]:
    kind = kind_of(spec.protocol)
    options: dict[str, Any] = {}
    for name in kind.spellings if kind.backend else [spec.protocol]:
        options |= fsspec.config.conf.get(name, {})
    options |= spec.options
    options.pop("skip_instance_cache", None)
    return options


def _make(spec: Target, stats: CacheStats) -> Backend:
    registered = fsspec.registry.get(spec.protocol)
    given = registered if spec.instance is None else type(spec.instance)
    for kind in STORES:
        if not (kind.backend and kind.client):
            continue
        if _is_client(given, kind.client) if given else spec.protocol in kind.spellings:
            module, _, name = kind.backend.partition(".")
            return getattr(importlib.import_module(f".{module}", __package__), name)(spec, stats)
    archive = spec.options.get("fo")
    if kind_of(spec.protocol).is_archive and isinstance(archive, str) and "::" not in archive:
        from ._archive import ArchiveBackend

        protocol = spec.options.get("target_protocol") or get_protocol(archive)
        holder = backend_for(Target(protocol, spec.options.get("target_options") or {}), stats)
        return ArchiveBackend(spec, stats, holder)
    return Backend(spec, stats)


def _is_client(given: type, client: str) -> bool:
    """Someone else's subclass that reads its own way may give other bytes, so it is no match."""
    original = next((kind for kind in given.__mro__ if kind.__name__ == client), None)
    return original is not None and not any(
        _READING_METHODS & vars(kind).keys() and _package(kind) != _package(original)
        for kind in given.__mro__[: given.__mro__.index(original)]
    )


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
