import dataclasses
import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._options import ConfigOption, JsonOption
from .._terminal import one_line

if TYPE_CHECKING:
    from ...cache._settings import CacheConfig
    from ...cache._tuning.analysis import Report, Trace

_JSON_VERSION = 1
_MAX_DISK_SIZES = 32


def register(app: typer.Typer) -> None:
    app.command()(tune)


def tune(
    trace: Annotated[
        Path | None, typer.Argument(metavar="[TRACE]", help="A file that MILLPOND_TRACE recorded.")
    ] = None,
    max_disk: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Recommend no more disk_bytes than this.")
    ] = None,
    disk_size: Annotated[
        list[str] | None,
        typer.Option(metavar="SIZE", help="Try this size instead of the usual ones. Repeatable."),
    ] = None,
    probe: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Measure the store of this object. Reads up to 450 MB."),
    ] = None,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Put the advice in this config file.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page of charts.")
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Replay all of a long trace, not a sample.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what each setting would have cost a traced run, and recommend the best."""
    from ...cache._base import parse_size
    from ...cache._settings import merge, read_file, replace_file, resolve_config
    from ...cache._tuning.analysis import link_in, read_trace, report_on_link, report_on_trace
    from ...fs._jobs import probe as measure
    from ...fs._stores.transport import public_url
    from .._tuning._tables import print_report

    if not trace and not probe:
        raise ValueError("give a TRACE, recorded with MILLPOND_TRACE=FILE, or --probe URL")
    if not trace and (max_disk or disk_size):
        raise ValueError("a probe says nothing about disk sizes; give a TRACE too")
    if len(disk_size or ()) > _MAX_DISK_SIZES:
        raise ValueError(f"--disk-size is given too often; try {_MAX_DISK_SIZES} sizes or fewer")
    most = None if max_disk is None else parse_size(max_disk, name="--max-disk")
    sizes = [parse_size(size, name="--disk-size") for size in disk_size or ()]
    if html and html.resolve() in [path.resolve() for path in (trace, write, config) if path]:
        raise ValueError(f"--html would overwrite {html}; give the page a name of its own")
    if write and write.exists():
        merge([read_file(write)])  # so that a broken file is refused before the work
    settings = resolve_config(config, {})
    recorded = read_trace(trace) if trace else None
    link = measure(probe, settings) if probe else None
    if recorded:
        settings = _starting_point(recorded, settings, is_given=config is not None)
        link = link or link_in(recorded)
        report = report_on_trace(
            recorded, settings, link, max_disk=most, disk_sizes=sizes, exact=exact
        )
    else:
        assert link
        report = report_on_link(link, settings)
    if as_json:
        facts = dataclasses.asdict(report, dict_factory=_with_inf_as_text)
        print(json.dumps({"version": _JSON_VERSION, **facts}))
    else:
        print_report(report)
    if html:
        from .._tuning._page import render_page

        name = trace.name if trace else public_url(probe or "")
        replace_file(html, render_page(report, name=name).encode())
        _tell(f"wrote {html}")
    if write:
        _write_advice(report, write)


def _starting_point(trace: "Trace", settings: "CacheConfig", *, is_given: bool) -> "CacheConfig":
    """The settings that the program ran with, unless a config file was named instead."""
    if not is_given:
        return dataclasses.replace(settings, **trace.settings)
    own_sizes = (settings.for_url(it.url).block_size for it in trace.objects)
    trace.objects = [
        it._replace(block_size=None if size == settings.block_size else size)
        for it, size in zip(trace.objects, own_sizes, strict=True)
    ]
    return settings


def _with_inf_as_text(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: "inf" if value == math.inf else value for name, value in fields}


def _write_advice(report: "Report", file: Path) -> None:
    from ...cache._settings import update_settings

    advice = {it.setting: it.value for it in report.recommendations if it.value != it.current}
    tables = {str(it.prefix): {it.setting: it.value} for it in report.by_prefix}
    changed = update_settings(file, advice, tables)
    _tell(f"set {' and '.join(changed)} in {file}" if changed else f"{file} needs no change")
    for variable in (f"MILLPOND_{name.upper()}" for name in set(advice).union(*tables.values())):
        if os.environ.get(variable):
            _tell(f"{variable} is set, and overrides {file}")


def _tell(message: str) -> None:
    sys.stdout.flush()
    print(one_line(message), file=sys.stderr)
