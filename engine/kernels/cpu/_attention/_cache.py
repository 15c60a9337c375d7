"""Copying keys and values into a cache, and out of one that is a ring. A task is one head."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._layouts import WEIGHT_TYPES
from .._threads._launch import NativeStep, launch
from ._heads import Heads, fits, head_arguments

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value


class _Copier:
    """Reads the arguments that both kernels start with."""

    def __init__(self, code: Code, source_type: str, target_type: str) -> None:
        self.code = code
        self.tokens, self.capacity, self.window, self.heads, self.size = code.integers(5)
        self._sources = [Heads(code, source_type) for _ in range(2)]
        self._targets = [Heads(code, target_type) for _ in range(2)]
        self.starts = code.pointer("int64")

    def copy(self, task: Value, source_row: Value, target_row: Value) -> None:
        batch, head = task // self.heads, task % self.heads
        sources = [each.of(batch, head).skip(source_row).start for each in self._sources]
        targets = [each.of(batch, head).skip(target_row).start for each in self._targets]

        def copy(i: Value, lanes: int) -> None:
            for source, target in zip(sources, targets, strict=True):
                target.store(i, source.load(i, lanes))

        self.code.sweep(0, self.size, copy)


def _emit_append(code: Code, dtype: str) -> None:
    c = _Copier(code, "float32", dtype)
    with code.loop(code.start, code.stop) as task:
        start = c.starts.load(task // c.heads)
        with (
            code.when(fits(start, c.tokens, c.capacity, c.window)),
            code.loop(code.maximum(c.tokens - c.capacity, 0), c.tokens) as token,
        ):
            c.copy(task, token, (start + token) % c.capacity)


def _emit_unrolling(code: Code, dtype: str) -> None:
    c, counts = _Copier(code, dtype, dtype), code.pointer("int64")
    with code.loop(code.start, code.stop) as task:
        start = c.starts.load(task // c.heads)
        is_valid = fits(start, c.tokens, c.capacity, c.window)
        count = code.select(is_valid, code.minimum(start, c.window - 1), -1)
        counts.store(task // c.heads, count)
        with code.loop(0, count) as row:
            c.copy(task, (start - count + row) % c.capacity, row)


def launch_append(
    key: np.ndarray, value: np.ndarray, cache: np.ndarray, starts: np.ndarray, window: int
) -> NativeStep | None:
    _, batch, heads, capacity, size = cache.shape
    if not (arrays := head_arguments(size, key, value, *cache)):
        return None
    arguments = [key.shape[1], capacity, window, heads, size, *arrays, starts]
    emitter = (_emit_append, WEIGHT_TYPES[cache.dtype])
    return launch(emitter, arguments, tasks=batch * heads, work=2 * key.size)


def launch_unrolling(
    ring: np.ndarray, starts: np.ndarray, window: int, tokens: int
) -> tuple[NativeStep | None, np.ndarray, np.ndarray]:
    """A step, and the cache and starts that it fills: what the next tokens see, with their room."""
    _, batch, heads, capacity, size = ring.shape
    cache = np.empty((2, batch, heads, window - 1 + tokens, size), ring.dtype)
    counts = np.empty_like(starts)
    if not (arrays := head_arguments(size, *ring, *cache)):
        return None, cache, counts
    arguments = [tokens, capacity, window, heads, size, *arrays, starts, counts]
    emitter = (_emit_unrolling, WEIGHT_TYPES[ring.dtype])
    return launch(emitter, arguments, tasks=batch * heads, work=cache.size), cache, counts
