"""Damaged and oversized headers give a quick FormatError, never a hang or a large allocation."""

import io
import json
import pickle
import struct
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.tensor_io import FormatError, open_checkpoint
from tests.support.checkpoint_files import WRITERS, random_tensors
from tests.tensor_io.checkpoints import damage

EXTREMES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff" * 8, b"\0\0\0\x40", b"-1", b"9" * 12]
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=4)),
    min_size=1,
    max_size=3,
)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    return damage.make_seeds(tmp_path_factory.mktemp("seeds"))


@pytest.mark.parametrize("target", damage.TARGETS)
def test_undamaged_seeds_load(seeds, target):
    for seed in seeds[target]:
        assert len(damage.TARGETS[target](seed)) > 0


@pytest.mark.parametrize("target", damage.TARGETS)
@settings(max_examples=80)
@given(edits=EDITS)
def test_overwritten_bytes_load_or_raise_format_error(seeds, target, edits):
    for seed in seeds[target]:
        data = bytearray(seed)
        for position, replacement in edits:
            start = position * 7919 % len(data)
            data[start : start + len(replacement)] = replacement
        with suppress(FormatError):
            damage.TARGETS[target](bytes(data))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_any_truncated_file_is_named_when_the_checkpoint_opens(tmp_path, kind, share):
    root = WRITERS[kind](tmp_path, random_tensors())
    for file in [path for path in tmp_path.iterdir() if path.name != "checkpoint"]:
        data = file.read_bytes()
        file.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(FormatError, match=file.name):
            open_checkpoint(root)
        file.write_bytes(data)


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def tensor(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def npy_file(text, data=b""):
    return b"\x93NUMPY\x01\0" + struct.pack("<H", len(text)) + text.encode() + data


def gguf_file(tensors, keys, rest=b""):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys) + rest.ljust(64, b"\0")


def torch_file(pickled):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("a/data.pkl", pickled)
        writer.writestr("a/data/0", bytes(4))
    return archive.getvalue()


def doubled(leaf, times=60):
    """A pickle whose value is `leaf` in a pair with itself, again and again."""
    return leaf + b"2\x86" * times + b"."


def stored_tensor(shape, strides):
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x01tQ"
    sizes = b"".join(pickle.dumps(part, 1)[:-1] for part in (shape, strides))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0" + sizes + b"\x89NtR"


GGUF_KEY = struct.pack("<Q", 1) + b"k"
HOSTILE = {
    "header of 4 GB": (struct.pack("<Q", 2**32 - 1) + b"{}", "claims"),
    "header of 2**63": (struct.pack("<Q", 2**63) + b'{"a"', "safetensors"),
    "deep JSON": (safetensors_file(b'{"a":' + b"[" * 100_000), "damaged"),
    "overlap": (safetensors_file({"a": tensor([2], 0, 2), "b": tensor([2], 1, 3)}, b"abc"), "'b'"),
    "wrong size": (safetensors_file({"a": tensor([1], 0, 2)}, b"ab"), "'a' has 2 bytes"),
    "trailing bytes": (safetensors_file({"a": tensor([1], 0, 1)}, b"ab"), "end at"),
    "negative shape": (safetensors_file({"a": tensor([-1, -1], 0, 1)}, b"a"), "negative"),
    "huge empty shape": (safetensors_file({"a": tensor([0, 2**62, 2**62], 0, 0)}), "larger"),
    "unknown dtype": (safetensors_file({"a": tensor([1], 0, 1, "F128")}, b"a"), "F128"),
    "npy of 8 TB": (
        npy_file("{'descr':'<f8','fortran_order':False,'shape':(1099511627776,)}"),
        "truncated",
    ),
    "npy header of 4 GB": (b"\x93NUMPY\x02\0\xff\xff\xff\xff{}", "claims"),
    "deep npy header": (npy_file("(" * 30_000 + ")" * 30_000), "damaged"),
    "gguf tensors": (gguf_file(2**60, 0), "claims"),
    "gguf string": (gguf_file(0, 1, struct.pack("<Q", 2**40)), "claims"),
    "gguf array": (gguf_file(0, 1, GGUF_KEY + struct.pack("<IIQ", 9, 8, 10**7)), "truncated"),
    "gguf nesting": (
        gguf_file(0, 1, GGUF_KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000),
        "deep",
    ),
    "pickled bytes of 1 TB": (torch_file(b"\x8e" + struct.pack("<Q", 2**40)), "damaged"),
    "pickle bomb": (torch_file(doubled(b"K\x01")), "expands"),
    "tensor bomb": (torch_file(doubled(stored_tensor((1,), (1,)))), "expands"),
    "key bomb": (torch_file(b"}" + doubled(b"N", 20)[:-1] + b"Ns."), "key"),
    "deep pickle": (torch_file(b"N" + b"\x85" * 20_000 + b"."), "nested"),
    "tensor past its storage": (torch_file(stored_tensor((2**40,), (1,)) + b"."), "ends at"),
    "negative stride": (torch_file(stored_tensor((2,), (-1,)) + b"."), "negative"),
}


@pytest.mark.parametrize(("data", "cause"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_header_is_refused_in_little_memory(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=cause):
            open_checkpoint(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "pickled",
    [b"Nr\xff\xff\xff\x7f.", b"c__builtin__\nbytearray\n\x8a\x06\0\0\0\0\0\x01\x85R."],
    ids=["memo index", "bytearray size"],
)
def test_large_number_in_a_pickle_is_not_taken_as_a_size(tmp_path, pickled):
    (tmp_path / "file").write_bytes(torch_file(pickled))
    assert list(open_checkpoint(tmp_path / "file").metadata) == ["data"]


def test_zip_member_cannot_claim_more_than_it_holds(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", a=np.zeros(10))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2**31)
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(FormatError, match="claims more bytes"):
        open_checkpoint(tmp_path / "a.npz")
