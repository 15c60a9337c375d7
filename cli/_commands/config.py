import json
import math
from pathlib import Path
from typing import Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import one_line, print_table


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for command in (show, init):
        group.command()(command)
    app.add_typer(group, name="config", help="See the settings in force, or start a config file.")


def show(
    url: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="Show what applies to this object.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each setting's value and where it came from."""
    from ...cache._base import format_setting
    from ...cache._settings import PLAIN_NAMES, covers, explain_config

    settings, origins = explain_config(config, {})
    found = {
        name: (getattr(settings, name), origins.get(("", name), "default")) for name in PLAIN_NAMES
    }
    tables = {
        prefix: {name: (value, origins[prefix, name]) for name, value in table.items()}
        for prefix, table in settings.prefix.items()
    }
    if url is not None:
        for prefix, table in tables.items():
            if covers(prefix, url):
                found |= {
                    name: (value, f'{origin}, [prefix."{prefix}"]')
                    for name, (value, origin) in table.items()
                }
        tables = {}
    if as_json:
        prefixes = {prefix: _for_json(table) for prefix, table in tables.items()}
        print(json.dumps(_for_json(found) | {"prefix": prefixes}))
        return
    for prefix, table in {"": found, **tables}.items():
        if prefix:
            print(f'\n[prefix."{one_line(prefix)}"]')
        rows = [(name, format_setting(name, it), origin) for name, (it, origin) in table.items()]
        print_table(rows, align="<<<")


def _for_json(table: dict[str, tuple[object, str]]) -> dict[str, object]:
    return {
        name: {"value": str(it) if isinstance(it, Path) or it == math.inf else it, "origin": origin}
        for name, (it, origin) in table.items()
    }


def init(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="[default: millpond.toml]")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="The same as FILE.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that exists.")] = False,
) -> None:
    """Write a commented config file, or add such a table to a pyproject.toml."""
    from ...cache._settings import FILE_NAME, write_starter

    if file and config and file != config:
        raise ValueError(f"both {file} and {config} are named; give one file to write")
    target = (file or config or Path(FILE_NAME)).expanduser()
    write_starter(target, replace=force)
    print(f"wrote {one_line(str(target))}")
