"""The op that calls a function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _ops
from .._core import (
    CPU,
    Call,
    Op,
    Shape,
    Tensor,
    TensorSpec,
    Weight,
    as_tensor,
    dispatch,
    graph_for,
    register_op,
)
from .._ops import pull_back
from ._node import EXTERNAL, Symbol
from ._subgraphs import Function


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
