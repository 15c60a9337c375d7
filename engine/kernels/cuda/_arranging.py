"""Ops that put elements in other places: each is a few strided copies."""

from typing import Any

import numpy as np

from ..._core import FLOAT64, INT64, accumulator, is_float
from ..._ops import Key, numpy_key, offset_keys
from ._array import DeviceArray, Ramp
from ._steps import Arrays, Steps, binds


@binds("copy")
def _copy(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    steps.copy(outputs[0], inputs[0])


@binds("shape")
def _shape(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    for axis, size in enumerate(inputs[0].shape):
        steps.fill(outputs[0][axis], size)


@binds("update_slice")
def _update_slice(steps: Steps, inputs: Arrays, outputs: Arrays, *, key: Key) -> None:
    steps.copy(steps.copy(outputs[0], inputs[0])[numpy_key(key)], inputs[1])


def _cut(whole: DeviceArray, parts: Arrays, axis: int) -> list[tuple[DeviceArray, DeviceArray]]:
    """Each part, with its place in the whole."""
    pairs, start = [], 0
    for part in parts:
        stop = start + part.shape[axis]
        pairs.append((part, whole[(*[slice(None)] * axis, slice(start, stop))]))
        start = stop
    return pairs


@binds("concatenate")
def _concatenate(steps: Steps, inputs: Arrays, outputs: Arrays, *, axis: int) -> None:
    for part, place in _cut(outputs[0], inputs, axis):
        steps.copy(place, part)


@binds("split")
def _split(steps: Steps, inputs: Arrays, outputs: Arrays, *, sections: Any, axis: int) -> None:
    for part, place in _cut(inputs[0], outputs, axis):
        steps.copy(part, place)


@binds("pad")
def _pad(steps: Steps, inputs: Arrays, outputs: Arrays, *, widths: Any, value: float) -> None:
    inside = tuple(slice(before, -after or None) for before, after in widths)
    steps.copy(steps.fill(outputs[0], value)[inside], inputs[0])


@binds("patches")
def _patches(steps: Steps, inputs: Arrays, outputs: Arrays, *, window: Any) -> None:
    for offset, key in enumerate(offset_keys(inputs[0].shape, window)):
        steps.copy(outputs[0][:, :, offset], inputs[0][key])


@binds("add_patches")
def _add_patches(steps: Steps, inputs: Arrays, outputs: Arrays, *, window: Any) -> None:
    base, patches = inputs
    with steps.output(outputs[0], accumulator(base.dtype)) as total:
        steps.copy(total, base)
        for offset, key in enumerate(offset_keys(base.shape, window)):
            steps.map("add", total[key], total[key], patches[:, :, offset])


# The shapes of the results below depend on values, which the host therefore reads.
def reshape_to(x: DeviceArray, sizes: DeviceArray) -> DeviceArray:
    return x.copy().reshape(sizes.tolist())


def broadcast_to_sizes(x: DeviceArray, sizes: DeviceArray) -> DeviceArray:
    return x.broadcast_to(sizes.tolist()).copy()


def arange(start: DeviceArray, stop: DeviceArray, step: DeviceArray) -> DeviceArray:
    first, end, distance = (bound.to_host().item() for bound in (start, stop, step))
    count, steps = max(0, int(np.ceil((end - first) / distance))), Steps(start.gpu)
    out = DeviceArray.empty(start.gpu, [count], start.dtype)
    with steps.output(out, FLOAT64 if is_float(out.dtype) else INT64) as values:
        steps.copy(values, Ramp.of(start.gpu, 0, (count,)))
        steps.map("add", values, steps.map("multiply", values, values, step), start)
    steps()
    return out
