"""Today's dense models, and those with experts, give transformers' logits and tokens."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from millpond.engine.models import load_model
from millpond.engine.models._finetune._examples import Batch
from millpond.engine.models._finetune._recipe import Recipe
from millpond.engine.models._finetune._trainer import Trainer
from millpond.engine.models._load import load_for_training
from tests.engine.models.families.forms import as_fp8, rewrite, save_multimodal
from tests.support.tiny_models import (
    DENSE_FAMILIES,
    EXPERT_FAMILIES,
    VOCABULARY,
    assert_agrees,
    reference_model,
    save_tiny_model,
)

RECENT = [*DENSE_FAMILIES, *EXPERT_FAMILIES]
LONG_PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=530).tolist()
PROMPT = LONG_PROMPT[:44]  # past every window, and a few tokens short of longrope's turn


@pytest.mark.parametrize("family", RECENT)
def test_each_family(tiny, family):
    model, reference = load_model(tiny(family)), reference_model(tiny(family))
    for length in (1, len(PROMPT), len(LONG_PROMPT)):
        assert_agrees(model, reference, LONG_PROMPT[:length], tokens=8)


@pytest.mark.parametrize("family", RECENT)
def test_a_batch_and_a_budget_give_the_same_tokens(tiny, family):
    prompts = [LONG_PROMPT[at : at + n] for at, n in enumerate([45, 45, 40, 9, 3])]
    model = load_model(tiny(family))
    alone = [list(model.generate(each, 8, stop_tokens=(), reuse=False)) for each in prompts]
    streamed = load_model(tiny(family), memory_budget="130kB")
    for each in (model, streamed):
        pairs = list(each.generate_batch(prompts, 8, stop_tokens=(), batch_size=3))
        assert [[token for at, token in pairs if at == n] for n in range(5)] == alone
    np.testing.assert_allclose(streamed.logits(PROMPT), model.logits(PROMPT), atol=1e-4)


@pytest.mark.parametrize("family", RECENT)
def test_a_step_is_one_native_call(tiny, family):
    model = load_model(tiny(family))
    for prompts in ([PROMPT[:9]], [PROMPT[:9]] * 2):
        list(model.generate_batch(prompts, 3, stop_tokens=()))
        decoder, count = model._idle[0], len(prompts)
        inputs = decoder._inputs(np.zeros((count, 1), np.int64), np.zeros(count, np.int64))
        assert decoder._step.plan(*inputs).step_count == 1


@pytest.mark.parametrize("family", RECENT)
def test_an_adapters_gradients_are_torchs(tiny, family):
    trainer = Trainer(load_model(tiny(family)), Recipe(rank=2, alpha=4), total_steps=1)
    targets = sorted({name.rpartition(".")[2] for name in trainer.targets})
    options = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    reference = peft.get_peft_model(reference_model(tiny(family)), options).eval()
    trained = {name.replace(".default", ""): it for name, it in reference.named_parameters()}
    state = {f"value/{name}": trained[name].detach().numpy() for name in trainer.trained}
    trainer.restore(trainer.state() | state, 0)
    ids = np.reshape(LONG_PROMPT[:62], (2, 31))
    inputs, labels = ids[:, :-1].copy(), ids[:, 1:].copy()
    logits = reference(torch.tensor(inputs)).logits.flatten(0, 1)
    (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(labels).flatten())).backward()
    found, gradients = trainer.loss_and_gradients(Batch(inputs, labels))
    assert found == pytest.approx(loss.item(), abs=1e-5)
    assert len(gradients) == sum(each.requires_grad for each in trained.values())
    for name, gradient in gradients.items():
        expected = trained[name].grad.numpy()
        assert abs(gradient.numpy() - expected).max() < 1e-3 * abs(expected).max(), name


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 10}
VARIANTS = {
    "yarn with its own ramp": (
        "llama",
        {"rope_parameters": YARN | {"beta_fast": 2.0, "truncate": False}},
    ),
    "yarn with two scales": (
        "qwen2",
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "yarn with a factor": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "later layers slide": ("qwen3", SLIDING | {"max_window_layers": 1, "attention_bias": True}),
    "layers without rope slide": ("smollm3", SLIDING | {"no_rope_layers": [0, 1]}),
    "phi3 slides": ("phi3", {"sliding_window": 10, "rope_parameters": None}),
    "capped logits": ("gemma3", {"final_logit_softcapping": 2.0, "dtype": "bfloat16"}),
    "linear attention in bfloat16": ("qwen3_5", {"dtype": "bfloat16"}),
    "scaled biases": ("granitemoe", {"attention_bias": True}),
    "mixtral slides": ("mixtral", {"sliding_window": 10, "dtype": "bfloat16"}),
    "a dense layer": ("qwen3_moe", SLIDING | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "every second layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option(tmp_path, variant):
    family, options = VARIANTS[variant]
    save_tiny_model(tmp_path, family, **options)
    assert_agrees(load_model(tmp_path), reference_model(tmp_path), PROMPT, tokens=4)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_stacked_as_transformers_holds_them(tiny, tmp_path, family):
    (reference := reference_model(tiny(family))).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert_agrees(load_model(tmp_path), reference, PROMPT, tokens=4)


OLDER_CONFIGS = {
    "gemma3": {
        "layer_types": None,
        "sliding_window_pattern": 2,
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "partial_rotary_factor": 0.8,
        "rope_scaling": {
            "type": "su",
            "short_factor": [1, 1.25, 1.5, 2],
            "long_factor": [1.5, 3, 7, 20],
        },
    },
    "gpt_oss": {"layer_types": None},
    "qwen3_5": {"layer_types": None, "full_attention_interval": 2},
}


@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_a_config_as_transformers_4_wrote_it(tiny, edited, family):
    older = load_model(edited(family, rope_parameters=None, **OLDER_CONFIGS[family]))
    ids = LONG_PROMPT[:60]
    np.testing.assert_array_equal(older.logits(ids), load_model(tiny(family)).logits(ids))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_text_half_of_a_multimodal_model(tmp_path, family):
    folder = save_multimodal(tmp_path / "model", family)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    assert_agrees(load_model(folder), whole, PROMPT, tokens=4)

    targets = r".*language_model.*\.v_proj"
    adapted = peft.get_peft_model(
        whole, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    model = load_model(folder, adapter=tmp_path / "adapter")
    assert_agrees(model, adapted.merge_and_unload(), PROMPT, tokens=4)


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", **weights}}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
FP8 = {  # the family, its quantization_config, the block, and how the scales' names end
    "blocks": ("qwen3", BLOCKS, (16, 32), "_scale_inv"),
    "experts": ("qwen3_moe", BLOCKS, (16, 32), "_scale_inv"),
    "rows": ("llama", compressed(strategy="channel"), (1, None), "_scale"),
    "one scale": ("llama", {"quant_method": "fp8"}, (None, None), "_scale"),
    "compressed blocks": ("llama", compressed(block_structure=[16, 32]), (16, 32), "_scale"),
}


@pytest.mark.parametrize("budget", [None, "100kB"])
@pytest.mark.parametrize("kind", FP8)
def test_fp8_is_multiplied_as_stored(tiny, tmp_path, kind, budget):
    family, config, *form = FP8[kind]
    stored, exact = tmp_path / "stored", tmp_path / "exact"
    rewrite(
        stored, lambda it: as_fp8(it, *form)[0], source=tiny(family), quantization_config=config
    )
    rewrite(exact, lambda it: as_fp8(it, *form)[1], source=tiny(family))
    model = load_model(stored, memory_budget=budget)
    assert_agrees(model, reference_model(exact), PROMPT, tokens=4)
    assert model._parameters.tensors["model.layers.0.self_attn.q_proj.weight"].dtype == np.uint8


def test_transformers_reads_fp8_blocks_the_same_way(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    folder = save_tiny_model(tmp_path, "qwen3", **sizes)
    rewrite(folder, lambda it: as_fp8(it, (16, 32), "_scale_inv")[0], quantization_config=BLOCKS)
    assert_agrees(load_model(folder), reference_model(folder), PROMPT, tokens=4)


def test_a_stored_head_is_used_though_the_config_ties_it(tiny, edited):
    assert_agrees(
        load_model(edited(tie_word_embeddings=True)), reference_model(tiny()), PROMPT, tokens=4
    )


def test_a_stored_copy_of_the_embedding_is_trained_as_one_with_it(tiny, edited, tmp_path):
    def trained(folder):
        return Trainer(load_for_training(folder), Recipe(full=True), total_steps=1).trained

    def repeat(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}

    assert "lm_head.weight" not in trained(rewrite(tmp_path / "copy", repeat, source=tiny("qwen2")))
    assert "lm_head.weight" in trained(edited(tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "mish"}, "hidden_activation"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("qwen3", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quant_method .* 'awq'"),
        ("qwen3", {"quantization_config": compressed() | {"format": "pack-quantized"}}, "format"),
        (
            "qwen3",
            {"quantization_config": compressed() | {"kv_cache_scheme": {"type": "float"}}},
            "kv_cache",
        ),
        ("qwen3", {"model_type": "llama"}, r"holds model.layers.0.self_attn.[qk]_norm.weight"),
        ("qwen2", {"model_type": "llama"}, r"holds model.layers.0.self_attn.._proj.bias"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok .* at most 5"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(edited, family, changes, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        load_model(edited(family, **changes))


def test_a_tensor_beside_a_weight_is_refused_and_one_outside_the_model_is_not(tiny, tmp_path):
    def adding(*names):
        extra = dict.fromkeys(names, torch.ones(VOCABULARY))
        return load_model(rewrite(tmp_path, lambda it: it | extra, source=tiny("qwen2")))

    with pytest.raises(NotImplementedError, match=r"holds lm_head\.bias"):
        adding("lm_head.bias")
    model = adding("v_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    np.testing.assert_array_equal(model.logits(PROMPT), load_model(tiny("qwen2")).logits(PROMPT))


def test_fp8_without_its_config_or_its_scales_is_refused(tiny, tmp_path):
    rewrite(tmp_path, lambda it: as_fp8(it, (16, 32), "_scale_inv")[0], source=tiny())
    with pytest.raises(NotImplementedError, match="is float8_e4m3fn"):
        load_model(tmp_path)
    rewrite(tmp_path, quantization_config=BLOCKS | {"weight_block_size": [128, 128]})
    with pytest.raises(ValueError, match=r"weight_scale_inv in .* has shape \[4,2\]"):
        load_model(tmp_path)
    rewrite(tmp_path, lambda it: {k: v for k, v in it.items() if "scale" not in k})
    with pytest.raises(ValueError, match=r"no tensor .*weight_scale_inv"):
        load_model(tmp_path)


@pytest.mark.hub
@pytest.mark.lengthy
def test_granite_itself(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    reference = reference_model(name, cache_dir=tmp_path / "hub")
    shutil.rmtree(tmp_path / "hub")  # one copy of 2.7 GB on the disk at a time
    model = load_model(f"hf://{name}")
    ids = model.tokenizer.encode_chat([{"role": "user", "content": "How does a water mill work?"}])
    ids += model.generate(ids, 8)
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].numpy()
    del reference
    assert expected[-9:-1].argmax(-1).tolist() == ids[-8:]
    streamed = load_model(f"hf://{name}", memory_budget="1GB")
    for each in (model, streamed):
        assert abs(each.logits(ids) - expected).max() < 2e-3 * abs(expected).max()
    assert list(streamed.generate(ids[:-8], 8)) == ids[-8:]
