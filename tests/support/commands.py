"""The `millpond` command, without the cost of a new process."""

import contextlib
import io

from millpond.cli._app import build_app


def run_command(*arguments):
    """What it prints on stdout. The failures that `main` would put in one line are raised."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        build_app()(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()
