"""GGUF models, written with the `gguf` package as llama.cpp's converter lays them out."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from millpond.tensor_io import open_checkpoint

_RANDOM_BLOCKS = {  # where a block's float16 scales are, and their sizes for a deviation of 1
    "Q2_K": {80: 1 / 13, 82: 1.5 / 13},
    "Q3_K": {108: 1 / 43},
    "Q4_K": {0: 1 / 250, 2: 7 / 250},
    "Q5_K": {0: 1 / 500, 2: 15 / 500},
    "Q6_K": {208: 1 / 1400},
    "IQ4_NL": {0: 1 / 67},
    "IQ4_XS": {0: 1 / 1240},
}


def encode(values, kind, random=None):
    """The stored bytes. Blocks that the package cannot make are random, of a like size."""
    if kind not in _RANDOM_BLOCKS:
        return gguf.quantize(values, Type[kind])
    random = random or np.random.default_rng(values.shape)
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(256, size=(values.size // count, size)).astype(np.uint8)
    for at, factor in _RANDOM_BLOCKS[kind].items():
        scales = (random.uniform(0.5, 1.5, (len(blocks), 1)) * values.std() * factor).astype("<f2")
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def decode(stored, kind):
    return gguf.dequantize(stored, Type[kind])


def _interleave(array, heads, *, undo=False):
    split = (heads, -1, 2) if undo else (heads, 2, -1)
    return array.reshape(*split, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def write_gguf(path, folder, kind, *, keys=None, tensors=None, split=0):
    """Converts a Llama-family folder, with its matrices as `kind`, which may be a function of the
    tensor's name. `keys` and `tensors` replace the file's own, and None removes one.

    Returns the values that the file holds, as transformers names and orders them.
    """
    config = json.loads(Path(folder, "config.json").read_text())
    family = "qwen2" if config["model_type"] == "qwen2" else "llama"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    turned = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, family, split_max_tensors=split)
    held, tensors = {}, tensors or {}
    for name, values in open_checkpoint(folder).stream(dtype=np.float32):
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        heads = family == "llama" and turned.get(name.split(".")[-2])
        chosen = "F32" if values.ndim == 1 else kind(stored_name) if callable(kind) else kind
        stored = encode(_interleave(values, heads) if heads else values, chosen)
        if stored_name not in tensors:
            writer.add_tensor(stored_name, stored, raw_dtype=Type[chosen])
        values = decode(stored, chosen)
        held[name] = _interleave(values, heads, undo=True) if heads else values
    for name, values in tensors.items():
        if values is not None:
            writer.add_tensor(name, values)
    for name, value in (
        _model_keys(config, family) | _tokenizer_keys(folder) | (keys or {})
    ).items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            value_type = (
                gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(name, value, value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def _model_keys(config, family):
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    keys = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.dimension_count": size,
        "rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
    }
    return {f"{family}.{name}": value for name, value in keys.items()}


def _tokenizer_keys(folder):
    """For byte-level BPE, cut into words as GPT-2 or SmolLM2 does."""
    saved = json.loads(Path(folder, "tokenizer.json").read_text())
    settings = json.loads(Path(folder, "tokenizer_config.json").read_text())
    ids, template = saved["model"]["vocab"], Path(folder, "chat_template.jinja")
    special = {each["id"] for each in saved["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": "smollm" if "Digits" in str(saved["pre_tokenizer"]) else "gpt-2",
        "tokens": sorted(ids, key=ids.get),
        "token_type": [3 if token in special else 1 for token in range(len(ids))],
        "merges": [x if isinstance(x, str) else " ".join(x) for x in saved["model"]["merges"]],
        "bos_token_id": ids[settings["bos_token"]],
        "eos_token_id": ids[settings["eos_token"]],
        "add_bos_token": "TemplateProcessing" in str(saved["post_processor"]),
    }
    chat = template.read_text() if template.exists() else settings["chat_template"]
    named = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    return named | {"tokenizer.chat_template": chat}
