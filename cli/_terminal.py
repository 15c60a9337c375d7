"""Output for people: text that stays text, tables and progress."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with whatever could steer a terminal spelled out. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(re.sub(r"\s*[\r\n\t]\s*", " ", text.strip()))


def print_table(rows: Sequence[Sequence[object]], *, align: str) -> None:
    """Print aligned columns. `align` has a "<" or ">" for each."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, align, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in columns).rstrip())


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`, which draws a bar on stderr if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress

    with _bar(progress.DownloadColumn(), progress.TransferSpeedColumn()) as bar:
        task = bar.add_task(one_line(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def record_progress(label: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """As `byte_progress`, but it yields None where there is no bar. The total may be unknown."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    with _bar(progress.MofNCompleteColumn(), progress.TimeElapsedColumn()) as bar:
        task = bar.add_task(one_line(label), total=None, start=False)

        def update(done: int, total: int | None) -> None:
            if not bar.tasks[0].started:  # what was done before says nothing of the speed
                bar.reset(task, completed=done)
            bar.update(task, completed=done, total=total)

        yield update


def _bar(*columns: "ProgressColumn") -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
