"""What a model family defines."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence

import numpy as np

from ..._core import Tensor
from .._settings import Settings
from ._parts._experts import Mixture
from ._parts._parameters import LowRank as LowRank
from ._parts._parameters import Parameters
from ._parts._tokens import KeysAndValues, States, Tokens

HEAD = "lm_head.weight"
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


class Layout(ABC):
    """The tensors that a decoder or an encoder is made of. Loading needs to know no more."""

    prefix: str  # of every name but the head's; checkpoints of a bare model leave it out
    embedding_name: str
    width: int
    layers: int
    is_tied: bool = False
    stored: Container[str] = ()  # the names in the checkpoint

    @abstractmethod
    def shapes(self) -> Iterator[NamedShape]:
        """Every tensor, in the order of first use."""

    @abstractmethod
    def projections(self) -> dict[str, tuple[int, int]]:
        """What an adapter may change, each with its numbers of inputs and outputs."""

    @property
    def head_name(self) -> str | None:
        """The table that scores tokens, if there is one."""
        return None

    def spellings(self, name: str) -> Sequence[str]:
        """What a checkpoint may call a tensor, the most usual first."""
        return [name, name.removeprefix(self.prefix)]

    def holds(self, name: str) -> bool:
        return any(each in self.stored for each in self.spellings(name))

    def is_idle(self, key: str) -> bool:
        """Whether a stored tensor that `shapes` lacks is known to have no part in the answer."""
        return False

    def mixture(self, layer: int) -> Mixture | None:
        """The layer's experts, if it has any."""
        return None


class Architecture(Layout):
    """A decoder, written once in engine ops. It holds sizes and no weights."""

    transposed: bool  # whether projections are stored as [outputs, inputs]
    vocabulary_size: int
    context_length: int
    inner_width: int
    key_heads: int
    head_size: int
    # Past this length, all of a sequence's positions are encoded otherwise, so it is read again.
    short_context: int | None = None

    def shapes(self) -> Iterator[NamedShape]:
        yield self.embedding_name, (self.vocabulary_size, self.width)
        yield from self._decoder_shapes()
        if not self.is_tied:
            yield HEAD, (self.vocabulary_size, self.width)

    @property
    def head_name(self) -> str:
        return self.embedding_name if self.is_tied else HEAD

    def projections(self) -> dict[str, tuple[int, int]]:
        return {
            name.removesuffix(".weight"): (shape[1], shape[0]) if self.transposed else shape
            for name, shape in self._decoder_shapes()
            if len(shape) == 2 and any(part.isdecimal() for part in name.split("."))
        }

    def cache(self, layer: int) -> KeysAndValues | States:
        """What a layer keeps of the tokens that it has seen."""
        return KeysAndValues(self.key_heads, self.head_size)

    @property
    def token_values(self) -> int:
        """About how many activations a token has at once, inside a layer."""
        return 6 * self.width + 3 * self.inner_width

    @property
    def gradient_values(self) -> int:
        """How many more it has while a gradient passes through experts or linear attention."""
        return 0

    def hidden_states(self, parameters: Parameters, tokens: Tokens) -> Tensor:
        x = self.embed(parameters, tokens)
        for layer in range(self.layers):
            x = self.block(parameters, tokens, layer, x)
        return x

    def logits(self, parameters: Parameters, hidden: Tensor) -> Tensor:
        return parameters.score(self.head_name, self.final_norm(parameters, hidden))

    def encode_positions(
        self, positions: np.ndarray, lengths: np.ndarray | None = None
    ) -> np.ndarray:
        """What the model needs to know of each position in a [batch, tokens] array.

        `lengths` are those of the whole sequences, where these tokens are not their last.
        """
        return positions

    @abstractmethod
    def _decoder_shapes(self) -> Iterator[NamedShape]: ...

    @abstractmethod
    def embed(self, parameters: Parameters, tokens: Tokens) -> Tensor: ...

    @abstractmethod
    def block(self, parameters: Parameters, tokens: Tokens, layer: int, x: Tensor) -> Tensor: ...

    @abstractmethod
    def final_norm(self, parameters: Parameters, x: Tensor) -> Tensor: ...
