"""Calling an op: it runs at once, or becomes a node of the graph being built."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._context import AnyGraph, context
from ._devices import CPU, copy_array
from ._execution import execute
from ._op import Op, get_op
from ._tensor import EagerTensor, GraphTensor, Literal, Tensor, as_tensor
from ._tree import Packed


def apply(op: Op | str, /, *inputs: Any, **attrs: Any) -> Any:
    """Call an op. The result is a tensor, or a list of them if the op is `multiple`."""
    record = get_op(op)
    outputs = dispatch(record, [as_tensor(value) for value in inputs], attrs)
    return outputs if record.multiple else outputs[0]


def dispatch(
    op: Op,
    inputs: Sequence[Tensor],
    attrs: Mapping[str, Any],
    name: str | None = None,
    *,
    device: str = "",
) -> list[Tensor]:
    """`device` is a request; without one, the op follows its inputs."""
    outputs: list[Tensor]
    for value in inputs:
        if isinstance(value, Packed):
            return value.run_on_members(op, inputs, attrs)
    if (graph := graph_for(inputs)) is not None:
        outputs = list(graph.add_op(op, inputs, attrs, name=name, device=device).outputs)
    else:
        outputs = (context.runner or run_now)(op, inputs, attrs, device)
    for tape in context.tapes:
        tape.record(op, inputs, outputs, attrs)
    return outputs


# Infinities and NaNs are values like any other: native kernels do not warn of them either.
@np.errstate(all="ignore")
def run_now(
    op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any], requested: str
) -> list[Tensor]:
    device = choose_device(op, inputs, requested)
    arrays = [value._storage() for value in inputs]
    if device == CPU and not requested and not (op.view and op.multiple) and not op.writes:
        kind = Literal if _gives_literals(op, inputs) else EagerTensor
        return [kind(array, CPU) for array in execute(op, arrays, attrs, CPU)]
    if op.view and not requested:
        views = execute(op, arrays, attrs, device)
        return [EagerTensor(x, source.device) for x, source in zip(views, inputs, strict=False)]
    for position, value in enumerate(inputs[:1] if op.view and not op.multiple else inputs):
        if value.device != device:
            if position in op.writes:
                raise ValueError(
                    f"{op.name} runs on {device}, but changes a tensor on {value.device} in place; "
                    "put both on one device"
                )
            arrays[position] = copy_array(arrays[position], value.device, device)
    return [EagerTensor(array, device) for array in execute(op, arrays, attrs, device)]


def choose_device(op: Op, inputs: Sequence[Tensor], requested: str) -> str:
    """Where an op runs: as requested, or else with the first input that is not on the CPU."""
    if requested:
        return requested
    if inputs and (op.view or op.writes):
        return inputs[op.writes[0] if op.writes else 0].device
    for value in inputs:
        if value.device != CPU:
            return value.device
    return CPU


def _gives_literals(op: Op, inputs: Sequence[Tensor]) -> bool:
    """What is computed from literals alone may still enter a graph, as a reshaped mask must."""
    for value in inputs:
        if type(value) is not Literal:
            return False
    return bool(inputs) and op.name not in ("identity", "copy")  # those make a tensor of their own


def graph_for(values: Iterable[Any]) -> AnyGraph | None:
    """The graph to which an op on `values` would be added, or None if it would run at once."""
    if context.graph is not None:
        return context.graph
    for value in values:
        if isinstance(value, GraphTensor):
            return value.graph
        if isinstance(value, Packed) and (graph := graph_for(value.parts)) is not None:
            return graph
    return None
