"""Every call to CuPy.

All work goes to each GPU's default stream. So it runs in the order given, memory can be reused as
soon as it is let go, and PyTorch, whose default stream is the same, needs no waiting.
"""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...cache._base import Workers

_BLAS_TYPES = {
    "bfloat16": "CUDA_R_16BF",
    "float16": "CUDA_R_16F",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
}
_INSTALL = 'run pip install "millpond[cuda]" ("millpond[cuda12]" for CUDA 12), or use the CPU'
# By the class of CuPy's error and its status. cuBLAS fails to start when it cannot allocate.
_FULL = {("CUDARuntimeError", 2), ("CUDADriverError", 2), ("CUBLASError", 1), ("CUBLASError", 3)}
_TAKEN = ("CUDARuntimeError", 46)

Call = tuple[Any, tuple[int, ...], tuple[int, ...], tuple[Any, ...]]  # kernel, grid, block, values


class Memory(Protocol):
    """Device memory, which is freed with its last reference."""

    ptr: int


def compiler_options(*, exact: bool) -> tuple[str, ...]:
    """An `exact` source rounds each product, as NumPy does, where NVRTC would fuse it to a sum."""
    return ("--std=c++17", "--fmad=false") if exact else ("--std=c++17",)


class Matrices(NamedTuple):
    """A stack of column-major matrices, as BLAS describes it. Distances count elements."""

    pointer: int
    dtype: np.dtype
    transposed: bool
    leading: int
    stride: int


