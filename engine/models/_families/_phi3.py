"""Phi-3 and Phi-4: joined projections, longrope, and heads that may be rotated in part."""

from collections.abc import Iterator, Sequence

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Parameters, Tokens
from ._llama import Part, Projection, split
from ._mistral import Mistral
from ._parts._gguf import GGUFConfig
from ._parts._rotary import Rotary, read_rotary, rope_settings


class Phi3(Mistral):
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf_names = {**Mistral.gguf_names, "mlp.gate_up_proj": "ffn_up"}
    gguf_interleaves = False
    rotates_partly = True

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        super().read_gguf(config)
        config.take_rotated_share()

    def _read_rotaries(self, config: Settings) -> Sequence[Rotary]:
        rope = rope_settings(config)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's earlier names
            rope = Settings({**rope.values, "rope_type": "longrope"}, rope.source)
        theta = config.positive("rope_theta", 1e4)
        return [read_rotary(config, rope, self.head_size, theta=theta, may_be_partial=True)]

    def _attention_parts(self, layer: int) -> Iterator[Part]:
        yield Projection("self_attn.qkv_proj", sum(self._widths()), self.width)
        yield Projection("self_attn.o_proj", self.width, self.heads * self.head_size)

    def _feed_forward_parts(self, layer: int) -> Iterator[Part]:
        yield Projection("mlp.gate_up_proj", 2 * self.inner_width, self.width)
        yield Projection("mlp.down_proj", self.width, self.inner_width)

    def _attention(
        self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        joined = parameters.project(self._name(layer, "self_attn.qkv_proj"), x)
        mixed = self._attend(parameters, tokens, layer, split(joined, self._widths()))
        return self._output(parameters, layer, "self_attn.o_proj", mixed, addend)

    def _feed_forward(
        self, parameters: Parameters, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        joined = parameters.project(self._name(layer, "mlp.gate_up_proj"), x)
        inner = _ops.gated(joined, self.activation)
        return self._output(parameters, layer, "mlp.down_proj", inner, addend)

    def _widths(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.key_heads, self.key_heads)]
