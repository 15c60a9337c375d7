"""Calling an op: it runs at once, or becomes a node of the graph being built."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._context import context
from ._devices import CPU
from ._graph import Graph
from ._kernels import execute
from ._node import Symbol
from ._op import Op, get_op
from ._tensor import EagerTensor, Literal, Tensor, as_tensor


def apply(op: Op | str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call an op. The result is a tensor, or a list of them if the op is `multiple`."""
    record = get_op(op)
    outputs = dispatch(record, [as_tensor(value) for value in inputs], attrs)
    return outputs if record.multiple else outputs[0]


def dispatch(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], name: str | None = None
) -> list[Tensor]:
    outputs: list[Tensor]
    if (graph := graph_for(inputs)) is not None:
        outputs = list(graph.add_op(op, inputs, attrs, name=name).outputs)
    else:
        device = inputs[0].device if inputs else CPU
        arrays = _execute_quietly(op, [value.numpy() for value in inputs], attrs, device)
        kind = Literal if _gives_literals(op, inputs) else EagerTensor
        outputs = [kind(array, device) for array in arrays]
    for tape in context.tapes:
        tape.record(op, inputs, outputs, attrs)
    return outputs


def _gives_literals(op: Op, inputs: Sequence[Tensor]) -> bool:
    """What is computed from literals alone may still enter a graph, as a reshaped mask must."""
    if not inputs or op.name in ("identity", "copy"):  # these make a tensor in its own right
        return False
    return all(type(value) is Literal for value in inputs)


def graph_for(values: Iterable[Any]) -> Graph | None:
    """The graph to which an op on `values` would be added, or None if it would run at once."""
    if context.graph is not None:
        return context.graph
    for value in values:
        if isinstance(value, Symbol):
            return value.graph
    return None


# Infinities and NaNs are values like any other: native kernels do not warn of them either.
_execute_quietly = np.errstate(all="ignore")(execute)
