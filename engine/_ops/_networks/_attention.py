"""Attention, over a whole sequence or through a key-value cache, and rotary positions.

Queries, keys and values are [batch, tokens, heads x size], as the projections leave them. Keys
and values may have fewer heads, each serving a group of consecutive query heads.
"""

import math
from typing import Any

import numpy as np

from ..._core import Op, Shape, Tensor, apply, as_tensor, is_static, register_op, sharpen
from .._arrays import broadcast_to, concatenate, stack
from .._elementwise import where
from .._formulas import attrs_if_set, formula_op, given_inputs, widest_float
from ._softmax import softmax


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
    *,
    heads: int,
    scale: float,
    causal: bool,
    window: int,
) -> Tensor:
    (batch, queries, width), keys = query.shape, key.shape[1]
    size = width // heads
    groups = key.shape[2] // size

    def split(x: Tensor, per_group: int) -> Tensor:
        return x.reshape(batch, x.shape[1], groups, per_group, size).transpose(0, 2, 3, 1, 4)

    scores = split(query, heads // groups) @ split(key, 1).mT * scale
    if causal:
        age = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores = where((age >= 0) & (age < (window or keys)), scores, -np.inf)
    if sinks is not None:
        column = broadcast_to(sinks.reshape(groups, heads // groups, 1, 1), (*scores.shape[:-1], 1))
        weights = softmax(concatenate([scores, column], axis=-1), axis=-1)[..., :keys]
    else:
        weights = softmax(scores, axis=-1)
    mixed = weights @ split(value, 1)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(query.shape)


def _attention_shape(
    query: Shape,
    key: Shape,
    value: Shape,
    sinks: Shape | None = None,
    *,
    heads: int,
    causal: bool,
    window: int,
    **_: Any,
) -> Shape:
    if not all(len(shape) == 3 and is_static(shape) for shape in (query, key, value)):
        raise ValueError("inputs must be [batch, tokens, heads x size], with every size known")
    sharpen(key, value)
    sharpen(sinks, (heads,))
    sharpen(query[:1], key[:1])
    if heads < 1 or not query[2] or query[2] % heads:
        raise ValueError(f"{query[2]} features cannot be split into {heads} heads")
    if not key[2] or key[2] % (query[2] // heads) or query[2] % key[2]:
        raise ValueError(f"the keys' {key[2]} features are no whole share of the {heads} heads")
    if key[1] < (query[1] if causal else min(query[1], 1)):
        raise ValueError("some queries would have no key to attend to")
    if window < 0 or (window and not causal):
        raise ValueError(f"the window is {window}; it must be positive, and attention causal")
    return query


ATTENTION = formula_op("attention", _attention, shape=_attention_shape, fused_gradients=[0, 1, 2])


def _attributes(
    query: Tensor, heads: int, scale: float | None, window: int | None, causal: bool = True
) -> dict[str, Any]:
    if scale is None:
        scale = math.sqrt(max(heads, 1) / (query.shape[-1] or 1))  # the shape rule checks both
    return {"heads": heads, "scale": float(scale), "causal": causal, "window": window or 0}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    heads: int,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention over [batch, tokens, heads x size]. `scale` defaults to 1 / sqrt(size).

    If `causal`, the queries are those of the last tokens, and each sees no later token. With a
    `window` it sees only that many, itself included. `sinks` has a score for each head, which
    takes its share of the softmax and has no value.
    """
    attrs = _attributes(as_tensor(query), heads, scale, window, causal)
    return apply(ATTENTION, query, key, value, *given_inputs(sinks), **attrs)


def _cached_reference(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    cache: np.ndarray,
    starts: np.ndarray,
    *sinks: np.ndarray,
    **attrs: Any,
) -> np.ndarray:
    (_, _, groups, capacity, size), tokens = cache.shape, query.shape[1]
    is_ring, results = 0 < attrs["window"] <= capacity, []
    for row, start in enumerate(starts):
        places = np.arange(max(start - attrs["window"] + 1, 0) if is_ring else 0, start + tokens)
        places = places % capacity if is_ring else places
        new = np.stack([key[row], value[row]]).reshape(2, tokens, groups, size).swapaxes(1, 2)
        stored, earlier = cache[:, row], len(places) - tokens
        seen = np.concatenate([stored[:, :, places[:earlier]], new.astype(cache.dtype)], axis=2)
        stored[:, :, places[earlier:][-capacity:]] = new[:, :, -capacity:]
        seen = seen.swapaxes(1, 2).reshape(2, 1, len(places), -1)
        results.append(ATTENTION.reference(query[row : row + 1], *seen, *sinks, **attrs))
    return np.concatenate(results)


def _cached_shape(
    query: Shape, key: Shape, value: Shape, cache: Shape, starts: Shape, *sinks: Shape, **attrs: Any
) -> Shape:
    _attention_shape(query, key, value, *sinks, **attrs)
    sharpen(query, (None, key[1], None))
    size = query[2] // attrs["heads"]
    sharpen(cache, (2, query[0], key[2] // size, None, size))
    sharpen(starts, query[:1])
    return query


CACHED_ATTENTION = register_op(
    Op("cached_attention", _cached_reference, _cached_shape, widest_float, writes=(3,))
)


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    starts: Tensor,
    *,
    heads: int,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes the new keys and values into `cache`, and attends causally to what it then holds.

    `cache` is [keys and values, batch, key heads, capacity, size], and `starts` has the position
    of each sequence's first new token. The caller checks that the tokens fit: a kernel leaves the
    cache alone, and answers with NaN, where they do not. A cache that can hold the `window` is a
    ring, into which any tokens fit: each lies at its position modulo the capacity.
    """
    attrs = _attributes(query, heads, scale, window)
    return apply(CACHED_ATTENTION, query, key, value, cache, starts, *given_inputs(sinks), **attrs)


def _rope(x: Tensor, rotation: Tensor, *, interleaved: bool = False, head_size: int = 0) -> Tensor:
    *leading, size = rotation.shape
    heads = x.reshape(*leading, x.shape[-1] // (head_size or size), head_size or size)
    turn = rotation.reshape(*leading, 1, size)
    (a, b), (cos, sin) = ((t[..., : size // 2], t[..., size // 2 : size]) for t in (heads, turn))
    if interleaved:
        a, b = heads[..., 0:size:2], heads[..., 1:size:2]
    turned = (stack if interleaved else concatenate)(
        [a * cos - b * sin, b * cos + a * sin], axis=-1
    )
    if head_size:
        turned = concatenate([turned.reshape(*heads.shape[:-1], size), heads[..., size:]], axis=-1)
    return turned.reshape(x.shape)


def _rope_shape(x: Shape, rotation: Shape, *, head_size: int = 0, **_: Any) -> Shape:
    size = rotation[-1] if rotation else 0
    if not x or not size or size % 2 or (head_size or size) < size or x[-1] % (head_size or size):
        raise ValueError("the features must be whole heads, of at least the rotation's even size")
    return (*sharpen(x[:-1], rotation[:-1]), x[-1])


ROPE = formula_op("rope", _rope, shape=_rope_shape, fused_gradients=[0])


def rope(
    x: Tensor, rotation: Tensor, *, interleaved: bool = False, head_size: int | None = None
) -> Tensor:
    """Turns feature i of each head with feature i + size/2, or 2i with 2i + 1 if `interleaved`.

    `rotation` is cosines, then sines. In a larger `head_size`, the other features stay as they are.
    """
    is_partial = head_size is not None and head_size != rotation.shape[-1]
    attrs = attrs_if_set(interleaved=interleaved, head_size=is_partial and head_size)
    return apply(ROPE, x, rotation, **attrs)
