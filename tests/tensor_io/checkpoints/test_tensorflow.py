"""TensorFlow tensor bundles."""

import sys

import ml_dtypes
import numpy as np
import pytest

from millpond.tensor_io import FormatError, open_checkpoint
from millpond.tensor_io.checkpoints._formats._tensorflow import _bundle
from tests.support import tensor_bundle
from tests.support.checkpoint_files import assert_same
from tests.support.tensor_bundle import write_bundle

TENSORS = {
    "dense/kernel": np.arange(600, dtype=np.float32).reshape(200, 3),
    "dense/bias": np.arange(3).astype(ml_dtypes.bfloat16),
    "empty": np.zeros((0, 3), np.float32),
    "step": np.array(100),
}


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_prefix_opens_with_strings_as_metadata(tmp_path):
    prefix = write_bundle(tmp_path / "model.ckpt-100", TENSORS | {"label": b"abc"}, shards=3)
    checkpoint = open_checkpoint(prefix)
    assert_same(checkpoint, TENSORS)
    assert checkpoint.metadata == {"label": b"abc"}


def test_saved_model_opens_by_its_folder_or_its_variables_folder(tmp_path):
    write_bundle(tmp_path / "variables" / "variables", TENSORS)
    assert_same(open_checkpoint(tmp_path), TENSORS)
    assert_same(open_checkpoint(tmp_path / "variables"), TENSORS)


@pytest.mark.parametrize("latest", ["é-2", "/mnt/trainer/run/é-2", "../\\303\\251-2"])
def test_folder_opens_the_latest_checkpoint_wherever_it_was_written(tmp_path, latest):
    write_bundle(tmp_path / "é-1", {"step": np.array(1)})
    write_bundle(tmp_path / "é-2", TENSORS)
    state = f'model_checkpoint_path: "{latest}"\r\nall_model_checkpoint_paths: "é-1"\r\n'
    (tmp_path / "checkpoint").write_bytes(state.encode("utf-8-sig"))
    assert_same(open_checkpoint(tmp_path), TENSORS)


def test_partitioned_variable_is_whole(tmp_path):
    parts = {"dense/kernel": [(0, 63), (63, 64), (64, 200)]}
    assert_same(open_checkpoint(write_bundle(tmp_path / "a", TENSORS, row_parts=parts)), TENSORS)


def test_partition_with_a_gap_is_refused(tmp_path):
    prefix = write_bundle(tmp_path / "a", TENSORS, row_parts={"dense/kernel": [(0, 9), (10, 200)]})
    with pytest.raises(FormatError, match="gap"):
        open_checkpoint(prefix)


def test_flipped_data_bit_fails_that_tensor_alone(tmp_path):
    prefix = write_bundle(tmp_path / "a", TENSORS)
    flip_bit(tmp_path / "a.data-00000-of-00001", 1000)
    checkpoint = open_checkpoint(prefix)
    assert checkpoint["step"] == 100
    with pytest.raises(FormatError, match=r"'dense/kernel'.*checksum"):
        checkpoint["dense/kernel"]
    with pytest.raises(FormatError, match=r"'dense/kernel'.*checksum"):
        checkpoint.slice("dense/kernel")[:2]


def test_flipped_index_bit_fails_at_open(tmp_path):
    prefix = write_bundle(tmp_path / "a", TENSORS)
    flip_bit(tmp_path / "a.index", 20)
    with pytest.raises(FormatError, match=r"a\.index.*checksum"):
        open_checkpoint(prefix)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    prefix = write_bundle(tmp_path / "a", TENSORS)
    _bundle._messages.cache_clear()
    monkeypatch.setitem(sys.modules, "google.protobuf.descriptor_pb2", None)
    with pytest.raises(ImportError, match=r"\[tensorflow\]"):
        open_checkpoint(prefix)


def test_index_with_snappy_blocks(tmp_path):
    tensors = {f"{'layer/' * 20}{n}/kernel": np.full(2, n, np.float32) for n in range(200)}
    tensor_bundle.write_bundle(tmp_path / "a", tensors)
    items, _ = tensor_bundle.bundle_items(tensors)
    index = tensor_bundle.table(items, per_block=100, compress=tensor_bundle.snappy)
    (tmp_path / "a.index").write_bytes(index)
    assert_same(open_checkpoint(tmp_path / "a"), tensors)
