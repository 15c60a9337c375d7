"""ONNX, Flax, Orbax, Keras and diffusers, from files that those libraries wrote."""

import json
import pickle
import shutil

import numpy as np
import pytest

from millpond.tensor_io import FormatError, open_checkpoint
from tests.support.checkpoint_files import assert_same, torch_to_numpy
from tests.support.checkpoint_samples import expected_of, unpack

ORBAX_TREES = ["ocdbt", "ocdbt_zarr3", "files", "files_zarr3", "uncompressed", "deep"]
EVERY = [
    *(("onnx", sample) for sample in ("inline", "external", "file_each")),
    *(("flax", sample) for sample in ("plain", "chunked")),
    *(("orbax", sample) for sample in (*ORBAX_TREES, "one_item/5", "items/5")),
    *(("keras", sample) for sample in ("legacy", "archive", "weights", "sharded")),
    ("diffusers", "pipeline"),
]


@pytest.mark.parametrize(("library", "sample"), EVERY)
def test_tensors_are_what_the_library_reads(tmp_path, caplog, library, sample):
    checkpoint, expected = (
        open_checkpoint(unpack(library, sample, tmp_path)),
        expected_of(library, sample),
    )
    assert_same(checkpoint.load(), expected)
    assert_same(pickle.loads(pickle.dumps(checkpoint)), expected)
    for name, array in expected.items():
        assert (checkpoint.specs[name].dtype, checkpoint.specs[name].shape) == (
            array.dtype,
            array.shape,
        )
        if array.ndim:
            assert_same({name: checkpoint.slice(name)[1::2, ...]}, {name: array[1::2]})
            assert_same({name: checkpoint.slice(name)[..., 1:]}, {name: array[..., 1:]})
    assert not caplog.records


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize(("library", "sample"), [EVERY[n] for n in (1, 3, 5, 7, 12, 14, 17)])
def test_remote_folder_loads_once_and_then_moves_no_data(origin, scheme, library, sample):
    folder = unpack(library, sample, origin.bucket / "run[1]")
    url, expected = getattr(origin, scheme)("run[1]"), expected_of(library, sample)
    assert_same(open_checkpoint(url).load(), expected)
    assert origin.stats()["bytes"] <= sum(it.stat().st_size for it in folder.rglob("*"))
    origin.reset()
    assert_same(open_checkpoint(url).load(), expected)
    assert origin.stats()["bytes"] == 0


