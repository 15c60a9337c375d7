"""Tiny random models, as transformers saves them, each with a tokenizer and a chat template."""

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
    """Saves a model of one of FAMILIES, with `config` over its defaults, and returns the folder."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model_type, defaults = FAMILIES[family]
    defaults = defaults | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    settings = transformers.AutoConfig.for_model(model_type, **defaults | config)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on tensors this small, its threads only wait for each other
    model = transformers.AutoModelForCausalLM.from_config(settings)
    with torch.no_grad():  # fresh biases are 0 and norms 1, which would hide a mistake in either
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def reference_model(folder):
    """The model as transformers runs it in float32, without dropout."""
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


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
