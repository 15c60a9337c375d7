"""Qwen3 with experts, in all layers or in some."""

from collections.abc import Container, Sequence

from .._settings import Settings
from ._llama import Llama
from ._mixtral import Mixtral, gguf_expert_names
from ._parts._experts import Mixture
from ._parts._gguf import GGUFConfig


class Qwen3Moe(Mixtral):
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    module = "mlp"
    single_matrices = "gate_proj", "up_proj", "down_proj"
    gguf_names = {**Llama.gguf_names, **gguf_expert_names(module, "gate", "experts.down_proj")}
    gguf_interleaves = False
    norms_heads = True

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        self.expert_width = config.count("moe_intermediate_size", self.inner_width // self.chosen)
        self.normalizes_shares = config.switch("norm_topk_prob")
        self.period = config.count("decoder_sparse_step", 1)
        self.dense_layers = frozenset(config.sequence("mlp_only_layers", int, []))

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        super().read_gguf(config)
        config.take(
            {
                "moe_intermediate_size": "expert_feed_forward_length",
                "norm_topk_prob": "expert_weights_norm",
            }
        )
        config.values["norm_topk_prob"] = config.get("norm_topk_prob", True)
        config.values["use_sliding_window"] = True

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        slides = config.switch("use_sliding_window")
        return super()._read_windows(config) if slides else [None] * self.layers

    def mixture(self, layer: int) -> Mixture | None:
        is_dense = layer in self.dense_layers or (layer + 1) % self.period
        if self.is_gguf:  # which has no key for it
            is_dense = self.holds(self._name(layer, "mlp.down_proj.weight"))
        return None if is_dense else super().mixture(layer)
