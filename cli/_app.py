"""Assembles the commands, and runs one."""

import atexit
import gc
import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from . import _commands
from ._failures import report, show_tracebacks


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"millpond {version('millpond')}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def millpond(
        version: Annotated[
            bool,
            typer.Option(
                "--version",
                callback=_print_version,
                is_eager=True,
                help="Show the version and exit.",
            ),
        ] = False,
        traceback: Annotated[
            bool,
            typer.Option(
                "--traceback", envvar="MILLPOND_TRACEBACK", help="Show where an error came from."
            ),
        ] = False,
    ) -> None:
        """Read remote checkpoints and datasets through a local cache, and run models from them."""
        show_tracebacks(traceback)

    for module in pkgutil.iter_modules(_commands.__path__):
        importlib.import_module(f"{_commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    atexit.register(gc.freeze)  # the last collections would add a tenth to a warm `run`
    try:
        build_app()(prog_name="millpond")
    except Exception as error:
        report(error)
        sys.exit(1)
