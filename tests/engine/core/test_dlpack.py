"""Sharing memory with NumPy, torch and any other DLPack producer."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import millpond.engine as mp
from millpond.engine._core._capsules import read_header

CODES = {
    "bool": 6,
    "bfloat16": 4,
    **{
        f"{kind}{bits}": code
        for kind, code in (("int", 0), ("uint", 1))
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": 2 for bits in (16, 32, 64)},
}
Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Managed(ctypes.Structure):
    """DLManagedTensor of dlpack.h, with its nested structures written out."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
    )


NAME = b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Offers float32 values in any layout, and counts the calls of its deleter."""

    def __init__(self, shape, strides=None, **fields):
        self.values, self.deletions = np.arange(64, dtype=np.float32), []
        defaults = {"device_type": 1, "code": 2, "bits": 32, "lanes": 1}
        self.managed = Managed(self.values.ctypes.data, ndim=len(shape), **{**defaults, **fields})
        self.managed.shape = (ctypes.c_int64 * len(shape))(*shape)
        self.managed.strides = strides and (ctypes.c_int64 * len(shape))(*strides)
        self.managed.deleter = Deleter(self.deletions.append)

    def __dlpack__(self):
        return new_capsule(ctypes.addressof(self.managed), NAME, None)


@pytest.mark.parametrize("dtype", CODES)
def test_round_trip_through_torch_shares_memory(dtype):
    array = np.array([[1, 0, 1], [0, 1, 1]], dtype)
    theirs = torch.from_dlpack(mp.from_dlpack(array))
    back = mp.from_dlpack(theirs)

    assert (theirs.dtype, theirs.data_ptr()) == (getattr(torch, dtype), array.ctypes.data)
    assert (back.device, back.numpy().ctypes.data) == ("cpu", array.ctypes.data)
    np.testing.assert_array_equal(back.numpy(), array, strict=True)


def test_writes_are_seen_through_numpy():
    ours = mp.zeros(3)
    np.from_dlpack(ours)[1] = 5
    assert ours.tolist() == [0, 5, 0]


@pytest.mark.parametrize("dtype", CODES)
def test_exports_are_row_major_with_one_lane(dtype):
    capsule = mp.zeros((2, 3, 4), dtype).T.__dlpack__()
    header = Managed.from_address(capsule_pointer(capsule, NAME))

    assert (header.shape[:3], header.strides[:3]) == ([4, 3, 2], [6, 2, 1])
    assert (header.code, header.bits, header.lanes) == (
        CODES[dtype],
        8 * np.dtype(dtype).itemsize,
        1,
    )


def test_exported_buffer_lives_until_both_sides_let_go():
    array = np.ones(3)
    alive, theirs = weakref.ref(array), torch.from_dlpack(mp.tensor(array))
    del array
    assert alive() is not None
    del theirs
    assert alive() is None


def test_deleter_runs_once_when_the_last_user_lets_go():
    producer = Producer([2, 3])
    exported = np.from_dlpack(mp.from_dlpack(producer)[1])
    gc.collect()
    assert (producer.deletions, np.shares_memory(exported, producer.values)) == ([], True)
    del exported
    gc.collect()
    assert len(producer.deletions) == 1


def test_read_only_memory_is_copied_for_a_consumer_that_may_write(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(4))
    ours = mp.tensor(np.load(tmp_path / "x.npy", mmap_mode="r"))
    torch.from_dlpack(ours).zero_()

    assert ours.tolist() == [1] * 4
    with pytest.raises(BufferError):
        ours.__dlpack__(copy=False)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [([], None), ([2, 3], None), ([4, 1, 2], [2, 0, 1]), ([4, 0, 2], [9, 5, 7])],
)
def test_accepted_layouts(shape, strides):
    producer = Producer(shape, strides)
    assert mp.from_dlpack(producer).tolist() == np.arange(np.prod(shape)).reshape(shape).tolist()


@pytest.mark.parametrize(
    ("producer", "culprit"),
    [
        (Producer([2, 3], [1, 2]), "row-major"),
        (Producer([2, -3]), "negative"),
        (Producer([2**32, 2**32, 16]), "overflows"),
        (Producer([2], device_type=99), "99"),
        (Producer([2], lanes=4), "4 lanes"),
        (Producer([2], code=5, bits=64), "code 5"),
        (np.array(["text"]), "DLPack"),
        ([1, 2], "list"),
    ],
)
def test_other_imports_are_invalid(producer, culprit):
    with pytest.raises(ValueError, match=culprit):
        mp.from_dlpack(producer)


def test_other_exports_are_invalid():
    with pytest.raises(ValueError, match="float8"):
        mp.zeros(2, "float8_e4m3fn").__dlpack__()
    with pytest.raises(ValueError, match="device"):
        mp.zeros(2).__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("kind", [3, 11, 13], ids=["pinned by CUDA", "by ROCm", "managed"])
def test_memory_that_the_host_can_read_is_shared_on_the_cpu(kind):
    values = np.arange(3.0)
    capsule = values.__dlpack__()
    read_header(capsule).device_type = kind
    found = mp.from_dlpack(capsule)
    assert found.device == "cpu"
    assert np.shares_memory(found.numpy(), values)
