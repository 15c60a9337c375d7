"""The cache's settings, checked once and then frozen."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from platformdirs import user_cache_path

from ._config_sources import read_sources
from ._units import parse_duration, parse_size

MAX_BLOCK_SIZE = 2**30
MAX_CONCURRENCY = 1024
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


def _parse_folder(value: object, *, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "://" in str(value):
        raise ValueError(f"{name} is {value!r}; set it to a folder on a local disk")
    return Path(value).expanduser().absolute()


def _parse_block_size(value: object, *, name: str) -> int:
    if (size := parse_size(value, name=name)) > MAX_BLOCK_SIZE:
        raise ValueError(f'{name} is {value!r}; set it to "1GiB" or less')
    return size


def _parse_concurrency(value: object, *, name: str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= MAX_CONCURRENCY:
        raise ValueError(f"{name} is {value!r}; set it to a whole number, 1 to {MAX_CONCURRENCY}")
    return int(text)


def _parse_switch(value: object, *, name: str) -> bool:
    if (switch := _SWITCHES.get(str(value).strip().lower())) is None:
        raise ValueError(f"{name} is {value!r}; set it to true or false")
    return switch


_PARSERS: dict[str, Callable[..., Any]] = {
    "cache_dir": _parse_folder,
    "block_size": _parse_block_size,
    "memory_bytes": parse_size,
    "disk_bytes": parse_size,
    "max_staleness": parse_duration,
    "concurrency": _parse_concurrency,
    "offline": _parse_switch,
    "stale_on_error": _parse_switch,
}
SETTING_NAMES = tuple(_PARSERS)


def _parse_settings(settings: Mapping[str, object], *, source: str = "") -> dict[str, Any]:
    where = f" in {source}" if source else ""
    for name in settings.keys() - _PARSERS.keys():
        nearest = difflib.get_close_matches(name, SETTING_NAMES, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(SETTING_NAMES)}"
        raise ValueError(f"{name!r}{where} is not a millpond setting; {advice}")
    return {name: _PARSERS[name](value, name=name + where) for name, value in settings.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheConfig:
    """How much the cache may hold, and how long it trusts what it holds.

    Sizes and durations may be given as text, such as "16MiB" or "5m".
    """

    cache_dir: Path = field(default_factory=lambda: user_cache_path("millpond"))
    block_size: int = 4 * 2**20  # bytes; 0 turns caching off
    memory_bytes: int = 256 * 2**20  # per process; 0 turns the tier off
    disk_bytes: int = 50 * 2**30  # for all processes together; 0 turns the tier off
    max_staleness: float = 60.0  # seconds; 0 confirms on every open, inf never does
    concurrency: int = 32  # requests in flight
    offline: bool = False
    stale_on_error: bool = False

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            object.__setattr__(self, name, parse(getattr(self, name), name=name))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: object) -> Self:
        """Defaults, then config files (or `path`), then MILLPOND_* variables, then `overrides`."""
        merged: dict[str, Any] = {}
        for source, settings in read_sources(path, SETTING_NAMES):
            merged |= _parse_settings(settings, source=source)
        return cls(**merged | _parse_settings(overrides))


ConfigLike = CacheConfig | str | os.PathLike[str] | None


def resolve_config(config: ConfigLike, settings: Mapping[str, object]) -> CacheConfig:
    """What a function's `config=None, **settings` arguments stand for."""
    if isinstance(config, CacheConfig):
        return dataclasses.replace(config, **_parse_settings(settings)) if settings else config
    return CacheConfig.load(config, **settings)
