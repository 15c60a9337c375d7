"""The cache's settings, checked once and then frozen."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from .._base import parse_duration, parse_size
from ._places import default_cache_dir
from ._prefixes import covers, lies_under, parse_prefix
from ._sources import Layer, fsspec_options, read_layers
from ._spellings import main_scheme, without_prefix

MAX_BLOCK_SIZE = 2**30
MAX_CONCURRENCY = 1024
_SHORT_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 30.0, 600.0
PER_OBJECT_NAMES = ("block_size", "max_staleness", "offline", "stale_on_error")
_NOT_SETTINGS = {"config", "fs", "target_protocol", "target_options", "skip_instance_cache"}
_SHARED_OPTIONS = ("endpoint_url", "profile")
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


class DefaultCap(int):
    """A `disk_bytes` that nobody chose, and which therefore leaves more of the volume free."""


_DEFAULT_CAP = 50 * 2**30


def _parse_cap(value: object, *, name: str) -> int:
    is_unset = value is _DEFAULT_CAP or isinstance(value, DefaultCap)  # an equal number is a choice
    return DefaultCap(_DEFAULT_CAP) if is_unset else parse_size(value, name=name)


def _parse_folder(value: object, *, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "://" in str(value):
        raise ValueError(f"{name} is {value!r}; set it to a folder on a local disk")
    return _absolute(value, name=name)


def _absolute(path: str | os.PathLike[str], *, name: str) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{name} is {path!r}, in an unknown home folder; spell it out") from None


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


def _parse_trace(value: object, *, name: str) -> Path | None:
    text = str(value).strip()
    switch = _SWITCHES.get(text.lower())
    if value is None or not text or switch is False:
        return None
    if switch or not isinstance(value, str | os.PathLike) or "://" in text:
        raise ValueError(f'{name} is {value!r}; set it to a local file, such as "reads.trace"')
    return _absolute(text, name=name)


def _parse_patience(value: object, *, name: str) -> float | None:
    is_unset = value is None or str(value).strip().lower() in ("", "auto")
    return None if is_unset else parse_duration(value, name=name)


def _parse_shared_cache(value: object, *, name: str) -> Path | str | None:
    text = without_prefix(str(value).strip())
    switch = _SWITCHES.get(text.lower())
    if value is None or switch is False or text.lower() in ("", "none"):
        return None
    scheme, mark, rest = text.partition("://")
    place, _, query = rest.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if "@" in unquote(rest) or options.keys() - _SHARED_OPTIONS:  # not quoted: it may be a secret
        raise ValueError(
            f"{name} has a user or an unknown option; after the ? it takes only "
            f"{' and '.join(_SHARED_OPTIONS)}, so keep credentials in a profile"
        )
    if switch or not isinstance(value, str | os.PathLike) or (mark and not (scheme and place)):
        raise ValueError(f'{name} is {value!r}; set it to a folder, or a URL such as "s3://cache"')
    if not mark or main_scheme(scheme.lower()) == "file":
        return _absolute(rest if mark else text, name=name)
    return f"{scheme.lower()}://{rest}"


def _parse_prefixes(value: object, *, name: str) -> dict[str, dict[str, Any]]:
    where, parsed = name.removeprefix("prefix"), dict[str, dict[str, Any]]()
    if not isinstance(value, Mapping) or not all(isinstance(it, Mapping) for it in value.values()):
        raise ValueError(
            f'{name} must hold a table for each URL; write it as in [prefix."s3://bucket/data/"]'
        )
    for url, table in value.items():
        prefix = parse_prefix(url, where=where)
        inside = f" for the prefix {prefix!r}{where}"
        if prefix in parsed:
            raise ValueError(f"the prefix {prefix!r}{where} has two spellings; keep one of them")
        for shared in table.keys() & _PARSERS.keys() - set(PER_OBJECT_NAMES):
            raise ValueError(
                f"{shared}{inside} applies to the whole cache; move it above the prefix tables, "
                f"which take {', '.join(PER_OBJECT_NAMES)}"
            )
        parsed[prefix] = _parse_settings(table, where=inside)
    return dict(sorted(parsed.items()))  # so each comes after those that cover it


_PARSERS: dict[str, Callable[..., Any]] = {
    "cache_dir": _parse_folder,
    "block_size": _parse_block_size,
    "memory_bytes": parse_size,
    "disk_bytes": _parse_cap,
    "max_staleness": parse_duration,
    "concurrency": _parse_concurrency,
    "offline": _parse_switch,
    "stale_on_error": _parse_switch,
    "patience": _parse_patience,
    "shared_cache": _parse_shared_cache,
    "trace": _parse_trace,
    "prefix": _parse_prefixes,
}
SETTING_NAMES = tuple(_PARSERS)
PLAIN_NAMES = tuple(name for name in _PARSERS if name != "prefix")


def _parse_settings(settings: Mapping[str, object], *, where: str = "") -> dict[str, Any]:
    for name in settings.keys() - _PARSERS.keys():
        nearest = difflib.get_close_matches(str(name).lower(), SETTING_NAMES, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(SETTING_NAMES)}"
        raise ValueError(f"{name!r}{where} is not a millpond setting; {advice}")
    return {name: _PARSERS[name](value, name=name + where) for name, value in settings.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheConfig:
    """How much the cache may hold, and how long it trusts what it holds.

    Sizes and durations may be given as text, such as "16MiB" or "5m".
    """

    cache_dir: Path = field(default_factory=default_cache_dir)
    block_size: int = 4 * 2**20  # bytes; 0 turns caching off
    memory_bytes: int = 256 * 2**20  # per process; 0 turns the tier off
    disk_bytes: int = _DEFAULT_CAP  # for all processes together; 0 turns the tier off
    max_staleness: float = 60.0  # seconds; 0 confirms on every open, inf never does
    concurrency: int = 32  # requests in flight
    offline: bool = False
    stale_on_error: bool = False
    trace: Path | None = None  # a file that records reads, for `millpond tune`
    # Per-object settings for the URLs under each key. The longest key that sets one wins.
    prefix: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    # Seconds to wait out an outage. None is 30 for a single read, and 600 for long work.
    patience: float | None = None
    # A folder or URL that hosts share, asked after the local disk and before the store.
    shared_cache: Path | str | None = None

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            object.__setattr__(self, name, parse(getattr(self, name), name=name))

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: object) -> Self:
        """Defaults, then config files (or `path`), then MILLPOND_* variables, then `overrides`."""
        return cls(**merge([*read_layers(path, PLAIN_NAMES), Layer("", overrides)])[0])

    def for_url(self, url: str) -> "CacheConfig":
        """The settings for one object, with its prefixes' tables applied."""
        if not self.prefix:
            return self
        tables = (table for prefix, table in self.prefix.items() if covers(prefix, url))
        return _with(self, tuple(item for table in tables for item in table.items()))


