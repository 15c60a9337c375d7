"""The gradient of attention, built on the product kernels, which it calls by address."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from .._layouts import is_dense
from .._products._blocked import blocked_kernel
from .._products._tiles import Types
from .._threads._launch import launch
from ..jit._compiler import address_of
from ..jit._math import exp
from ..jit._target import host
from ._heads import Heads, Matrix, Problem, head_arguments, problem_arguments, sink_type

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

_QUERY_BLOCK = 48


def _emit_attention_backward(code: Code, sink_type: str) -> None:
    """A task is one key head of one sequence, so no two add to the same gradient."""
    p = Problem(code, sink_type)
    operands, workspace = [Heads(code) for _ in range(7)], code.pointer()
    stride, dots, mixes = code.integers(3)
    key_heads = p.heads // p.group
    with code.loop(code.start, code.stop) as task:
        batch, key_head = task // key_heads, task % key_heads
        key, value, d_key, d_value = (operands[i].of(batch, key_head) for i in (1, 2, 5, 6))
        weights = Matrix(workspace + task * (2 * _QUERY_BLOCK) * stride, stride)
        pulls = weights.skip(_QUERY_BLOCK)
        with code.loop(0, p.keys) as row:
            p.fill(d_key.skip(row).start, 0, p.size)
            p.fill(d_value.skip(row).start, 0, p.size)
        with (
            code.loop(key_head * p.group, (key_head + 1) * p.group) as head,
            code.loop(0, p.queries, _QUERY_BLOCK) as top_row,
        ):
            query, d_out, d_query = (operands[i].of(batch, head).skip(top_row) for i in (0, 3, 4))
            rows = code.minimum(p.queries - top_row, _QUERY_BLOCK)
            position = p.keys - p.queries + top_row
            first = p.visible(position, p.keys)[0]
            count = p.visible(position + rows - 1, p.keys)[1] - first
            by_key, by_query = (rows, count, p.size), (count, p.size, rows)
            p.multiply(dots, query, key.skip(first), weights, by_key, scale=p.scale)
            p.multiply(dots, d_out, value.skip(first), pulls, by_key)
            with code.loop(0, rows) as row:
                low, high = (bound - first for bound in p.visible(position + row, p.keys))
                lines = weights.skip(row).start, pulls.skip(row).start
                _softmax_backward(p, head, *lines, count, (low, high))
            p.multiply(mixes, pulls, key.skip(first), d_query, (rows, p.size, count))
            p.multiply(mixes, pulls.transposed, query, d_key.skip(first), by_query, add=True)
            p.multiply(mixes, weights.transposed, d_out, d_value.skip(first), by_query, add=True)


def _softmax_backward(
    p: Problem,
    head: Value,
    scores: Pointer,
    pulls: Pointer,
    count: Value,
    visible: tuple[Value, Value],
) -> None:
    """Turns scores into weights, and the weights' gradients into the unscaled scores'.

    Both become 0 outside the visible range. It masks whole vectors, which the rows have room for.
    """
    code, lanes = p.code, p.code.lanes
    low, high = (bound.truncate(32) for bound in visible)

    def masked(at: Value, values: Value, otherwise: float = 0.0) -> Value:
        keys = code.vector(range(lanes)) + at.truncate(32)
        return code.select((keys >= low) & (keys < high), values, otherwise)

    sink, sink_weight = p.sinks.start(head)
    tops = code.variable(sink.splat(lanes))
    with code.loop(0, count, lanes) as at:
        tops.set(code.maximum(tops.get(), masked(at, scores.load(at, lanes), -math.inf)))
    top = code.fold(tops.get(), code.maximum)
    totals, pulled = (code.variable(0.0, lanes) for _ in range(2))
    with code.loop(0, count, lanes) as at:
        weights = masked(at, exp(scores.load(at, lanes) - top))
        scores.store(at, weights)
        totals.add(weights)
        pulled.add(weights * masked(at, pulls.load(at, lanes)))
    share = 1.0 / (code.fold(totals.get()) + sink_weight * exp(sink - top))
    mean = code.fold(pulled.get()) * share
    with code.loop(0, count, lanes) as at:
        weights = masked(at, scores.load(at, lanes) * share)
        scores.store(at, weights)
        pulls.store(at, masked(at, (pulls.load(at, lanes) - mean) * weights * p.scale))


@kernel("attention_backward", "cpu")
def _bind_attention_backward(
    inputs: Arrays, outputs: Arrays, *, of: object, **attrs: Any
) -> Step | None:
    query, key, value, *optional, upstream = inputs
    inputs, sinks = [query, key, value, upstream], optional[0] if optional else None
    size = query.shape[2] // attrs["heads"]
    is_float32 = is_dense(*outputs) and all(each.dtype == FLOAT32 for each in inputs)
    if not (is_float32 and (heads := head_arguments(size, *inputs, *outputs))):
        return None
    if (dtype := sink_type(sinks)) is None:
        return None
    batch, keys, width = key.shape
    tasks = batch * width // size
    stride = keys + -keys % host().lanes
    workspace = np.empty((tasks, 2 * _QUERY_BLOCK, stride), np.float32)
    products = [address_of(blocked_kernel(Types("float32", each))) for each in (True, False)]
    arguments = [*problem_arguments(query, key, keys, sinks, **attrs), *heads]
    arguments += [workspace, stride, *products]
    return launch(
        (_emit_attention_backward, dtype), arguments, tasks=tasks, work=3 * query.size * keys
    )
