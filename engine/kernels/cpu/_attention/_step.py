"""Attention for one query in each sequence, whose speed is that of reading the cache once.

The query heads that share a key head go through it together. Where that leaves threads idle, the
keys are cut into parts, whose results are merged afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._products._streaming import streaming_kernel
from .._products._tiles import Types
from .._rows import exponentiate
from .._threads._launch import Argument, NativeStep, launch
from .._threads._pool import thread_count
from ..jit._compiler import address_of
from ..jit._math import exp
from ._heads import Heads, Matrix, Problem, Sinks

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value

_KEY_BLOCK = 512
_MAX_PARTS = 16
_MAX_GROUP = 256  # whose scores fit the scratch
_TOP, _TOTAL, _MIXED = 0, 1, 16  # where they are in a head's partial result


def _emit_parts(code: Code, dtype: str) -> None:
    """A task is a part of one key head of one sequence."""
    p = Problem(code, "")  # sinks are the merge's business, like the result
    query_heads, key_heads, value_heads = (Heads(code, each) for each in ("float32", dtype, dtype))
    Heads(code)
    starts, partials, (parts, dots, mixes) = code.pointer("int64"), code.pointer(), code.integers(3)
    scores, stride = Matrix(code.scratch, _KEY_BLOCK + 16), _MIXED + p.size
    with code.loop(code.start, code.stop) as task:
        batch, head = task // parts // (p.heads // p.group), task // parts % (p.heads // p.group)
        query = query_heads.of(batch, head * p.group)._replace(stride=p.size)
        key, value = key_heads.of(batch, head), value_heads.of(batch, head)
        keys = p.known_keys(starts, batch)
        low, high = p.visible(keys - 1, keys)
        start, stop = (low + (high - low) * (task % parts + n) // parts for n in (0, 1))
        results = Matrix(partials + task * p.group * stride, stride)
        mixed = results._replace(start=results.start + _MIXED)
        p.fill(results.start, 0, p.group * stride)
        with code.loop(0, p.group) as row:
            results.skip(row).start.store(_TOP, code.value(-3e38))
        position = code.variable(start)
        with code.repeat(lambda: position.get() < stop):
            first = position.get() % p.keys  # a block ends where a ring does
            count = code.minimum(code.minimum(stop - position.get(), _KEY_BLOCK), p.keys - first)
            position.add(count)
            p.multiply(
                dots, query, key.skip(first), scores, (p.group, count, p.size), scale=p.scale
            )
            with code.loop(0, p.group) as row:
                line, result = scores.skip(row).start, results.skip(row).start
                before = result.load(_TOP)
                top = code.maximum(code.reduce(count, line.load, code.maximum, -3e38), before)
                shrink, total = exp(before - top), exponentiate(code, line, line, count, top)
                result.store(_TOP, top)
                result.store(_TOTAL, result.load(_TOTAL) * shrink + total)
                p.rescale(result + _MIXED, p.size, shrink)
            p.multiply(mixes, scores, value.skip(first), mixed, (p.group, p.size, count), add=True)


def _emit_merge(code: Code, sink_type: str) -> None:
    """A task is one query head of one sequence."""
    (parts, heads, group, size), (partials, out) = code.integers(4), code.pointers(2)
    sinks = Sinks(code, sink_type)
    factors, stride = code.stack(_MAX_PARTS), _MIXED + size
    with code.loop(code.start, code.stop) as task:
        first = partials + (task // group * parts * group + task % group) * stride
        results = Matrix(first, group * stride)
        sink, weight = sinks.start(task % heads)
        top = code.variable(sink)
        with code.loop(0, parts) as part:
            top.set(code.maximum(results.skip(part).start.load(_TOP), top.get()))
        total = code.variable(weight * exp(sink - top.get()))
        with code.loop(0, parts) as part:
            result = results.skip(part).start
            factors.store(part, exp(result.load(_TOP) - top.get()))
            total.add(factors.load(part) * result.load(_TOTAL))

        def mix(i: Value, lanes: int) -> None:
            mixed = code.variable(0.0, lanes)
            with code.loop(0, parts) as part:
                mixed.add(results.skip(part).start.load(_MIXED + i, lanes) * factors.load(part))
            out.store(task * size + i, mixed.get() * (1.0 / total.get()))

        code.sweep(0, size, mix)


def launch_step(
    arguments: Sequence[Argument],
    types: Sequence[str],
    shape: Sequence[int],
    sinks: np.ndarray | None,
    out: np.ndarray,
    work: int,
) -> NativeStep | None:
    """`shape` is the sequences, their key heads, the query heads that each serves, and the size."""
    (batch, key_heads, group, size), (dtype, sink_type) = shape, types
    if group > _MAX_GROUP:
        return None
    parts = min(thread_count() // math.gcd(thread_count(), batch * key_heads), _MAX_PARTS)
    tasks = batch * key_heads * parts
    partials = np.empty((tasks, group, _MIXED + size), np.float32)
    products = [address_of(streaming_kernel(Types(dtype, each), group)) for each in (True, False)]
    attend = launch(
        (_emit_parts, dtype), [*arguments, partials, parts, *products], tasks=tasks, work=work
    )
    merged = [parts, key_heads * group, group, size, partials, out, sinks]
    merge = launch((_emit_merge, sink_type), merged, tasks=out.size // size, work=partials.size)
    return NativeStep.merge([attend, merge])
