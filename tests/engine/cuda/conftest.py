"""The GPUs that these tests run on: emulated ones, and a real one if there is one.

With REQUIRE_GPU=1, having no real one is a failure.
"""

import contextlib
import os
import shutil
import sys

import pytest

from millpond.engine._core import install_backends, list_devices
from millpond.engine.kernels.cuda._backend import CudaBackend
from millpond.tensor_io._cuda import _driver
from tests.engine.cuda.emulator import stand_in
from tests.engine.cuda.emulator.machine import Machine

GPUS = ["emulated"] + ["hardware"] * bool(os.environ.get("REQUIRE_GPU") or list_devices("cuda"))


@contextlib.contextmanager
def _installed(gpus):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_driver, "_found", list(gpus))
        install_backends("cuda", [CudaBackend(gpu) for gpu in gpus])
        try:
            yield
        finally:
            install_backends("cuda", None)


@pytest.fixture(scope="session")
def emulated_gpus(request):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the GPU emulator needs Linux and g++")
    stand_in.state.machine = Machine(request.config.cache.mkdir("gpu-emulator"))
    return [_driver.Gpu(stand_in, number) for number in range(2)]


@pytest.fixture
def emulator(emulated_gpus):
    """The state of the emulated cuda:0 and cuda:1, for tests that count calls or set limits."""
    stand_in.state.counts.clear()
    with _installed(emulated_gpus):
        yield stand_in.state
        for gpu in emulated_gpus:
            gpu.synchronize()  # a fault in work that nothing waited for is this test's too


@pytest.fixture(params=GPUS)
def gpu(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return "cuda:0"


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return "cpu" if request.param == "cpu" else "cuda:0"
