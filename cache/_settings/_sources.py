"""Where settings come from: TOML files, environment variables and fsspec's config."""

import difflib
import json
import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ._places import config_folders

FORMAT_VERSION = 1
FILE_NAME = "millpond.toml"
_MAX_FILE_BYTES = 2**20
_MAX_KEY_PARTS = 32  # tomllib's memory grows with the square of their number
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{_MAX_KEY_PARTS}}}"
_UNDECODED = re.compile("[\udc80-\udcff]")

_log = logging.getLogger("millpond.cache")


class Layer(NamedTuple):
    """The settings from one source."""

    origin: str  # for people
    settings: Mapping[str, Any]
    is_file: bool = False


def read_layers(path: str | os.PathLike[str] | None, names: Sequence[str]) -> Iterator[Layer]:
    """Each source of settings, weakest first."""
    for folder in config_folders():
        if os.path.isfile(file := folder / FILE_NAME):
            yield read_file(file)
    if named := path or os.environ.get("MILLPOND_CONFIG"):
        file = Path(os.path.expanduser(named))
        if not file.exists():
            raise FileNotFoundError(f"the config file {file} does not exist; check its path")
        yield read_file(file)
    elif nearest := _nearest_project_file():
        yield nearest
    variables = {f"MILLPOND_{name.upper()}": name for name in names}
    for variable in [name for name in os.environ if name.startswith("MILLPOND_")]:
        if variable not in variables:
            _warn_if_misspelt(variable, tuple(names))
        elif value := os.environ.get(variable, "").strip():
            yield Layer(variable, {variables[variable]: value})


def fsspec_options() -> Mapping[str, Any]:
    """What fsspec's own config says of the protocol `millpond`."""
    import fsspec.config  # the one use of fsspec here, and `BlockCache` has no need of it

    return fsspec.config.conf.get("millpond", {})


@cache
def _warn_if_misspelt(variable: str, names: tuple[str, ...]) -> None:
    """Other parts of millpond have variables too, so an unknown one is no error."""
    typed = variable.removeprefix("MILLPOND_").lower()
    for nearest in difflib.get_close_matches(typed, names, n=1, cutoff=0.8):
        _log.warning("%r is ignored; did you mean MILLPOND_%s?", variable, nearest.upper())


def _nearest_project_file() -> Layer | None:
    try:
        here = Path.cwd()
    except FileNotFoundError:  # it has been removed
        return None
    for folder in (here, *here.parents):
        if os.path.isfile(file := folder / FILE_NAME):
            return read_file(file)
        file = folder / "pyproject.toml"
        # Someone else's broken pyproject.toml is not our business unless it mentions us.
        is_readable = os.path.isfile(file) and os.access(file, os.R_OK)
        mentions_us = is_readable and b"millpond" in file.read_bytes().replace(b"\0", b"")  # UTF-16
        if mentions_us and (layer := read_file(file)).settings:
            return layer
    return None


def read_text(file: Path) -> tuple[str, str]:
    """The text and its encoding. Bytes that are not Unicode survive: comments may hold them."""
    with open(file, "rb") as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{file} is over 1 MiB, too large for a config file; check its path")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding, "surrogateescape"), encoding
    except UnicodeDecodeError as cause:
        raise ValueError(f"{file} is not text; save it as UTF-8") from cause


def setting_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def is_pyproject(file: Path, table: Mapping[str, Any]) -> bool:
    """Whether our settings belong in the file's [tool.millpond] table."""
    return file.name == "pyproject.toml" or isinstance(table.get("tool"), dict)


def read_file(file: Path) -> Layer:
    text = read_text(file)[0]
    if text.count(".") >= _MAX_KEY_PARTS and re.search(_LONG_KEY, text):
        raise ValueError(f"{file} has a key of over {_MAX_KEY_PARTS} parts; check its path")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ValueError(
            f'{file} is not valid TOML: {cause}; write settings as in disk_bytes = "20GB"'
        ) from cause
    if is_pyproject(file, table):
        tools = table.get("tool", {})
        if file.name == FILE_NAME and len(table) > 1:
            raise ValueError(f"{file} has settings outside [tool.millpond]; remove that heading")
        table = tools.get("millpond", {}) if isinstance(tools, dict) else None
        if not isinstance(table, dict):
            raise ValueError(f"tool.millpond in {file} is no table; write it as [tool.millpond]")
    settings = _tidy(table, file)
    if (version := str(settings.pop("version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise ValueError(
            f"{file} is in config format {version}, and this millpond reads format "
            f"{FORMAT_VERSION}; upgrade millpond"
        )
    if isinstance(tables := settings.get("prefix"), dict):
        _require_unicode(list(tables), file)
        settings["prefix"] = {
            prefix: _tidy(it, file) if isinstance(it, dict) else it for prefix, it in tables.items()
        }
    return Layer(str(file), settings, is_file=True)


def _tidy(table: dict[str, Any], file: Path) -> dict[str, Any]:
    _require_unicode([*table, *table.values()], file)
    settings = {setting_name(key): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"{file} gives one setting under two spellings; keep one of them")
    return settings


def _require_unicode(values: list[object], file: Path) -> None:
    if any(isinstance(value, str) and _UNDECODED.search(value) for value in values):
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8")
