"""Operands that TensorFlow passes as tensors, and that our ops take as attributes."""

from typing import Any

import numpy as np

from ..._core import CPU, Tensor, execute
from .._graph import ancestors
from .._node import PLACEHOLDER, Symbol, base_of


def known_value(tensor: Tensor) -> np.ndarray | None:
    """The tensor's value, if no feed affects it."""
    if not isinstance(tensor, Symbol):
        return tensor.numpy()
    nodes = ancestors([tensor.node])
    if any(node.op is PLACEHOLDER or node.stateful or any(node.functions()) for node in nodes):
        return None
    values: dict[Symbol, np.ndarray] = {}
    order = [tensor.node] if len(nodes) == 1 else tensor.graph.ordered(nodes)
    for node in order:
        results = execute(node.op, [values[each] for each in node.inputs], node.attrs, CPU)
        values.update(zip(node.outputs, results, strict=True))
    return values[tensor]


def fixed(tensor: Tensor) -> Any:
    """The tensor's value as Python numbers."""
    if (value := known_value(tensor)) is None:
        raise NotImplementedError("its axes, sizes or bounds depend on the feeds")
    return value.tolist()


def known_sizes(sizes: Tensor) -> list[int | None] | None:
    """What is known of a vector of sizes that was packed from constants and open sizes."""
    if not isinstance(sizes, Symbol) or (node := base_of(sizes).node).type != "concatenate":
        return None
    found: list[int | None] = []
    for part in node.inputs:
        if part.spec.shape is None or part.shape[0] is None:
            return None
        value = known_value(part)
        found += [None] * part.shape[0] if value is None else value.tolist()
    return [None if size == -1 else size for size in found]
