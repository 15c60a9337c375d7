"""Llama 2 and 3, and SmolLM2. Every later family is written as its differences from this one."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ... import _ops
from ..._core import Tensor
from .._settings import Settings
from ._architecture import Architecture, NamedShape, Parameters, Tokens, read_activation
from ._parts._gguf import GGUFConfig
from ._parts._parameters import SAME_ORDER, Order
from ._parts._rotary import Rotary, interleaved_rows, read_rotary, rope_settings
from ._parts._tokens import KeysAndValues, States

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 4096
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


class Projection(NamedTuple):
    part: str  # its name within a layer
    outputs: int
    inputs: int
    has_bias: bool = False


Part = Projection | NamedShape


class Llama(Architecture):
    prefix = "model."
    transposed = True
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}  # of config.json
    gguf_names: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.qkv_proj": "attn_qkv",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    # Projections of one input that a GGUF file may hold as one, with the name of the whole.
    gguf_joins: ClassVar[Mapping[tuple[str, ...], str]] = {QKV: "self_attn.qkv_proj"}
    gguf_interleaves = True  # the converter reorders queries and keys so that pairs are neighbours
    rotates_partly = False
    norms_heads = False  # whether each head of the queries and keys is normalized
    norm_offset = 0.0  # added to a folder's norm weights; the converter has done so for GGUF
    scale: float | None = None  # of attention's scores
    residual_scale = 1.0

    def __init__(self, config: Settings, stored: Container[str] = ()) -> None:
        self.stored, self.is_gguf = stored, isinstance(config, GGUFConfig)
        self.embedding_name = f"{self.prefix}embed_tokens.weight"
        self.vocabulary_size = config.count("vocab_size")
        self.context_length = config.count("max_position_embeddings", 2048)
        self.width = config.count("hidden_size")
        self.inner_width = config.count("intermediate_size")
        self.layers = config.count("num_hidden_layers", most=MAX_LAYERS)
        self.heads = config.count("num_attention_heads")
        self.key_heads = config.count("num_key_value_heads", self.heads)
        if self.heads % self.key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {self.heads} heads")
        self.head_size = config.count("head_dim", self.width // self.heads, most=MAX_HEAD_SIZE)
        self.is_tied = config.switch("tie_word_embeddings")
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.qkv_bias = self.output_bias = config.switch("attention_bias")
        self.mlp_bias = config.switch("mlp_bias")
        self.is_interleaved = self.is_gguf and self.gguf_interleaves
        self.windows = self._read_windows(config)
        self.rotaries = self._read_rotaries(config)
        self.short_context = self.rotaries[0].short_context
        self._idle_prefixes = config.idle_prefixes if isinstance(config, GGUFConfig) else ()
        if isinstance(config, GGUFConfig):
            self.norm_offset, rotated = 0.0, 2 * len(self.rotaries[0].frequencies)
            sizes = {"rope.dimension_count": rotated, "attention.value_length": self.head_size}
            for key, size in sizes.items():
                config.require(key, size, f"it must be the heads' size, {size}")

    @classmethod
    def read_gguf(cls, config: GGUFConfig) -> None:
        """Takes the file's keys that only this family has."""

    def _read_windows(self, config: Settings) -> Sequence[int | None]:
        """For each layer, how many tokens its attention sees, or None for all."""
        return [None] * self.layers

    def _read_rotaries(self, config: Settings) -> Sequence[Rotary]:
        options = {
            "theta": config.positive("rope_theta", 1e4),
            "may_be_partial": self.rotates_partly,
        }
        return [read_rotary(config, rope_settings(config), self.head_size, **options)]

    # The tensors

    def spellings(self, name: str) -> Sequence[str]:
        inner = name.removeprefix(self.prefix)
        if not self.is_gguf:  # the others are a multimodal checkpoint's, today's and earlier
            within = "model." if inner != name else ""
            nested = f"model.language_model.{inner}", f"language_model.{within}{inner}"
            return [name, inner, *nested]
        block = ""
        if inner.startswith("layers."):
            _, layer, inner = inner.split(".", 2)
            block = f"blk.{layer}."
        part, _, kind = inner.rpartition(".")
        if inner in self.gguf_names:
            return [block + self.gguf_names[inner]]
        return [f"{block}{self.gguf_names.get(part, part)}.{kind}"]

    def is_idle(self, key: str) -> bool:
        return key.endswith("rotary_emb.inv_freq") or key.startswith(self._idle_prefixes)

    def projections(self) -> dict[str, tuple[int, int]]:
        return {
            self._name(layer, each.part): (each.inputs, each.outputs)
            for layer in range(self.layers)
            for each in self._parts(layer)
            if isinstance(each, Projection)
        }

    def _decoder_shapes(self) -> Iterator[NamedShape]:
        for layer in range(self.layers):
            for each in self._stored_parts(layer):
                if isinstance(each, Projection):
                    yield self._name(layer, f"{each.part}.weight"), (each.outputs, each.inputs)
                    if each.has_bias:
                        yield self._name(layer, f"{each.part}.bias"), (each.outputs,)
                else:
                    yield self._name(layer, each[0]), each[1]
        yield f"{self.prefix}norm.weight", (self.width,)

    def _parts(self, layer: int) -> Iterator[Part]:
        yield "input_layernorm.weight", (self.width,)
        yield from self._attention_parts(layer)
        yield "post_attention_layernorm.weight", (self.width,)
        yield from self._feed_forward_parts(layer)

    def _attention_parts(self, layer: int) -> Iterator[Part]:
        for part, heads in zip(QKV, (self.heads, self.key_heads, self.key_heads), strict=True):
            yield Projection(part, heads * self.head_size, self.width, self.qkv_bias)
        for part in "qk" if self.norms_heads else "":
            yield f"self_attn.{part}_norm.weight", (self.head_size,)
        inputs = self.heads * self.head_size
        yield Projection("self_attn.o_proj", self.width, inputs, self.output_bias)

    def _feed_forward_parts(self, layer: int) -> Iterator[Part]:
        yield Projection("mlp.gate_proj", self.inner_width, self.width, self.mlp_bias)
        yield Projection("mlp.up_proj", self.inner_width, self.width, self.mlp_bias)
        yield Projection("mlp.down_proj", self.width, self.inner_width, self.mlp_bias)

    def _stored_parts(self, layer: int) -> list[Part]:
        parts = {each[0]: each for each in self._parts(layer)}
        for members in self.gguf_joins:
            if members[0] in parts and (whole := self._joined(layer, members)):
                first, outputs = parts[members[0]], self._outputs(layer, members)
                assert isinstance(first, Projection)
                parts[members[0]] = first._replace(part=whole, outputs=sum(outputs))
                for member in members[1:]:
                    del parts[member]
        return list(parts.values())

    def _joined(self, layer: int, members: tuple[str, ...]) -> str | None:
        whole = self.is_gguf and self.gguf_joins.get(members)
        return whole if whole and self.holds(self._name(layer, f"{whole}.weight")) else None

    def _outputs(self, layer: int, members: Sequence[str]) -> list[int]:
        parts = {it.part: it.outputs for it in self._parts(layer) if isinstance(it, Projection)}
        return [parts[member] for member in members]

    def _order(self, part: str) -> Order:
        if not self.is_interleaved or part not in QKV[:2]:
            return SAME_ORDER
        heads = self.heads if part == QKV[0] else self.key_heads
        return Order(interleaved_rows(heads, self.head_size))

    def _name(self, layer: int, part: str) -> str:
        return f"{self.prefix}layers.{layer}.{part}"

    # The computation

    def cache(self, layer: int) -> KeysAndValues | States:
        return KeysAndValues(self.key_heads, self.head_size, self.windows[layer])

    def encode_positions(
        self, positions: np.ndarray, lengths: np.ndarray | None = None
    ) -> np.ndarray:
        totals = positions.max(-1) + 1 if lengths is None else lengths
        turns = [rotary.at(positions, np.asarray(totals)) for rotary in self.rotaries]
        return turns[0] if len(turns) == 1 else np.stack(turns)

    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        return parameters.look_up(self.embedding_name, tokens.ids)

    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        normed = self._norm(parameters, self._name(layer, "input_layernorm"), x)
        x = self._attention(parameters, tokens, layer, normed, x)
        normed = self._norm(parameters, self._name(layer, "post_attention_layernorm"), x)
        return self._feed_forward(parameters, layer, normed, x)

    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor:
        return self._norm(parameters, f"{self.prefix}norm", x)

    def _attention(
        self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        mixed = self._attend(parameters, tokens, layer, self._project(parameters, layer, QKV, x))
        return self._output(parameters, layer, "self_attn.o_proj", mixed, addend)

    def _attend(
        self,
        parameters: Parameters,
        tokens: Tokens,
        layer: int,
        qkv: Sequence[Tensor],
        **options: Any,
    ) -> Tensor:
        def prepare(x: Tensor, part: str) -> Tensor:
            if self.norms_heads:
                name = self._name(layer, f"self_attn.{part}_norm")
                heads = x.reshape(*x.shape[:2], -1, self.head_size)
                x = self._norm(parameters, name, heads).reshape(*x.shape[:2], -1)
            return self._rotate(tokens, layer, x)

        qkv = prepare(qkv[0], "q"), prepare(qkv[1], "k"), qkv[2]
        options |= {"heads": self.heads, "scale": self.scale, "window": self.windows[layer]}
        return tokens.attend(layer, qkv, **options)

    def _rotate(self, tokens: Tokens, layer: int, x: Tensor) -> Tensor:
        size = self.head_size if self.rotates_partly else None
        return _ops.rope(x, tokens.positions, interleaved=self.is_interleaved, head_size=size)

    def _feed_forward(
        self, parameters: Parameters, layer: int, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        gate, up = self._project(parameters, layer, ("mlp.gate_proj", "mlp.up_proj"), x)
        inner = _ops.activate(gate, self.activation, times=up)
        return self._output(parameters, layer, "mlp.down_proj", inner, addend)

    def _project(
        self, parameters: Parameters, layer: int, parts: tuple[str, ...], x: Tensor
    ) -> list[Tensor]:
        """Several projections of one input."""
        orders = [self._order(part) if parameters.adapters else SAME_ORDER for part in parts]
        named = list(zip((self._name(layer, part) for part in parts), orders, strict=True))
        if not (whole := self._joined(layer, parts)):
            return [parameters.project(name, x, order=order) for name, order in named]
        pieces = split(parameters.project(self._name(layer, whole), x), self._outputs(layer, parts))
        return [
            parameters.adapt(name, x, piece, order=order)
            for (name, order), piece in zip(named, pieces, strict=True)
        ]

    def _output(
        self, parameters: Parameters, layer: int, part: str, x: Tensor, addend: Tensor | None
    ) -> Tensor:
        """The projection that ends one half of a layer."""
        order = self._order(part) if parameters.adapters else SAME_ORDER
        name, scale = self._name(layer, part), self.residual_scale
        return parameters.project(name, x, addend=addend, scale=scale, order=order)

    def _norm(self, parameters: Parameters, name: str, x: Tensor) -> Tensor:
        weight = parameters.tensors[f"{name}.weight"]
        if self.norm_offset:
            weight = _ops.fuse("add", weight, self.norm_offset)
        return _ops.rms_norm(x, weight, epsilon=self.epsilon)


def split(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Runs of the last axis."""
    ends = np.cumsum(widths).tolist()
    return [x[..., end - width : end] for end, width in zip(ends, widths, strict=True)]
