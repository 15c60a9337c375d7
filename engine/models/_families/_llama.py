"""The Llama family: Llama 2 and 3, SmolLM2, Mistral and Qwen2."""

from collections.abc import Iterator

import numpy as np

from ..._core import Tensor
from ..._ops import activate, rms_norm, rope
from .._settings import Settings
from ._architecture import Architecture, NamedShape, Parameters, Tokens, read_activation
from ._gguf import GGUFConfig
from ._rotary import interleaved_rows, read_frequencies, rotation_at

_DEFAULT_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768}
_MAX_HEAD_SIZE = 4096


class Llama(Architecture):
    prefix = "model."
    embedding_name = "model.embed_tokens.weight"
    transposed = True

    def __init__(self, config: Settings) -> None:
        family = config.get("model_type")
        self.vocabulary_size = config.count("vocab_size")
        self.context_length = config.count("max_position_embeddings", _DEFAULT_CONTEXTS[family])
        self.width = config.count("hidden_size")
        self.inner_width = config.count("intermediate_size")
        self.layers = config.count("num_hidden_layers")
        self.heads = config.count("num_attention_heads")
        self.key_heads = config.count("num_key_value_heads", self.heads)
        if self.heads % self.key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {self.heads} heads")
        self.head_size = config.count("head_dim", self.width // self.heads)
        if self.head_size > _MAX_HEAD_SIZE:
            raise config.unsupported("head_dim", f"heads may have {_MAX_HEAD_SIZE} features")
        self.is_tied = config.switch("tie_word_embeddings")
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.frequencies = read_frequencies(config, self.head_size)
        self.is_interleaved = False
        if isinstance(config, GGUFConfig):
            self.frequencies /= config.rope_divisors(self.head_size)
            self.is_interleaved = config.is_interleaved
        self.output_bias = family == "llama" and config.switch("attention_bias")
        self.qkv_bias = self.output_bias or family == "qwen2"
        self.mlp_bias = family == "llama" and config.switch("mlp_bias")
        self.window, self.windowed_layers = _read_window(config, self.layers)

    def _decoder_shapes(self) -> Iterator[NamedShape]:
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        parts = {
            "input_layernorm": ((self.width,), False),
            "self_attn.q_proj": ((queries, self.width), self.qkv_bias),
            "self_attn.k_proj": ((keys, self.width), self.qkv_bias),
            "self_attn.v_proj": ((keys, self.width), self.qkv_bias),
            "self_attn.o_proj": ((self.width, queries), self.output_bias),
            "post_attention_layernorm": ((self.width,), False),
            "mlp.gate_proj": ((self.inner_width, self.width), self.mlp_bias),
            "mlp.up_proj": ((self.inner_width, self.width), self.mlp_bias),
            "mlp.down_proj": ((self.width, self.inner_width), self.mlp_bias),
        }
        for layer in range(self.layers):
            for part, (shape, has_bias) in parts.items():
                yield f"model.layers.{layer}.{part}.weight", shape
                if has_bias:
                    yield f"model.layers.{layer}.{part}.bias", shape[:1]
        yield "model.norm.weight", (self.width,)

    def encode_positions(self, positions: np.ndarray) -> np.ndarray:
        return rotation_at(positions, self.frequencies)

    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        return parameters.look_up(self.embedding_name, tokens.ids)

    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        name, project = f"model.layers.{layer}", parameters.project
        normed = self._norm(parameters, f"{name}.input_layernorm", x)
        query, key = (
            project(f"{name}.self_attn.{part}_proj", normed, rows=self._rows(parameters, heads))
            for part, heads in (("q", self.heads), ("k", self.key_heads))
        )
        value = project(f"{name}.self_attn.v_proj", normed)
        query, key = (
            rope(each, tokens.positions, interleaved=self.is_interleaved) for each in (query, key)
        )
        mixed = tokens.attend(
            layer,
            (query, key, value),
            heads=self.heads,
            window=self.window if layer in self.windowed_layers else None,
        )
        x = project(f"{name}.self_attn.o_proj", mixed, addend=x)
        normed = self._norm(parameters, f"{name}.post_attention_layernorm", x)
        gate, up = (project(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
        return project(f"{name}.mlp.down_proj", activate(gate, self.activation, times=up), addend=x)

    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor:
        return self._norm(parameters, "model.norm", x)

    def _rows(self, parameters: Parameters, heads: int) -> np.ndarray | None:
        is_needed = self.is_interleaved and parameters.adapters
        return interleaved_rows(heads, self.head_size) if is_needed else None

    def _norm(self, parameters: Parameters, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, parameters.tensors[f"{name}.weight"], epsilon=self.epsilon)


def _read_window(config: Settings, layers: int) -> tuple[int | None, range | set[int]]:
    """How many tokens sliding attention sees, and the layers that use it."""
    family = config.get("model_type")
    slides = family == "mistral" or (family == "qwen2" and config.switch("use_sliding_window"))
    if not slides or config.values.get("sliding_window", 4096) is None:  # null turns it off
        return None, range(0)
    window = config.count("sliding_window", 4096)
    if (kinds := config.get("layer_types")) is None:
        first = config.count("max_window_layers", 28, least=0) if family == "qwen2" else 0
        return window, range(first, layers)
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise config.invalid("layer_types", f"{' or '.join(known)} for each of {layers} layers")
    return window, {layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"}