@pytest.mark.parametrize(("library", "sample"), EVERY)
def test_no_file_can_be_lost_or_cut_short_unnoticed(tmp_path, library, sample):
    folder, expected = unpack(library, sample, tmp_path), expected_of(library, sample)
    root = folder / "model_index.json" if library == "diffusers" else folder
    for file in filter(lambda path: path.is_file(), list(folder.rglob("*"))):
        data = file.read_bytes()
        for damage in (file.unlink, lambda: file.write_bytes(data[: len(data) // 2])):  # noqa: B023
            damage()
            try:
                found = open_checkpoint(root).load()
            except (FileNotFoundError, ValueError):
                continue
            assert_same(found, expected)
        file.write_bytes(data)


def test_onnx_values_and_strings_are_metadata(tmp_path):
    metadata = open_checkpoint(unpack("onnx", "inline", tmp_path)).metadata
    assert (metadata["producer_name"], metadata["labels"]) == ("sample", "cat,dog")
    assert metadata["words"] == [b"a", "é".encode()]


@pytest.mark.parametrize(
    "location", [b"../xxx.onnx_data", b"/model.onnx_data", b"a/../../xxx.data"]
)
def test_onnx_external_data_cannot_leave_the_folder(tmp_path, location):
    model = unpack("onnx", "external", tmp_path) / "model.onnx"
    model.write_bytes(model.read_bytes().replace(b"model.onnx_data", location[:15]))
    with pytest.raises(FormatError, match="outside its folder"):
        open_checkpoint(model)


@pytest.mark.parametrize("sample", ["plain", "chunked"])
def test_flax_state_comes_back_with_its_nesting_and_values(tmp_path, sample):
    state = open_checkpoint(unpack("flax", sample, tmp_path)).restore(framework="torch")
    kernel = expected_of("flax", sample)["params.Dense_0.kernel"]
    assert np.array_equal(torch_to_numpy(state["params"]["Dense_0"]["kernel"]), kernel)
    assert (state["step"], state["opt_state"]["1"]) == (70000, {})
    assert state["notes"] == {"name": "é", "lr": 0.5, "best": 2, "z": 1j, "no": None, "low": -200}


@pytest.mark.parametrize("sample", ["ocdbt", "files_zarr3"])
def test_orbax_state_comes_back_with_its_nesting_and_values(tmp_path, sample):
    import jax

    state = open_checkpoint(unpack("orbax", sample, tmp_path)).restore()
    assert (state["step"], state["lr"], state["name"]) == (12, 0.5, "tiny")
    assert state["opt"][1:] == [None, {}]
    assert state["key"] == jax.random.key(7)
    assert isinstance(state["params"]["tiles"], jax.Array)
    assert isinstance(state["opt"][0]["mask"], np.ndarray)


def test_orbax_step_has_its_json_items_and_names_those_it_cannot_read(tmp_path, caplog):
    file = unpack("orbax", "items/5", tmp_path) / "_CHECKPOINT_METADATA"
    file.write_text(file.read_text().replace('{"config"', '{"data": "GrainHandler", "config"'))
    assert open_checkpoint(tmp_path).metadata["config"] == {"width": 48}
    assert "without data" in caplog.text


def test_orbax_chunk_that_may_have_been_left_out_is_zeros_and_is_named(tmp_path, caplog):
    file = unpack("orbax", "files_zarr3", tmp_path) / "_METADATA"
    file.write_text(file.read_text().replace('fill_value": true', 'fill_value": false'))
    (tmp_path / "params.zeros/c/0/0").unlink()
    assert_same(open_checkpoint(tmp_path), expected_of("orbax", "files_zarr3"))
    assert "params.zeros/c/0/0" in caplog.text


def test_early_orbax_folder_follows_the_references_in_its_flax_file(tmp_path):
    (unpack("orbax", "files", tmp_path) / "_METADATA").unlink()
    (tmp_path / "checkpoint").write_bytes(b"\x82\xa4step\x05\xa1w\xbaPLACEHOLDER://params.tiles")
    checkpoint = open_checkpoint(tmp_path)
    assert_same(checkpoint, {"w": expected_of("orbax", "files")["params.tiles"]})
    assert checkpoint.metadata == {"step": 5}
    with pytest.raises(FormatError, match="only refers to the array 'w'"):
        open_checkpoint(shutil.copy(tmp_path / "checkpoint", tmp_path / "copy.msgpack"))


def test_keras_configs_are_metadata(tmp_path):
    archive = open_checkpoint(unpack("keras", "archive", tmp_path / "a")).metadata
    legacy = open_checkpoint(unpack("keras", "legacy", tmp_path / "b")).metadata
    assert archive["config"]["class_name"] == "Sequential"
    assert json.loads(legacy["model_config"])["class_name"] == "Sequential"


@pytest.fixture
def pipeline(tmp_path):
    return unpack("diffusers", "pipeline", tmp_path / "pipeline")


def of_part(part, sample):
    tensors = expected_of("diffusers", sample).items()
    return {name.partition(".")[2]: it for name, it in tensors if name.startswith(f"{part}.")}


def test_variant_of_a_pipeline_or_of_one_part(pipeline):
    assert len(list(pipeline.glob("*/*.fp16-0*"))) > 1
    assert_same(open_checkpoint(pipeline, variant="fp16"), expected_of("diffusers", "fp16"))
    assert_same(open_checkpoint(pipeline / "unet", variant="fp16"), of_part("unet", "fp16"))
    assert_same(open_checkpoint(pipeline / "unet"), of_part("unet", "pipeline"))


def test_part_that_lacks_the_variant_has_its_plain_weights(pipeline):
    for file in pipeline.glob("vqvae/*fp16*"):
        file.unlink()
    parts = open_checkpoint(pipeline, variant="fp16").restore()
    assert_same(parts["unet"], of_part("unet", "fp16"))
    assert_same(parts["vqvae"], of_part("vqvae", "pipeline"))


def test_unknown_variant_and_missing_part_are_named(pipeline):
    for url in (pipeline, pipeline / "unet"):
        with pytest.raises(FileNotFoundError, match="variant 'bf16'"):
            open_checkpoint(url, variant="bf16")
    with pytest.raises(ValueError, match="variant is"):
        open_checkpoint(pipeline, variant="../x")
    (pipeline / "vqvae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part 'vqvae'"):
        open_checkpoint(pipeline)


def test_pipelines_part_cannot_leave_its_folder(pipeline):
    index = pipeline / "model_index.json"
    index.write_text(index.read_text().replace('"unet"', '"../pipeline/unet"'))
    with pytest.raises(FormatError, match="outside its folder"):
        open_checkpoint(pipeline)
