"""The op that calls a function, and recomputation, which is built on it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _ops
from ._autodiff import pull_back
from ._context import building, context
from ._devices import CPU
from ._dispatch import dispatch, graph_for
from ._function import Function
from ._node import EXTERNAL, Symbol
from ._op import Call, Op, register_op
from ._shapes import Shape, TensorSpec
from ._tensor import EagerTensor, Tensor, Weight, as_tensor
from ._tracing import name_of, trace
from ._tree import flatten, unflatten


def require_repeatable(function: Function, what: str) -> None:
    """A gradient runs the body again, which must then give what it gave the first time."""
    if function.stateful:
        culprit = next(node for node in function.body if node.stateful)
        raise ValueError(
            f"cannot differentiate {what} {function.name}: its op {culprit.name} has an effect. "
            "Move that op outside or, if it is random, give it a seed"
        )


def zeros_for(gradients: Sequence[Tensor | None], values: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, values, strict=True)
    return [_ops.filled_like(value) if found is None else found for found, value in pairs]


def _is_weight(value: Tensor) -> bool:
    return isinstance(value, Weight) or (isinstance(value, Symbol) and value.node.op is EXTERNAL)


def _call_gradient(call: Call, *upstream: Tensor | None) -> Sequence[Tensor | None]:
    function: Function = call.attrs["function"]
    result = call.outputs[0]
    linked = isinstance(result, Symbol) and result.graph.linked_gradient(function)
    if override := linked or call.attrs.get("gradient"):
        return call_function(override, [*call.inputs, *zeros_for(upstream, call.outputs)])
    require_repeatable(function, "the call of")
    inputs = [x if _is_weight(x) else dispatch(_ops.BARRIER, [x], {})[0] for x in call.inputs]
    return pull_back(function.inline, inputs, call.needs, upstream)


def _call_shapes(*shapes: Shape | None, function: Function, **_: Any) -> list[Shape | None]:
    pairs = zip(function.inputs, shapes, strict=True)
    function.check_arguments([TensorSpec(symbol.dtype, shape) for symbol, shape in pairs])
    return [output.spec.shape for output in function.outputs]


def _call_dtypes(*dtypes: Any, function: Function, **_: Any) -> list[Any]:
    function.check_arguments([TensorSpec(dtype, None) for dtype in dtypes])
    return [output.dtype for output in function.outputs]


CALL = register_op(
    Op(
        "call",
        lambda *arrays, function, device=CPU, **_: function.run(arrays, device),
        shape=_call_shapes,
        dtype=_call_dtypes,
        gradient=_call_gradient,
        outputs=("*outputs",),
        multiple=True,
        any_rank=True,
        any_device=True,
    )
)


def call_function(function: Function, arguments: Sequence[Any]) -> list[Tensor]:
    """Call a named function, which a graph then lists in its library."""
    if len(arguments) != len(function.inputs):
        raise ValueError(
            f"{function.name} takes {len(function.inputs)} inputs, not {len(arguments)}"
        )
    inputs = [
        as_tensor(value, None if isinstance(value, np.ndarray) else symbol.dtype)
        for value, symbol in zip(arguments, function.inputs, strict=True)
    ]
    attrs = {"function": function}
    if (graph := graph_for(inputs)) is not None:
        function.check_arguments([value.spec for value in inputs])
        graph.library.add(function)
        if gradient := graph.linked_gradient(function):
            attrs["gradient"] = gradient  # so that it holds wherever this node is copied to
    return dispatch(CALL, inputs, attrs)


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
