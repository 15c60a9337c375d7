"""Tiny random models, as transformers saves them, each with a tokenizer and a chat template."""

import copy
from pathlib import Path

import numpy as np

CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
<|{{ message.role }}|>{{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""
VOCABULARY = 320
_TEXT = "Why is the sky blue? The air scatters the blue light of the sun more than the red light."

# Sizes are no multiples of a vector's width, so that every kernel meets its edges.
_LLAMA = {
    "hidden_size": 60,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1100,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {  # name: (model_type, config)
    "gpt2": ("gpt2", {"n_embd": 60, "n_layer": 2, "n_head": 3, "n_positions": 1100}),
    "llama": ("llama", _LLAMA),
    "llama2": ("llama", _LLAMA | {"num_key_value_heads": 6}),
    "llama3": ("llama", _LLAMA | {"head_dim": 16, "rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 24}),
    "qwen2": ("qwen2", _LLAMA | {"tie_word_embeddings": True}),
}
_WINDOW = {"sliding_window": 12}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 36}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 275}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.8,
    "short_factor": [1.0, 1.25, 1.5, 2.0],
    "long_factor": [1.5, 3.0, 7.0, 20.0],
}
_GEMMA3 = _WINDOW | {
    "head_dim": 16,
    "query_pre_attn_scalar": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
_QWEN3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
# Kept apart from the above, which every test of a model's surroundings goes through.
DENSE_FAMILIES = {
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16, "rope_parameters": _YARN}),
    "gemma3": ("gemma3_text", _LLAMA | _GEMMA3),
    "phi3": (
        "phi3",
        _LLAMA | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 48},
    ),
    "smollm3": ("smollm3", _LLAMA | {"no_rope_layer_interval": 2}),
    "qwen3_5": ("qwen3_5_text", _LLAMA | _QWEN3_5),
}
EXPERT_FAMILIES = {
    "granitemoe": ("granitemoe", _LLAMA | _EXPERTS | _GRANITE),
    "mixtral": ("mixtral", _LLAMA | _EXPERTS),
    "qwen3_moe": ("qwen3_moe", _LLAMA | _EXPERTS | {"moe_intermediate_size": 28}),
    "gpt_oss": ("gpt_oss", _LLAMA | _EXPERTS | _WINDOW | {"head_dim": 16, "swiglu_limit": 1.5}),
}
ALL_FAMILIES = FAMILIES | DENSE_FAMILIES | EXPERT_FAMILIES


def tiny_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder, family="llama", *, dtype="float32", max_shard_size="1GB", **config):
    """Saves one of ALL_FAMILIES, with `config` over its defaults, and returns the folder."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model_type, defaults = ALL_FAMILIES[family]
    defaults = defaults | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    defaults |= {"pad_token_id": None}
    settings = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(defaults | config))
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on tensors this small, its threads only wait for each other
    model = transformers.AutoModelForCausalLM.from_config(settings)
    with torch.no_grad():  # fresh biases are 0 and norms 1, which would hide a mistake in either
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def reference_model(folder, **options):
    """The model as transformers runs it in float32, without dropout."""
    import torch
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, **options).eval()


def assert_agrees(model, reference, ids, *, tolerance=1e-4, tokens=32):
    """In the logits, and in some greedy tokens."""
    import torch

    prompt = torch.tensor([ids])
    with torch.no_grad():
        expected = reference(prompt).logits[0].numpy()
    found = model.logits(ids)
    assert found.dtype == np.float32
    assert found.shape == expected.shape
    assert abs(found - expected).max() <= tolerance * abs(expected).max()

    count = min(tokens, model.context_length - len(ids))
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    greedy = reference.generate(prompt, max_new_tokens=count, **options)[0, len(ids) :].tolist()
    assert list(model.generate(ids, max_tokens=count, temperature=0)) == greedy
