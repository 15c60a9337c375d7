"""Files from llama.cpp's own converter run as the folders that it was given do in transformers."""

import tarfile

import gguf
import numpy as np
import peft
import pytest

from millpond.engine.models import load_model
from tests.engine.models.families.convert import ARCHIVE, SAMPLES
from tests.support.tiny_models import assert_agrees, reference_model

PROMPT = np.random.default_rng(0).integers(310, size=44).tolist()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root := tmp_path_factory.mktemp("converted"), filter="data")
    return root


@pytest.mark.parametrize("name", SAMPLES)
def test_each_family(converted, name):
    reference = reference_model(converted / name)
    assert_agrees(load_model(converted / f"{name}.gguf"), reference, PROMPT, tokens=8)


@pytest.mark.parametrize("budget", [None, "30kB"])
def test_a_folder_in_mxfp4(converted, budget):
    model = load_model(converted / "gpt_oss", memory_budget=budget)
    assert_agrees(model, reference_model(converted / "gpt_oss"), PROMPT, tokens=8)
    experts = model._parameters.tensors["model.layers.0.mlp.experts.down_proj"]
    assert (experts.dtype, experts.shape) == (np.uint8, (3, 32, 16)), "four bits each, as stored"


@pytest.mark.parametrize("name", ["qwen2-joined", "mixtral", "qwen3_5"])
def test_an_adapter_fits_projections_that_the_converter_joined_or_reordered(
    converted, tmp_path, name
):
    targets = r".*attn\.\w*proj\w*"
    options = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(reference_model(converted / name), options)
    adapted.save_pretrained(tmp_path)
    model = load_model(converted / f"{name}.gguf", adapter=tmp_path)
    assert_agrees(model, adapted.merge_and_unload(), PROMPT, tokens=4)


def with_keys(source, path, keys):
    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items()} | keys
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for name, value in values.items():
        if not name.startswith("GGUF."):
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for each in reader.tensors:
        writer.add_tensor(each.name, each.data, raw_dtype=each.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "qwen3.attention.causal", False),
        ("qwen3", "qwen3.attention.sliding_window", 8),
        ("qwen3", "qwen3.rope.scaling.yarn_ext_factor", 0.0),
        ("qwen3", "qwen3.rope.scaling.attn_factor", 1.5),
        ("llama3", "llama.attention.clamp_kqv", 8.0),
        ("llama3", "llama.final_logit_softcapping", 30.0),
        ("llama3", "llama.pooling_type", 1),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("granitemoe", "granitemoe.expert_shared_feed_forward_length", 32),
        ("granitemoe", "granitemoe.rope.scaling.finetuned", False),
        ("mixtral", "llama.expert_gating_func", 2),
        ("mixtral", "llama.expert_weights_scale", 2.5),
    ],
)
def test_a_key_that_would_change_the_answer_is_refused_by_name(
    converted, tmp_path, name, key, value
):
    path = with_keys(converted / f"{name}.gguf", tmp_path / "model.gguf", {key: value})
    with pytest.raises(NotImplementedError, match=f"{key} in .* is {value}"):
        load_model(path)


def test_the_files_repetition_penalty_is_obeyed(converted, tmp_path):
    keys, plain = {"general.sampling.penalty_repeat": 4.0}, converted / "qwen3.gguf"
    found = load_model(with_keys(plain, tmp_path / "model.gguf", keys)).generate(PROMPT)
    asked = load_model(plain, generation_config={"repetition_penalty": 4}).generate(PROMPT)
    assert list(found) == list(asked) != list(load_model(plain).generate(PROMPT))
