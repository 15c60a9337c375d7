"""BERT, and the encoders that differ from it in their names and positions."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._core import Tensor, tensor
from ..._ops import embedding, joined_attention, layer_norm
from .._families._architecture import Layout, NamedShape, read_activation
from .._settings import Settings
from ._layers import Layers


class _Parts(NamedTuple):
    """What a family calls the parts of a layer, in the order of use."""

    query: str
    key: str
    value: str
    mixed: str
    first_norm: str
    inner: str
    outer: str
    last_norm: str


class Bert(Layout):
    """An encoder's sizes and its formula. Texts pass through it end to end, with no padding."""

    prefix = "bert."
    embedding_name = "embeddings.word_embeddings.weight"
    stack = "encoder.layer"
    parts = _Parts(
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        mixed="attention.output.dense",
        first_norm="attention.output.LayerNorm",
        inner="intermediate.dense",
        outer="output.dense",
        last_norm="output.LayerNorm",
    )
    first_position = 0
    token_types = 0

    def __init__(self, config: Settings, stored: Container[str]) -> None:
        self.stored = stored
        self._read_sizes(config)
        self.vocabulary_size = config.count("vocab_size")
        self.positions = config.count("max_position_embeddings", 512, least=self.first_position + 1)

    def _read_sizes(self, config: Settings) -> None:
        self._read_layers(config)
        self.token_types = config.count("type_vocab_size", 2)

    def _read_layers(self, config: Settings) -> None:
        self.width = config.count("hidden_size", 768)
        self.inner_width = config.count("intermediate_size", 3072)
        self.layers = config.count("num_hidden_layers", 12)
        self.heads = _read_heads(config, "num_attention_heads", self.width)
        self.activation = read_activation(config, "hidden_act", "gelu")
        self.epsilon = config.positive("layer_norm_eps", 1e-12)

    @property
    def max_tokens(self) -> int:
        return self.positions - self.first_position

    def shapes(self) -> Iterator[NamedShape]:
        yield self.embedding_name, (self.vocabulary_size, self.width)
        if self.token_types:
            yield "embeddings.token_type_embeddings.weight", (self.token_types, self.width)
        yield "embeddings.position_embeddings.weight", (self.positions, self.width)
        yield from ((f"embeddings.LayerNorm.{part}", (self.width,)) for part in ("weight", "bias"))
        yield from self._bias_shapes()
        square, norm = (self.width, self.width), (self.width,)
        feed_forward = (self.inner_width, self.width), (self.width, self.inner_width)
        for layer in range(self.layers):
            shapes = (*[square] * 4, norm, *feed_forward, norm)
            for name, shape in zip(self._parts_of(layer), shapes, strict=True):
                yield f"{name}.weight", shape
                yield f"{name}.bias", shape[:1]

    def spellings(self, name: str) -> Sequence[str]:
        """The first checkpoints kept TensorFlow's names for a norm's weight and bias."""
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return [name, self.prefix + name, old, self.prefix + old]

    def is_idle(self, key: str) -> bool:
        return key.endswith((".position_ids", ".token_type_ids"))

    def projections(self) -> dict[str, tuple[int, int]]:
        return {
            name.removesuffix(".weight"): (shape[1], shape[0])
            for name, shape in self.shapes()
            if len(shape) == 2 and name.startswith(self.stack)
        }

    def hidden_states(self, layers: Layers, ids: np.ndarray, lengths: tuple[int, ...]) -> Tensor:
        """[tokens, width], for the ids of texts that have these lengths."""
        x = self._embed(layers, ids, lengths)
        bias = self._attention_bias(layers, max(lengths))
        for layer in range(self.layers):
            names = self._parts_of(layer)
            mixed = joined_attention(
                *layers.project_each(names[:3], x), lengths=lengths, heads=self.heads, bias=bias
            )
            x = self._norm(layers, names.first_norm, layers.project(names.mixed, mixed, addend=x))
            inner = layers.project(names.inner, x, activation=self.activation)
            x = self._norm(layers, names.last_norm, layers.project(names.outer, inner, addend=x))
        return x

    def _embed(self, layers: Layers, ids: np.ndarray, lengths: tuple[int, ...]) -> Tensor:
        parameters = layers.parameters
        x = parameters.look_up(self.embedding_name, tensor(ids, layers.device))
        rows = {"token_type": np.zeros_like(ids)} if self.token_types else {}
        for kind, chosen in (rows | {"position": self._positions(ids, lengths)}).items():
            table = parameters.tensors[f"embeddings.{kind}_embeddings.weight"]
            x = embedding(table, tensor(chosen, layers.device), addend=x)
        return self._norm(layers, "embeddings.LayerNorm", x)

    def _positions(self, ids: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
        if not self.first_position:
            return _count_within(np.ones_like(ids), lengths) - 1
        # A padding token that is written in a text takes the place before the first.
        padding = self.first_position - 1
        is_counted = (ids != padding).astype(ids.dtype)
        return _count_within(is_counted, lengths) * is_counted + padding

    def _bias_shapes(self) -> Iterator[NamedShape]:
        return iter(())

    def _attention_bias(self, layers: Layers, longest: int) -> Tensor | None:
        return None

    def _parts_of(self, layer: int) -> _Parts:
        return _Parts(*(f"{self.stack}.{layer}.{part}" for part in self.parts))

    def _norm(self, layers: Layers, name: str, x: Tensor) -> Tensor:
        weight, bias = (layers.parameters.tensors[f"{name}.{part}"] for part in ("weight", "bias"))
        return layer_norm(x, weight, bias, epsilon=self.epsilon)


class Roberta(Bert):
    """XLM-R too."""

    prefix = "roberta."

    def _read_sizes(self, config: Settings) -> None:
        super()._read_sizes(config)
        self.first_position = config.count("pad_token_id", 1, least=0) + 1


class DistilBert(Bert):
    prefix = "distilbert."
    stack = "transformer.layer"
    parts = _Parts(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        mixed="attention.out_lin",
        first_norm="sa_layer_norm",
        inner="ffn.lin1",
        outer="ffn.lin2",
        last_norm="output_layer_norm",
    )

    def _read_sizes(self, config: Settings) -> None:
        self.width = config.count("dim", 768)
        self.inner_width = config.count("hidden_dim", 3072)
        self.layers = config.count("n_layers", 6)
        self.heads = _read_heads(config, "n_heads", self.width)
        self.activation = read_activation(config, "activation", "gelu")
        self.epsilon = 1e-12


class MPNet(Bert):
    """It adds to each score a learned bias for the distance between the two tokens."""

    prefix = "mpnet."
    parts = _Parts(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        mixed="attention.attn.o",
        first_norm="attention.LayerNorm",
        inner="intermediate.dense",
        outer="output.dense",
        last_norm="output.LayerNorm",
    )
    first_position = 2
    _BIAS_NAME = "encoder.relative_attention_bias.weight"
    _BUCKETS = 32  # transformers uses so many, however many the table has

    def _read_sizes(self, config: Settings) -> None:
        self._read_layers(config)
        self._table_rows = config.count("relative_attention_num_buckets", 32, least=self._BUCKETS)

    def _bias_shapes(self) -> Iterator[NamedShape]:
        yield self._BIAS_NAME, (self._table_rows, self.heads)

    def _attention_bias(self, layers: Layers, longest: int) -> Tensor:
        """Half the buckets are for each side: one for each distance below 8, then two for each
        doubling of it."""
        ages = np.arange(1 - longest, longest)
        edges = [*range(1, 8), *(math.ceil(8 * 2 ** (step / 2)) for step in range(8))]
        buckets = np.searchsorted(edges, abs(ages), side="right") + (ages < 0) * self._BUCKETS // 2
        table = layers.parameters.tensors[self._BIAS_NAME]
        return embedding(table, tensor(buckets, layers.device))


FAMILIES = {
    "bert": Bert,
    "distilbert": DistilBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def read_encoder(config: Settings, stored: Container[str]) -> Bert:
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    for option in ("is_decoder", "is_causal", "add_cross_attention"):
        config.refuse(option, "only encoders whose tokens all see each other make embeddings")
    config.refuse("auto_map", "millpond runs no code from a model's folder")
    config.refuse("quantization_config", "use weights in float32, float16 or bfloat16")
    config.refuse("pruned_heads", "use the model with all its heads")
    config.choice("position_embedding_type", ["absolute"], "absolute")
    return family(config, stored)


def _read_heads(config: Settings, name: str, width: int) -> int:
    if width % (heads := config.count(name, 12)):
        raise config.invalid(name, f"a divisor of the model's width, which is {width}")
    return heads


def _count_within(marks: np.ndarray, lengths: tuple[int, ...]) -> np.ndarray:
    """Running totals that start again with each text."""
    totals, starts = marks.cumsum(), np.cumsum([0, *lengths[:-1]])
    return totals - np.repeat((totals - marks)[starts], lengths)
