"""The cache's settings, with what fsspec's own config says of millpond."""

import os
from collections.abc import Mapping
from typing import Any

import fsspec.config

from ..cache._config import PLAIN_NAMES, CacheConfig, ConfigLike, Origins, merge, override
from ..cache._config_sources import Layer, read_layers

_NOT_SETTINGS = {"config", "fs", "target_protocol", "target_options", "skip_instance_cache"}


def _fsspec_options() -> Mapping[str, Any]:
    return fsspec.config.conf.get("millpond", {})


def explain_config(
    path: str | os.PathLike[str] | None, settings: Mapping[str, object]
) -> tuple[CacheConfig, Origins]:
    """fsspec's config ranks where fsspec itself puts it: just below the arguments."""
    options = _fsspec_options()
    ours = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
    layers = read_layers(path or options.get("config"), PLAIN_NAMES)
    merged, origins = merge([*layers, Layer("fsspec's config", ours), Layer("", settings)])
    return CacheConfig(**merged), origins


def resolve_config(config: ConfigLike, settings: Mapping[str, object]) -> CacheConfig:
    """What a function's `config=None, **settings` arguments stand for."""
    if isinstance(config, CacheConfig):
        return override(config, settings)
    return explain_config(config, settings)[0]


def without_fsspec_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec adds its config to a filesystem's arguments, where it would outrank `config=`."""
    options = _fsspec_options()
    return {name: it for name, it in arguments.items() if options.get(name, options) is not it}
