"""The kernel registry, and running one op on arrays.

A kernel is a binder: `binder(inputs, outputs, **attrs)` returns a step, a function of no
arguments that fills `outputs` from whatever `inputs` hold when it is called. Eager dispatch
binds and calls; a plan binds once and calls many times.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._backend import HOST, Array, Step
from ._devices import backend_of, copy_array, device_type, load_kernels
from ._op import Op, get_op
from ._shapes import TensorSpec, is_compatible, is_static

Binder = Callable[..., Step | None]
Arrays = Sequence[Array]

_BINDERS: dict[tuple[Op, str], Binder] = {}
_FALLBACKS: dict[tuple[Op, str], Binder] = {}


def kernel(op: Op | str, device: str, *, replace: bool = False) -> Callable[[Binder], Binder]:
    """A decorator that registers a binder for `op` on a type of device.

    The binder gets the input arrays (maybe strided, read-only or unaligned), C-contiguous output
    arrays that overlap no input, and the attributes. It must not read the inputs' values. It may
    return None to decline, and on a CPU the reference runs instead.

    A plan joins consecutive steps whose `merge` attribute is the same function, by calling that
    function with the list of them.
    """
    key = (get_op(op), device)

    def register(binder: Binder) -> Binder:
        if key in _BINDERS and not replace:
            raise ValueError(
                f"{key[0].name} already has a {device} kernel; pass replace=True to replace it"
            )
        _BINDERS[key] = binder
        return binder

    return register


def fallback_kernel(op: Op | str, device: str, binder: Binder) -> None:
    """For an op to which programs may give a kernel of their own without `replace`."""
    _FALLBACKS[get_op(op), device] = binder


def find_binder(op: Op, device: str) -> Binder | None:
    kind = device_type(device)
    load_kernels(kind)
    return _BINDERS.get((op, kind)) or _FALLBACKS.get((op, kind))


def bind(op: Op, inputs: Arrays, outputs: Arrays, attrs: Mapping[str, Any], device: str) -> Step:
    """A step that fills `outputs`: the kernel's, or else one that runs the reference."""
    binder = find_binder(op, device)
    if binder and (step := binder(inputs, outputs, **attrs)) is not None:
        return step
    backend = backend_of(device)

    def run_reference() -> None:
        for output, result in zip(outputs, _evaluate(op, inputs, attrs, device), strict=True):
            shape = result.shape if hasattr(result, "shape") else np.shape(result)
            if shape != output.shape:
                _check_result(op, shape, TensorSpec(output.dtype, output.shape))
            if backend is HOST:
                output[...] = result
            else:
                backend.bind_copy(output, result)()

    return run_reference


def execute(op: Op, inputs: Arrays, attrs: Mapping[str, Any], device: str) -> list[Array]:
    """Run `op` once. Unless it is a view, its results share no memory with its inputs."""
    specs = op.infer([TensorSpec(array.dtype, array.shape) for array in inputs], attrs)
    if op.view:
        return list(_evaluate(op, inputs, attrs, device))
    backend = backend_of(device)
    if (binder := find_binder(op, device)) and all(is_static(spec.shape) for spec in specs):
        outputs = [backend.empty(spec.shape or (), spec.dtype) for spec in specs]
        if (step := binder(inputs, outputs, **attrs)) is not None:
            step()
            return outputs
    outputs = []
    for result, spec in zip(_evaluate(op, inputs, attrs, device), specs, strict=True):
        array = np.asarray(result, spec.dtype, order="C") if backend is HOST else result
        _check_result(op, array.shape, spec)
        shared = any(not x.dtype.hasobject and backend.overlaps(array, x) for x in inputs)
        outputs.append(copy_array(array, device, device) if shared else array)
    return outputs


def _evaluate(op: Op, inputs: Arrays, attrs: Mapping[str, Any], device: str) -> Sequence[Any]:
    if op.any_device:
        return HOST.evaluate(op, inputs, {**attrs, "device": device})
    return backend_of(device).evaluate(op, inputs, attrs)


def _check_result(op: Op, shape: tuple[int, ...], spec: TensorSpec) -> None:
    if not is_compatible(shape, spec.shape):
        raise ValueError(f"{op.name} gave shape {list(shape)}, where {spec} was expected")
