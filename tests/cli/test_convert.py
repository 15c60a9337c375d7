import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from millpond.cache import CacheConfig
from millpond.tensor_io import open_checkpoint
from millpond.tensor_io.checkpoints._tools import convert_checkpoint
from tests.support.checkpoint_files import WRITERS, assert_same, random_tensors, write_torch

TENSORS = random_tensors()


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_becomes_safetensors(tmp_path, kind):
    source, target, updates = WRITERS[kind](tmp_path, TENSORS), tmp_path / "out.safetensors", []
    convert_checkpoint(
        str(source),
        str(target),
        config=CacheConfig.load(),
        prefix="",
        exclude=(),
        dtype=None,
        max_shard_bytes=None,
        progress=lambda *update: updates.append(update),
    )
    assert_same(safetensors.numpy.load_file(target), TENSORS)
    assert updates[-1] == (sum(array.nbytes for array in TENSORS.values()),) * 2


def test_remote_model_becomes_a_sharded_folder_with_its_config(millpond, origin, tmp_path):
    write_torch(origin.bucket, TENSORS)
    origin.put("config.json", b"{}")
    options = ["--dtype", "float16", "--max-shard-bytes", "1kB", "--json"]
    result = millpond("convert", origin.http(), tmp_path, *options)
    assert json.loads(result.stdout)["copied"] == ["config.json"]
    assert (tmp_path / "config.json").read_text() == "{}"
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert_same(open_checkpoint(tmp_path), {n: a.astype(np.float16) for n, a in TENSORS.items()})


@pytest.mark.filterwarnings("ignore")
def test_training_checkpoint_is_cut_to_its_weights_and_losses_are_reported(millpond, tmp_path):
    ones = torch.ones(2)
    model = {"w": ones, "ema.w": ones, "adjacency": ones.to_sparse()}
    torch.save({"state_dict": model, "moments": [ones], "step": 3}, source := tmp_path / "a.ckpt")
    target = tmp_path / "a.safetensors"
    result = millpond("convert", source, target, "--prefix", "state_dict.", "--exclude", "*.ema.*")
    assert list(safetensors.torch.load_file(target)) == ["w"]
    assert open_checkpoint(target).metadata["step"] == "3"
    assert "state_dict.adjacency" in result.stderr


def test_prefix_that_matches_nothing_leaves_the_target_alone(millpond, tmp_path):
    source, target = write_torch(tmp_path, TENSORS), tmp_path / "a.safetensors"
    target.write_text("kept")
    result = millpond("convert", source, target, "--prefix", "typo.")
    assert (result.returncode, target.read_text()) == (1, "kept")
    assert "--prefix" in result.stderr
