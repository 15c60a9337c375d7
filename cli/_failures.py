"""How a failure is told: one line if the user can put it right, and a traceback if it is a bug."""

import sys

from ._terminal import one_line, printable

_EXPECTED = (OSError, ValueError, EOFError, ImportError, NotImplementedError, MemoryError)

_always_traces = False


def show_tracebacks(always: bool) -> None:
    global _always_traces
    _always_traces = always


def report(error: BaseException, *, rank: int | None = None) -> None:
    print_traceback_if_wanted(error)
    reason = one_line(str(error))
    if _is_bug(error):
        reason = (
            f"internal error ({type(error).__name__}: {reason}). This is a bug in millpond; "
            "please report it with the traceback above and the output of `millpond --version`"
        )
    where = "" if rank is None else f"rank {rank}: "
    _write(f"millpond: {where}{reason or type(error).__name__}\n")


def print_traceback_if_wanted(error: BaseException) -> None:
    if _always_traces or _is_bug(error):
        import traceback

        _write(printable("".join(traceback.format_exception(error))))


def _is_bug(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, _EXPECTED)


def _write(text: str) -> None:
    """In one piece, so that the ranks of a job do not cut into each other's lines."""
    print(end=text, file=sys.stderr, flush=True)
