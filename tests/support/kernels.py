"""Running one native kernel on arrays."""

import sys

import numpy as np

from millpond.engine._core import TensorSpec, find_binder, get_op
from millpond.engine.kernels import cpu
from millpond.engine.kernels.cpu._threads import _launch
from millpond.engine.kernels.cpu.jit import _compiler, _target

random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def unaligned(array):
    shifted = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)
    return shifted.reshape(array.shape)


def run_natively(name, *inputs, **attrs):
    """Outputs lie between guards, which the kernel must leave alone."""
    op = get_op(name)
    specs = op.infer([TensorSpec(each.dtype, each.shape) for each in inputs], attrs)
    padded = [np.full(np.prod(spec.shape, dtype=int) + 128, 77, spec.dtype) for spec in specs]
    outputs = [each[64:-64].reshape(spec.shape) for each, spec in zip(padded, specs, strict=True)]
    step = find_binder(op, "cpu")(inputs, outputs, **attrs)
    assert step is not None, "the kernel declined"
    step()
    assert all((each[:64] == 77).all() and (each[-64:] == 77).all() for each in padded)
    return outputs


def compile_for(monkeypatch, **changes):
    """Has the kernels chosen and compiled for a processor that differs from this one."""
    host = _target.host
    target = host()._replace(**changes)
    monkeypatch.setattr(_launch, "address_of", lambda kernel: _compiler.load(kernel, target))
    for name, module in list(sys.modules.items()):
        chooses = name.startswith(cpu.__name__) and module not in (_compiler, _target)
        if chooses and getattr(module, "host", None) is host:
            monkeypatch.setattr(module, "host", lambda: target)
