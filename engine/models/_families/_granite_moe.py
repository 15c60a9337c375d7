"""Granite with experts: the embedding, the scores, each layer's part and the logits are scaled."""

from collections.abc import Container, Sequence

from ..._core import Tensor
from ..._ops import fuse
from .._settings import Settings
from ._architecture import Parameters, Tokens
from ._llama import Llama
from ._mixtral import Mixtral, gguf_expert_names
from ._parts._gguf import GGUFConfig


class GraniteMoe(Mixtral):
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1.0}
    router = "router.layer"
    joined_stacks = "input_linear.weight", "output_linear.weight"
    single_matrices = ()
    renamings = {
        ".router.layer.": ".router.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
    }
    gguf_names = {**Llama.gguf_names, **gguf_expert_names(Mixtral.module, router, joined_stacks[1])}

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        self.scale = config.positive("attention_multiplier", self.head_size**-0.5)
        self.embedding_scale = config.positive("embedding_multiplier", 1)
        self.residual_scale = config.positive("residual_multiplier", 1)
        self.logit_divisor = config.positive("logits_scaling", 1)

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        super().read_gguf(config)
        config.take(
            {
                "attention_multiplier": "attention.scale",
                "embedding_multiplier": "embedding_scale",
                "residual_multiplier": "residual_scale",
                "logits_scaling": "logit_scale",
            }
        )
        config.require("rope.scaling.finetuned", True, "Granite without positions does not run")

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        config.refuse("sliding_window", "Granite's layers see every token")
        return [None] * self.layers

    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        return fuse("multiply", super().embed(parameters, tokens), self.embedding_scale)

    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor:
        return fuse("divide", super().final_norm(parameters, x), self.logit_divisor)