class Gpu:
    def __init__(self, cupy: Any, number: int) -> None:
        self.number, self.name = number, f"cuda:{number}"
        self._cupy, self._cuda = cupy, cupy.cuda
        self.multiprocessors: int = cupy.cuda.Device(number).attributes["MultiProcessorCount"]
        # Not CuPy's handle, on which a caller may have allowed TF32 or changed the pointer mode.
        self._blas_handle, self._multiplying = 0, threading.Lock()
        self._destroyer = Workers(1)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Whatever device and stream the caller has chosen in CuPy, these are ours."""
        try:
            with self._keeping_the_callers_device():
                self._cuda.runtime.setDevice(self.number)
                with self._cuda.Stream.null:
                    yield
        except RuntimeError as cause:
            kind = type(cause).__name__, getattr(cause, "status", None)
            if kind in _FULL:
                raise self._full_error() from cause
            if kind == _TAKEN:
                raise ValueError(
                    f"{self.name} cannot be used ({cause}); see in nvidia-smi what holds it"
                ) from cause
            raise

    def _keeping_the_callers_device(self) -> AbstractContextManager[object]:
        """A thread that has chosen no device is said to be on GPU 0. Sending it back there would
        take hundreds of megabytes of that GPU, in every process, or fail if it is full."""
        stack, runtime, torch = ExitStack(), self._cuda.runtime, sys.modules.get("torch")
        if (previous := runtime.getDevice()) == self.number:
            return stack
        if self._cuda.driver.ctxGetCurrent():
            stack.callback(runtime.setDevice, previous)
        elif torch and torch.cuda.is_available():
            # It remembers what a plain "cuda" meant, and goes back only once that is used.
            return torch.cuda.device(self.number)
        return stack

    def _destroy(self, handles: list[Any]) -> None:
        """CuPy destroys an event or a graph by a CUDA call, on whichever thread lets go of it."""

        def let_go() -> None:
            with suppress(MemoryError, RuntimeError, ValueError), self._current():
                handles.clear()

        self._destroyer.run(let_go)

    def _full_error(self, nbytes: int | None = None) -> MemoryError:
        facts = [] if nbytes is None else [f"{nbytes:,} more bytes are needed"]
        runtime = self._cuda.runtime
        with suppress(RuntimeError):  # if it is too full even to be asked
            runtime.setDevice(self.number)
            facts.append("{:,} of its {:,} bytes are free".format(*runtime.memGetInfo()))
        return MemoryError(
            f"{self.name} is full{': ' * bool(facts)}{', and '.join(facts)}; "
            "use a smaller model or batch, or stop what else is using that GPU"
        )

    @contextmanager
    def allocating(self, nbytes: int, failure: type[Exception] = MemoryError) -> Iterator[None]:
        """For any library's allocator, which raises `failure` when this GPU is full."""
        with self._current():
            try:
                yield
            except failure as cause:
                raise self._full_error(nbytes) from cause

    def allocate(self, nbytes: int) -> Memory:
        with self.allocating(nbytes):
            return self._cuda.alloc(nbytes)

    def require_room(self, nbytes: int) -> None:
        """Only an allocation tells, since CuPy collects garbage and empties its pool for one."""
        self.allocate(nbytes)
        with self._current():  # or small arrays would be cut from it, and keep all of it
            self._cupy.get_default_memory_pool().free_all_blocks()

    def pinned_buffer(self, nbytes: int) -> np.ndarray:
        with self._current():
            try:
                return np.frombuffer(self._cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
            except self._cuda.runtime.CUDARuntimeError as cause:
                raise MemoryError(
                    f"{nbytes:,} bytes of the host's memory could not be pinned for {self.name} "
                    f"({cause}); free some memory"
                ) from cause

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between any two addresses, of the host or of a GPU."""
        runtime = self._cuda.runtime
        with self._current():
            runtime.memcpyAsync(
                target, source, nbytes, runtime.memcpyDefault, self._cuda.Stream.null.ptr
            )

    def mark(self) -> Callable[[], None]:
        """A function that waits for all the work queued so far."""
        with self._current():
            held = [self._cuda.Event(disable_timing=True)]
            held[0].record(self._cuda.Stream.null)

        def wait() -> None:
            with self._current():
                held[0].synchronize()

        weakref.finalize(wait, self._destroy, held).atexit = False
        return wait

    def synchronize(self) -> None:
        with self._current():
            self._cuda.Stream.null.synchronize()

    def compile(self, source: str, names: Sequence[str], *, exact: bool = False) -> dict[str, Any]:
        """The named kernels, built by NVRTC or found in CuPy's cache on disk."""
        with self._current():
            module = self._cupy.RawModule(
                code=source, options=compiler_options(exact=exact), name_expressions=tuple(names)
            )
            try:
                return {name: module.get_function(name) for name in names}
            except RuntimeError as cause:
                if hasattr(cause, "status"):
                    raise
                raise ImportError(f"a GPU needs NVRTC ({cause}); {_INSTALL}") from cause

    def launch(self, call: Call) -> None:
        kernel, grid, block, values = call
        with self._current():
            kernel(grid, block, values)

    def record(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that launches all the calls as one CUDA graph. Nothing runs until then."""
        with self._current(), self._cuda.Stream(non_blocking=True) as recorder:
            recorder.begin_capture()
            try:
                for kernel, grid, block, values in calls:
                    kernel(grid, block, values)
            finally:
                held = [recorder.end_capture()]

        def replay() -> None:
            with self._current():
                held[0].launch(self._cuda.Stream.null)

        weakref.finalize(replay, self._destroy, held).atexit = False
        return replay

    def multiply(
        self,
        a: Matrices,
        b: Matrices,
        c: Matrices,
        sizes: tuple[int, int, int, int],
        *,
        alpha: float,
        beta: float,
    ) -> None:
        """c = alpha * a @ b + beta * c, for `sizes` (count, m, n, k), summed in the dtype of c."""
        try:
            blas, runtime = self._cuda.cublas, self._cuda.runtime
        except ImportError as cause:
            raise ImportError(f"a GPU needs cuBLAS ({cause}); {_INSTALL}") from cause
        count, m, n, k = sizes
        factors = np.array([alpha, beta], c.dtype)

        def described(x: Matrices) -> tuple[int, int, int, int]:
            return x.pointer, getattr(runtime, _BLAS_TYPES[x.dtype.name]), x.leading, x.stride

        with self._current(), self._multiplying:
            self._blas_handle = self._blas_handle or blas.create()
            blas.gemmStridedBatchedEx(
                self._blas_handle,
                *(blas.CUBLAS_OP_T if x.transposed else blas.CUBLAS_OP_N for x in (a, b)),
                *(m, n, k),
                factors.ctypes.data,
                *described(a),
                *described(b),
                factors[1:].ctypes.data,
                *described(c),
                count,
                blas.CUBLAS_COMPUTE_64F if c.dtype == np.float64 else blas.CUBLAS_COMPUTE_32F,
                blas.CUBLAS_GEMM_DEFAULT,
            )

    def as_cupy(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, *, owner: Any) -> Any:
        """A row-major CuPy array of the memory at `pointer`, which keeps `owner` alive."""
        nbytes = int(np.prod(shape)) * dtype.itemsize
        with self._current():
            memory = self._cuda.UnownedMemory(pointer, nbytes, owner, self.number)
            return self._cupy.ndarray(shape, dtype, self._cuda.MemoryPointer(memory, 0))

    def capsule_of(self, array: Any, **options: Any) -> Any:
        """Any library's array on this GPU as a DLPack capsule."""
        with self._current():
            return array.__dlpack__(**options)

    def open_capsule(self, capsule: Any) -> tuple[int, Any]:
        """The address of a capsule's data, and an owner that keeps it alive."""
        with self._current():
            array = self._cupy.from_dlpack(capsule)
        return array.data.ptr, array


_found: list[Gpu] = []
_finding = threading.Lock()


def find_gpus() -> list[Gpu]:
    """All of them. Having none is an error, which says why."""
    with _finding:
        if not _found:
            _found.extend(_ask_driver())
    return _found


def _ask_driver() -> list[Gpu]:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as cause:
        found = "is not installed" if cause.name == "cupy" else "could not be imported"
        raise ValueError(f"a GPU needs CuPy, which {found}; {_INSTALL}") from cause
    try:
        count, reason = cupy.cuda.runtime.getDeviceCount(), "there is none"
    except cupy.cuda.runtime.CUDARuntimeError as cause:
        count, reason = 0, str(cause)
    if not count:
        raise ValueError(
            f"no GPU can be used ({reason}); check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or use the CPU"
        )
    return [Gpu(cupy, number) for number in range(count)]


def open_gpu(number: int) -> Gpu:
    if not 0 <= number < len(gpus := find_gpus()):
        raise ValueError(
            f"there is no cuda:{number}; this machine has {', '.join(gpu.name for gpu in gpus)}"
        )
    return gpus[number]
