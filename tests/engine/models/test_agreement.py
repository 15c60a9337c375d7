"""Models give transformers' logits and tokens."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from millpond.engine.models import load_model
from tests.support.tiny_models import (
    FAMILIES,
    VOCABULARY,
    assert_agrees,
    reference_model,
    save_tiny_model,
)

LONG_PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=1000).tolist()


@pytest.mark.parametrize("length", [1, 9, 1000])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny, family, length):
    assert_agrees(load_model(tiny(family)), reference_model(tiny(family)), LONG_PROMPT[:length])


SLIDING = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}
VARIANTS = {
    "bfloat16": ("llama", {"dtype": "bfloat16"}),
    "float16": ("llama", {"dtype": "float16"}),
    "gpt2 in bfloat16": ("gpt2", {"dtype": "bfloat16"}),
    "sharded": ("llama", {"max_shard_size": "60KB"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "exact gelu": ("llama", {"hidden_act": "gelu"}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "no window": ("mistral", {"sliding_window": None}),
    "some layers slide": ("qwen2", SLIDING),
    "untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 50}),
    "unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option(tmp_path, variant):
    family, options = VARIANTS[variant]
    save_tiny_model(tmp_path, family, **options)
    assert_agrees(load_model(tmp_path), reference_model(tmp_path), LONG_PROMPT[:40])


def test_a_config_as_transformers_4_wrote_it(tiny, edited):
    rope = json.loads((tiny("llama3") / "config.json").read_text())["rope_parameters"]
    folder = edited(
        "llama3", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert_agrees(load_model(folder), reference_model(tiny("llama3")), LONG_PROMPT[:200])


def test_a_bare_decoder_whose_names_have_no_prefix(tiny, tmp_path):
    reference = reference_model(tiny("gpt2"))
    reference.transformer.save_pretrained(tmp_path)
    assert_agrees(load_model(tmp_path), reference, LONG_PROMPT[:9])


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_folder_of_pytorch_weights(tiny, tmp_path, command, family, is_zip):
    reference, folder = reference_model(tiny(family)), tmp_path / "model"
    shutil.copytree(tiny(family), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = reference.state_dict()
    strided = next(name for name in weights if "mlp" in name and name.endswith("weight"))
    weights[strided] = weights[strided].T.contiguous().T
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)

    assert_agrees(load_model(folder), reference, LONG_PROMPT[:9])
    options = "--prompt", "sky", "--max-tokens", 8
    assert command("run", folder, *options) == command("run", tiny(family), *options)


@pytest.mark.hub
@pytest.mark.parametrize(
    "repository",
    [
        pytest.param("openai-community/gpt2", marks=pytest.mark.lengthy),
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_models(repository):
    model, reference = load_model(f"hf://{repository}"), reference_model(repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    text = "Why is the sky blue? Léa asked, and the answer was"
    assert model.tokenizer.encode(text) == tokenizer(text)["input_ids"]
    assert_agrees(model, reference, model.tokenizer.encode(text), tolerance=2e-3)
    long_prompt = model.tokenizer.encode(np.ndarray.__doc__ + np.einsum.__doc__)[:1000]
    assert len(long_prompt) == 1000
    assert_agrees(model, reference, long_prompt, tolerance=2e-3)
    if model.tokenizer.has_chat_template:
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert model.tokenizer.encode_chat(messages) == ids
        assert_agrees(model, reference, ids, tolerance=2e-3)
