"""Random ops. Each is a pure function of a key, and only drawing a fresh key is an effect."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..._core import (
    CPU,
    FLOAT32,
    INT64,
    Array,
    DType,
    DTypeError,
    Op,
    Packed,
    Tensor,
    apply,
    as_dtype,
    as_tensor,
    building,
    context,
    from_host,
    is_float,
    no_gradient,
    register_op,
    require_indices,
)
from .._elementwise import where
from ._views import broadcast_to, filled_like

_generators: list[Any] = []  # the source of fresh keys, made on first use


def set_seed(seed: int | None) -> None:
    """Restart the stream that random ops draw from when they are given no seed."""
    _generators[:] = [np.random.default_rng(seed)]


def _fresh_key(*, device: str = CPU) -> Array:
    if not _generators:
        set_seed(None)
    return from_host(_generators[0].integers(2**63, size=2), device)


RANDOM_KEY = register_op(
    Op(
        "random_key",
        _fresh_key,
        shape=lambda: (2,),
        dtype=lambda: INT64,
        gradient=no_gradient,
        inputs=(),
        stateful=True,
        any_device=True,
    )
)


def _key(seed: Any, like: Tensor) -> Tensor:
    if seed is not None:
        return as_tensor(seed)
    if isinstance(like, Packed):  # each member draws its own
        return like.assemble([_key(None, part) for part in like.parts])
    graph = context.graph or getattr(like, "graph", None)
    while getattr(graph, "replayed", False):
        graph = getattr(graph, "parent", None)
    with building(graph):
        return apply(RANDOM_KEY)


def _random_op(name: str, draw: Callable[..., np.ndarray], *, floats: bool) -> Op:
    def reference(key: np.ndarray, like: np.ndarray, **attrs: Any) -> np.ndarray:
        generator = np.random.default_rng(key.astype(np.uint64).ravel().tolist())
        return draw(generator, like.shape, like.dtype, **attrs)

    def dtype(key: DType, like: DType, **bounds: int) -> DType:
        require_indices(key)
        if is_float(like) != floats:
            raise DTypeError(f"cannot draw {like} values")
        if bounds:
            _check_bounds(like, **bounds)
        return like

    shape = lambda key, like, **_: like  # noqa: E731
    return register_op(Op(name, reference, shape, dtype, no_gradient, ("key", "like")))


def _check_bounds(dtype: DType, *, low: int, high: int) -> None:
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not least <= low < high <= most + 1:
        raise ValueError(f"[{low}, {high}) must hold some integers, and only those of {dtype}")


def _uniform(generator: Any, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    if dtype.itemsize < 4:  # on a grid that the type holds exactly, so that none rounds up to 1
        points = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        return generator.integers(points, size=shape) / points
    return generator.random(shape, dtype)


# NumPy's own methods for the next two reject some draws, so each number depends on all before it.
# These take two draws for each, which lets a GPU compute the same numbers all at once.
def _normal(generator: Any, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    pairs = generator.random((*shape, 2))  # for the Box-Muller transform
    return np.sqrt(-2 * np.log1p(-pairs[..., 0])) * np.cos(2 * np.pi * pairs[..., 1])


def _integers(
    generator: Any, shape: tuple[int, ...], dtype: DType, *, low: int, high: int
) -> np.ndarray:
    """The whole part of the span times a fraction of 128 bits, so its bias is below 2**-64."""
    offsets, finer = generator.bit_generator.random_raw((math.prod(shape), 2)).T
    if (span := high - low) < 2**64:
        fraction = offsets * np.uint64(span)
        carries = fraction + _high_product(finer, span) < fraction
        offsets = _high_product(offsets, span) + carries
    return (offsets + np.uint64(low % 2**64)).astype(dtype).reshape(shape)


def _high_product(values: np.ndarray, factor: int) -> np.ndarray:
    """The upper 64 bits of each product."""
    (a, b), (c, d) = divmod(values, 2**32), divmod(factor, 2**32)
    middle = a * d + (b * d >> 32)
    return a * c + (middle >> 32) + (b * c + middle % 2**32 >> 32)


RANDOM_UNIFORM = _random_op("random_uniform", _uniform, floats=True)
RANDOM_NORMAL = _random_op("random_normal", _normal, floats=True)
RANDOM_INTEGERS = _random_op("random_integers", _integers, floats=False)


def _draw(op: Op, shape: Any, dtype: Any, seed: Any, **attrs: Any) -> Tensor:
    like = broadcast_to(as_tensor(0, as_dtype(dtype)), shape)
    return apply(op, _key(seed, like), like, **attrs)


def random_uniform(
    shape: Any, low: Any = 0.0, high: Any = 1.0, *, dtype: Any = FLOAT32, seed: Any = None
) -> Tensor:
    """Values drawn evenly from [low, high).

    With a `seed` (integers, or a tensor of them) the result depends on nothing else. Without one,
    each call and each replay draws anew.
    """
    return _draw(RANDOM_UNIFORM, shape, dtype, seed) * (high - low) + low


def random_normal(
    shape: Any, mean: Any = 0.0, std: Any = 1.0, *, dtype: Any = FLOAT32, seed: Any = None
) -> Tensor:
    """Normally distributed values. `seed` is as in `random_uniform`."""
    return _draw(RANDOM_NORMAL, shape, dtype, seed) * std + mean


def random_integers(
    shape: Any, low: int, high: int, *, dtype: Any = INT64, seed: Any = None
) -> Tensor:
    """Integers drawn evenly from [low, high). `seed` is as in `random_uniform`."""
    return _draw(RANDOM_INTEGERS, shape, dtype, seed, low=int(low), high=int(high))


def dropout(x: Any, rate: float, *, seed: Any = None) -> Tensor:
    """`x` with each element zeroed with probability `rate`, and the rest scaled to make up."""
    if not 0 <= rate < 1:
        raise ValueError(f"the dropout rate is {rate}; it must be at least 0 and less than 1")
    x = as_tensor(x)
    if not rate:
        return x
    like = filled_like(x, dtype=FLOAT32)
    return where(apply(RANDOM_UNIFORM, _key(seed, x), like) >= rate, x / (1 - rate), 0)
