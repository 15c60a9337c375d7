"""Operands that TensorFlow passes as tensors, and that our ops take as attributes."""

import math
from typing import Any

import numpy as np

from ..._core import CPU, MAX_RANK, Tensor, TensorSpec, execute, is_static
from ..._ops import ARANGE, BROADCAST_TO_SIZES, SHAPE
from .._node import PLACEHOLDER, Node, Symbol, base_of
from ._allowance import allowance

_MAX_ELEMENTS = 2**16


def known_value(tensor: Tensor) -> np.ndarray | None:
    """The tensor's value, if no feed affects it and it comes from small tensors alone."""
    if not isinstance(tensor, Symbol):
        return tensor.numpy()
    values, stack = allowance().values, [tensor]
    while stack:
        node = stack[-1].node
        if stack[-1] in values:
            stack.pop()
        elif node.op is SHAPE and is_static(shape := node.inputs[0].spec.shape):
            values[stack.pop()] = np.array(shape, np.int64)
        elif waiting := [each for each in node.inputs if each not in values]:
            stack += waiting
        else:
            results = _evaluate(node, [values[each] for each in node.inputs])
            values.update(zip(node.outputs, results or [None] * len(node.outputs), strict=True))
    return values[tensor]


def _evaluate(node: Node, inputs: list[Any]) -> list[np.ndarray] | None:
    if node.op is PLACEHOLDER or node.stateful or any(node.functions()):
        return None
    if any(each is None for each in inputs) or _elements(node, inputs) > _MAX_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        results = execute(node.op, inputs, node.attrs, CPU)
    allowance().spend(size=sum(each.nbytes for each in results))
    return results


def _elements(node: Node, inputs: list[np.ndarray]) -> float:
    """How many the results will have. An op that leaves a size open makes few more than it got."""
    if node.op is ARANGE:
        start, stop, step = map(float, inputs)
        return (stop - start) / step
    if node.op is BROADCAST_TO_SIZES:
        return math.prod(inputs[1].tolist())
    specs = node.op.infer([TensorSpec(each.dtype, each.shape) for each in inputs], node.attrs)
    return sum(math.prod(size or 1 for size in spec.shape or ()) for spec in specs)


def fixed(tensor: Tensor) -> Any:
    """The tensor's value as Python numbers."""
    if (value := known_value(tensor)) is None:
        raise NotImplementedError("its axes, sizes or bounds depend on the feeds or a large tensor")
    allowance().spend(ops=value.size)
    return value.tolist()


def known_sizes(sizes: Tensor) -> list[int | None] | None:
    """What is known of a vector of sizes that was packed from constants and open sizes."""
    if not isinstance(sizes, Symbol) or (node := base_of(sizes).node).type != "concatenate":
        return None
    found: list[int | None] = []
    for part in node.inputs:
        if (
            part.spec.shape is None
            or part.shape[0] is None
            or len(found) + part.shape[0] > MAX_RANK
        ):
            return None
        value = known_value(part)
        found += [None] * part.shape[0] if value is None else value.tolist()
    return [None if size == -1 else size for size in found]
