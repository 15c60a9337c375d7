"""Qwen3.5: most layers have linear attention by the gated delta rule, and the rest gate theirs."""

from collections.abc import Container, Iterator

import numpy as np

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Parameters, Tokens
from ._llama import MAX_HEAD_SIZE, MAX_LAYERS, QKV, Llama, Part, Projection, split
from ._parts._gguf import GGUFConfig
from ._parts._layer_kinds import layers_of_kind, read_flags
from ._parts._parameters import SAME_ORDER, Order
from ._parts._tokens import KeysAndValues, States

_QKV_AND_GATE = "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"
_STRENGTH_AND_DECAY = "linear_attn.in_proj_b", "linear_attn.in_proj_a"
_MAX_KERNEL = 64


class Qwen35(Llama):
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    gguf_names = {
        **Llama.gguf_names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_qkvz": "attn_qkv_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_ba": "ssm_beta_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",  # which holds -exp of it
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    gguf_joins = {
        **Llama.gguf_joins,
        _QKV_AND_GATE: "linear_attn.in_proj_qkvz",
        _STRENGTH_AND_DECAY: "linear_attn.in_proj_ba",
    }
    gguf_interleaves = False
    rotates_partly = True
    norms_heads = True
    norm_offset = 1.0

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        super().__init__(config, stored)
        if self.activation != "silu":
            raise config.unsupported("hidden_act", "linear attention runs with silu")
        self.kernel = config.count("linear_conv_kernel_dim", 4, least=2, most=_MAX_KERNEL)
        self.key_size = config.count("linear_key_head_dim", 128, most=MAX_HEAD_SIZE)
        self.value_size = config.count("linear_value_head_dim", 128, most=MAX_HEAD_SIZE)
        self.linear_key_heads = config.count("linear_num_key_heads", 16)
        self.value_heads = config.count("linear_num_value_heads", 32)
        if self.value_heads % self.linear_key_heads:
            raise config.invalid("linear_num_key_heads", "a divisor of the value heads")
        keys = self.linear_key_heads * self.key_size
        self.widths = keys, keys, self.value_heads * self.value_size
        if config.get("recurrent_layers") is not None:
            self.is_linear = read_flags(config, "recurrent_layers", self.layers)
        else:
            period = config.count("full_attention_interval", 4)
            self.is_linear = layers_of_kind(
                config, "linear_attention", self.layers, lambda layer: (layer + 1) % period != 0
            )

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        config.take_rotated_share()
        config.take(
            {
                "linear_conv_kernel_dim": "ssm.conv_kernel",
                "linear_key_head_dim": "ssm.state_size",
                "linear_num_key_heads": "ssm.group_count",
                "linear_num_value_heads": "ssm.time_step_rank",
                "values": "ssm.inner_size",
                "recurrent_layers": "attention.recurrent_layers",
                "full_attention_interval": "full_attention_interval",
                "draft_layers": "nextn_predict_layers",
            }
        )
        heads, blocks = config.count("linear_num_value_heads"), config.count("num_hidden_layers")
        config.values["linear_value_head_dim"] = config.count("values") // heads
        drafts = config.count("draft_layers", 0, least=0, most=min(blocks - 1, MAX_LAYERS))
        config.values["num_hidden_layers"] = blocks - drafts
        config.idle_prefixes += tuple(f"blk.{layer}." for layer in range(blocks - drafts, blocks))

    def cache(self, layer: int) -> KeysAndValues | States:
        if not self.is_linear[layer]:
            return super().cache(layer)
        recent = self.kernel - 1, sum(self.widths)
        return States((recent, (self.value_heads, self.key_size, self.value_size)))

    @property
    def token_values(self) -> int:
        return super().token_values + 3 * sum(self.widths)

    @property
    def gradient_values(self) -> int:
        """The delta rule's gradient goes by chunks of 64 tokens, and keeps a state for each."""
        sizes = self.key_size + self.value_size
        return self.value_heads * (12 * sizes + 16 * 64 + self.key_size * self.value_size // 24)

    def _attention_parts(self, layer: int) -> Iterator[Part]:
        if not self.is_linear[layer]:
            query, *others = super()._attention_parts(layer)
            assert isinstance(query, Projection)
            yield from (query._replace(outputs=2 * query.outputs), *others)  # with its gate
            return
        channels, values = sum(self.widths), self.widths[-1]
        outputs = channels, values, self.value_heads, self.value_heads
        for part, size in zip((*_QKV_AND_GATE, *_STRENGTH_AND_DECAY), outputs, strict=True):
            yield Projection(part, size, self.width)
        kernel = (self.kernel,) if self.is_gguf else (1, self.kernel)
        yield "linear_attn.conv1d.weight", (channels, *kernel)
        yield "linear_attn.A_log", (self.value_heads,)
        yield "linear_attn.dt_bias", (self.value_heads,)
        yield "linear_attn.norm.weight", (self.value_size,)
        yield Projection("linear_attn.out_proj", self.width, values)

    def _order(self, part: str) -> Order:
        """The converter lists the first value head of every key head, then each one's second."""
        if not self.is_gguf or not part.startswith("linear_attn."):
            return SAME_ORDER
        size = 1 if part in _STRENGTH_AND_DECAY else self.value_size
        grouped = np.arange(self.value_heads * size).reshape(self.linear_key_heads, -1, size)
        tiled, start = grouped.swapaxes(0, 1).ravel(), sum(self.widths[:2])
        if part == _QKV_AND_GATE[0]:
            return Order(np.concatenate([np.arange(start), start + tiled]))
        return Order(inputs=tiled) if part.endswith("out_proj") else Order(tiled)

    def _attention(
        self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        if self.is_linear[layer]:
            mixed = self._linear_attention(parameters, tokens, layer, x)
            return self._output(parameters, layer, "linear_attn.out_proj", mixed, addend)
        joined, key, value = self._project(parameters, layer, QKV, x)
        heads = joined.reshape(*x.shape[:-1], self.heads, 2 * self.head_size)
        query, gate = split(heads, [self.head_size] * 2)
        mixed = self._attend(parameters, tokens, layer, (query, key, value))
        gated = _ops.fuse("multiply", ("sigmoid", gate), mixed.reshape(gate.shape)).reshape(
            mixed.shape
        )
        return self._output(parameters, layer, "self_attn.o_proj", gated, addend)

    def _linear_attention(
        self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor
    ) -> Tensor:
        def tensor(part: str) -> Tensor:
            return parameters.tensors[self._name(layer, f"linear_attn.{part}")]

        joined, gate = self._project(parameters, layer, _QKV_AND_GATE, x)
        strength, decay = self._project(parameters, layer, _STRENGTH_AND_DECAY, x)
        joined = tokens.convolve(layer, joined, tensor("conv1d.weight").reshape(-1, self.kernel))
        rate = tensor("A_log") if self.is_gguf else _ops.fuse("negative", ("exp", tensor("A_log")))
        mixed = tokens.recur(
            layer,
            (*split(joined, self.widths), decay, strength),
            (rate, tensor("dt_bias")),
            key_heads=self.linear_key_heads,
            tiled=self.is_gguf,
        )
        heads = mixed.reshape(*x.shape[:-1], self.value_heads, self.value_size)
        normed = _ops.rms_norm(heads, tensor("norm.weight"), epsilon=self.epsilon)
        return _ops.activate(gate, "silu", times=normed.reshape(gate.shape))
