"""The emulator notices the mistakes that it is trusted to notice, and the stand-in is like CuPy."""

import inspect
import re

import numpy as np
import pytest

from millpond.engine.kernels.cuda._array import DeviceArray
from millpond.engine.kernels.cuda._steps import prepare
from millpond.tensor_io._cuda._driver import _FULL
from tests.engine.cuda.emulator import stand_in
from tests.engine.cuda.emulator.machine import KernelFault

SOURCE = """
__global__ void rotate(float* x, long long waits) {
    __shared__ float values[64];
    values[threadIdx.x] = x[threadIdx.x];
    if (waits) __syncthreads();
    x[threadIdx.x] = values[(threadIdx.x + 32) % 64];
}
__global__ void overrun(float* x) { x[threadIdx.x + 1] = 0; }
__global__ void misalign(float* x) { x[0] = __ldg((float4*)(x + 1)).x; }
__global__ void misalign_store(float* x) { *(float4*)(x + 2) = {1, 2, 3, 4}; }
__global__ void skip_barrier(float* x) { if (threadIdx.x < 32) __syncthreads(); }
__global__ void skip_shuffle(float* x) { if (threadIdx.x) x[0] = __shfl_sync(~0u, x[1], 0); }
"""


@pytest.fixture
def run(emulator, emulated_gpus):
    gpu = emulated_gpus[0]
    kernels = gpu.compile(SOURCE, re.findall(r"void (\w+)", SOURCE))

    def launch(name, *arguments, memory_of=gpu):
        x = DeviceArray.empty(memory_of, [64], np.dtype(np.float32))
        x[...] = np.arange(64)
        prepare(gpu, kernels[name], [1], 64, x, *arguments)()
        gpu.synchronize()
        return x.tolist()

    return launch


def test_a_missing_barrier_gives_wrong_numbers(run):
    rotated = np.roll(np.arange(64), 32).tolist()
    assert run("rotate", 0) != rotated
    assert run("rotate", 1) == rotated


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("overrun", "outside this device's allocations, in thread 63"),
        ("misalign", "misaligned"),
        ("misalign_store", "misaligned"),
        ("skip_barrier", "diverged"),
        ("skip_shuffle", "diverged"),
    ],
)
def test_undefined_behaviour_is_a_fault(run, name, fault):
    with pytest.raises(KernelFault, match=fault):
        run(name)


def test_wrong_arguments_and_another_gpus_memory_are_refused(run, emulated_gpus):
    with pytest.raises(AssertionError, match="rotate"):
        run("rotate", 1.0)
    with pytest.raises(KernelFault, match="outside"):
        run("rotate", 1, memory_of=emulated_gpus[1])


def members(namespace):
    return {name: value for name, value in vars(namespace).items() if not name.startswith("_")}


def test_the_stand_in_has_cupys_names_constants_and_parameters():
    cupy = pytest.importorskip("cupy")  # and cuBLAS, but no GPU
    pairs = [(stand_in.cuda, cupy.cuda), (stand_in.RawModule, cupy.RawModule)]
    pairs += [(stand_in.Stream, cupy.cuda.Stream.null)]
    for part in ("driver", "runtime", "cublas", "Event", "Graph"):
        pairs += [(getattr(stand_in.cuda, part), getattr(cupy.cuda, part))]
    for ours, theirs in pairs:
        for name, value in members(ours).items():
            real = getattr(theirs, name)
            if isinstance(value, int):
                assert value == real, name
            elif inspect.isfunction(value):  # Cython writes the signature into the docstring
                declared = re.search(r"\((.*?)\)", real.__doc__)[1]
                names = [x.partition("=")[0].split()[-1] for x in declared.split(",") if x]
                assert list(inspect.signature(value).parameters) == names, name
    assert cupy.get_default_memory_pool().free_all_blocks
    errors = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
    assert {name for name, _ in _FULL} == {
        error.__name__ for error in (*errors, cupy.cuda.cublas.CUBLASError)
    }
