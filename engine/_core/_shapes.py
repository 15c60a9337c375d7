"""What is known of a tensor without its data. In a graph, sizes or even the rank may be open."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from ._dtypes import DType

Shape = tuple[Any, ...]  # each size is an int, or None where a graph leaves it open
Axes = int | Sequence[int] | None
MAX_RANK = 64  # as in NumPy


class TensorSpec(NamedTuple):
    """A dtype and a shape; the shape is None when even the rank is unknown."""

    dtype: DType
    shape: Shape | None

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


def format_shape(shape: Shape | None) -> str:
    if shape is None:
        return "[*]"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def as_shape(shape: int | Iterable[int | None], *, open_sizes: bool = False) -> Shape:
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    found = tuple(None if n is None and open_sizes else operator.index(n) for n in sizes)  # pyright: ignore[reportArgumentType]
    if any(size is not None and size < 0 for size in found):
        raise ValueError(f"shape {format_shape(found)} has a negative size")
    return found


def is_static(shape: Shape | None) -> bool:
    return shape is not None and None not in shape


def element_count(shape: Shape) -> int | None:
    return None if None in shape else math.prod(shape)


def is_compatible(first: Shape | None, second: Shape | None) -> bool:
    """Whether some array could have both shapes."""
    if first is None or second is None or first == second:
        return True
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def sharpen(first: Shape | None, second: Shape | None) -> Any:
    """All that two descriptions of one shape say together."""
    if first is None or first == second:
        return second
    if not is_compatible(first, second):
        raise ValueError(f"shapes {format_shape(first)} and {format_shape(second)} disagree")
    if second is None:
        return first
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def relax(first: Shape | None, second: Shape | None) -> Shape | None:
    """The sharpest shape that covers both."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def broadcast_shapes(*shapes: Shape, **_: Any) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        rank = max(len(result), len(shape))
        sizes: list[int | None] = []
        for a, b in zip(pad_rank(result, rank), pad_rank(shape, rank), strict=True):
            if a != b and a not in (1, None) and b not in (1, None):
                listed = " and ".join(map(format_shape, shapes))
                raise ValueError(f"shapes {listed} do not broadcast")
            sizes.append(b if a == 1 or (a is None and b != 1) else a)
        result = tuple(sizes)
    return result


def pad_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def as_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """Distinct, non-negative axes; None means all of them."""
    return tuple(range(rank)) if axis is None else tuple(normalize_axis_tuple(axis, rank))


def same_shape(shape: Shape, *_: Shape, **__: Any) -> Shape:
    """A shape rule: the first input's."""
    return shape
