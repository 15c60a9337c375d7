"""Linear attention's two parts, which sum up the past in a state of fixed size.

Each has an op for a whole sequence, with a gradient, and one that goes on from a state and brings
it up to date in place. A sequence starts from a state of zeros.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import Op, Shape, Tensor, apply, is_static, register_op, sharpen
from .._arrays import concatenate, cumsum, expand_dims, pad, take, unstack, zeros
from .._elementwise import exp, rsqrt, sigmoid, softplus, where
from .._formulas import attrs_if_set, evaluate_formula, formula_op, widest_float
from ._activations import silu

DELTA_NORM_EPSILON = 1e-6
_CHUNK = 64  # tokens that the delta rule's formula takes at once


def _register(
    name: str,
    formula: Callable[..., list[Tensor]],
    shapes: Callable[..., tuple[Shape, Shape]],
    inputs: int,
) -> tuple[Op, Op]:
    """`formula` takes the inputs and a state. It and `shapes` give the result and the new state."""

    def checked_shapes(*given: Shape, **attrs: Any) -> tuple[Shape, Shape]:
        if len(given) != inputs or not all(map(is_static, given)):
            raise ValueError(f"it takes {inputs} inputs, with every size known")
        return shapes(*given, **attrs)

    def from_zeros(*given: Tensor, **attrs: Any) -> Tensor:
        _, shape = shapes(*(each.shape for each in given), **attrs)
        return formula(*given, zeros(shape, given[0].dtype, device=given[0].device), **attrs)[0]

    def continued(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        dtype = widest_float(*(each.dtype for each in arrays))
        result, state = evaluate_formula(formula, *(x.astype(dtype) for x in arrays), **attrs)
        arrays[-1][...] = state
        return result

    def continued_shape(*given: Shape, **attrs: Any) -> Shape:
        result, state = checked_shapes(*given[:-1], **attrs)
        sharpen(given[-1], state)
        return result

    return (
        formula_op(name, from_zeros, shape=lambda *x, **attrs: checked_shapes(*x, **attrs)[0]),
        register_op(
            Op(f"cached_{name}", continued, continued_shape, widest_float, writes=(inputs,))
        ),
    )


def _convolve(x: Tensor, weight: Tensor, state: Tensor) -> list[Tensor]:
    joined, tokens = concatenate([state, x], axis=1), x.shape[1]
    terms = [joined[:, tap : tap + tokens] * weight[:, tap] for tap in range(weight.shape[1])]
    return [silu(sum(terms[1:], terms[0])), joined[:, tokens:]]


def _convolution_shapes(x: Shape, weight: Shape) -> tuple[Shape, Shape]:
    if len(x) != 3 or len(weight) != 2 or weight[0] != x[2] or not weight[1]:
        raise ValueError("it needs [batch, tokens, channels], and weights of [channels, taps]")
    return x, (x[0], weight[1] - 1, x[2])


CAUSAL_CONV, CACHED_CAUSAL_CONV = _register("causal_conv", _convolve, _convolution_shapes, 2)


def causal_conv(x: Tensor, weight: Tensor, *, state: Tensor | None = None) -> Tensor:
    """SiLU of each channel's convolution with its own taps, the last of which meets the token.

    `x` is [batch, tokens, channels]. `state` has the inputs before it: [batch, taps - 1, channels].
    """
    if state is None:
        return apply(CAUSAL_CONV, x, weight)
    return apply(CACHED_CAUSAL_CONV, x, weight, state)


def _inverse_with_unit_diagonal(lower: Tensor) -> Tensor:
    """Of matrices that are `lower` below the diagonal, by blocks that double in size."""
    row, column = np.indices(lower.shape[-2:])
    inverse = where(row == column, 1, lower * 0)
    for level in range((lower.shape[-1] - 1).bit_length()):
        is_corner = ((row ^ column) >> level == 1) & (row > column)
        inverse = inverse - inverse @ where(is_corner, lower, 0) @ inverse
    return inverse


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    strength: Tensor,
    rate: Tensor,
    step_bias: Tensor,
    state: Tensor,
    *,
    key_heads: int,
    tiled: bool = False,
) -> list[Tensor]:
    """By chunks. In each, the corrections to the state are the solution of a triangular system."""
    (batch, tokens, heads), size = step.shape, key.shape[2] // key_heads
    if not tokens:
        return [value, state]
    length = min(tokens, _CHUNK)
    count = -(-tokens // length)
    owners = np.arange(heads) % key_heads if tiled else np.arange(heads) // (heads // key_heads)

    def chunks(x: Tensor, heads: int) -> Tensor:
        """As [chunks, batch, heads, tokens, features]. Padding neither decays nor corrects."""
        padded = pad(x, [(0, 0), (0, count * length - tokens), (0, 0)])
        split = padded.reshape(batch, count, length, heads, x.shape[2] // heads)
        return split.transpose(1, 0, 3, 2, 4)

    def unit(x: Tensor) -> Tensor:
        x = chunks(x, key_heads)
        return take(x * rsqrt((x * x).sum(-1, keepdims=True) + DELTA_NORM_EPSILON), owners, axis=2)

    queries, keys, beta = unit(query) / math.sqrt(size), unit(key), chunks(sigmoid(strength), heads)
    logs = chunks(softplus(step + step_bias) * rate, heads)
    # The logarithm of the decay from one token to a later one is summed by itself: as a
    # difference of two running sums, it would lose its digits.
    spans = cumsum(where(np.tri(length, k=-1, dtype=bool), logs, 0), axis=-2)
    between = where(np.tri(length, dtype=bool), exp(spans), 0)
    so_far = exp(cumsum(logs, axis=-2))
    solver = _inverse_with_unit_diagonal(beta * (keys @ keys.mT) * between)
    wanted, recalled = solver @ (beta * chunks(value, heads)), solver @ (beta * so_far * keys)
    within, kept = (queries @ keys.mT) * between, keys * expand_dims(between[..., -1, :], -1)
    results = []
    parts = wanted, recalled, queries * so_far, within, kept, so_far[..., -1:, :]
    for want, recall, read, mix, keep, decay in zip(*map(unstack, parts), strict=True):
        corrections = want - recall @ state
        results.append(read @ state + mix @ corrections)
        state = state * decay + keep.mT @ corrections
    joined = concatenate(results, axis=2)[:, :, :tokens]
    return [joined.transpose(0, 2, 1, 3).reshape(value.shape), state]


def _delta_shapes(
    query: Shape,
    key: Shape,
    value: Shape,
    step: Shape,
    strength: Shape,
    rate: Shape,
    step_bias: Shape,
    *,
    key_heads: int,
    **_: Any,
) -> tuple[Shape, Shape]:
    batch, tokens, heads = sharpen(sharpen(step, strength), (None, None, None))
    *_sizes, keys = sharpen(sharpen(query, key), (batch, tokens, None))
    *_sizes, values = sharpen(value, (batch, tokens, None))
    sharpen(sharpen(rate, step_bias), (heads,))
    if (
        min(key_heads, heads, keys, values) < 1
        or keys % key_heads
        or heads % key_heads
        or values % heads
    ):
        raise ValueError(f"the features are no {key_heads} key heads and {heads} value heads")
    return value, (batch, heads, keys // key_heads, values // heads)


DELTA_RULE, CACHED_DELTA_RULE = _register("delta_rule", _delta_rule, _delta_shapes, 7)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    strength: Tensor,
    rate: Tensor,
    step_bias: Tensor,
    *,
    key_heads: int,
    tiled: bool = False,
    state: Tensor | None = None,
) -> Tensor:
    """The gated delta rule, over [batch, tokens, heads x size], with queries and keys of length 1.

    For each token, a value head's matrix decays by `exp(rate * softplus(step + step_bias))`. What
    it gives for the key then moves toward the value by `sigmoid(strength)`, and the query reads it.
    A key head serves consecutive value heads or, if `tiled`, every `key_heads`-th. `state` is
    [batch, value heads, key size, value size].
    """
    inputs = query, key, value, step, strength, rate, step_bias
    attrs = {"key_heads": key_heads} | attrs_if_set(tiled=tiled)
    if state is None:
        return apply(DELTA_RULE, *inputs, **attrs)
    return apply(CACHED_DELTA_RULE, *inputs, state, **attrs)
