"""What the attention kernels share: their arguments, and calls to the product kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._layouts import element_strides, weight_type
from .._products._tiles import Product
from .._threads._launch import Argument

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Operand, Pointer, Value

_MAX_POSITION = 2**48  # far from overflowing when it is multiplied


class Matrix(NamedTuple):
    """One head's rows."""

    start: Pointer
    stride: Operand
    step: Operand = 1

    def skip(self, rows: Operand) -> Matrix:
        return self._replace(start=self.start + rows * self.stride)

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.step, self.stride)


class Heads:
    """Reads the arguments that `head_arguments` writes."""

    def __init__(self, code: Code, dtype: str = "float32") -> None:
        self._start, (self._batch, self._head, self._row) = code.pointer(dtype), code.integers(3)

    def of(self, batch: Value, head: Value) -> Matrix:
        return Matrix(self._start + batch * self._batch + head * self._head, self._row)


def head_arguments(size: int, *arrays: np.ndarray) -> list[Argument] | None:
    """Arrays of [batch, tokens, heads x size], or a cache's [batch, heads, tokens, size]."""
    arguments: list[Argument] = []
    for array in arrays:
        strides = element_strides(array)
        if not (array.size and strides and strides[-1] == 1):
            return None
        arguments += [array, strides[0], size if array.ndim == 3 else strides[1], strides[-2]]
    return arguments


class Sinks:
    """Reads an argument: the address of each head's sink, if they have a type."""

    def __init__(self, code: Code, dtype: str) -> None:
        self._code, self._dtype, self._address = code, dtype, code.integer()

    def start(self, head: Value) -> tuple[Value, Value]:
        """What a head's softmax starts from: its largest score, and the sum of its weights."""
        code = self._code
        if not self._dtype:
            return code.value(-3e38), code.value(0.0)
        return code.maximum(-3e38, code.at(self._address, self._dtype).load(head)), code.value(1.0)


def sink_type(sinks: np.ndarray | None) -> str | None:
    """Empty without sinks, and None for sinks that no kernel reads."""
    return "" if sinks is None else weight_type(sinks)


class Problem:
    """Reads the arguments that `problem_arguments` writes, and emits what the kernels share."""

    def __init__(self, code: Code, sink_type: str) -> None:
        self.code = code
        self.queries, self.keys, self.heads, self.group, self.size = code.integers(5)
        self._causal, self._window = code.integers(2)
        self.scale, self.sinks = code.real(), Sinks(code, sink_type)

    def known_keys(self, starts: Pointer, batch: Value) -> Value:
        """With a cache, of which `keys` is the capacity, there are none if the new do not fit."""
        known = self.code.variable(self.keys)
        with self.code.when(starts.address.differs(0)):
            start = starts.load(batch)
            has_room = fits(start, self.queries, self.keys, self._window)
            known.set(self.code.select(has_room, start + self.queries, 0))
        return known.get()

    def visible(self, position: Value, keys: Value) -> tuple[Value, Value]:
        """The range of keys that the query at a position sees."""
        first = self.code.select(self._window > 0, position + 1 - self._window, 0)
        return self.code.maximum(first, 0), self.code.select(self._causal > 0, position + 1, keys)

    def multiply(
        self,
        kernel: Value,
        left: Matrix,
        right: Matrix,
        out: Matrix,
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


def problem_arguments(
    query: np.ndarray,
    key: np.ndarray,
    keys: int,
    sinks: np.ndarray | None,
    *,
    heads: int,
    scale: float,
    causal: bool,
    window: int,
) -> list[Argument]:
    _, queries, width = query.shape
    group, size = width // key.shape[2], width // heads
    return [queries, keys, heads, group, size, int(causal), window, float(scale), sinks]


def fits(start: Value, tokens: Value, capacity: Value, window: Value) -> Value:
    """A cache that can hold the window is a ring, which takes any position."""
    is_ring = (window > 0) & (window <= capacity)
    return (start >= 0) & (start <= start.code.select(is_ring, _MAX_POSITION, capacity - tokens))
