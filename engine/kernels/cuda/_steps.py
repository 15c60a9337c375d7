"""What a binder builds: launches with all their arguments fixed, and the memory that they use."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ....tensor_io._cuda import Gpu
from ..._core import DType, Step, kernel
from ._arguments import bits, c_type, pack, strided
from ._array import DeviceArray, Ramp
from ._sources import enum, find_kernel

Arrays = Sequence[DeviceArray]

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 32  # at most; beyond that, each thread takes several elements


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Launch(NamedTuple):
    gpu: Gpu
    call: Any
    # What a launch does, if it can do a neighbour's work too. It has a method `joined(meaning)`,
    # which gives a launch for both or None.
    meaning: Any = None

    def __call__(self) -> None:
        self.gpu.launch(self.call)


def prepare(
    gpu: Gpu, name: Any, grid: Sequence[int], threads: int, *arguments: Any, meaning: Any = None
) -> Launch:
    """`name` is a kernel's, or the kernel itself."""
    function = find_kernel(gpu, name) if isinstance(name, str) else name
    return Launch(gpu, (function, tuple(grid), (threads,), tuple(map(pack, arguments))), meaning)


def _merge(group: Sequence["Steps"]) -> Step:
    """Neighbouring steps of a plan, with each unbroken run of launches as one CUDA graph."""
    merged = Steps(group[0].gpu, held=group)
    calls = (call for steps in group for call in steps.calls)
    for gpu, run in itertools.groupby(calls, lambda x: x.gpu if isinstance(x, Launch) else None):
        members: list[Any] = list(run)
        if gpu is not None and len(members) > 1:
            members = [_Graph(gpu, [launch.call for launch in _joined(members)])]
        merged.calls += members
    return merged


def _joined(launches: Sequence[Launch]) -> Iterator[Launch]:
    current = launches[0]
    for launch in launches[1:]:
        if current.meaning and launch.meaning and (both := current.meaning.joined(launch.meaning)):
            current = both
        else:
            yield current
            current = launch
    yield current


class _Graph:
    """Recorded when it is first needed, since many plans run only once."""

    def __init__(self, gpu: Gpu, calls: list[Any]) -> None:
        self._gpu, self._calls, self._replay = gpu, calls, None

    def __call__(self) -> None:
        self._replay = self._replay or self._gpu.record(self._calls)
        self._replay()


class Steps:
    merge = staticmethod(_merge)

    def __init__(self, gpu: Gpu, *, held: Sequence[Any] = ()) -> None:
        self.gpu = gpu
        self.calls: list[Step] = []
        self._held = list(held)  # launches know their arrays only by address

    def __call__(self) -> None:
        for call in self.calls:
            call()

    def then(self, function: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Something other than a launch, which a CUDA graph cannot hold."""
        self.calls.append(partial(function, *arguments, **options))

    def launch(self, name: Any, grid: Sequence[int], threads: int, *args: Any, **more: Any) -> None:
        if all(grid):
            self.calls.append(prepare(self.gpu, name, grid, threads, *args, **more))

    def spread(self, name: Any, count: int, *arguments: Any, **options: Any) -> None:
        """Launch a kernel that deals `count` pieces of work out to however many threads it has."""
        most = self.gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self.launch(name, [min(ceil_div(count, _THREADS), most)], _THREADS, *arguments, **options)

    def scratch(self, shape: Sequence[int], dtype: DType) -> DeviceArray:
        self._held.append(DeviceArray.empty(self.gpu, shape, dtype))
        return self._held[-1]

    def map(self, op: str, out: DeviceArray, *operands: DeviceArray | int) -> DeviceArray:
        """An elementwise op, computed in the type of its first operand. `out` may be one."""
        arrays = [x if isinstance(x, DeviceArray) else Ramp.of(self.gpu, x) for x in operands]
        target, number = out, c_type(arrays[0].dtype)
        if op == "where" or (op == "cast" and arrays[0].dtype == out.dtype):
            target, arrays, number = bits(out), [bits(array) for array in arrays], "u64"
        if out.size:
            views = strided(target, *arrays)
            views += views[-1:] * (3 - len(arrays))
            code = enum("scalar.cuh", "Op")[op]
            self.spread(f"map<{number}>", out.size, code, len(arrays), *views)
        return out

    def copy(self, out: DeviceArray, source: DeviceArray) -> DeviceArray:
        """Broadcasts and casts."""
        return self.map("cast", out, source)

    def fill(self, out: DeviceArray, value: Any) -> DeviceArray:
        pattern = np.asarray(value).astype(out.dtype).view(f"i{out.dtype.itemsize}")
        self.map("cast", bits(out), int(pattern))
        return out

    def dense(self, array: DeviceArray, dtype: DType | None = None, *, align: int = 1) -> Any:
        """`array` if it is row-major, of `dtype` and aligned; otherwise a copy that is."""
        dtype = array.dtype if dtype is None else dtype
        if array.dtype == dtype and array.is_row_major and not array.pointer % align:
            return array
        return self.copy(self.scratch(array.shape, dtype), array)

    def reshaped(self, array: DeviceArray, shape: Sequence[int]) -> DeviceArray:
        view = array.reshaped_view(shape)
        return self.dense(array).reshape(shape) if view is None else view

    def output(self, out: DeviceArray, dtype: DType | None = None) -> "_Output":
        """`with` this gives a row-major array of `dtype` to write, which ends up in `out`."""
        return _Output(self, out, out.dtype if dtype is None else dtype)


class _Output:
    def __init__(self, steps: Steps, out: DeviceArray, dtype: DType) -> None:
        self._steps, self._out = steps, out
        fits = out.dtype == dtype and out.is_row_major
        self._written = out if fits else steps.scratch(out.shape, dtype)

    def __enter__(self) -> DeviceArray:
        return self._written

    def __exit__(self, *_: object) -> None:
        if self._written is not self._out:
            self._steps.copy(self._out, self._written)


def binds(*names: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    """Registers `build(steps, inputs, outputs, **attrs)`, which declines by NotImplemented.

    It is not called if the outputs are empty.
    """

    def register(build: Callable[..., object]) -> Callable[..., object]:
        def binder(inputs: Arrays, outputs: Arrays, **attrs: Any) -> Step | None:
            steps = Steps(outputs[0].gpu, held=[*inputs, *outputs])
            if any(out.size for out in outputs):
                return None if build(steps, inputs, outputs, **attrs) is NotImplemented else steps
            return steps

        for name in names:
            kernel(name, "cuda")(binder)
        return build

    return register
