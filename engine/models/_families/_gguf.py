"""A GGUF file's keys and tensor names, as a folder from transformers would have them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....tensor_io.checkpoints._loading import Checkpoint
from .._settings import Settings
from .._text._end_tokens import end_tokens

_KEYS = {  # of config.json: of the file, after the architecture's name
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
}
_PARTS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)")
ROPE_DIVISORS = "rope_freqs.weight"


def gguf_name(name: str) -> str:
    """The file's name for the tensor that transformers calls `name`."""
    match = _NAME.fullmatch(name)
    assert match
    layer, part, kind = match.groups()
    return f"{f'blk.{layer}.' if layer else ''}{_PARTS[part]}.{kind}"


class GGUFConfig(Settings):
    """Answers to config.json's names, and complains in the file's own."""

    def __init__(self, checkpoint: Checkpoint, url: str) -> None:
        keys = Settings(checkpoint.metadata, url)
        family = keys.choice("general.architecture", ("llama", "qwen2"))
        keys.refuse(f"{family}.expert_count", "only dense models run")
        self._names = {name: f"{family}.{key}" for name, key in _KEYS.items()}
        if "token_embd.weight" not in checkpoint:
            raise ValueError(f"{url} has no tensor token_embd.weight; give a whole model's file")
        values = {name: keys.get(key) for name, key in self._names.items()}
        values |= {
            "model_type": "mistral" if family == "llama" and values["sliding_window"] else family,
            "vocab_size": next(iter(checkpoint.specs["token_embd.weight"].shape), 0),
            "tie_word_embeddings": "output.weight" not in checkpoint,
            "attention_bias": "blk.0.attn_output.bias" in checkpoint,
            "mlp_bias": "blk.0.ffn_down.bias" in checkpoint,
            "rope_scaling": _rope_scaling(keys, family),
            "eos_token_id": end_tokens(keys),
        }
        super().__init__(values, url)
        self._checkpoint, self._keys, self._family = checkpoint, keys, family
        # The converter reorders Llama's query and key rows, so that rope's pairs are neighbours.
        self.is_interleaved = family == "llama"

    def spelling(self, name: str) -> str:
        return self._names.get(name, name)

    def rope_divisors(self, head_size: int) -> np.ndarray | float:
        """What slows each pair's rotation. Llama 3's scaling is stored so, and not as settings."""
        for key in ("rope.dimension_count", "attention.value_length"):
            if self._keys.get(name := f"{self._family}.{key}", head_size) != head_size:
                raise self._keys.unsupported(name, f"it must be the heads' size, {head_size}")
        if ROPE_DIVISORS not in self._checkpoint:
            return 1.0
        if self._checkpoint.specs[ROPE_DIVISORS].shape == (head_size // 2,):
            divisors = self._checkpoint[ROPE_DIVISORS].astype(np.float32)
            if (divisors > 0).all():
                return divisors
        raise ValueError(
            f"{ROPE_DIVISORS} in {self.source} is not {head_size // 2} positive numbers; "
            "download or convert the model again"
        )


def _rope_scaling(keys: Settings, family: str) -> Mapping[str, Any] | None:
    kind = keys.choice(f"{family}.rope.scaling.type", ("none", "linear"), "linear")
    if keys.get(name := f"{family}.rope.scaling.attn_factor", 1) != 1:
        raise keys.unsupported(name, "rotations must keep their length")
    names = (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear")
    if kind == "none" or not (name := next(filter(keys.get, names), None)):
        return None
    return {"rope_type": "linear", "factor": keys.positive(name)}
