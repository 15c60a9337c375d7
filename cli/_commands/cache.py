import json
import math
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import print_table

if TYPE_CHECKING:
    from ...cache._config import CacheConfig
    from ...cache._maintenance import Holding, Maintenance, Removal

Prefixes = Annotated[
    list[str] | None,
    typer.Argument(metavar="[URL]...", help="Only these files, folders or globs."),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for command in (stats, ls, verify, prune, clear):
        group.command()(command)
    app.add_typer(group, name="cache", help="Look into the cache folder, and tidy it.")


def stats(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Show where the cache is and how full."""
    from ...cache._units import format_size

    settings, maintenance = _open(config)
    rows = maintenance.rows()
    blocks = [row.name for row in rows if row.name.startswith("b-")]
    facts = {
        "cache_dir": str(settings.cache_dir),
        "disk_bytes": sum(row.bytes for row in rows),
        "limit_bytes": settings.disk_bytes,
        "objects": len({name.rpartition("-")[0] for name in blocks}),
        "blocks": len(blocks),
        "local_copies": sum(row.name.startswith("t-") for row in rows),
        "records": sum(row.name.startswith("r-") for row in rows),
    }
    if as_json:
        print(json.dumps(facts))
        return
    size = f"{format_size(facts.pop('disk_bytes'))} of {format_size(facts.pop('limit_bytes'))}"
    lines = [("folder", facts.pop("cache_dir")), ("size", size), *facts.items()]
    print_table([(name.replace("_", " "), value) for name, value in lines], align="<<")


def ls(urls: Prefixes = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the cached objects."""
    from ...cache._units import format_size

    holdings = _matching(_open(config)[1], urls)
    if as_json:
        rows = [{key: it for key, it in vars(one).items() if key != "names"} for one in holdings]
        print(json.dumps(rows))
        return
    table = [
        (
            format_size(holding.disk_bytes),
            "?" if holding.size is None else format_size(holding.size),
            datetime.fromtimestamp(holding.last_used).strftime("%Y-%m-%d %H:%M"),
            holding.url + " (local copy)" * holding.is_copy,
        )
        for holding in holdings
    ]
    print_table([("ON DISK", "SIZE", "LAST USED", "URL"), *table], align=">><<")


def verify(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Check every checksum, and drop what is damaged."""
    checked, damaged = _open(config)[1].verify()
    if as_json:
        print(json.dumps({"checked": checked, "damaged": damaged}))
    else:
        print(f"{checked} entries checked, {damaged} damaged" + " and dropped" * bool(damaged))


def prune(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink to this. [default: disk_bytes]")
    ] = None,
    unused_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also drop what was last used this long ago.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drop leftovers, then the least recently used entries."""
    from ...cache._units import parse_duration, parse_size

    settings, maintenance = _open(config)
    removal = maintenance.prune(
        max_bytes=parse_size(max_size, name="--max-size") if max_size else settings.disk_bytes,
        unused_for=parse_duration(unused_for, name="--unused-for") if unused_for else math.inf,
    )
    _report(removal, as_json)


def clear(urls: Prefixes = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Drop everything that is not in use."""
    _, maintenance = _open(config)
    rows = maintenance.rows()
    if urls:
        names = {name for holding in _matching(maintenance, urls) for name in holding.names}
        rows = [row for row in rows if row.name in names]
    _report(maintenance.remove(rows), as_json)


def _open(config: Path | None) -> tuple["CacheConfig", "Maintenance"]:
    from ...cache._config import CacheConfig
    from ...cache._maintenance import Maintenance

    settings = CacheConfig.load(config)
    return settings, Maintenance(settings)


def _matching(maintenance: "Maintenance", urls: list[str] | None) -> list["Holding"]:
    from ...fs._locating import is_under

    holdings = maintenance.holdings()
    return [it for it in holdings if not urls or any(is_under(it.url, url) for url in urls)]


def _report(removal: "Removal", as_json: bool) -> None:
    from ...cache._units import format_size

    if as_json:
        print(json.dumps(asdict(removal)))
    else:
        kept = f"; kept {removal.in_use} in use" * bool(removal.in_use)
        print(f"removed {removal.removed} entries, {format_size(removal.freed_bytes)}{kept}")
