""".npy and .npz files, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from millpond.tensor_io import FormatError, Placeholder, open_checkpoint
from tests.support.checkpoint_files import assert_same


@settings(max_examples=50)
@given(
    array=arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
    order=st.sampled_from("CF"),
    version=st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_any_array_comes_back_in_native_byte_order(new_folder, array, order, version):
    path = new_folder("npy") / "a.npy"
    with open(path, "wb") as file:
        np.lib.format.write_array(file, array.copy(order), version)
    assert_same(open_checkpoint(path), {"data": array.astype(array.dtype.newbyteorder("="))})


def test_object_array_is_refused_as_a_pickle(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(FormatError, match=r"object dtype.*pickle"):
        open_checkpoint(tmp_path / "a.npy")


def test_text_and_objects_in_an_npz_are_metadata(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), labels=["é", "bc"], settings={"lr": 1})
    checkpoint = open_checkpoint(tmp_path / "a.npz")
    assert_same(checkpoint, {"w": np.ones(2)})
    assert checkpoint.metadata["labels"] == ["é", "bc"]
    assert isinstance(checkpoint.metadata["settings"], Placeholder)


def test_compressed_member_of_many_steps_is_inflated_and_checked(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, 5 * 2**20, np.uint8)
    array[: 3 * 2**20] = 0
    np.savez_compressed(path := tmp_path / "a.npz", w=array)
    assert_same(open_checkpoint(path), {"w": array})
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match=r"'w\.npy' fails its checksum"):
        open_checkpoint(path)["w"]
