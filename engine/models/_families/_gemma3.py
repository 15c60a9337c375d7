"""Gemma 3: most layers slide and have a rope of their own, and each result is normalized too."""

from collections.abc import Container, Iterator, Sequence

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Parameters, Tokens, read_activation
from ._llama import Llama, Part
from ._parts._gguf import GGUFConfig
from ._parts._layer_kinds import read_window_pattern
from ._parts._rotary import Rotary, read_rotary

_LAYERS_OF_27B = 62


class Gemma3(Llama):
    defaults = {  # the multimodal checkpoints leave out whatever has these values
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    gguf_names = {
        **Llama.gguf_names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    gguf_interleaves = False
    norms_heads = True
    norm_offset = 1.0

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        self.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
        # GGUF has no key for this, and llama.cpp too knows the one exception by its size.
        is_27b = self.is_gguf and self.layers == _LAYERS_OF_27B
        usual = self.width // self.heads if is_27b else self.head_size
        self.scale = config.positive("query_pre_attn_scalar", usual) ** -0.5
        name = "final_logit_softcapping"
        self.cap = config.positive(name) if config.get(name) else None

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        config.take(
            {
                "sliding_window": "attention.sliding_window",
                "sliding_window_pattern": "attention.sliding_window_pattern",
                "rope_local_base_freq": "rope.freq_base_swa",
                "final_logit_softcapping": "final_logit_softcapping",
            }
        )

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        return read_window_pattern(config, self.layers, 6)

    def _read_rotaries(self, config: Settings) -> Sequence[Rotary]:
        tables = config.table("rope_parameters")
        full = tables if self.is_gguf else tables.table("full_attention")
        if scaling := config.table("rope_scaling").values:
            full = Settings({**full.values, **scaling}, f"rope_scaling of {config.source}")
        if not self.is_gguf and tables.values.keys() - {"full_attention", "sliding_attention"}:
            raise config.invalid("rope_parameters", "a table for each kind of layer")
        thetas = config.positive("rope_theta", 1e6), config.positive("rope_local_base_freq", 1e4)
        rotaries = [
            read_rotary(config, rope, self.head_size, theta=theta)
            for rope, theta in zip((full, tables.table("sliding_attention")), thetas, strict=True)
        ]
        if rotaries[1].short_context:
            raise config.unsupported("rope_parameters", "sliding layers cannot have longrope")
        return rotaries

    def _parts(self, layer: int) -> Iterator[Part]:
        yield "input_layernorm.weight", (self.width,)
        yield from self._attention_parts(layer)
        yield "post_attention_layernorm.weight", (self.width,)
        yield "pre_feedforward_layernorm.weight", (self.width,)
        yield from self._feed_forward_parts(layer)
        yield "post_feedforward_layernorm.weight", (self.width,)

    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        return _ops.fuse("multiply", super().embed(parameters, tokens), self.width**0.5)

    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        def norm(part: str, x: Tensor) -> Tensor:
            return self._norm(parameters, self._name(layer, f"{part}_layernorm"), x)

        mixed = self._attention(parameters, tokens, layer, norm("input", x), None)
        x = _ops.fuse("add", x, norm("post_attention", mixed))
        fed = self._feed_forward(parameters, layer, norm("pre_feedforward", x), None)
        return _ops.fuse("add", x, norm("post_feedforward", fed))

    def logits(self, parameters: Parameters, hidden: Tensor) -> Tensor:
        logits = super().logits(parameters, hidden)
        if not self.cap:
            return logits
        return _ops.fuse("multiply", ("tanh", ("divide", logits, self.cap)), self.cap)

    def _rotate(self, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        return _ops.rope(x, tokens.positions[1 if self.windows[layer] else 0])


class MultimodalGemma3(Gemma3):
    """The names that PEFT gives its adapters differ, so ours do too."""

    prefix = "model.language_model."
