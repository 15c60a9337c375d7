"""Every kernel of every device against its op's NumPy reference."""

import numpy as np
import pytest

import millpond.engine as mp
from millpond.engine._core import apply, find_binder
from millpond.engine.kernels.cuda._backend import SIZED_BY_VALUES
from millpond.engine.kernels.cuda._sources import KERNELS
from tests.engine.core.test_ops import ALL_CASES, inputs_of, with_gradients
from tests.engine.cuda.cases import BF16, CASES, F16, F32, F64

_TOLERANCES = {F16: 1e-3, BF16: 8e-3, F32: 1e-5, F64: 1e-12}
# These hold no arithmetic: they name a value, or in the last case draw a seed on the host.
_SOURCES = {"constant", "external", "placeholder", "variable", "random_key"}


def plain(array, device):
    return mp.tensor(array.copy(), device)


def scattered(array, device):
    """A view with gaps, a negative stride, its axes in the other order, and an odd address."""
    if not array.ndim:
        return plain(array, device)
    spread = np.zeros((*array.T.shape, 2), array.dtype)
    spread[::-1, ..., 1] = array.T
    return mp.tensor(spread, device)[::-1, ..., 1].T


def expected_results(op, arrays, attrs):
    specs = op.infer([mp.TensorSpec(x.dtype, x.shape) for x in arrays], attrs)
    with np.errstate(all="ignore"):
        results = op.reference(*arrays, **attrs)
        pairs = zip(results if op.multiple else [results], specs, strict=True)
        return [np.asarray(result).astype(spec.dtype) for result, spec in pairs]


def assert_matches(found, expected, label, *, is_summed):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if (tolerance := _TOLERANCES.get(found.dtype)) is None:
        np.testing.assert_array_equal(found, expected, label)
        return
    found, expected = found.astype(F64), expected.astype(F64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if is_summed else 0
    slack = max(tolerance * scale, np.finfo(np.float32).tiny)  # a GPU flushes subnormals to zero
    np.testing.assert_allclose(found, expected, tolerance, slack, err_msg=label)


def check(name, device, arrange):
    op = mp.get_op(name)
    for number, (inputs, attrs) in enumerate(CASES[name]):
        label = f"case {number}, {[(str(x.dtype), x.shape) for x in inputs]}, {attrs}"
        arrays, tensors = [x.copy() for x in inputs], [arrange(x, device) for x in inputs]
        expected = expected_results(op, arrays, attrs)
        results = apply(op, *tensors, **attrs)
        for found, wanted in zip(results if op.multiple else [results], expected, strict=True):
            assert found.device == device
            assert_matches(found.numpy(), wanted, label, is_summed=not op.elementwise)
        for position in op.writes:
            written = tensors[position].numpy(), arrays[position], label
            if name == "cached_delta_rule":  # the others only move values
                assert_matches(*written, is_summed=True)
            else:
                np.testing.assert_array_equal(*written)


@pytest.mark.parametrize("name", CASES)
def test_kernel_agrees_with_the_reference(name, device):
    check(name, device, plain)
    check(name, device, scattered)


@pytest.mark.parametrize("name", ["sum", "cached_attention", "random_normal"])
def test_work_divided_for_a_large_gpu_agrees_too(name, emulator, emulated_gpus, monkeypatch):
    monkeypatch.setattr(emulated_gpus[0], "multiprocessors", 132)  # an H100's
    check(name, "cuda:0", plain)


def computing_ops():
    ops = [mp.get_op(name) for name in mp.list_ops() if not name.startswith("test_")]
    return [op for op in ops if not op.any_device and op.name not in _SOURCES]


def test_no_op_lacks_a_cuda_kernel():
    lacking = [op.name for op in computing_ops() if not op.view and not find_binder(op, "cuda:0")]
    assert sorted(lacking) == sorted(SIZED_BY_VALUES)  # which have theirs by another route


def test_no_op_lacks_a_case():
    assert {op.name for op in computing_ops()} <= set(CASES)


def test_the_cases_launch_every_kernel(emulator):
    for name, cases in CASES.items():
        for inputs, attrs in cases:
            apply(name, *(mp.tensor(x, "cuda:0") for x in inputs), **attrs)
    kernels = [name for names in KERNELS.values() for name in names]
    assert [name for name in kernels if not emulator.counts[f"launched {name}"]] == []


@pytest.mark.parametrize("name", ALL_CASES)
def test_values_and_gradients_agree_with_the_cpu_eager_and_replayed(name, gpu):
    function, _, shapes = ALL_CASES[name]
    eager, traced = with_gradients(function), mp.function(with_gradients(function))
    for seed, run in enumerate([eager, traced, traced]):
        inputs = inputs_of(shapes, seed)
        found = run(*(mp.tensor(x, gpu) for x in inputs))
        for ours, expected in zip(found, eager(*inputs), strict=True):
            assert ours.device == gpu
            np.testing.assert_allclose(ours.numpy(), expected.numpy(), 1e-9, 1e-10, strict=True)
