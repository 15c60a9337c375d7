"""No small checkpoint costs gigabytes."""

import h5py
import numpy as np
import pytest
import torch

from millpond.tensor_io import FormatError, open_checkpoint, save_checkpoint
from tests.support.commands import run_command


def test_many_datasets_that_store_nothing_are_read_only_a_few_at_a_time(tmp_path):
    with h5py.File(path := tmp_path / "empty.h5", "w") as file:
        for number in range(200):
            file.create_dataset(str(number), (2**24,), "f4", fillvalue=3)
    checkpoint = open_checkpoint(path)
    for read in (checkpoint.load, checkpoint.stream, checkpoint.restore):
        with pytest.raises(FormatError, match=r"empty\.h5 would take 13,421,772,800 bytes"):
            read()
    assert checkpoint["7"][-1] == checkpoint.slice("8")[5] == 3


def test_many_texts_that_store_nothing_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "texts.h5", "w") as file:
        for number in range(200):
            file.create_dataset(str(number), (2**20,), "S64")
    with pytest.raises(FormatError, match="far more than it stores"):
        open_checkpoint(path)


def test_a_tensor_that_repeats_one_element_is_viewed_but_not_written_out(tmp_path):
    torch.save({"w": torch.ones(1).expand(2**38)}, path := tmp_path / "wide.pt")
    checkpoint = open_checkpoint(path)
    assert checkpoint.load(framework="torch")["w"].stride() == checkpoint["w"].strides == (0,)
    for read in (
        lambda: checkpoint.load(dtype="float16"),
        lambda: open_checkpoint(path, mmap=False)["w"],
        lambda: save_checkpoint(tmp_path / "copy", checkpoint),
        lambda: run_command("convert", path, tmp_path / "converted"),
    ):
        with pytest.raises(FormatError, match="if you trust it"):
            read()


def test_zeros_as_numpy_compresses_them_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("millpond.tensor_io.checkpoints._loading._expansion._FREE_BYTES", 0)
    np.savez_compressed(path := tmp_path / "zeros.npz", w=np.zeros(2**25, np.uint8))
    assert not open_checkpoint(path).load()["w"].any()
