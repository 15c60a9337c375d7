"""Recomputation: trading a second forward pass for the memory that a tape would hold."""

import functools
from collections.abc import Callable
from typing import Any

from .._core import EagerTensor, Tensor, building, context, dispatch, flatten, graph_for, unflatten
from .._graphs import CALL, name_of, trace


def recompute(body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, keeping only its inputs for the backward pass, which then runs it again.

    Each call traces `body`, so it cannot branch in Python on a tensor's values. It may close over
    tensors, and they get their gradients too.
    """

    @functools.wraps(body, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        graph = graph_for(flatten((args, kwargs))[0])
        if graph is None and not context.tapes:
            return body(*args, **kwargs)
        with building(graph):
            run = functools.partial(body, *args, **kwargs)
            function, inputs, results = trace(run, [], name=name_of(body), replayed=True)
        attrs = {"function": function}
        if graph is not None or graph_for(inputs) is not None:
            with building(graph or graph_for(inputs), context.tapes):
                return unflatten(results, dispatch(CALL, inputs, attrs))
        # Op by op, rather than through a plan, so that each weight is loaded only at its use.
        with building(None):
            outputs: list[Tensor] = [
                EagerTensor(y._storage(), y.device) for y in function.inline(inputs)
            ]
        for tape in context.tapes:
            tape.record(CALL, inputs, outputs, attrs)
        return unflatten(results, outputs)

    return recomputed
