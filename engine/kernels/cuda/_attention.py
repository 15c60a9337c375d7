"""Attention. In float64, or with heads above 256 features, its formula runs op by op instead."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core import FLOAT32, FLOAT64, INT64
from ..._ops import ATTENTION
from ._array import DeviceArray
from ._layers import as_floats
from ._reductions import reduce
from ._sources import HEAD_SIZES
from ._steps import Arrays, Steps, binds, ceil_div

_BLOCK_ROWS = 16
_MAX_GRID = 65535  # in its second and third dimensions
_MAX_DECODE_BLOCKS = 16  # for one head


class _Layout:
    """The kernels' `Attention`, and the sizes from which grids are made."""

    def __init__(self, inputs: Arrays, *, heads: int, **attrs: Any) -> None:
        (self.batch, self.queries, width), (_, self.keys, key_width) = (x.shape for x in inputs[:2])
        self.heads, self.size = heads, width // heads
        self.key_heads = key_width // self.size
        self.padded = next((size for size in HEAD_SIZES if size >= self.size), 0)
        is_narrow = all(array.dtype != FLOAT64 for array in inputs)
        self.has_kernels = bool(self.padded) and is_narrow and max(self.batch, heads) <= _MAX_GRID
        self._options = attrs["causal"], attrs["window"], float(attrs["scale"])

    def struct(
        self,
        sinks: tuple[Any, ...],
        cache: DeviceArray | None = None,
        starts: DeviceArray | None = None,
    ) -> tuple[Any, ...]:
        keys, width = self.keys, self.key_heads * self.size
        strides = [keys * width, self.size, width]
        if cache is not None:
            keys, strides = cache.shape[3], [stride // 4 for stride in cache.strides[1:4]]
        sizes = self.queries, keys, self.heads, self.heads // self.key_heads, self.size
        ring = keys if cache is not None and 0 < self._options[1] <= keys else 0
        return *sizes, *self._options, *strides, starts, ring, sinks

    def over_queries(self, steps: Steps, name: str, *arguments: Any) -> None:
        grid = [ceil_div(self.queries, _BLOCK_ROWS), self.heads, self.batch]
        steps.launch(f"{name}<{self.padded}>", grid, 128, *arguments)


@binds("attention")
def _attention(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> Any:
    if not (layout := _Layout(inputs, **attrs)).has_kernels:
        return NotImplemented
    query, key, value = (steps.dense(array, FLOAT32) for array in inputs[:3])
    shape = layout.struct(as_floats(steps, inputs[3:], 1)[0])
    return layout.over_queries(
        steps, "attend", shape, query, (None, None, key, value), outputs[0], None
    )


@binds("attention_backward")
def _attention_backward(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, of: Sequence[int], **attrs: Any
) -> Any:
    if not (layout := _Layout(inputs, **attrs)).has_kernels or tuple(of) != (0, 1, 2):
        return NotImplemented
    query, key, value, upstream = (
        steps.dense(array, FLOAT32) for array in (*inputs[:3], inputs[-1])
    )
    batch, queries, heads = layout.batch, layout.queries, layout.heads
    shape, seen = layout.struct(as_floats(steps, inputs[3:-1], 1)[0]), (None, None, key, value)
    log_totals, drifts = (steps.scratch([batch, heads, queries], FLOAT32) for _ in range(2))
    given = query, key, value, upstream, log_totals, drifts
    with steps.output(outputs[0], FLOAT32) as by_query:
        result = by_query  # which is not needed for long
        layout.over_queries(steps, "attend", shape, query, seen, result, log_totals)
        steps.map("multiply", result, result, upstream)
        by_head = result.reshape([batch, queries, heads, layout.size]).swapaxes(1, 2)
        reduce(steps, "sum", by_head, [3], drifts)
        layout.over_queries(steps, "query_gradient", shape, given, by_query)
    with steps.output(outputs[1], FLOAT32) as by_key, steps.output(outputs[2], FLOAT32) as by_value:
        grid = [ceil_div(layout.keys, _BLOCK_ROWS), layout.key_heads, batch]
        name = f"key_value_gradients<{layout.padded}>"
        steps.launch(name, grid, 128, shape, given, by_key, by_value)
    return None


@binds("cached_attention")
def _cached_attention(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    layout, cache, (out,) = _Layout(inputs, **attrs), inputs[3], outputs
    if not layout.has_kernels or cache.dtype != FLOAT32 or cache.strides[4] != 4:
        steps.then(_cached_by_formula, inputs, out, attrs)
        return
    query, key, value = (steps.dense(array, FLOAT32) for array in inputs[:3])
    shape = layout.struct(as_floats(steps, inputs[5:], 1)[0], cache, steps.dense(inputs[4], INT64))
    cached, padded = (key, value, cache[0], cache[1]), layout.padded
    if layout.queries > 1:
        grid = [layout.queries, layout.key_heads, layout.batch]
        layout.over_queries(steps, "attend", shape, query, cached, out, None)
        steps.launch("append", grid, padded, shape, cached)
        return
    all_heads = layout.batch * layout.heads
    blocks = min(ceil_div(2 * steps.gpu.multiprocessors, all_heads), _MAX_DECODE_BLOCKS)
    parts = steps.scratch([all_heads, blocks, padded + 2], FLOAT32)
    grid = [blocks, layout.heads, layout.batch]
    steps.launch(f"decode<{padded}>", grid, 256, shape, query, cached, parts)
    steps.launch(f"finish_decode<{padded}>", [all_heads], padded, shape, parts, blocks, out)


def _cached_by_formula(inputs: Arrays, out: DeviceArray, attrs: dict[str, Any]) -> None:
    query, key, value, cache, starts, *sinks = inputs
    (_, _, key_heads, capacity, size), tokens = cache.shape, query.shape[1]
    is_ring = 0 < attrs["window"] <= capacity
    for row, start in enumerate(starts.tolist()):
        if start < 0 or (start + tokens > capacity and not is_ring):
            out[row] = np.nan
            continue
        first, stop = max(start - attrs["window"] + 1, 0) if is_ring else 0, start + tokens
        stored = cache[:, row].swapaxes(1, 2)
        seen = DeviceArray.empty(out.gpu, [2, stop - first, key_heads, size], cache.dtype)
        for places, part in _runs(first, start, capacity, origin=first):
            seen[:, part] = stored[:, places]
        for half, new in enumerate((key, value)):
            seen[half, start - first :] = new[row].reshape([-1, key_heads, size])
        for places, part in _runs(max(start, stop - capacity), stop, capacity, origin=first):
            stored[:, places] = seen[:, part]
        keys, values = (seen[half].reshape([1, stop - first, -1]) for half in range(2))
        out[row, None] = ATTENTION.reference(query[row, None], keys, values, *sinks, **attrs)


def _runs(start: int, stop: int, capacity: int, *, origin: int) -> Iterator[tuple[slice, slice]]:
    """Where those positions lie in a ring, and in an array that starts at `origin`."""
    while start < stop:
        place = start % capacity
        count = min(stop - start, capacity - place)
        yield slice(place, place + count), slice(start - origin, start - origin + count)
        start += count
