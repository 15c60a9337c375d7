"""Collectives: ops whose result on each member depends on all members' values.

They are written in ordinary ops and copies, so they have gradients and can be traced. A reduction
is done once, in the members' order, so every member gets the same bits.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from .. import _ops
from .._core import Tensor, accumulator, apply, flatten, is_compatible, is_static, unflatten
from .._graphs import Symbol
from .._ops import ALL_REDUCE
from ._device import ParallelTensor

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": _ops.add,
    "mean": _ops.add,
    "prod": _ops.multiply,
    "max": _ops.maximum,
    "min": _ops.minimum,
}


def _components(x: Any, what: str) -> list[Tensor]:
    if not isinstance(x, ParallelTensor):
        raise ValueError(f"{what} needs a tensor on a parallel device; make one with pack")
    return flatten(x, unpack=True)[0]


def _reduced(x: Any, reduction: str, what: str) -> Tensor:
    """The reduction over all members, as a plain tensor."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; use one of {', '.join(_REDUCTIONS)}")
    parts = _components(x, what)
    if not all(is_compatible(part.spec.shape, parts[0].spec.shape) for part in parts):
        listed = ", ".join(str(part.spec) for part in parts)
        raise ValueError(f"{what} needs components of one shape, not {listed}")
    total = reduce(_REDUCTIONS[reduction], [part.astype(accumulator(x.dtype)) for part in parts])
    if reduction == "mean":
        total = total / len(parts)
    return total if accumulator(x.dtype) == x.dtype else total.astype(x.dtype)


def all_reduce(tensors: Any, reduction: str = "sum", *, merge: bool = False) -> Any:
    """The "sum", "mean", "prod", "max" or "min" over the members, on every member.

    `tensors` may be a nest. With `merge`, those of one dtype travel in one buffer: the results
    are the same, from fewer copies between devices.
    """
    leaves, structure = flatten(tensors)
    batches: dict[Any, list[int]] = defaultdict(list)
    for index, x in enumerate(leaves):
        mergeable = merge and isinstance(x, ParallelTensor) and is_static(x.spec.shape)
        batches[(x.device, x.dtype) if mergeable else index].append(index)
    for indexes in batches.values():
        results = _reduce_together([leaves[index] for index in indexes], reduction)
        for index, result in zip(indexes, results, strict=True):
            leaves[index] = result
    return unflatten(structure, leaves)


def _reduce_together(tensors: Sequence[Any], reduction: str) -> list[Tensor]:
    first = tensors[0]
    if len(tensors) > 1:
        (buffer,) = _reduce_together(
            [_ops.concatenate([x.reshape(-1) for x in tensors])], reduction
        )
        spans = itertools.pairwise(itertools.accumulate((x.size for x in tensors), initial=0))
        return [buffer[a:b].reshape(x.shape) for x, (a, b) in zip(tensors, spans, strict=True)]
    if isinstance(first, Symbol):
        return [apply(ALL_REDUCE, first, reduction=reduction)]
    parts = _components(first, "all_reduce")
    with first.group._running(parts):
        return [first.group.broadcast(_reduced(first, reduction, "all_reduce"))]


def all_gather(x: Any, axis: int = 0) -> Tensor:
    """The members' tensors joined along `axis`, on every member."""
    parts = _components(x, "all_gather")
    with x.group._running(parts):
        return x.group.broadcast(_ops.concatenate(parts, axis))


def reduce_scatter(x: Any, reduction: str = "sum", *, axis: int = 0) -> Tensor:
    """A reduction as in `all_reduce`, of which each member gets an equal part along `axis`."""
    parts = _components(x, "reduce_scatter")
    with x.group._running(parts):
        return x.group.shard(_reduced(x, reduction, "reduce_scatter"), axis)
