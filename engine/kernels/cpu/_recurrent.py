"""Linear attention's convolution and delta rule, a token at a time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ... import _ops
from ..._core import FLOAT32, Arrays, Step, kernel
from ._layouts import element_strides, is_dense, weight_type
from ._threads._launch import Argument, launch
from ._threads._pool import SCRATCH_BYTES
from .jit._math import exp, sigmoid, softplus

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Pointer, Value

_CHANNELS = 256  # in a task of the convolution
_MAX_TAPS = 8


class _Sequences:
    """Reads the arguments that `_sequence_arguments` writes."""

    def __init__(self, code: Code) -> None:
        self._start, (self._batch, self._token) = code.pointer(), code.integers(2)

    def at(self, batch: Value, token: Value) -> Pointer:
        return self._start + batch * self._batch + token * self._token


def _sequence_arguments(*arrays: np.ndarray) -> list[Argument] | None:
    """For float32 [batch, tokens, features], which may be slices."""
    arguments: list[Argument] = []
    for array in arrays:
        strides = element_strides(array)
        if not (array.dtype == FLOAT32 and array.size and strides):
            return None
        if strides[2] != 1 and array.shape[2] != 1:
            return None
        arguments += [array, *strides[:2]]
    return arguments


def _is_state(arrays: Arrays) -> bool:
    return all(is_dense(each) and each.flags.writeable for each in arrays)


def _emit_convolution(code: Code, taps: int, dtype: str) -> None:
    """A task is some channels of one sequence."""
    (tokens, channels), x, out = code.integers(2), _Sequences(code), _Sequences(code)
    weights, states = code.pointer(dtype), code.pointer()
    parts = (channels + _CHANNELS - 1) // _CHANNELS
    with code.loop(code.start, code.stop) as task:
        batch, first = task // parts, task % parts * _CHANNELS
        state = states + batch * (taps - 1) * channels

        def convolve(i: Value, lanes: int) -> None:
            packed = weights.load(i * taps, lanes * taps)
            factors = [
                packed.shuffle(packed, range(tap, lanes * taps, taps)) for tap in range(taps)
            ]
            recent = [code.variable(0.0, lanes) for _ in range(taps - 1)]
            with code.when(states.address.differs(0)):
                for tap, each in enumerate(recent):
                    each.set(state.load(tap * channels + i, lanes))
            with code.loop(0, tokens) as token:
                seen = [*(each.get() for each in recent), x.at(batch, token).load(i, lanes)]
                terms = [value * factor for value, factor in zip(seen, factors, strict=True)]
                total = sum(terms[1:], terms[0])
                out.at(batch, token).store(i, total * sigmoid(total))
                for each, value in zip(recent, seen[1:], strict=True):
                    each.set(value)
            with code.when(states.address.differs(0)):
                for tap, each in enumerate(recent):
                    state.store(tap * channels + i, each.get())

        code.sweep(first, code.minimum(first + _CHANNELS, channels), convolve, 16)


@kernel(_ops.CAUSAL_CONV, "cpu")
@kernel(_ops.CACHED_CAUSAL_CONV, "cpu")
def _bind_convolution(inputs: Arrays, outputs: Arrays) -> Step | None:
    x, weight, *state = inputs
    (batch, tokens, channels), taps = x.shape, weight.shape[1]
    sequences, dtype = _sequence_arguments(x, *outputs), weight_type(weight)
    if not (sequences and dtype and 1 < taps <= _MAX_TAPS and _is_state(state)):
        return None
    return launch(
        (_emit_convolution, taps, dtype),
        [tokens, channels, *sequences, weight, *(state or [None])],
        tasks=batch * math.ceil(channels / _CHANNELS),
        work=8 * x.size,
    )


def _emit_delta_rule(code: Code, tiled: bool, rate_type: str, bias_type: str) -> None:
    """A task is one value head of one sequence."""
    tokens, heads, key_heads, key_size, value_size = code.integers(5)
    queries, keys, values, steps, strengths, results = (_Sequences(code) for _ in range(6))
    rates, biases, states = code.pointer(rate_type), code.pointer(bias_type), code.pointer()
    size = key_size * value_size

    def inverse_length(x: Pointer) -> Value:
        squares = code.reduce(key_size, lambda i, lanes: x.load(i, lanes) * x.load(i, lanes))
        return 1.0 / code.sqrt(squares + _ops.DELTA_NORM_EPSILON)

    with code.loop(code.start, code.stop) as task:
        batch, head, is_new = task // heads, task % heads, states.address.equals(0)
        owner = head % key_heads if tiled else head // (heads // key_heads)
        state = code.at(code.select(is_new, code.scratch.address, (states + task * size).address))
        with code.when(is_new):
            code.sweep(0, size, lambda i, lanes: state.store(i, code.value(0.0).splat(lanes)))
        with code.loop(0, tokens) as token:
            query, key = (each.at(batch, token) + owner * key_size for each in (queries, keys))
            value, out = (each.at(batch, token) + head * value_size for each in (values, results))
            step = steps.at(batch, token).load(head) + biases.load(head)
            decay = exp(softplus(step) * rates.load(head))
            strength = sigmoid(strengths.at(batch, token).load(head))
            key_scale = inverse_length(key)
            query_scale = inverse_length(query) / code.sqrt(code.to_real(key_size))

            def update(column: Value, lanes: int) -> None:
                recalled, read = code.variable(0.0, lanes), code.variable(0.0, lanes)
                with code.loop(0, key_size) as row:
                    recalled.add(state.load(row * value_size + column, lanes) * key.load(row))
                error = value.load(column, lanes) - recalled.get() * (decay * key_scale)
                correction = error * (strength * key_scale)
                with code.loop(0, key_size) as row:
                    line = state + (row * value_size + column)
                    updated = line.load(0, lanes) * decay + correction * key.load(row)
                    line.store(0, updated)
                    read.add(updated * query.load(row))
                out.store(column, read.get() * query_scale)

            code.sweep(0, value_size, update, 4 * code.lanes)


@kernel(_ops.DELTA_RULE, "cpu")
@kernel(_ops.CACHED_DELTA_RULE, "cpu")
def _bind_delta_rule(
    inputs: Arrays, outputs: Arrays, *, key_heads: int, tiled: bool = False
) -> Step | None:
    (batch, tokens, heads), (rate, bias, *state) = inputs[3].shape, inputs[5:]
    key_size, value_size = inputs[1].shape[2] // key_heads, inputs[2].shape[2] // heads
    sequences, types = _sequence_arguments(*inputs[:5], *outputs), map(weight_type, (rate, bias))
    emitter = (_emit_delta_rule, tiled, *types)
    has_room = state or 4 * key_size * value_size <= SCRATCH_BYTES
    if not (sequences and None not in emitter and has_room and _is_state(state)):
        return None
    sizes = tokens, heads, key_heads, key_size, value_size
    arguments = [*sizes, *sequences, rate, bias, *(state or [None])]
    return launch(emitter, arguments, tasks=batch * heads, work=3 * outputs[0].size * key_size)
