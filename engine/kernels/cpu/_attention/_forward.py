"""Attention: chooses a kernel by the number of queries, and keeps the key-value cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from ...._ops import ATTENTION, CACHED_ATTENTION
from .._layouts import WEIGHT_TYPES, is_index
from .._threads._launch import NativeStep, launch
from ._blocks import MAX_HEAD_SIZE, launch_blocks
from ._heads import Heads, fits, head_arguments, problem_arguments
from ._step import launch_step

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value


def _launch_attention(
    operands: Arrays, key: np.ndarray, starts: np.ndarray | None, attrs: dict[str, Any]
) -> NativeStep | None:
    """The operands are the queries, all the keys and values, and the result."""
    query, keys, values, out = operands
    size, dtype = query.shape[2] // attrs["heads"], WEIGHT_TYPES.get(keys.dtype)
    if not (dtype and keys.dtype == values.dtype and query.dtype == out.dtype == FLOAT32):
        return None
    if size > MAX_HEAD_SIZE or not (heads := head_arguments(size, *operands)):
        return None
    arguments = [*problem_arguments(query, key, keys.shape[-2], **attrs), *heads, starts]
    work = query.size * keys.shape[-2]
    if query.shape[1] == 1:
        shape = len(query), key.shape[2] // size, query.shape[2] // key.shape[2], size
        return launch_step(arguments, dtype, shape, out, work)
    return launch_blocks(arguments, dtype, len(query) * attrs["heads"], query.shape[1], work)


@kernel(ATTENTION, "cpu")
def _bind_attention(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
    return _launch_attention([*inputs, *outputs], inputs[1], None, attrs)


def _emit_append(code: Code, dtype: str) -> None:
    """Copies new keys and values into the cache. A task is one head of one sequence."""
    tokens, capacity, heads, size = code.integers(4)
    key, value, key_cache, value_cache = (
        Heads(code, each) for each in ("float32", "float32", dtype, dtype)
    )
    starts = code.pointer("int64")
    with code.loop(code.start, code.stop) as task:
        batch, head = task // heads, task % heads
        start = starts.load(batch)
        with code.when(fits(start, tokens, capacity)), code.loop(0, tokens) as token:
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
    copied = head_arguments(size, key, value, *cache)
    attend = _launch_attention([query, *cache, *outputs], key, starts, attrs)
    is_float32 = key.dtype == value.dtype == FLOAT32
    if not (copied and attend and is_float32 and is_index(starts) and cache.flags.writeable):
        return None
    arguments = [key.shape[1], capacity, heads, size, *copied, starts]
    append = launch(
        (_emit_append, WEIGHT_TYPES[cache.dtype]), arguments, tasks=batch * heads, work=2 * key.size
    )
    return NativeStep.merge([append, attend])
