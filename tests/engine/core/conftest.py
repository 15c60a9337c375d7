"""Devices for the tests of placement: virtual CPUs, and an accelerator with memory of its own."""

import numpy as np
import pytest

import millpond.engine as mp
from millpond.engine._core import Backend, install_backends


class Sealed:
    """An array that NumPy cannot read, and that only its own backend can compute on."""

    def __init__(self, values, owner):
        self._values, self._owner = values, owner
        self.dtype, self.shape = values.dtype, values.shape
        self.size, self.nbytes = values.size, values.nbytes

    def __array__(self, *_, **__):
        raise AssertionError("an accelerator's array was read without a copy")

    __bool__ = __array__


class SealedBackend(Backend):
    """Computes with the references, and counts the copies that cross its border."""

    def __init__(self):
        self.crossings = 0

    def _open(self, array):
        assert isinstance(array, Sealed), "a host array reached the accelerator without a copy"
        assert array._owner is self, "another device's array arrived without a copy"
        return array._values

    def empty(self, shape, dtype):
        return Sealed(np.empty(shape, dtype), self)

    def carve(self, memory, shape, dtype):
        return Sealed(np.ndarray(shape, dtype, memory), self)

    def bind_copy(self, target, source):
        def step():
            self.crossings += getattr(target, "_owner", 0) is not getattr(source, "_owner", 0)
            np.copyto(getattr(target, "_values", target), getattr(source, "_values", source))

        return step

    def overlaps(self, first, second):
        return np.may_share_memory(self._open(first), self._open(second))

    def evaluate(self, op, inputs, attrs):
        if op.view:  # further inputs give only their shapes
            arrays = [self._open(inputs[0]), *(np.empty(x.shape) for x in inputs[1:])]
            return [Sealed(x, self) for x in super().evaluate(op, arrays, attrs)]
        specs = op.infer([mp.TensorSpec(x.dtype, x.shape) for x in inputs], attrs)
        results = super().evaluate(op, [self._open(x) for x in inputs], attrs)
        pairs = zip(results, specs, strict=True)
        return [Sealed(np.array(x, spec.dtype, order="C"), self) for x, spec in pairs]


@pytest.fixture
def sealed():
    """The backends of the devices sealed:0 and sealed:1."""
    backends = [SealedBackend(), SealedBackend()]
    install_backends("sealed", backends)
    yield backends
    install_backends("sealed", None)


@pytest.fixture(params=["virtual", "accelerators"])
def devices(request, sealed):
    """Three devices, the first of them the CPU."""
    if request.param == "virtual":
        return mp.virtual_devices("cpu", 3)
    return ["cpu", "sealed:0", "sealed:1"]
