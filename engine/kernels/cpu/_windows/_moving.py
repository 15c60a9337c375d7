"""Tables of offsets, and moving elements between channels-first arrays and vectors of channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._core import FLOAT32, Arrays, Step, keep_freed_memory
from ...._ops import Widths, padded_shape
from .._threads._launch import NativeStep, launch

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value


def on_dense_arrays(bind: Callable[..., NativeStep | None]) -> Callable[..., Step | None]:
    """Gives a binder contiguous float32 arrays that are not empty, and attributes as tuples."""

    def binder(
        inputs: Arrays, outputs: Arrays, *, window: Any, widths: Any, **attrs: Any
    ) -> Step | None:
        if not all(each.dtype == FLOAT32 and each.size for each in (*inputs, *outputs)):
            return None
        keep_freed_memory()
        dense = [it if it.flags.c_contiguous else np.empty(it.shape, FLOAT32) for it in inputs]
        copies = [(new, old) for new, old in zip(dense, inputs, strict=True) if new is not old]
        window, widths = (tuple(map(tuple, each)) for each in (window, widths))
        if (
            not (native := bind(dense, outputs, window=window, widths=widths, **attrs))
            or not copies
        ):
            return native

        def step() -> None:
            for new, old in copies:
                np.copyto(new, old)
            native()

        return step

    return binder


def offsets(lengths: Sequence[int], picks: Iterable[Sequence[int]]) -> np.ndarray:
    """Where each combination of the positions picked along each axis lies in a dense array."""
    total = np.zeros(1, np.int64)
    for length, chosen in zip(lengths, picks, strict=True):
        total = (total[:, None] * length + np.asarray(chosen, np.int64)).ravel()
    return total


def spaced(count: int, step: int, start: int = 0) -> range:
    return range(start, start + count * step, step)


def _emit_pad(code: Code) -> None:
    size, padded_size, rows, length = code.integers(4)
    starts, (x, out) = code.pointer("int64"), code.pointers(2)
    with code.loop(code.start, code.stop) as plane, code.loop(0, rows) as row:
        source = x + plane * size + row * length
        target = out + plane * padded_size + starts.load(row)
        code.sweep(0, length, lambda i, lanes: target.store(i, source.load(i, lanes)))


@functools.lru_cache(maxsize=64)
def _row_starts(lengths: tuple[int, ...], padded: tuple[int, ...], widths: Widths) -> np.ndarray:
    picks = [spaced(length, 1, before) for length, (before, _) in zip(lengths, widths, strict=True)]
    return offsets(padded, [*picks[:-1], picks[-1][:1]])


def padded(x: np.ndarray, widths: Widths) -> tuple[np.ndarray, list[NativeStep]]:
    """`x` with zeros around each plane, and the steps that fill it."""
    if not any(map(any, widths)):
        return x, []
    out = np.zeros(padded_shape(x.shape, widths), x.dtype)
    starts = _row_starts(x.shape[2:], out.shape[2:], widths)
    sizes = [math.prod(x.shape[2:]), math.prod(out.shape[2:]), len(starts), x.shape[-1]]
    planes = math.prod(x.shape[:2])
    return out, [launch((_emit_pad,), [*sizes, starts, x, out], tasks=planes, work=x.size)]


def to_planes(
    code: Code,
    lines: Pointer,
    width: int,
    count: Value,
    planes: Sequence[Pointer],
    finish: Callable[[Value], Value] = lambda vector: vector,
) -> None:
    """Undoes `pack_transposed`: lane n of each of the lines goes to plane n.

    The first plane is written last, so a plane may stand in for later ones that do not exist.
    """
    lanes = len(planes)
    whole = count - count % lanes
    with code.loop(0, whole, lanes) as at:
        vectors = [finish(lines.load((at + line) * width, lanes)) for line in range(lanes)]
        for plane, vector in [*zip(planes, code.transpose(vectors), strict=True)][::-1]:
            plane.store(at, vector)
    with code.loop(whole, count) as at:
        scatter(finish(lines.load(at * width, lanes)), planes, at)


def scatter(vector: Value, planes: Sequence[Pointer], at: Value) -> None:
    for lane, plane in [*enumerate(planes)][::-1]:
        plane.store(at, vector.part(lane, 1) if vector.lanes > 1 else vector)
