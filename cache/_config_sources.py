"""Where settings come from: TOML files and environment variables."""

import os
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from platformdirs import site_config_path, user_config_path

FORMAT_VERSION = 1
_FILE_NAME = "millpond.toml"
_MAX_FILE_BYTES = 2**20

Source = tuple[str, dict[str, Any]]  # a name for messages, and the settings found there


def read_sources(path: str | os.PathLike[str] | None, names: Iterable[str]) -> Iterator[Source]:
    """Each source of settings, weakest first."""
    for folder in (site_config_path("millpond"), user_config_path("millpond")):
        if os.path.isfile(file := folder / _FILE_NAME):
            yield str(file), _read_file(file)
    if named := path or os.environ.get("MILLPOND_CONFIG"):
        file = Path(named).expanduser()
        if not file.exists():
            raise FileNotFoundError(f"the config file {file} does not exist; check its path")
        yield str(file), _read_file(file)
    elif nearest := _nearest_project_file():
        yield nearest
    for name in names:
        variable = f"MILLPOND_{name.upper()}"
        if value := os.environ.get(variable, "").strip():
            yield variable, {name: value}


def _nearest_project_file() -> Source | None:
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.isfile(file := folder / _FILE_NAME):
            return str(file), _read_file(file)
        file = folder / "pyproject.toml"
        # Someone else's broken pyproject.toml is not our business unless it mentions us.
        mentions_us = os.access(file, os.R_OK) and b"millpond" in file.read_bytes()
        if mentions_us and (settings := _read_file(file)):
            return str(file), settings
    return None


def _read_file(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{file} is over 1 MiB, too large for a config file; check its path")
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as cause:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from cause
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        raise ValueError(
            f'{file} is not valid TOML: {cause}; write settings as in disk_bytes = "20GB"'
        ) from cause
    if file.name == "pyproject.toml" or isinstance(table.get("tool"), dict):
        table = table.get("tool", {}).get("millpond", {})
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError(f"{file} gives one setting under two spellings; keep one of them")
    if (version := settings.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"{file} is in config format {version!r}, and this millpond reads format "
            f"{FORMAT_VERSION}; upgrade millpond"
        )
    if isinstance(folder := settings.get("cache_dir"), str) and folder and "://" not in folder:
        settings["cache_dir"] = file.absolute().parent / Path(folder).expanduser()
    return settings
