"""The log of a command that runs until it is stopped."""

import logging

from ._terminal import one_line, printable


class _Formatter(logging.Formatter):
    """Clients choose the names that a message quotes, so it is kept to one line of plain text."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"millpond: {one_line(record.getMessage())}"
        if record.exc_info:
            line += f"\n{printable(self.formatException(record.exc_info))}"
        return line


def log_to_stderr(name: str) -> None:
    """All of millpond's warnings, and the notices of the logger that is named."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("millpond").addHandler(handler)
    logging.getLogger(name).setLevel(logging.INFO)
