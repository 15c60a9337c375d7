"""Errors name Python's arguments. A command respells those that it has as its flags."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import typer

from ._terminal import one_line

# `name`, name="value" or name=True, and a name that the message starts with.
_ARGUMENT = re.compile(
    r"`(\w+)`|(?<![\w/?&.-])(\w+)=(?:\"([^\"\s]*)\"|(True|False|\d+)\b)|^(\w+)(?= is )"
)


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    message = re.sub(r'\w+="\w+" \((--[\w-]+)\)', r"\1", message)  # where it gives both

    def respelled(match: re.Match[str]) -> str:
        flag, value = flags.get(match[1] or match[2] or match[5]), match[3] or match[4]
        if flag is None:
            return match[0]
        if value == "False":
            return f"--no-{flag.removeprefix('--')}"
        return flag if value in (None, "True") else f"{flag} {value}"

    return _ARGUMENT.sub(respelled, message)


@contextmanager
def advising_flags(context: typer.Context, **others: str) -> Iterator[None]:
    """For errors, and for warnings, which it prints. `others` are flags under other names."""
    options = (it for it in context.command.params if it.opts[0].startswith("--"))
    flags = {str(it.name): it.opts[0] for it in options} | others
    handler, log = _Warnings(flags), logging.getLogger("millpond")
    log.addHandler(handler)
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (with_flags(error.args[0], flags),)
        raise
    finally:
        log.removeHandler(handler)


class _Warnings(logging.Handler):
    def __init__(self, flags: Mapping[str, str]) -> None:
        super().__init__(logging.WARNING)
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(f"millpond: {one_line(with_flags(record.getMessage(), self._flags))}", err=True)
