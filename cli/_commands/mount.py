from pathlib import Path
from typing import Annotated

import typer

from .._logs import log_to_stderr
from .._options import ConfigOption


def register(app: typer.Typer) -> None:
    app.command()(mount)


def mount(
    url: Annotated[str, typer.Argument(metavar="URL", help="A folder, or one file.")],
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="An empty or new folder.")],
    allow_other: Annotated[
        bool, typer.Option("--allow-other", help="Let other users read it.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Show a URL as a read-only folder, until it is unmounted."""
    from ...cache._settings import resolve_config
    from ...fs._gateways.mount import mount

    log_to_stderr("millpond.mount")
    mount(url, Path(folder), config=resolve_config(config, {}), allow_other=allow_other)
