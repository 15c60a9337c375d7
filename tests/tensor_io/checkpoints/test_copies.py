"""Tensors stay views of the cache's files, all the way into a model, or a warning says why not."""

import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from millpond.cache._base import Region
from millpond.fs import local_path
from millpond.tensor_io import open_checkpoint
from millpond.tensor_io.checkpoints._loading import _batches
from tests.support.checkpoint_files import assert_same, random_tensors, write_safetensors
from tests.support.tiny_models import reference_model, save_tiny_model


@pytest.mark.parametrize("way", ["load", "stream"])
def test_checkpoint_larger_than_the_cache_is_fetched_once_and_its_copies_are_announced(
    origin, caplog, monkeypatch, way
):
    monkeypatch.setattr("millpond.tensor_io.checkpoints._loading._batches._BATCH_BYTES", 2**21)
    tensors = random_tensors(24, (512, 512))
    size = write_safetensors(origin.bucket, tensors).stat().st_size
    settings = {"disk_bytes": "16MiB", "memory_bytes": 0, "block_size": "64KiB"}
    checkpoint = open_checkpoint(origin.s3("model.safetensors"), **settings)
    assert_same(dict(getattr(checkpoint, way)()), tensors)
    assert origin.stats()["bytes"] < 1.08 * size
    assert caplog.text.count("own memory") == 1
    assert "raise disk_bytes" in caplog.text


def test_a_thread_that_lags_loses_no_block_to_those_that_read_past_the_cap(origin, monkeypatch):
    def read_slowly(reading, part, read=_batches.Reading.read):
        time.sleep(1 if any(span.start < 2**20 for span in part[0].spans(part[1])) else 0)
        return read(reading, part)

    monkeypatch.setattr(_batches, "_BATCH_BYTES", 2**22)
    monkeypatch.setattr(_batches.Reading, "read", read_slowly)
    tensors = random_tensors(24, (512, 512))
    size = write_safetensors(origin.bucket, tensors).stat().st_size
    settings = {"disk_bytes": "16MiB", "memory_bytes": 0, "block_size": "64KiB"}
    assert_same(open_checkpoint(origin.s3("model.safetensors"), **settings).load(), tensors)
    assert origin.stats()["bytes"] < 1.08 * size


def test_copies_past_the_limit_on_mappings_are_announced(origin, caplog, monkeypatch):
    write_safetensors(origin.bucket, tensors := random_tensors(2, (256, 256)))
    checkpoint = open_checkpoint(origin.s3("model.safetensors"))
    assert_same(checkpoint.load(framework="torch"), tensors)
    assert not caplog.records
    monkeypatch.setattr(Region, "can_map", lambda count: False)
    assert_same(checkpoint.load(framework="torch"), tensors)
    assert "vm.max_map_count" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_transformers_model_made_from_a_state_dict_uses_the_caches_files(origin, tmp_path):
    save_tiny_model(origin.bucket / "model", dtype="bfloat16", hidden_size=384)
    cache = tmp_path / "cache"
    state_dict = open_checkpoint(origin.s3("model"), cache_dir=cache).load(framework="torch")
    config = transformers.AutoConfig.from_pretrained(local_path(origin.s3("model/config.json")))
    kind = getattr(transformers, config.architectures[0])
    model = kind.from_pretrained(None, config=config, state_dict=state_dict, dtype="auto")

    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    mapped = [[int(end, 16) for end in row[0].split("-")] for row in rows if str(cache) in row[-1]]
    for name, weight in model.named_parameters():
        assert weight.data_ptr() == state_dict[name].data_ptr()
        assert any(start <= weight.data_ptr() < stop for start, stop in mapped)
    ids, reference = torch.arange(8)[None], reference_model(origin.bucket / "model")
    assert torch.equal(model.float()(ids).logits, reference(ids).logits)
