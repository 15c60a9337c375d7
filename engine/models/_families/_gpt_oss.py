"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in even layers."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Parameters, Tokens
from ._llama import Llama, Part
from ._mixtral import Mixtral, gguf_expert_names
from ._parts._experts import Stack
from ._parts._gguf import GGUFConfig
from ._parts._layer_kinds import read_window_pattern

_SHARPNESS = 1.702  # of the gate's sigmoid


class GptOss(Mixtral):
    defaults = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    module = "mlp"
    router = "router"
    router_has_bias = True
    single_matrices = ()
    gguf_names = {
        **Llama.gguf_names,
        **gguf_expert_names(module, router, "experts.down_proj"),
        **{
            f"mlp.experts.{part}_proj_bias": f"ffn_{part}_exps.bias"
            for part in ("gate", "up", "down")
        },
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
    }
    gguf_interleaves = False

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        if not config.get("rope_scaling") and config.get("rope_parameters") is None:
            yarn = {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
            rope = {"rope_parameters": {"rope_type": "yarn", **yarn}}
            config = Settings({**config.values, **rope}, config.source)
        super().__init__(config, stored)
        self.expert_width = config.count("expert_width", self.inner_width)
        self.limit = config.positive("swiglu_limit", 7.0)
        if config.get("swiglu_alpha", _SHARPNESS) != _SHARPNESS:
            raise config.unsupported("swiglu_alpha", f"it must be {_SHARPNESS}")

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        super().read_gguf(config)
        config.take(
            {
                "expert_width": "expert_feed_forward_length",
                "sliding_window_pattern": "attention.sliding_window_pattern",
            }
        )
        # Files from before this key existed were made from models that have it off.
        config.rope.values["truncate"] = config.rope.get("truncate", False)

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        return read_window_pattern(config, self.layers, 2)

    def spellings(self, name: str) -> list[str]:
        is_stack = not self.is_gguf and name.endswith(self.joined_stacks)
        return [*super().spellings(name), *(self._packed_spellings(name) if is_stack else ())]

    def _packed_spellings(self, name: str) -> list[str]:
        return super().spellings(f"{name}_blocks")

    def _stacks(self, module: str) -> tuple[Stack, ...]:
        def completed(stack: Stack) -> Stack:
            (name,) = stack.names
            is_packed = any(each in self.stored for each in self._packed_spellings(name))
            return stack._replace(bias=f"{name}_bias", transposed=self.is_gguf or is_packed)

        return tuple(map(completed, super()._stacks(module)))

    def _gate(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return _ops.gated(gate, "gelu_sigmoid", up=up, interleaved=up is None, limit=self.limit)

    def _attention_parts(self, layer: int) -> Iterator[Part]:
        *inputs, output = super()._attention_parts(layer)
        yield from (*inputs, ("self_attn.sinks", (self.heads,)), output)

    def _attend(
        self,
        parameters: Parameters,
        tokens: Tokens,
        layer: int,
        qkv: Sequence[Tensor],
        **options: Any,
    ) -> Tensor:
        sinks = parameters.tensors[self._name(layer, "self_attn.sinks")]
        return super()._attend(parameters, tokens, layer, qkv, sinks=sinks, **options)
