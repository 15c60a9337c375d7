"""Attention: chooses a kernel by the number of queries."""

from typing import Any

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from ...._ops import ATTENTION, CACHED_ATTENTION
from .._layouts import WEIGHT_TYPES, is_index
from .._threads._launch import NativeStep
from ._blocks import MAX_HEAD_SIZE, launch_blocks
from ._cache import launch_append, launch_unrolling
from ._heads import head_arguments, problem_arguments, sink_type
from ._step import launch_step


def _launch_attention(
    operands: Arrays,
    key: np.ndarray,
    starts: np.ndarray | None,
    optional: Arrays,
    attrs: dict[str, Any],
) -> NativeStep | None:
    """The operands are the queries, all the keys and values, and the result."""
    (query, keys, values, out), sinks = operands, optional[0] if optional else None
    size, dtype = query.shape[2] // attrs["heads"], WEIGHT_TYPES.get(keys.dtype)
    if not (dtype and keys.dtype == values.dtype and query.dtype == out.dtype == FLOAT32):
        return None
    if size > MAX_HEAD_SIZE or not (heads := head_arguments(size, *operands)):
        return None
    if (sinks_type := sink_type(sinks)) is None:
        return None
    types = dtype, sinks_type
    arguments = [*problem_arguments(query, key, keys.shape[-2], sinks, **attrs), *heads, starts]
    work = query.size * keys.shape[-2]
    if query.shape[1] == 1:
        shape = len(query), key.shape[2] // size, query.shape[2] // key.shape[2], size
        return launch_step(arguments, types, shape, sinks, out, work)
    return launch_blocks(arguments, types, len(query) * attrs["heads"], query.shape[1], work)


@kernel(ATTENTION, "cpu")
def _bind_attention(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
    return _launch_attention([*inputs[:3], *outputs], inputs[1], None, inputs[3:], attrs)


@kernel(CACHED_ATTENTION, "cpu")
def _bind_cached_attention(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
    (query, key, value, cache, starts, *sinks), window = inputs, attrs["window"]
    is_float32 = key.dtype == value.dtype == FLOAT32
    if not (
        is_float32 and is_index(starts) and cache.flags.writeable and cache.dtype in WEIGHT_TYPES
    ):
        return None
    steps = [launch_append(key, value, cache, starts, window)]
    if key.shape[1] > 1 and 0 < window <= cache.shape[3]:
        # The new tokens overwrite some that the first of them must see, so they meet in a copy.
        unroll, cache, starts = launch_unrolling(cache, starts, window, key.shape[1])
        steps = [unroll, launch_append(key, value, cache, starts, 0), *steps]
    steps.append(_launch_attention([query, *cache, *outputs], key, starts, sinks, attrs))
    return NativeStep.merge(list(filter(None, steps))) if all(steps) else None
