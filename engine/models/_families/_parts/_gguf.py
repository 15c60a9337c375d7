"""A GGUF file's keys, as a config.json from transformers would have them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .....tensor_io.checkpoints._loading import Checkpoint
from ..._settings import Settings
from ..._text._end_tokens import end_tokens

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
    "is_causal": "attention.causal",
}
_GENERATION_KEYS = {  # of generation_config.json: of the file
    "repetition_penalty": "general.sampling.penalty_repeat",
    "penalty_last_n": "general.sampling.penalty_last_n",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
_ROPE_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_ROPE_TENSORS = {
    "divisors": "rope_freqs.weight",
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
_MAX_ROPE_PAIRS = 4096
# Converters write these, but they change nothing that these families compute from text.
_IDLE_KEYS = (
    "vocab_size",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.dimension_sections",
)


class _Respelled(Settings):
    """Answers to config.json's names, and complains in the file's own."""

    def __init__(self, source: str) -> None:
        self.values: dict[str, Any] = {}
        self.source, self.spellings = source, dict[str, str]()

    def spelling(self, name: str) -> str:
        return self.spellings.get(name, name)


class GGUFConfig(_Respelled):
    """Has the settings that all families share. Each family then takes the keys that it obeys."""

    def __init__(self, checkpoint: Checkpoint, url: str, architecture: str) -> None:
        super().__init__(url)
        self.checkpoint, self._prefix = checkpoint, f"{architecture}."
        self._keys = Settings(checkpoint.metadata, url)
        self._taken = {self._prefix + key for key in _IDLE_KEYS}
        self.idle_prefixes = tuple(_ROPE_TENSORS.values())  # of tensors that are no weights
        if "token_embd.weight" not in checkpoint:
            raise ValueError(f"{url} has no tensor token_embd.weight; give a whole model's file")
        self.take(_KEYS)
        self.spellings |= _GENERATION_KEYS
        self.values |= {name: self._keys.get(key) for name, key in _GENERATION_KEYS.items()}
        self.values |= {
            "vocab_size": next(iter(checkpoint.specs["token_embd.weight"].shape), 0),
            "tie_word_embeddings": "output.weight" not in checkpoint,
            "attention_bias": "blk.0.attn_output.bias" in checkpoint,
            "mlp_bias": "blk.0.ffn_down.bias" in checkpoint,
            "eos_token_id": end_tokens(self._keys),
        }
        self.rope = self._read_rope()
        self.values["rope_parameters"] = self.rope.values

    def take(self, keys: Mapping[str, str], into: _Respelled | None = None) -> None:
        """Gives each of config.json's names the value of a key, or None if the file lacks it."""
        target = into or self
        for name, key in keys.items():
            target.values[name] = self._keys.get(key := self._prefix + key)
            target.spellings[name] = key
            self._taken.add(key)

    def take_rotated_share(self) -> None:
        """For a family that may rotate only a part of each head."""
        self.take({"rotated": "rope.dimension_count"})
        size = self.count(
            "head_dim", self.count("hidden_size") // self.count("num_attention_heads")
        )
        # The half keeps the share from being rounded down to one feature less.
        share = (self.count("rotated", size, most=size) + 0.5) / size
        self.values["partial_rotary_factor"] = min(share, 1)

    def table(self, name: str) -> Settings:
        return self.rope if name == "rope_parameters" else super().table(name)

    def require(self, key: str, value: object, advice: str) -> None:
        """Refuses the file if it has the key with another value."""
        self._taken.add(key := self._prefix + key)
        if self._keys.get(key, value) != value:
            raise self._keys.unsupported(key, advice)

    def refuse_the_rest(self) -> None:
        """A key that no one has taken may be one that changes the answer."""
        for key in self._keys.values:
            if key.startswith(self._prefix) and key not in self._taken:
                self._keys.refuse(key, "millpond cannot obey it in this architecture")

    def _read_rope(self) -> _Respelled:
        rope = _Respelled(self.source)
        self.take({name: f"rope.scaling.{key}" for name, key in _ROPE_KEYS.items()}, rope)
        if not rope.get("factor"):
            self.take({"factor": "rope.scale_linear"}, rope)
        self._taken.add(f"{self._prefix}rope.scale_linear")
        for name, key in _ROPE_TENSORS.items():
            rope.spellings[name] = key
            if spec := self.checkpoint.specs.get(key):
                is_small = len(spec.shape) == 1 and spec.size <= _MAX_ROPE_PAIRS
                values = self.checkpoint[key].astype(np.float32).tolist() if is_small else []
                rope.values[name] = values
        kind = rope.choice("rope_type", ("none", "linear", "yarn", "longrope"), "linear")
        if kind == "longrope" or rope.values.keys() & {"short_factor", "long_factor"}:
            kind = "longrope"
            self.take({"attention_factor": "rope.scaling.attn_factor"}, rope)
        else:
            self.require("rope.scaling.attn_factor", 1, "only longrope may have one")
            if kind == "none" or not rope.get("factor"):
                kind = "default"
        self.require("rope.scaling.yarn_ext_factor", 1, "YaRN's ramp must apply in full")
        rope.values["rope_type"] = kind
        return rope
