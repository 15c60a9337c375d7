"""Gradients as further ops in a graph."""

from collections.abc import Sequence
from typing import Any

from .. import _ops
from .._core import DTypeError, building, is_float
from .._graphs import Symbol, ancestors
from .._ops import Tape
from ._autodiff import as_seed


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def gradients(
    ys: Symbol | Sequence[Symbol | str],
    xs: Symbol | str | Sequence[Symbol | str],
    dx: Any = None,
    prefix: str | None = None,
) -> list[Any]:
    """Add ops that give, for each x, the derivative of the sum of all `ys`; None if unconnected.

    `dx` holds a starting gradient for each y, by default ones. The new ops live under `prefix`,
    which must be unused; by default under a fresh "gradients".
    """
    results, sources = _as_list(ys), _as_list(xs)
    graph = next((each.graph for each in results + sources if isinstance(each, Symbol)), None)
    if graph is None:
        raise ValueError("gradients takes tensors of a graph; for a Python function, use grad")
    results, sources = ([graph.tensor(each) for each in group] for group in (results, sources))
    seeds = [None] * len(results) if dx is None else _as_list(dx)
    if len(seeds) != len(results):
        raise ValueError(f"dx has {len(seeds)} starting gradients for {len(results)} ys")
    for source in sources:
        if not is_float(source.dtype):
            raise DTypeError(f"only floats have gradients, and {source.name} is {source.dtype}")
    if prefix is None:
        path = graph.unique_name("gradients")
    elif not prefix or graph.is_taken(path := graph.prefix + prefix.strip("/")):
        raise ValueError(f"the prefix {prefix!r} is empty or in use; choose another")

    tape = Tape(sources)
    for node in graph.ordered(ancestors(result.node for result in results)):
        tape.record(node.op, node.inputs, node.outputs, node.attrs)
    with building(graph), graph.transaction(), graph.scope(f"/{path}"):
        starts = [
            (result, as_seed(1 if seed is None else seed, result, f"dx[{index}]"))
            for index, (result, seed) in enumerate(zip(results, seeds, strict=True))
        ]
        found = tape.backward(starts, sources)
        return [None if gradient is None else _ops.identity(gradient) for gradient in found]
