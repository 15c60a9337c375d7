import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .._options import ConfigOption, ExcludeOption, IncludeOption, JsonOption
from .._terminal import byte_progress, one_line, print_table


def register(app: typer.Typer) -> None:
    app.command()(fetch)


def fetch(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Files, folders or globs.")],
    sha256: Annotated[
        list[str] | None,
        typer.Option(metavar="HEX", help="Fail unless the file has this digest; one for each URL."),
    ] = None,
    print_path: Annotated[
        bool, typer.Option("--print-path", help="Print the path of a local copy of each URL.")
    ] = False,
    lease: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long a printed path lasts at least. [default: 1h]"),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Fetch on every host of this Dask cluster instead."),
    ] = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Bring objects into the cache."""
    if lease and not print_path:
        raise ValueError("--lease is for printed paths; add --print-path")
    if scheduler and (print_path or sha256 or include or exclude):
        raise ValueError(
            "--scheduler only warms other hosts; "
            "leave out --print-path and --sha256, and use globs for --include and --exclude"
        )
    wanted = {"sha256": sha256 or [], "include": include or None, "exclude": exclude}
    if scheduler:
        _warm_cluster(scheduler, urls, config, as_json)
    elif print_path:
        _print_paths(urls, wanted, lease or "1h", config, as_json)
    else:
        _warm_here(urls, wanted, config, as_json)


def _warm_here(urls: list[str], wanted: dict[str, Any], config: Path | None, as_json: bool) -> None:
    from ...cache._base import format_size
    from ...cache._blocks import TieredCache
    from ...cache._settings import resolve_config
    from ...fs._jobs import fetch

    settings = resolve_config(config, {})
    stats = TieredCache.shared(settings).stats
    with byte_progress("Fetching") as progress:
        files = fetch(urls, config=settings, progress=progress, **wanted)
    total, moved = sum(file.size for file in files), stats.bytes_fetched
    if as_json:
        print(
            json.dumps({"files": list(map(asdict, files)), "bytes": total, "bytes_fetched": moved})
        )
    else:
        count = f"{len(files)} file{'s' * (len(files) != 1)}"
        print(f"{count} cached, {format_size(total)}; {format_size(moved)} downloaded")


def _print_paths(
    urls: list[str], wanted: dict[str, Any], lease: str, config: Path | None, as_json: bool
) -> None:
    from ...cache._base import parse_duration
    from ...cache._settings import resolve_config
    from ...fs._jobs import lease_copies

    seconds = parse_duration(lease, name="--lease")
    if seconds == 0 or seconds > 366 * 86400:
        raise ValueError(f"--lease is {lease!r}; set it to more than 0 and at most 366d")
    with byte_progress("Fetching") as progress:
        paths = lease_copies(
            urls, seconds=seconds, config=resolve_config(config, {}), progress=progress, **wanted
        )
    if as_json:
        print(json.dumps({"paths": paths, "lease_seconds": seconds}))
    else:
        print(*(map(one_line, paths) if sys.stdout.isatty() else paths), sep="\n")


def _warm_cluster(address: str, urls: list[str], config: Path | None, as_json: bool) -> None:
    from ...cache._base import format_size
    from ...cache._settings import CacheConfig
    from ...tensor_io.datasets._pipeline import warm_hosts

    # Without --config, each host uses its own settings.
    hosts = warm_hosts(address, urls, config=CacheConfig.load(config) if config else None)
    if as_json:
        print(json.dumps({"hosts": hosts}))
    else:
        print_table([(host, format_size(size)) for host, size in hosts.items()], align="<>")
