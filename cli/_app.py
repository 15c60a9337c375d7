"""Assembles the commands, and turns expected failures into one line."""

import atexit
import gc
import importlib
import pkgutil
import sys

import typer

from . import _commands
from ._terminal import one_line

_EXPECTED_FAILURES = (OSError, ValueError, EOFError, ImportError, NotImplementedError, MemoryError)


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def millpond() -> None:
        """Read remote checkpoints and datasets through a local cache, and run models from them."""

    for module in pkgutil.iter_modules(_commands.__path__):
        importlib.import_module(f"{_commands.__name__}.{module.name}").register(app)
    return app


def main() -> None:
    atexit.register(gc.freeze)  # the last collections would add a tenth to a warm `run`
    try:
        build_app()(prog_name="millpond")
    except _EXPECTED_FAILURES as error:
        sys.exit(f"millpond: {one_line(str(error) or type(error).__name__)}")
