"""What is in force on this thread: the graph being built and the tapes that are recording."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._graph import Graph
    from ._tape import Tape
    from ._tensor import Tensor


class _Context(threading.local):
    graph: Graph | None = None
    tapes: tuple[Tape, ...] = ()
    runner: Callable[..., list[Tensor]] | None = None  # takes eager ops, in place of `run_now`


context = _Context()


@contextmanager
def building(graph: Graph | None, tapes: tuple[Tape, ...] = ()) -> Iterator[None]:
    """Send ops to `graph` (None: run them at once), seen only by `tapes`."""
    before = context.graph, context.tapes
    context.graph, context.tapes = graph, tapes
    try:
        yield
    finally:
        context.graph, context.tapes = before
