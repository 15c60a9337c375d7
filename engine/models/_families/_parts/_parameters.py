"""A model's tensors, and the products that use them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .... import _ops
from ...._core import Tensor
from ...._ops import embedding, linear

if TYPE_CHECKING:
    from ._experts import Mixture


class LowRank(NamedTuple):
    """An adapter's change to one projection: `scale * x @ down.T @ up.T`."""

    down: Tensor
    up: Tensor
    scale: float


class Order(NamedTuple):
    """Where a stored weight has its outputs or inputs in another order than an adapter's."""

    outputs: np.ndarray | None = None
    inputs: np.ndarray | None = None


SAME_ORDER = Order()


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
        scale: float = 1.0,
        order: Order = SAME_ORDER,
    ) -> Tensor:
        """`addend` plus `scale` times the projection, its bias and its adapter."""
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        if bias is not None and scale != 1:
            bias = _ops.fuse("multiply", bias, scale)
        options = {"addend": addend, "scale": scale, "reduced": self.reduced}
        if adapter := self._adapter(name, scale, order):
            return _ops.adapted_linear(x, weight, bias, adapter, transposed=transposed, **options)
        return linear(x, weight, bias, transposed=transposed, **options)

    def adapt(self, name: str, x: Tensor, projected: Tensor, *, order: Order) -> Tensor:
        """Adds the adapter of a projection that is stored as a part of a larger one."""
        if not (adapter := self._adapter(name, 1.0, order)):
            return projected
        return linear(linear(x, adapter.down, scale=adapter.scale), adapter.up, addend=projected)

    def mix(self, mixture: "Mixture", x: Tensor, *, addend: Tensor, scale: float = 1.0) -> Tensor:
        """`addend` plus `scale` times what the experts that the router chooses make of `x`."""
        choices, shares = mixture.route(self, x)
        return _ops.mix_experts(mixture.run(self, x, choices), shares, addend=addend, scale=scale)

    def look_up(self, name: str, ids: Tensor, *, addend: Tensor | None = None) -> Tensor:
        return embedding(self.tensors[name], ids, addend=addend)

    def score(self, name: str, x: Tensor) -> Tensor:
        """A logit for each row of a table."""
        return linear(x, self.tensors[name], reduced=self.reduced)

    def make_room(self, owner: object, size: int) -> bool:
        """Say that `owner` holds `size` bytes while it lives. True if its plans are outdated."""
        return False

    def reading_further(self, tokens: int, token_values: int) -> AbstractContextManager[int]:
        """Of a prompt's `tokens` past its first chunk, how many are to join each pass meanwhile."""
        return nullcontext(0)

    def _adapter(self, name: str, scale: float, order: Order) -> LowRank | None:
        if not (adapter := self.adapters.get(name)):
            return None
        down, up = adapter.down, adapter.up
        if order.inputs is not None:
            down = _ops.take(down, order.inputs, axis=1)
        if order.outputs is not None:
            up = _ops.take(up, order.outputs, axis=0)
        return LowRank(down, up, adapter.scale * scale)
