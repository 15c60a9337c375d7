"""HDF5 files from h5py."""

import h5py
import numpy as np
import pytest

from millpond.fs import ObjectChangedError
from millpond.tensor_io import FormatError, open_checkpoint
from tests.support.checkpoint_files import assert_same

MATRIX = np.random.default_rng(0).random((30, 20), np.float32)
LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": (7, 6)},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
}


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_every_layout_and_dtype_is_what_h5py_reads(tmp_path, version):
    with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
        for layout, options in LAYOUTS.items():
            for dtype in ("<f4", ">f8", "f2", "u1", ">i4", "?", "c8"):
                file.create_dataset(f"{layout}/{dtype}", data=(MATRIX * 9).astype(dtype), **options)
        file["scalar"], file["empty"] = 1.5, np.zeros((0, 3))
        file.create_dataset("unwritten", (3,), "i2", fillvalue=7)
        file["hard"], file["soft"] = file["scalar"], h5py.SoftLink("/lzf/f2")
        file["words"], file.attrs["epoch"] = ["a", "é"], 3
        names = ["scalar", "empty", "unwritten", "hard", "soft"]
        names += [f"{layout}/{dtype}" for layout in LAYOUTS for dtype in file[layout]]
        stored = {name: np.asarray(file[name][()]) for name in names}
    expected = {name: it.astype(it.dtype.newbyteorder("=")) for name, it in stored.items()}
    checkpoint = open_checkpoint(tmp_path / "a.h5")
    assert_same(checkpoint.load(), expected)
    assert np.array_equal(
        checkpoint.slice("gzip/>i4")[25:3:-4, 5], expected["gzip/>i4"][25:3:-4, 5]
    )
    assert checkpoint.metadata == {"epoch": 3, "words": ["a", "é"]}


def test_other_files_are_never_followed_and_are_named(tmp_path, caplog):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["secret"] = MATRIX
    (tmp_path / "raw").write_bytes(bytes(8))
    virtual = h5py.VirtualLayout(MATRIX.shape, "f4")
    virtual[:] = h5py.VirtualSource(tmp_path / "other.h5", "secret", MATRIX.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["w"], file["link"] = MATRIX, h5py.ExternalLink(tmp_path / "other.h5", "/")
        file["through"], file["loop"] = h5py.SoftLink("/link/secret"), file
        file.create_dataset("raw", (8,), "u1", external=[(tmp_path / "raw", 0, 8)])
        file.create_virtual_dataset("virtual", virtual)
    assert_same(open_checkpoint(tmp_path / "a.h5"), {"w": MATRIX})
    assert all(name in caplog.text for name in ("link", "through", "raw", "virtual"))


def test_dataset_that_claims_terabytes_and_stores_nothing_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", (2**20, 2**20), "f4", chunks=(8, 8))
    with pytest.raises(FormatError, match="far more than it stores"):
        open_checkpoint(tmp_path / "a.h5")


def test_slice_fetches_only_its_chunks_and_a_stores_error_is_not_damage(origin):
    large = np.random.default_rng(0).random((64, 2**13), np.float32)
    with h5py.File(origin.bucket / "a.h5", "w") as file:
        file.create_dataset("w", data=large, chunks=(2, 2**13), compression="gzip")
    checkpoint = open_checkpoint(origin.s3("a.h5"), block_size="64KiB")
    assert np.array_equal(checkpoint.slice("w")[30:32], large[30:32])
    assert origin.stats()["bytes"] <= 4 * 2**16
    origin.put("a.h5", b"another version")
    with pytest.raises(ObjectChangedError):
        checkpoint["w"]
