"""Writes config files: a commented one to start from, and changes that keep the user's text."""

import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .._base import format_setting, replacing
from ._config import CacheConfig, merge
from ._prefixes import prefix_for
from ._sources import FORMAT_VERSION, is_pyproject, read_file, read_text, setting_name

_MEANINGS = {
    "cache_dir": "A folder on a local disk. A relative path starts from this file.",
    "disk_bytes": "The most that the folder holds, for all processes together. 0 turns it off.",
    "memory_bytes": "Blocks kept in memory by each process. 0 turns that off.",
    "block_size": "The unit of fetching. Changing it orphans the blocks already cached.",
    "max_staleness": 'How long an answer is trusted. 0 confirms on every open, "inf" never does.',
    "concurrency": "Requests in flight in each process.",
    "offline": "Serve what is cached, whatever its age, and contact nobody.",
    "stale_on_error": "The same, but only while the store is unreachable.",
    "patience": "How long to wait out an outage. auto is 10m for long work, 30s for one read.",
    "shared_cache": "A folder or URL that hosts share, asked before the store. Off by default.",
    "trace": "Record all reads in this file, for `millpond tune`. Off unless it is set.",
}
_EXAMPLES = {
    "cache_dir": "~/.cache/millpond",
    "shared_cache": "/mnt/shared/millpond",
    "trace": "reads.trace",
}
_OPENING = """\
# Settings for millpond. Remove the "#" before one to change it.
# MILLPOND_* variables and arguments override this file; `millpond config show` tells which won.
# Sizes may be written as "16MiB" or "1.5 GB", and durations as "90s" or "5m".
"""
_PREFIX_EXAMPLE = """\
# block_size, max_staleness, offline and stale_on_error can differ for the URLs under a prefix.
# [{table}prefix."s3://bucket/releases/"]
# max_staleness = "inf"
"""


def _as_toml(name: str, value: object) -> object:
    text = format_setting(name, value)
    return value if isinstance(value, bool) else int(text) if text.isdecimal() else text


def starter_text(*, for_pyproject: bool) -> str:
    import tomlkit

    defaults, heading = CacheConfig(), "[tool.millpond]\n" * for_pyproject
    parts = [f"{heading}{_OPENING}version = {FORMAT_VERSION}\n"]
    for name, meaning in _MEANINGS.items():
        value = _as_toml(name, _EXAMPLES.get(name) or getattr(defaults, name))
        parts.append(f"# {meaning}\n# {tomlkit.dumps({name: value})}")
    return "\n".join([*parts, _PREFIX_EXAMPLE.format(table="tool.millpond." * for_pyproject)])


def write_starter(file: Path, *, replace: bool) -> None:
    """A pyproject.toml gains a table, and is never replaced."""
    is_shared = file.name == "pyproject.toml"
    text, encoding, newline = _existing(file) if is_shared else ("", "utf-8", "\n")
    if text and (read_file(file).settings or "millpond" in tomllib.loads(text).get("tool", {})):
        raise FileExistsError(f"{file} already has a [tool.millpond] table; edit that")
    if file.exists() and not (is_shared or replace):
        raise FileExistsError(f"{file} exists already; edit it, or replace it with --force")
    text = f"{text.rstrip()}\n\n" if text else ""
    _save(file, text + starter_text(for_pyproject=is_shared), encoding, newline)


def update_settings(
    file: Path,
    settings: Mapping[str, object],
    tables: Mapping[str, Mapping[str, object]] | None = None,
) -> list[str]:
    """Set these, and those of prefixes, in the file or a new one. Names those that it changed."""
    present = merge([read_file(file)])[0] if file.exists() else {"prefix": {}}
    changed = [name for name, value in settings.items() if present.get(name) != value]
    changed_under = [
        (prefix, name, value)
        for prefix, table in (tables or {}).items()
        for name, value in table.items()
        if present["prefix"].get(prefix, {}).get(name) != value
    ]
    if not (changed or changed_under):
        return []
    text, encoding, newline = _existing(file)
    text += "\n" if text and not text.endswith("\n") else ""
    for name in changed:
        text = _with_setting(file, text, name, _as_toml(name, settings[name]))
    for prefix, name, value in changed_under:
        text = _with_prefix_setting(file, text, prefix, name, _as_toml(name, value))
    _save(file, text, encoding, newline)
    return changed + [f"{name} for {prefix}" for prefix, name, _ in changed_under]


def _with_prefix_setting(file: Path, text: str, prefix: str, name: str, value: object) -> str:
    import tomlkit

    table = document = tomlkit.parse(text)
    heading = ["tool", "millpond"] * is_pyproject(file, document)
    for key in heading:
        table = table.get(key, {})
    heading.append(next((key for key in table if setting_name(key) == "prefix"), "prefix"))
    for spelling, own in table.get(heading[-1], {}).items():
        if prefix_for(spelling) == prefix:
            own[next((key for key in own if setting_name(key) == name), name)] = value
            return tomlkit.dumps(document)
    title = ".".join(tomlkit.key(key).as_string() for key in (*heading, prefix))
    return text + "\n" * bool(text) + f"[{title}]\n{tomlkit.dumps({name: value})}"


def _with_setting(file: Path, text: str, name: str, value: object) -> str:
    import tomlkit

    table = document = tomlkit.parse(text)
    if is_pyproject(file, document):
        tools = document.setdefault("tool", tomlkit.table(is_super_table=True))
        table = tools.setdefault("millpond", tomlkit.table())
    spelling = next((key for key in table if setting_name(key) == name), None)
    table[spelling or name] = value
    # tomlkit puts a new key last, where it would part the next table from its comment.
    for at in () if spelling else _places_for(name, text):
        edited = text[:at] + tomlkit.dumps({name: value}) + text[at:]
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited) == document.unwrap():
                return edited
    return tomlkit.dumps(document)


def _places_for(name: str, text: str) -> list[int]:
    """Where a new line may go, best first: after its commented-out self, or another setting."""
    patterns = (rf"#[ \t]*{name}[ \t]*=", rf"({'|'.join(_MEANINGS)})[ \t]*=", r"\[tool\.millpond\]")
    found = (re.finditer(rf"(?m)^[ \t]*{pattern}.*\n", text) for pattern in patterns)
    return [line.end() for lines in found for line in reversed(list(lines)[:64])] + [0]


def _existing(file: Path) -> tuple[str, str, str]:
    """The text with plain newlines, its encoding, and the newline that it was saved with."""
    text, encoding = read_text(file) if file.exists() else ("", "utf-8")
    return text.replace("\r\n", "\n"), encoding, "\r\n" if "\r\n" in text else "\n"


def _save(file: Path, text: str, encoding: str, newline: str) -> None:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as cause:
        raise ValueError(
            f"{file} is laid out in a way that we cannot edit; edit it by hand"
        ) from cause
    replace_file(file, text.replace("\n", newline).encode(encoding, "surrogateescape"))


def replace_file(file: Path, data: bytes) -> None:
    """For a file that the user named, so with errors that say what to do."""
    if file.is_file() and not os.access(file, os.W_OK):
        raise PermissionError(f"{file} is read-only; make it writable, or name another file")
    try:
        with replacing(file) as draft:
            draft.write(data)
    except OSError as cause:
        raise OSError(f"cannot write {file}: {cause.strerror}; check its folder") from cause
