"""Emulated GPUs: their memory, their queues of work, and CUDA sources compiled for the host."""

import collections
import ctypes
import fcntl
import hashlib
import mmap
import subprocess
import threading
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
HOST, INVALID = -2, -1
_GRANULE_BYTES = 256
_CHECKED_ACCESSES = (
    "-fsanitize=kernel-address,alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)


class KernelFault(AssertionError):
    pass


class _Exported(ctypes.Structure):
    _fields_ = (("call", ctypes.c_void_p), ("count", ctypes.c_long), ("sizes", ctypes.c_long * 128))


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Machine:
    """Work is put off until someone waits for it, so a missing wait shows as a wrong result."""

    def __init__(self, build_folder, *, devices=2):
        self._folder = Path(build_folder)
        self._runtime_path = self._build((HERE / "runtime.cpp").read_text(), "-O2")
        self._runtime = runtime = ctypes.CDLL(self._runtime_path)
        address, number = ctypes.c_void_p, ctypes.c_int
        runtime.set_valid.argtypes = address, ctypes.c_size_t, number, ctypes.c_bool
        runtime.owner_of.argtypes = address, ctypes.c_size_t
        runtime.launch.argtypes = address, address, address, number, number
        runtime.launch.restype = ctypes.c_char_p
        self._unused = address.in_dll(runtime, "heap").value + mmap.PAGESIZE
        self._lock = threading.RLock()
        self._queues = [collections.deque() for _ in range(devices)]
        self.used_bytes = [0] * devices

    def _build(self, source, *options):
        """A shared library, kept under the hash of what it is made from."""
        digest = hashlib.sha256(repr((source, options)).encode()).hexdigest()[:24]
        path = self._folder / f"{digest}.so"
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", path.with_suffix(".new")]
                command += ["-x", "c++", "-", "-x", "none", *options]
                done = subprocess.run(command, input=source, text=True, capture_output=True)
                assert not done.returncode, done.stderr
                path.with_suffix(".new").rename(path)
        return str(path)

    def compile(self, source, names):
        exports = ", ".join(f"Export<{name}>::value" for name in names)
        text = f"{(HERE / 'cuda.h').read_text()}\n{source}\n"
        text += f'extern "C" {{ Exported exported[] = {{{exports}}}; }}\n'
        options = "-Og", "-fno-strict-aliasing", "-fvisibility-inlines-hidden", *_CHECKED_ACCESSES
        library = ctypes.CDLL(self._build(text, *options, self._runtime_path))
        return dict(zip(names, (_Exported * len(names)).in_dll(library, "exported"), strict=True))

    def allocate(self, device, size):
        """Never at a used address, and full of NaN, so that stale and missing values show."""
        with self._lock:
            address = self._unused
            self._unused += size - size % _GRANULE_BYTES + 2 * _GRANULE_BYTES
            self.used_bytes[device] += size
        ctypes.memset(address, 0xFF, size)
        self._runtime.set_valid(address, size, device, True)
        return address

    def free(self, device, address, size):
        self.used_bytes[device] -= size
        self.enqueue(device, lambda: self._runtime.set_valid(address, size, device, False))

    def owner_of(self, address, size):
        return self._runtime.owner_of(address, size)

    def enqueue(self, device, work):
        self._queues[device].append(work)

    def run_queue(self, device, until=lambda: False):
        with self._lock:
            while self._queues[device] and not until():
                self._queues[device].popleft()()

    def run_kernel(self, device, name, kernel, grid, threads, values):
        buffers = [ctypes.create_string_buffer(value, len(value)) for value in values]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        sizes = (ctypes.c_uint * 3)(*grid)
        if fault := self._runtime.launch(kernel.call, pointers, sizes, threads, device):
            raise KernelFault(f"{name}: {fault.decode()}")
