"""Log lines quote names and replies that a store chose, so each is kept to one line of text."""

import logging

# A filter applies only to its own logger, and not to those below it.
LOGGERS = ("cache", "datasets", "embed", "engine", "fs", "mount", "proxy", "tensor_io")


def _spell_out_controls(record: logging.LogRecord) -> bool:
    if not (text := record.getMessage()).isprintable():
        record.msg = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
        record.args = ()
    return True


def keep_logs_plain() -> None:
    for name in LOGGERS:
        logging.getLogger(f"millpond.{name}").addFilter(_spell_out_controls)
