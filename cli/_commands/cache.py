import json
import math
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import print_table

if TYPE_CHECKING:
    from ...cache._disk import Holding, Maintenance, Removal
    from ...cache._settings import CacheConfig

Prefixes = Annotated[
    list[str] | None,
    typer.Argument(metavar="[URL]...", help="Only these files, folders or globs."),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    for command in (stats, ls, du, limit, verify, prune, clear):
        group.command()(command)
    app.add_typer(group, name="cache", help="Look into the cache folder, and tidy it.")


def stats(
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print the metrics in Prometheus's text format.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing them, with rates.")] = False,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="Between two reports of --watch.")
    ] = "1s",
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how full the cache is, and what all its processes have done."""
    from ...cache._base import parse_duration
    from ...cache._settings import resolve_config
    from .._cache_status import print_status, watch_status

    if prometheus and (watch or as_json):
        raise ValueError("--prometheus prints one report in its own format; use it alone")
    if not 0 < (seconds := parse_duration(interval, name="--interval")) <= 86400:
        raise ValueError(f"--interval is {interval!r}; set it to more than 0 and at most 1d")
    settings = resolve_config(config, {})
    if prometheus:
        from ...cache.metrics import prometheus_text

        print(end=prometheus_text(config=settings))
    elif watch:
        with suppress(KeyboardInterrupt):  # the way to end it
            watch_status(settings, seconds=seconds, as_json=as_json)
    else:
        print_status(settings, as_json=as_json)


def ls(urls: Prefixes = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the cached objects."""
    from ...cache._base import format_size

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
            holding.url + _remark(holding),
        )
        for holding in holdings
    ]
    print_table([("ON DISK", "SIZE", "LAST USED", "URL"), *table], align=">><<")


def _remark(holding: "Holding") -> str:
    held = {"pin": ", pinned", "lease": ", leased", None: ""}[holding.held_by]
    return f" (local copy{held})" if holding.is_copy else ""


def du(
    urls: Prefixes = None,
    depth: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many levels of names to tell apart.")
    ] = 1,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the cache holds, in totals by prefix."""
    from .._cache_usage import print_usage

    print_usage(_matching(_open(config)[1], urls), depth=depth, as_json=as_json)


def limit(
    size: Annotated[
        str | None, typer.Argument(metavar="[SIZE]", help='A size, or "none" to remove the limit.')
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set or show the folder's own cap, which outranks each process's disk_bytes."""
    from ...cache._base import format_size, parse_size

    settings, maintenance = _open(config)
    if size is not None:
        is_lifted = size.strip().lower() in ("none", "off")
        maintenance.set_limit(None if is_lifted else parse_size(size, name="the limit"))
    cap, used = maintenance.limit(), maintenance.counts().disk_bytes
    if as_json:
        print(json.dumps({"limit_bytes": cap, "disk_bytes": used}))
    elif cap is None:
        own = format_size(settings.disk_bytes)
        print(f"no limit: each process keeps to its own disk_bytes, which here is {own}")
    else:
        excess = "; the excess is pinned, leased or in use" * (used > cap)
        print(f"the limit is {format_size(cap)}, and {format_size(used)} is used{excess}")


def verify(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Check every checksum, and drop what is damaged."""
    checked, damaged = _open(config)[1].verify()
    if as_json:
        print(json.dumps({"checked": checked, "damaged": damaged}))
    else:
        print(f"{checked} entries checked, {damaged} damaged" + " and dropped" * bool(damaged))


def prune(
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink to this. [default: the cap]")
    ] = None,
    unused_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also drop what was last used this long ago.")
    ] = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Prune shared_cache instead of this host's folder.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drop leftovers, then the least recently used entries."""
    from ...cache._base import parse_duration, parse_size

    settings, maintenance = _open(config)
    cap = math.inf if shared else maintenance.limit() or settings.disk_bytes
    most = parse_size(max_size, name="--max-size") if max_size else cap
    age = parse_duration(unused_for, name="--unused-for") if unused_for else math.inf
    if not shared:
        removal = maintenance.prune(max_bytes=int(most), unused_for=age)
    elif place := settings.shared_cache:
        from ...cache._shared import prune_shared
        from ...fs._objects import shared_store

        removal = prune_shared(shared_store(place), max_bytes=most, unused_for=age)
    else:
        raise ValueError("--shared is given, but shared_cache is not set; set it to what to prune")
    _report(removal, as_json)


def clear(urls: Prefixes = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Drop everything that is not pinned, leased or in use."""
    _, maintenance = _open(config)
    rows = maintenance.rows()
    if urls:
        names = {name for holding in _matching(maintenance, urls) for name in holding.names}
        rows = [row for row in rows if row.name in names]
    _report(maintenance.remove(rows), as_json)


def _open(config: Path | None) -> tuple["CacheConfig", "Maintenance"]:
    from ...cache._disk import Maintenance
    from ...cache._settings import resolve_config

    settings = resolve_config(config, {})
    return settings, Maintenance(settings)


def _matching(maintenance: "Maintenance", urls: list[str] | None) -> list["Holding"]:
    from ...fs._objects import is_under

    holdings = maintenance.holdings()
    return [it for it in holdings if not urls or any(is_under(it.url, url) for url in urls)]


def _report(removal: "Removal", as_json: bool) -> None:
    from ...cache._base import format_size

    if as_json:
        print(json.dumps(asdict(removal)))
    else:
        kept = f"; kept {removal.in_use} in use" * bool(removal.in_use)
        print(f"removed {removal.removed} entries, {format_size(removal.freed_bytes)}{kept}")
