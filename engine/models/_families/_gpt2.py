"""GPT-2."""

from collections.abc import Container, Iterator
from functools import partial

from ..._core import Tensor
from ..._ops import activate, embedding, layer_norm
from .._settings import Settings
from ._architecture import Architecture, NamedShape, Parameters, Tokens, read_activation


class GPT2(Architecture):
    prefix = "transformer."
    embedding_name = "transformer.wte.weight"
    transposed = False

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        self.stored = stored
        config.refuse("add_cross_attention", "only decoders that stand alone can be run")
        self.vocabulary_size = config.count("vocab_size", 50257)
        self.context_length = config.count("n_positions", 1024)
        self.width = config.count("n_embd", 768)
        self.inner_width = config.count("n_inner", 4 * self.width)
        self.layers = config.count("n_layer", 12)
        self.key_heads = config.count("n_head", 12)
        if self.width % self.key_heads:
            raise config.invalid("n_head", f"a divisor of n_embd, which is {self.width}")
        self.head_size = self.width // self.key_heads
        self.is_tied = config.switch("tie_word_embeddings", True)
        self.epsilon = config.positive("layer_norm_epsilon", 1e-5)
        self.activation = read_activation(config, "activation_function", "gelu_new")
        self.scale = self.head_size**-0.5 if config.switch("scale_attn_weights", True) else 1.0
        self.scales_by_layer = config.switch("scale_attn_by_inverse_layer_idx")

    def _decoder_shapes(self) -> Iterator[NamedShape]:
        parts = {
            "ln_1": (self.width,),
            "attn.c_attn": (self.width, 3 * self.width),
            "attn.c_proj": (self.width, self.width),
            "ln_2": (self.width,),
            "mlp.c_fc": (self.width, self.inner_width),
            "mlp.c_proj": (self.inner_width, self.width),
        }
        yield "transformer.wpe.weight", (self.context_length, self.width)
        for layer in range(self.layers):
            for part, shape in parts.items():
                yield f"transformer.h.{layer}.{part}.weight", shape
                yield f"transformer.h.{layer}.{part}.bias", shape[-1:]
        yield "transformer.ln_f.weight", (self.width,)
        yield "transformer.ln_f.bias", (self.width,)

    def is_idle(self, key: str) -> bool:
        return key.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask

    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        words = parameters.look_up(self.embedding_name, tokens.ids)
        places = parameters.tensors["transformer.wpe.weight"]
        return embedding(places, tokens.positions, addend=words)

    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        name, project = f"transformer.h.{layer}", partial(parameters.project, transposed=False)
        joined = project(f"{name}.attn.c_attn", self._norm(parameters, f"{name}.ln_1", x))
        mixed = tokens.attend(
            layer,
            [joined[..., part * self.width : (part + 1) * self.width] for part in range(3)],
            heads=self.key_heads,
            scale=self.scale / (layer + 1) if self.scales_by_layer else self.scale,
        )
        x = project(f"{name}.attn.c_proj", mixed, addend=x)
        inner = project(f"{name}.mlp.c_fc", self._norm(parameters, f"{name}.ln_2", x))
        return project(f"{name}.mlp.c_proj", activate(inner, self.activation), addend=x)

    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor:
        return self._norm(parameters, "transformer.ln_f", x)

    def _norm(self, parameters: Parameters, name: str, x: Tensor) -> Tensor:
        weight, bias = (parameters.tensors[f"{name}.{part}"] for part in ("weight", "bias"))
        return layer_norm(x, weight, bias, epsilon=self.epsilon)
