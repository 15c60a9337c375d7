"""Attention and its gradient, built on the product kernels, which they call by address."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._dtypes import FLOAT32
from ..._kernels import Arrays, Step, kernel
from ..._ops._layers_attention import ATTENTION, CACHED_ATTENTION
from ._compiler import address_of
from ._launch import Argument, NativeStep, launch
from ._layouts import element_strides, is_dense, is_index
from ._math import exp
from ._products import FEW_ROWS, PRODUCT_SCRATCH_BYTES, Product, product_kernel
from ._rows import exponentiate

if TYPE_CHECKING:
    from ._code import Code
    from ._values import Operand, Pointer, Value

_QUERY_BLOCK = 48
_KEY_BLOCK = 512  # scores are held a block at a time, so memory does not grow with the context
_MAX_HEAD_SIZE = 4096  # a few such rows fit a streaming product's scratch


class _Matrix(NamedTuple):
    """One head's rows."""

    start: Pointer
    stride: Operand
    step: Operand = 1

    def skip(self, rows: Operand) -> _Matrix:
        return self._replace(start=self.start + rows * self.stride)

    @property
    def transposed(self) -> _Matrix:
        return _Matrix(self.start, self.step, self.stride)


class _Heads:
    """Reads the arguments that `_heads` writes."""

    def __init__(self, code: Code) -> None:
        self._start, (self._batch, self._head, self._row) = code.pointer(), code.integers(3)

    def of(self, batch: Value, head: Value) -> _Matrix:
        return _Matrix(self._start + batch * self._batch + head * self._head, self._row)


def _heads(size: int, *arrays: np.ndarray) -> list[Argument] | None:
    """Arrays of [batch, tokens, heads x size], or a cache's [batch, heads, tokens, size]."""
    arguments: list[Argument] = []
    for array in arrays:
        strides = element_strides(array)
        if not (array.dtype == FLOAT32 and array.size and strides and strides[-1] == 1):
            return None
        arguments += [array, strides[0], size if array.ndim == 3 else strides[1], strides[-2]]
    return arguments


