"""Constant folding: computing now whatever does not depend on the inputs' values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import _ops
from ..._core import CPU, Op, TensorSpec, execute, is_static, sharpen
from ..._gradients import CUSTOM_GRADIENT
from ..._graphs import CONSTANT, Graph, Node, Symbol
from ._sharing import is_ordered, redirect, written_nodes

# A larger result would hold memory for the plan's whole life, where a buffer is reused.
_MAX_FOLDED_BYTES = 2**20
_PASSING = {_ops.IDENTITY, _ops.IDENTITY_N, _ops.STOP_GRADIENT, CUSTOM_GRADIENT}


def fold_constants(graph: Graph, kept: set[Node]) -> None:
    written = written_nodes(graph)
    replacements: dict[Symbol, Symbol] = {}
    for node in graph.ordered():
        redirect(node, replacements)
        _fix_shape_operand(node)
        _sharpen_outputs(node)
        movable = node not in kept and not is_ordered(node)
        pairs = list(zip(node.outputs, node.inputs, strict=False))
        if node.op in _PASSING and movable and all(new.spec == old.spec for new, old in pairs):
            replacements.update(pairs)
        elif node not in written and (arrays := _evaluate(node)) is not None:
            if len(arrays) == 1:
                _become(node, CONSTANT, [], {"value": arrays[0]})
            elif movable:
                for output, array in zip(node.outputs, arrays, strict=True):
                    with graph.scope(device="" if output.device == CPU else output.device):
                        replacements[output] = graph.constant(array)


def _become(node: Node, op: Op, inputs: Sequence[Symbol], attrs: Mapping[str, Any]) -> None:
    node.op, node.attrs = op, attrs
    node.connect(inputs)
    _sharpen_outputs(node)


def _sharpen_outputs(node: Node) -> None:
    if not all(is_static(output.spec.shape) for output in node.outputs):
        specs = node.op.infer([source.spec for source in node.inputs], node.attrs)
        for output, spec in zip(node.outputs, specs, strict=True):
            output.spec = TensorSpec(spec.dtype, sharpen(output.spec.shape, spec.shape))


def _fix_shape_operand(node: Node) -> None:
    """Turn an operand that only supplies a shape into an attribute, once the shape is known."""
    op = node.op
    if op is _ops.SHAPE and is_static(shape := node.inputs[0].spec.shape):
        _become(node, CONSTANT, [], {"value": np.array(shape, np.int64)})
    elif op in (_ops.RESHAPE_LIKE, _ops.BROADCAST_LIKE, _ops.SUM_LIKE):
        x, like = node.inputs
        if is_static(like.spec.shape) and x.spec.shape == like.spec.shape:
            _become(node, _ops.IDENTITY, [x], {})
        elif is_static(like.spec.shape) and op is not _ops.SUM_LIKE:
            fixed = _ops.RESHAPE if op is _ops.RESHAPE_LIKE else _ops.BROADCAST_TO
            _become(node, fixed, [x], {"shape": like.shape})
    elif op in (_ops.RESHAPE_TO, _ops.BROADCAST_TO_SIZES):
        x, sizes = node.inputs
        if sizes.node.op is CONSTANT:
            fixed = _ops.RESHAPE if op is _ops.RESHAPE_TO else _ops.BROADCAST_TO
            _become(node, fixed, [x], {"shape": tuple(sizes.node.attrs["value"].tolist())})


def _evaluate(node: Node) -> list[np.ndarray] | None:
    if not node.inputs or any(source.node.op is not CONSTANT for source in node.inputs):
        return None
    if node.stateful or any(node.functions()):
        return None
    specs = [output.spec for output in node.outputs if is_static(output.spec.shape)]
    if sum(math.prod(x.shape or ()) * x.dtype.itemsize for x in specs) > _MAX_FOLDED_BYTES:
        return None
    inputs = [source.node.attrs["value"] for source in node.inputs]
    with np.errstate(all="ignore"):
        arrays = execute(node.op, inputs, node.attrs, CPU)
    return arrays if sum(array.nbytes for array in arrays) <= _MAX_FOLDED_BYTES else None