def _unpickle(config: CacheConfig, values: list[Any]) -> None:
    """A pickle holds the fields by position, so new ones go last, and take their defaults."""
    names = (it.name for it in dataclasses.fields(config))
    CacheConfig.__init__(config, **dict(zip(names, values, strict=False)))


# From outside, since `dataclass` replaces the class's own before Python 3.11.4.
setattr(CacheConfig, "__setstate__", _unpickle)  # noqa: B010


@lru_cache(256)
def _with(config: CacheConfig, changes: tuple[tuple[str, Any], ...]) -> CacheConfig:
    return dataclasses.replace(config, prefix={}, **dict(changes))


def for_long_work(config: CacheConfig) -> CacheConfig:
    """The settings for loaders, loads, fetches and models, which have more to lose by giving up."""
    if config.patience is not None:
        return config
    return dataclasses.replace(config, patience=_LONG_PATIENCE_SECONDS)


def patience_of(config: CacheConfig) -> float:
    if config.stale_on_error:
        return 0.0
    return _SHORT_PATIENCE_SECONDS if config.patience is None else config.patience


def for_listing(config: CacheConfig, url: str) -> CacheConfig:
    """A listing vouches for all that it shows, so the strictest staleness below it applies."""
    own = config.for_url(url)
    limits = [
        table["max_staleness"]
        for prefix, table in config.prefix.items()
        if "max_staleness" in table and lies_under(prefix, url)
    ]
    return _with(own, (("max_staleness", min(own.max_staleness, *limits)),)) if limits else own


Origins = dict[tuple[str, str], str]  # by prefix ("" for none) and setting


def merge(layers: Iterable[Layer]) -> tuple[dict[str, Any], Origins]:
    """The settings that the layers give, weakest first, and where each came from.

    A variable or an argument outranks earlier prefix tables too: whoever asks for `offline` or
    `max_staleness=0` there means it for every URL.
    """
    merged, origins, tables = dict[str, Any](), Origins(), dict[str, dict[str, Any]]()
    for origin, given, is_file in layers:
        settings = _parse_settings(given, where=f" in {origin}" if origin else "")
        for name, value in settings.items():
            if name != "prefix":
                if is_file and isinstance(value, Path) and "://" not in str(given[name]):
                    value = Path(origin).absolute().parent / Path(given[name]).expanduser()
                merged[name], origins["", name] = value, origin
                for table in () if is_file else tables.values():
                    table.pop(name, None)
        for prefix, table in settings.get("prefix", {}).items():
            tables.setdefault(prefix, {}).update(table)
            origins |= {(prefix, name): origin for name in table}
    return merged | {"prefix": {prefix: it for prefix, it in tables.items() if it}}, origins


ConfigLike = CacheConfig | str | os.PathLike[str] | None


def override(config: CacheConfig, settings: Mapping[str, object]) -> CacheConfig:
    if not settings:
        return config
    layers = [Layer("", {"prefix": config.prefix}), Layer("", settings)]
    return dataclasses.replace(config, **merge(layers)[0])


def explain_config(
    path: str | os.PathLike[str] | None, settings: Mapping[str, object]
) -> tuple[CacheConfig, Origins]:
    """All sources together. fsspec's config ranks where fsspec puts it: below the arguments."""
    options = fsspec_options()
    ours = {name: value for name, value in options.items() if name not in _NOT_SETTINGS}
    layers = read_layers(path or options.get("config"), PLAIN_NAMES)
    merged, origins = merge([*layers, Layer("fsspec's config", ours), Layer("", settings)])
    return CacheConfig(**merged), origins


def resolve_config(config: ConfigLike, settings: Mapping[str, object]) -> CacheConfig:
    """What a function's `config=None, **settings` arguments stand for."""
    if isinstance(config, CacheConfig):
        return override(config, settings)
    return explain_config(config, settings)[0]
