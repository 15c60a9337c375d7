import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .._options import ConfigOption, ExcludeOption, IncludeOption, JsonOption
from .._terminal import byte_progress, one_line


def register(app: typer.Typer) -> None:
    app.command()(pin)
    app.command()(unpin)


def pin(
    url: Annotated[str, typer.Argument(metavar="URL", help="A file, folder or glob.")],
    link: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Keep a symlink here on the newest whole version."),
    ] = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep a file or folder whole and readable offline. Run it again to update."""
    from ...cache._base import format_size
    from ...cache._settings import resolve_config
    from ...fs._jobs import pin

    settings = resolve_config(config, {})
    with byte_progress("Pinning") as progress:
        pinned = pin(
            url,
            config=settings,
            include=include or None,
            exclude=exclude,
            link=link and link.expanduser(),
            progress=progress,
        )
    if as_json:
        print(json.dumps(asdict(pinned)))
        return
    files = f"{pinned.files} file{'s' * (pinned.files != 1)}, {format_size(pinned.bytes)}"
    print(one_line(f"pinned {pinned.url} ({files}) at {', '.join(pinned.links or [pinned.path])}"))


def unpin(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="As it was pinned or leased, or its local path.")
    ],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """End a pin or a lease. The files stay cached until their room is needed."""
    from ...cache._settings import resolve_config
    from ...fs._jobs import unpin

    ended = unpin(url, config=resolve_config(config, {}))
    rows = [{"url": hold.url, "kind": "pin" if hold.is_pin else "lease"} for hold in ended]
    if as_json:
        print(json.dumps({"ended": rows}))
        return
    for row in rows:
        print(one_line(f"ended the {row['kind']} on {row['url']}"))
