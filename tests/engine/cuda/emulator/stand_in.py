"""The part of CuPy that millpond calls, on emulated GPUs. It refuses what CuPy or CUDA would."""

import collections
import contextlib
import ctypes
import math
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from millpond.engine._core._capsules import _Capsule, read_header

from .machine import HOST, INVALID, bytes_at

_BLAS_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_BLAS_COMBINATIONS = {(0, 0, 68), (2, 0, 68), (14, 0, 68), (1, 1, 70)}  # operands, result, sums
_DLPACK_HOST, _DLPACK_CUDA = 1, 2


class _Current(threading.local):
    device = None  # until this thread has a context
    stream = None


class _State:
    machine = None
    capacity_bytes = 2**33
    multiprocessors = 3
    pinned = {}  # noqa: RUF012
    counts = collections.Counter()  # noqa: RUF012
    refusals = {}  # noqa: RUF012  # by device, the status with which choosing it fails


state, _current = _State(), _Current()


def _runtime_call(current=_current, state=state):
    if current.device is None:  # CUDA then chooses the first
        current.device = 0
        state.counts["chose 0"] += 1


def _enqueue(work):
    assert _current.stream is Stream.null, "work must go to the default stream"
    state.machine.enqueue(_current.device, work)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"error {status}")
        self.status = status


class Device:
    def __init__(self, device=None):
        self.attributes = {"MultiProcessorCount": state.multiprocessors}


def getDevice():
    return _current.device or 0


def setDevice(device):
    if device in state.refusals:
        raise CUDARuntimeError(state.refusals[device])
    state.counts[f"chose {device}"] += 1  # which makes a context there
    _current.device = device


def ctxGetCurrent():
    return 0 if _current.device is None else 1 + _current.device


def memGetInfo():
    setDevice(device := getDevice())
    return state.capacity_bytes - state.machine.used_bytes[device], state.capacity_bytes


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


class Stream:
    ptr = 0

    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        assert null or non_blocking, "recording a blocking stream would break other threads' work"
        self.recorded = None

    def __enter__(self):
        vars(_current).setdefault("earlier", []).append(_current.stream)
        _current.stream = self
        return self

    def __exit__(self, *_):
        _current.stream = _current.earlier.pop()

    def synchronize(self):
        state.machine.run_queue(_current.device)

    def begin_capture(self, mode=None):
        assert self is not Stream.null
        self.recorded = []

    def end_capture(self):
        graph, self.recorded = Graph(self.recorded), None
        return graph


Stream.null = Stream(null=True)


class Graph:
    def __init__(self, recorded):
        self._recorded, self._device = recorded, _current.device

    def __del__(self, destroy=_runtime_call):
        destroy()

    def launch(self, stream=None):
        assert (stream, _current.device) == (Stream.null, self._device)
        state.counts["graphs"] += 1
        for name, work in self._recorded:
            state.counts[f"replayed {name}"] += 1
            _enqueue(work)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device, self._reached = _current.device, []

    def __del__(self, destroy=_runtime_call):
        destroy()

    def record(self, stream=None):
        _enqueue(lambda: self._reached.append(True))

    def synchronize(self):
        _runtime_call()
        state.machine.run_queue(self._device, until=lambda: self._reached)


class Memory:
    def __init__(self, size):
        self.ptr, self.size, self.device_id = 0, size, _current.device
        if size > memGetInfo()[0]:
            raise CUDARuntimeError(2)
        if size:
            self.ptr = state.machine.allocate(self.device_id, size)

    def __del__(self, state=state):
        if self.ptr:
            state.machine.free(self.device_id, self.ptr, self.size)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


def alloc(size):
    with contextlib.suppress(CUDARuntimeError):
        return MemoryPointer(Memory(size), 0)
    raise MemoryError(f"Out of memory allocating {size:,} bytes")


def alloc_pinned_memory(size):
    memory = (ctypes.c_char * size)()
    state.pinned[ctypes.addressof(memory)] = memory
    return memory


def getDeviceCount():
    return len(state.machine.used_bytes)


def memcpyAsync(dst, src, size, kind, stream):
    assert (kind, stream) == (4, 0)
    if state.machine.owner_of(src, size) == HOST:
        assert size <= len(state.pinned.get(src, b"")), "an upload from memory that is not pinned"
        state.counts["uploads"] += 1
    elif state.machine.owner_of(dst, size) == HOST:
        state.counts["downloads"] += 1

    def work():
        assert INVALID not in (state.machine.owner_of(end, size) for end in (dst, src))
        ctypes.memmove(dst, src, size)

    _enqueue(work)


