"""Device names, the backend behind each, and copies between them.

A virtual device is one more name for a backend. It has its own place in graphs and plans, and a
tensor that moves to it is really copied.
"""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ._backend import HOST, Array, Backend, Step

CPU = "cpu"
PARALLEL = "parallel"
MAX_VIRTUAL_DEVICES = 256

_NAME = re.compile(r"(?:/device:|/)?([a-z]+)(?::(\d{1,9}))?")
_BACKENDS: dict[str, Backend] = {CPU: HOST}
_KERNEL_LOADERS: dict[str, Callable[[], object]] = {}
_ACCELERATORS: dict[str, Callable[[], Sequence[Backend]]] = {}


def register_device_type(
    kind: str,
    import_kernels: Callable[[], object],
    find_backends: Callable[[], Sequence[Backend]] | None = None,
) -> None:
    """Say how to get a type's kernels and, for an accelerator, its devices, when first needed."""
    _KERNEL_LOADERS[kind] = import_kernels
    if find_backends:
        _ACCELERATORS[kind] = find_backends


@cache
def load_kernels(kind: str) -> None:
    if kind in _KERNEL_LOADERS:
        _KERNEL_LOADERS[kind]()


def device_type(device: str) -> str:
    return device.partition(":")[0]


def _names(kind: str) -> list[str]:
    return [name for name in list(_BACKENDS) if device_type(name) == kind]


def install_backends(kind: str, backends: Sequence[Backend] | None) -> None:
    """Make these the physical devices of a type of accelerator; None forgets the type's devices."""
    for name in _names(kind):
        del _BACKENDS[name]
    _BACKENDS.update((f"{kind}:{index}", each) for index, each in enumerate(backends or ()))


def _discover(kind: str) -> None:
    if kind in _ACCELERATORS and not _names(kind):
        install_backends(kind, _ACCELERATORS[kind]())


def list_devices(kind: str | None = None) -> list[str]:
    """The devices on which tensors can be placed, or those of one type. "cpu" is "cpu:0"."""
    for each in _ACCELERATORS if kind is None else [kind.lower()]:
        with suppress(ImportError, ValueError):  # asking for such a device gives the reason
            _discover(each)
    names = sorted(_BACKENDS, key=device_type)
    return names if kind is None else _names(kind.lower())


def virtual_devices(device: str, count: int) -> list[str]:
    """`count` devices that share the hardware of `device`, made if they do not exist yet.

    New ones take the next free numbers, so no existing name changes its meaning.
    """
    if not 1 <= operator.index(count) <= MAX_VIRTUAL_DEVICES:
        raise ValueError(f"count is {count}; ask for 1 to {MAX_VIRTUAL_DEVICES} virtual devices")
    device = resolve_device(device)
    kind, backend = device_type(device), _BACKENDS[device]
    while len(sharing := [name for name in _names(kind) if _BACKENDS[name] is backend]) < count:
        _BACKENDS[f"{kind}:{len(_names(kind))}"] = backend
    return sharing[:count]


def resolve_device(name: Any) -> str:
    """The listed device that `name` means: "cpu", "CPU:0" and "/device:CPU:0" are the same."""
    if name in _BACKENDS:
        return name
    if match := _NAME.fullmatch(str(name).lower()):
        kind, index = "cuda" if match[1] == "gpu" else match[1], int(match[2] or 0)
        if kind == PARALLEL:
            raise NotImplementedError(f"nothing is copied to {name}; use its pack or broadcast")
        try:
            _discover(kind)
        except (ImportError, ValueError) as cause:
            raise ValueError(f"device {name!r} is not available: {cause}") from cause
        if (found := CPU if (kind, index) == (CPU, 0) else f"{kind}:{index}") in _BACKENDS:
            return found
    raise ValueError(
        f"device {name!r} is not available; use one of {', '.join(_BACKENDS)}, "
        "or make more with virtual_devices"
    )


def backend_of(device: str) -> Backend:
    return _BACKENDS[device]


def bind_transfer(target: Array, source: Array, origin: str, destination: str) -> Step:
    """A step that copies `source`, which is on `origin`, into `target`."""
    receiver = _BACKENDS[destination]
    return (_BACKENDS[origin] if receiver is HOST else receiver).bind_copy(target, source)


def copy_array(array: Array, origin: str, destination: str) -> Array:
    """A row-major copy. A variable's handle is an object, and serves on every device as it is."""
    if array.dtype.hasobject:
        return array
    if _BACKENDS[origin] is HOST and _BACKENDS[destination] is HOST:
        return array.copy()
    copy = _BACKENDS[destination].empty(array.shape, array.dtype)
    bind_transfer(copy, array, origin, destination)()
    return copy


def to_host(array: Array, device: str) -> Any:
    """The NumPy array itself, or a copy of an accelerator's."""
    return array if _BACKENDS[device] is HOST else copy_array(array, device, CPU)


def from_host(array: Any, device: str) -> Array:
    """The NumPy array itself, or a copy on an accelerator."""
    return array if _BACKENDS[device] is HOST else copy_array(array, CPU, device)
