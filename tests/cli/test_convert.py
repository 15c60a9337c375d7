import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from millpond.cache import CacheConfig
from millpond.tensor_io import FormatError, open_checkpoint
from millpond.tensor_io.checkpoints._tools import convert_checkpoint
from tests.support.checkpoint_files import WRITERS, assert_same, random_tensors, write_torch
from tests.support.checkpoint_samples import expected_of, unpack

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


def convert(source, target, **options):
    defaults = {"prefix": "", "exclude": (), "dtype": None, "max_shard_bytes": None}
    return convert_checkpoint(
        str(source),
        str(target),
        config=CacheConfig.load(),
        progress=lambda *_: None,
        **defaults | options,
    )


def files_in(folder):
    return {
        str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()
    }


def write_files(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(value))


@pytest.mark.parametrize("place", ["local", "s3"])
def test_models_folder_stays_whole_and_the_rest_is_named(origin, tmp_path, place):
    kept = {
        "config.json": {"model_type": "bert"},
        "modules.json": [
            {"path": ""},
            {"path": "1_Pooling"},
            {"path": "2_Dense"},
            {"path": "3_Norm"},
        ],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"dtype": "float32"},
        "2_Dense/model.safetensors": "a projection",
        "additional_chat_templates/tools.jinja": "",
        "modeling_custom.py": "",
        "LICENSE": "",
    }
    write_files(source := origin.bucket / "m[1]", kept | {"tf_model.h5": 1, "onnx/model.onnx": 1})
    write_torch(source, TENSORS)
    result = convert(
        source if place == "local" else origin.s3("m[1]"), tmp_path / "out", dtype="float16"
    )
    written = files_in(tmp_path / "out")
    assert len(safetensors.numpy.load(written.pop("model.safetensors"))) == len(TENSORS)
    assert written == {name: (source / name).read_bytes() for name in kept}
    assert result.left_behind == ["onnx/"]


def test_module_cannot_lead_outside_the_folder(tmp_path):
    write_files(tmp_path / "a", {"modules.json": [{"path": "../b"}]})
    write_torch(tmp_path / "a", TENSORS)
    with pytest.raises(FormatError, match="outside its folder"):
        convert(tmp_path / "a", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_config_stays_true_of_the_converted_weights(tmp_path):
    quantized = {"quantization_config": {"quant_method": "fp8", "dtype": "e4m3"}}
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}} | quantized
    write_files(tmp_path, {"config.json": config | {"transformers_weights": "old.safetensors"}})
    ones = torch.ones(2)
    tensors = {"w": ones.to(torch.float8_e4m3fn), "w_scale_inv": ones / 3, "norm": ones}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    convert(tmp_path, tmp_path / "out", dtype="bfloat16")
    expected = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}} | quantized
    assert json.loads((tmp_path / "out/config.json").read_text()) == expected
    dtypes = {name: it.dtype.name for name, it in open_checkpoint(tmp_path / "out").specs.items()}
    assert dtypes == {"w": "float8_e4m3fn", "w_scale_inv": "float32", "norm": "bfloat16"}


def test_pipeline_keeps_its_parts_under_the_names_that_diffusers_reads(millpond, tmp_path):
    source = unpack("diffusers", "pipeline", tmp_path / "source")
    assert millpond("convert", source, tmp_path / "out", "--variant", "fp16").returncode == 0
    assert files_in(tmp_path / "out").keys() == {it for it in files_in(source) if "fp16" not in it}
    assert_same(open_checkpoint(tmp_path / "out"), expected_of("diffusers", "fp16"))
    convert(source / "unet", tmp_path / "unet")
    assert sorted(files_in(tmp_path / "unet")) == [
        "config.json",
        "diffusion_pytorch_model.safetensors",
    ]


def test_excluded_name_with_brackets_is_a_name(tmp_path):
    source = write_torch(tmp_path, dict.fromkeys(["h[0]", "h0"], TENSORS["layer00.weight"]))
    convert(source, tmp_path / "a.safetensors", exclude=["h[0]"])
    assert list(open_checkpoint(tmp_path / "a.safetensors")) == ["h0"]