class RawModule:
    def __init__(self, *, code, options, name_expressions):
        self._kernels = state.machine.compile(code, name_expressions)

    def get_function(self, name):
        return RawKernel(name, self._kernels[name])


class RawKernel:
    def __init__(self, name, exported):
        self._name, self._exported = name, exported

    def __call__(self, grid, block, args):
        assert type(grid) is type(block) is tuple
        grid, (threads,) = (*grid, 1, 1)[:3], block
        assert min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, grid
        assert 0 < threads <= 1024 and not threads % 32, threads
        assert all(value.size == 1 for value in args), "CuPy passes only single elements by value"
        sizes = [-8 if value.dtype == np.float64 else value.itemsize for value in args]
        assert sizes == self._exported.sizes[: self._exported.count], (self._name, sizes)
        launch = _current.device, self._name, self._exported, grid, threads
        values = [value.tobytes() for value in args]

        def work():
            state.machine.run_kernel(*launch, values)

        if _current.stream.recorded is not None:
            _current.stream.recorded.append((self._name, work))
        else:
            state.counts["launches"] += 1
            state.counts[f"launched {self._name}"] += 1
            _enqueue(work)


def create():
    return ctxGetCurrent()


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    assert (handle, algo, Atype) == (ctxGetCurrent(), -1, Btype)
    device = _current.device
    assert (Atype, Ctype, computeType) in _BLAS_COMBINATIONS
    assert max(m, n, k, lda, ldb, ldc, batchCount) < 2**31
    assert batchCount == 1 or strideC >= ldc * (n - 1) + m, "the results overlap"
    wide = np.dtype(_BLAS_DTYPES[Ctype])
    alpha, beta = (bytes_at(factor, wide.itemsize).view(wide)[0] for factor in (alpha, beta))
    state.counts["products"] += 1

    def stack(address, code, leading, stride, rows, columns, transposed):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= max(1, rows) and stride >= 0
        item = np.dtype(_BLAS_DTYPES[code]).itemsize
        size = ((batchCount - 1) * stride + (columns - 1) * leading + rows) * item
        assert state.machine.owner_of(address, size) == device and not address % item
        layout = (batchCount, rows, columns), _BLAS_DTYPES[code], bytes_at(address, size)
        found = np.ndarray(*layout, strides=(stride * item, item, leading * item))
        return found.swapaxes(1, 2) if transposed else found

    @np.errstate(all="ignore")
    def work():
        a = stack(A, Atype, lda, strideA, m, k, transa).astype(wide)
        b = stack(B, Btype, ldb, strideB, k, n, transb).astype(wide)
        c = stack(C, Ctype, ldc, strideC, m, n, False)
        c[...] = alpha * (a @ b) + (beta * c if beta else 0)

    _enqueue(work)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None):
        self.shape, self.dtype, self.data = tuple(shape), np.dtype(dtype), memptr
        assert self.dtype.kind in "biufc" or self.dtype == ml_dtypes.bfloat16
        self._device = memptr.mem.device_id

    def _shared(self):
        memory = (ctypes.c_char * (math.prod(self.shape) * self.dtype.itemsize)).from_address(
            self.data.ptr or 1
        )
        memory.owner = self
        return np.frombuffer(memory, self.dtype).reshape(self.shape)

    def get(self):
        state.machine.run_queue(self._device)
        return self._shared().copy()

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self._device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        assert not copy
        capsule = self._shared().__dlpack__(max_version=max_version)
        read_header(capsule).device_type, read_header(capsule).device_id = self.__dlpack_device__()
        return capsule


def from_dlpack(array):
    header = read_header(array)
    assert (header.device_type, header.device_id) == (_DLPACK_CUDA, _current.device)
    header.device_type, header.device_id = _DLPACK_HOST, 0
    shared = np.from_dlpack(_Capsule(array))
    memory = UnownedMemory(shared.ctypes.data, shared.nbytes, shared, _current.device)
    return ndarray(shared.shape, shared.dtype, MemoryPointer(memory, 0))


def _namespace(*members, **constants):
    return SimpleNamespace(**{member.__name__: member for member in members}, **constants)


cuda = _namespace(
    *(Device, Stream, Graph, Event, UnownedMemory, MemoryPointer),
    *(alloc, alloc_pinned_memory),
    driver=_namespace(ctxGetCurrent),
    runtime=_namespace(
        *(CUDARuntimeError, getDeviceCount, getDevice, setDevice, memGetInfo, memcpyAsync),
        memcpyDefault=4,
        CUDA_R_32F=0,
        CUDA_R_64F=1,
        CUDA_R_16F=2,
        CUDA_R_16BF=14,
    ),
    cublas=_namespace(
        *(create, gemmStridedBatchedEx),
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_GEMM_DEFAULT=-1,
    ),
)
