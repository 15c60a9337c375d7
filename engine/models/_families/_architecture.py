"""What a model family defines, and what its definition is given to work with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ... import _ops
from ..._core import Tensor
from ..._ops import attention, cached_attention, embedding, linear
from .._settings import Settings

_ACTIVATIONS = {  # as config.json spells it: as the engine does
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

NamedShape = tuple[str, tuple[int, ...]]


def read_activation(config: Settings, name: str, default: str) -> str:
    return _ACTIVATIONS[config.choice(name, _ACTIVATIONS, default)]


def is_reduced(precision: str) -> bool:
    if precision not in ("full", "reduced"):
        raise ValueError(f"precision is {precision!r}; set it to 'full' or 'reduced'")
    return precision == "reduced"


class LowRank(NamedTuple):
    """An adapter's change to one projection: `scale * x @ down.T @ up.T`."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True, slots=True)
class Parameters:
    """A model's tensors, by the names that transformers gives them."""

    tensors: Mapping[str, Tensor]
    adapters: Mapping[str, LowRank] = field(default_factory=dict)  # by projection
    reduced: bool = field(default=False, kw_only=True)  # whether activations may be rounded

    def project(
        self,
        name: str,
        x: Tensor,
        *,
        transposed: bool = True,
        addend: Tensor | None = None,
        rows: np.ndarray | None = None,
    ) -> Tensor:
        """`rows` gives the order of the weight's outputs, where an adapter's are in another."""
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        low_rank = None
        if adapter := self.adapters.get(name):
            up = adapter.up if rows is None else _ops.take(adapter.up, rows, axis=0)
            low_rank = linear(x, adapter.down, scale=adapter.scale), up
        options = {"addend": addend, "low_rank": low_rank, "reduced": self.reduced}
        return linear(x, weight, bias, transposed=transposed, **options)

    def look_up(self, name: str, ids: Tensor, *, addend: Tensor | None = None) -> Tensor:
        return embedding(self.tensors[name], ids, addend=addend)

    def score(self, name: str, x: Tensor) -> Tensor:
        """A logit for each row of a table."""
        return linear(x, self.tensors[name], reduced=self.reduced)

    def make_room(self, owner: object, size: int) -> bool:
        """Say that `owner` holds `size` bytes while it lives. True if its plans are outdated."""
        return False


class Tokens(NamedTuple):
    """Tokens that pass through the model together."""

    ids: Tensor  # [batch, tokens]
    positions: Tensor  # from `Architecture.encode_positions`
    cache: Sequence[Tensor] = ()  # one per layer; with none, the sequences start here
    starts: Tensor | None = None  # [batch]: how many tokens the cache holds

    def attend(
        self,
        layer: int,
        qkv: Sequence[Tensor],
        *,
        heads: int,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        query, key, value = qkv
        if self.starts is None:
            return attention(query, key, value, heads=heads, scale=scale, window=window)
        cached = self.cache[layer], self.starts
        return cached_attention(query, key, value, *cached, heads=heads, scale=scale, window=window)


class Architecture(ABC):
    """A decoder, written once in engine ops. It holds sizes and no weights."""

    prefix: str  # of every name but the head's; checkpoints of a bare decoder leave it out
    embedding_name: str
    transposed: bool  # whether projections are stored as [outputs, inputs]
    vocabulary_size: int
    context_length: int
    width: int
    inner_width: int
    layers: int
    key_heads: int
    head_size: int
    is_tied: bool

    def shapes(self) -> Iterator[NamedShape]:
        """Every tensor, in the order of first use."""
        yield self.embedding_name, (self.vocabulary_size, self.width)
        yield from self._decoder_shapes()
        if not self.is_tied:
            yield "lm_head.weight", (self.vocabulary_size, self.width)

    def projections(self) -> dict[str, tuple[int, int]]:
        """The layers' projections, each with its numbers of inputs and outputs."""
        return {
            name.removesuffix(".weight"): (shape[1], shape[0]) if self.transposed else shape
            for name, shape in self._decoder_shapes()
            if len(shape) == 2 and any(part.isdecimal() for part in name.split("."))
        }

    def hidden_states(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        x = self.embed(parameters, tokens)
        for layer in range(self.layers):
            x = self.block(parameters, tokens, layer, x)
        return x

    def logits(self, parameters: Parameters, hidden: Tensor) -> Tensor:
        head = self.embedding_name if self.is_tied else "lm_head.weight"
        return parameters.score(head, self.final_norm(parameters, hidden))

    @abstractmethod
    def _decoder_shapes(self) -> Iterator[NamedShape]: ...

    @abstractmethod
    def encode_positions(self, positions: np.ndarray) -> np.ndarray:
        """What the model needs to know of each position in a [batch, tokens] array."""

    @abstractmethod
    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor: ...

    @abstractmethod
    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor: ...

    @abstractmethod
    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor: ...
