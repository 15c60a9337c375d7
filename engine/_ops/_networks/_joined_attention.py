"""Attention within each of several texts that are joined end to end, as an encoder reads them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core import CPU, Op, Shape, Tensor, apply, sharpen
from .._arrays import concatenate, take
from .._formulas import evaluate_formula, given_inputs, widest_float
from ._attention import attention
from ._softmax import softmax


def _biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    (count, length, width), heads = query.shape, bias.shape[1]
    q, k, v = (
        x.reshape(count, length, heads, -1).transpose(0, 2, 1, 3) for x in (query, key, value)
    )
    ages = np.arange(length)[:, None] - np.arange(length)
    added = take(bias, ages + bias.shape[0] // 2, axis=0).transpose(2, 0, 1)
    weights = softmax(q @ k.mT * math.sqrt(heads / width) + added, axis=-1)
    return (weights @ v).transpose(0, 2, 1, 3)


def _by_length(*inputs: Tensor, lengths: Sequence[int], heads: int) -> list[Tensor]:
    """Neighbours of one length make an ordinary batch."""
    results, start, width = [], 0, inputs[0].shape[1]
    for length, run in itertools.groupby(lengths):
        stop = start + length * len(list(run))
        query, key, value = (x[start:stop].reshape(-1, length, width) for x in inputs[:3])
        if inputs[3:]:
            mixed = _biased(query, key, value, inputs[3])
        else:
            mixed = attention(query, key, value, heads=heads, causal=False)
        results.append(mixed.reshape(-1, width))
        start = stop
    return [concatenate(results)]


def _shape(query: Shape, *others: Shape, lengths: Sequence[int], heads: int) -> Shape:
    key, value, *bias = others
    sharpen(sharpen(query, key), sharpen(value, (sum(lengths), None)))
    if heads < 1 or query[1] % heads or min(lengths) < 1:
        raise ValueError(f"needs whole heads, of which there are {heads}, and no empty text")
    if bias:
        sharpen(bias[0], (2 * max(lengths) - 1, heads))
    return query


def _reference(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
    return evaluate_formula(_by_length, *arrays, **attrs)[0]


# Not registered: with the lengths as an attribute, a graph that held it would serve one batch.
JOINED_ATTENTION = Op("joined_attention", _reference, _shape, widest_float)


def joined_attention(
    *operands: Tensor, lengths: tuple[int, ...], heads: int, bias: Tensor | None = None
) -> Tensor:
    """Of queries, keys and values as [tokens, heads x size]. A token sees all of its own text.

    `bias` is added to the scores. It has a column for each head, and a row for each distance from
    the key to the query, from `1 - max(lengths)` to `max(lengths) - 1`.
    """
    inputs = given_inputs(*operands, bias)
    if operands[0].device != CPU:
        return _by_length(*inputs, lengths=lengths, heads=heads)[0]
    return apply(JOINED_ATTENTION, *inputs, lengths=lengths, heads=heads)
