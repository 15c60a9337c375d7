"""What is in force on this thread: the graph being built and the tapes that are recording."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._tensor import Tensor

# Both are built on the core, so it cannot name their classes.
AnyGraph = Any  # a `Graph`: the core calls only its `add_op`
AnyTape = Any  # a `Tape`: the core calls only its `record`


class _Context(threading.local):
    graph: AnyGraph | None = None
    tapes: tuple[AnyTape, ...] = ()
    runner: Callable[..., list[Tensor]] | None = None  # takes eager ops, in place of `run_now`


context = _Context()


@contextmanager
def building(graph: AnyGraph | None, tapes: tuple[AnyTape, ...] = ()) -> Iterator[None]:
    """Send ops to `graph` (None: run them at once), seen only by `tapes`."""
    before = context.graph, context.tapes
    context.graph, context.tapes = graph, tapes
    try:
        yield
    finally:
        context.graph, context.tapes = before