class _Problem:
    """Reads the arguments that `_problem` writes, and emits what both directions share."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.queries, self.keys, self.heads, self.group, self.size = code.integers(5)
        self._causal, self._window, self.dots, self.mixes = code.integers(4)
        self.scale = code.real()

    def visible(self, position: Value, keys: Value) -> tuple[Value, Value]:
        """The range of keys that the query at a position sees."""
        first = self.code.select(self._window > 0, position + 1 - self._window, 0)
        return self.code.maximum(first, 0), self.code.select(self._causal > 0, position + 1, keys)

    def multiply(
        self,
        kernel: Value,
        left: _Matrix,
        right: _Matrix,
        out: _Matrix,
        extents: tuple[Value, Value, Value],
        *,
        scale: Operand = 1.0,
        add: bool = False,
    ) -> None:
        """`extents` are the rows, columns and depth."""
        product = Product(
            *(left.start, right.start, out.start, *extents),
            *(left.stride, right.stride, out.stride, *extents[:2]),
            left_step=left.step,
            addend=out.start if add else 0,
            scale=scale,
        )
        self.code.run(kernel, self.code.pack(product), 0, 1, self.code.scratch)

    def fill(self, row: Pointer, start: Operand, stop: Value, value: float = 0.0) -> None:
        filler = self.code.value(value)
        self.code.sweep(start, stop, lambda i, lanes: row.store(i, filler.splat(lanes)))

    def rescale(self, row: Pointer, count: Value, factor: Value) -> None:
        self.code.sweep(0, count, lambda i, lanes: row.store(i, row.load(i, lanes) * factor))


def _problem(
    query: np.ndarray,
    key: np.ndarray,
    keys: int,
    *,
    streaming: bool,
    heads: int,
    scale: float,
    causal: bool,
    window: int,
) -> list[Argument]:
    _, queries, width = query.shape
    dots, mixes = (
        address_of(product_kernel("float32", transposed=transposed, streaming=streaming))
        for transposed in (True, False)
    )
    group, size = width // key.shape[2], width // heads
    return [queries, keys, heads, group, size, int(causal), window, dots, mixes, float(scale)]


def _emit_attention(code: Code) -> None:
    """A task is a block of one head's queries. Softmax is brought up to date block by block."""
    p = _Problem(code)
    query_heads, key_heads, value_heads, out_heads = (_Heads(code) for _ in range(4))
    starts = code.pointer("int64")  # with a cache, of which `p.keys` is the capacity
    scores = _Matrix(code.scratch + PRODUCT_SCRATCH_BYTES // 4, _KEY_BLOCK + 16)
    tops, totals = code.stack(_QUERY_BLOCK), code.stack(_QUERY_BLOCK)
    blocks = (p.queries + _QUERY_BLOCK - 1) // _QUERY_BLOCK
    with code.loop(code.start, code.stop) as task:
        batch, head = task // blocks // p.heads, task // blocks % p.heads
        top_row = task % blocks * _QUERY_BLOCK
        rows = code.minimum(p.queries - top_row, _QUERY_BLOCK)
        query, out = (each.of(batch, head).skip(top_row) for each in (query_heads, out_heads))
        key, value = (each.of(batch, head // p.group) for each in (key_heads, value_heads))
        known = code.variable(p.keys)
        with code.when(starts.address.differs(0)):
            start = starts.load(batch)
            known.set(code.select(_fits(start, p.queries, p.keys), start + p.queries, 0))
        keys = known.get()
        position = keys - p.queries + top_row
        with code.loop(0, rows) as row:
            tops.store(row, code.value(-3e38))
            totals.store(row, code.value(0.0))
            p.fill(out.skip(row).start, 0, p.size)
        last = p.visible(position + rows - 1, keys)[1]
        with code.loop(p.visible(position, keys)[0], last, _KEY_BLOCK) as first:
            count = code.minimum(last - first, _KEY_BLOCK)
            p.multiply(p.dots, query, key.skip(first), scores, (rows, count, p.size), scale=p.scale)
            with code.loop(0, rows) as row:
                low, high = (
                    code.minimum(code.maximum(bound - first, 0), count)
                    for bound in p.visible(position + row, keys)
                )
                line = scores.skip(row).start
                seen, before = line + low, tops.load(row)
                top = code.maximum(code.reduce(high - low, seen.load, code.maximum, -3e38), before)
                shrink = exp(before - top)
                total = exponentiate(code, seen, seen, high - low, top)
                tops.store(row, top)
                totals.store(row, totals.load(row) * shrink + total)
                p.fill(line, 0, low)
                p.fill(line, high, count)
                p.rescale(out.skip(row).start, p.size, shrink)
            p.multiply(p.mixes, scores, value.skip(first), out, (rows, p.size, count), add=True)
        with code.loop(0, rows) as row:
            p.rescale(out.skip(row).start, p.size, 1.0 / totals.load(row))


def _fits(start: Value, tokens: Value, capacity: Value) -> Value:
    return (start >= 0) & (start <= capacity - tokens)


def _launch_attention(
    operands: Arrays, key: np.ndarray, starts: np.ndarray | None, attrs: dict[str, Any]
) -> NativeStep | None:
    query, keys = operands[0], operands[1].shape[-2]
    batch, queries, width = query.shape
    size = width // attrs["heads"]
    if size > _MAX_HEAD_SIZE or not (heads := _heads(size, *operands)):
        return None
    problem = _problem(query, key, keys, streaming=queries <= FEW_ROWS, **attrs)
    tasks = batch * attrs["heads"] * math.ceil(queries / _QUERY_BLOCK)
    return launch(
        (_emit_attention,), [*problem, *heads, starts], tasks=tasks, work=query.size * keys
    )


@kernel(ATTENTION, "cpu")
def _bind_attention(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
    return _launch_attention([*inputs, *outputs], inputs[1], None, attrs)


def _emit_append(code: Code) -> None:
    """Copies new keys and values into the cache. A task is one head of one sequence."""
    tokens, capacity, heads, size = code.integers(4)
    key, value, key_cache, value_cache = (_Heads(code) for _ in range(4))
    starts = code.pointer("int64")
    with code.loop(code.start, code.stop) as task:
        batch, head = task // heads, task % heads
        start = starts.load(batch)
        with code.when(_fits(start, tokens, capacity)), code.loop(0, tokens) as token:
            new = [each.of(batch, head).skip(token).start for each in (key, value)]
            old = [
                each.of(batch, head).skip(start + token).start for each in (key_cache, value_cache)
            ]

            def copy(i: Value, lanes: int) -> None:
                for source, target in zip(new, old, strict=True):
                    target.store(i, source.load(i, lanes))

            code.sweep(0, size, copy)


@kernel(CACHED_ATTENTION, "cpu")
def _bind_cached_attention(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
    query, key, value, cache, starts = inputs
    _, batch, heads, capacity, size = cache.shape
    copied = _heads(size, key, value, *cache)
    attend = _launch_attention([query, *cache, *outputs], key, starts, attrs)
    if not (copied and attend and is_index(starts) and cache.flags.writeable):
        return None
    arguments = [key.shape[1], capacity, heads, size, *copied, starts]
    append = launch((_emit_append,), arguments, tasks=batch * heads, work=2 * key.size)
    return NativeStep.merge([append, attend])


def _emit_attention_backward(code: Code) -> None:
    """A task is one key head of one sequence, so no two add to the same gradient."""
    p = _Problem(code)
    operands, workspace = [_Heads(code) for _ in range(7)], code.pointer()
    key_heads = p.heads // p.group
    with code.loop(code.start, code.stop) as task:
        batch, key_head = task // key_heads, task % key_heads
        key, value, d_key, d_value = (operands[i].of(batch, key_head) for i in (1, 2, 5, 6))
        weights = _Matrix(workspace + task * (2 * _QUERY_BLOCK) * p.keys, p.keys)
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
            p.multiply(p.dots, query, key.skip(first), weights, by_key, scale=p.scale)
            p.multiply(p.dots, d_out, value.skip(first), pulls, by_key)
            with code.loop(0, rows) as row:
                low, high = (bound - first for bound in p.visible(position + row, p.keys))
                lines = weights.skip(row).start, pulls.skip(row).start
                _softmax_backward(p, lines[0] + low, lines[1] + low, high - low)
                for line in lines:
                    p.fill(line, 0, low)
                    p.fill(line, high, count)
            p.multiply(p.mixes, pulls, key.skip(first), d_query, (rows, p.size, count))
            p.multiply(p.mixes, pulls.transposed, query, d_key.skip(first), by_query, add=True)
            p.multiply(p.mixes, weights.transposed, d_out, d_value.skip(first), by_query, add=True)


def _softmax_backward(p: _Problem, scores: Pointer, pulls: Pointer, count: Value) -> None:
    """Turns scores into weights, and the weights' gradients into the unscaled scores'."""
    code = p.code
    top = code.reduce(count, scores.load, code.maximum, -math.inf)
    p.rescale(scores, count, 1.0 / exponentiate(code, scores, scores, count, top))
    mean = code.reduce(count, lambda i, lanes: scores.load(i, lanes) * pulls.load(i, lanes))
    code.sweep(
        0,
        count,
        lambda i, n: pulls.store(i, (pulls.load(i, n) - mean) * scores.load(i, n) * p.scale),
    )


@kernel("attention_backward", "cpu")
def _bind_attention_backward(
    inputs: Arrays, outputs: Arrays, *, of: object, **attrs: Any
) -> Step | None:
    query, key = inputs[:2]
    size = query.shape[2] // attrs["heads"]
    if not (is_dense(*outputs) and (heads := _heads(size, *inputs, *outputs))):
        return None
    batch, keys, width = key.shape
    tasks = batch * width // size
    workspace = np.empty((tasks, 2 * _QUERY_BLOCK, keys), np.float32)
    arguments = [*_problem(query, key, keys, streaming=False, **attrs), *heads, workspace]
    return launch((_emit_attention_backward,), arguments, tasks=tasks, work=3 * query.size * keys)
