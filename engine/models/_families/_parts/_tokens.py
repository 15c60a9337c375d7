"""Tokens on their way through a model, and every op by which one of them sees another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .... import _ops
from ...._core import Tensor


class KeysAndValues(NamedTuple):
    """The cache of a layer that attends. With a window, it keeps only that many tokens."""

    heads: int
    head_size: int
    window: int | None = None


class States(NamedTuple):
    """The cache of a layer that sums up the past in float32 arrays of a fixed size."""

    shapes: tuple[tuple[int, ...], ...]


class Pause(NamedTuple):
    """A point among the tokens at which a cache is to be seen, before later ones overwrite it."""

    offset: int
    layers: frozenset[int]
    visit: Callable[[int, int], None]  # is given the layer, and which of its arrays


class Tokens(NamedTuple):
    """Tokens that pass through the model together."""

    ids: Tensor  # [batch, tokens]
    positions: Tensor  # from `Architecture.encode_positions`
    cache: Sequence[Sequence[Tensor]] = ()  # by layer; with none, the sequences start here
    starts: Tensor | None = None  # [batch]: how many tokens the cache has seen
    pause: Pause | None = None

    def attend(self, layer: int, qkv: Sequence[Tensor], **options: Any) -> Tensor:
        """The options are those of `attention`."""
        if self.starts is None:
            return _ops.attention(*qkv, **options)

        def attend(inputs: Sequence[Tensor], cache: Tensor, offset: int) -> Tensor:
            assert self.starts is not None
            query, key, value = inputs
            starts = self.starts + offset if offset else self.starts
            return _ops.cached_attention(query, key, value, cache, starts, **options)

        return self._through_cache(layer, 0, qkv, attend)

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        """`causal_conv`, whose state is the layer's first."""
        if self.starts is None:
            return _ops.causal_conv(x, weight)
        return self._through_cache(
            layer, 0, [x], lambda part, state, _: _ops.causal_conv(part[0], weight, state=state)
        )

    def recur(
        self, layer: int, inputs: Sequence[Tensor], weights: Sequence[Tensor], **options: Any
    ) -> Tensor:
        """`delta_rule`, whose state is the layer's second. Only `inputs` have a token axis."""

        def recur(part: Sequence[Tensor], state: Tensor | None, _: int) -> Tensor:
            return _ops.delta_rule(*part, *weights, state=state, **options)

        if self.starts is None:
            return recur(inputs, None, 0)
        return self._through_cache(layer, 1, inputs, recur)

    def _through_cache(
        self,
        layer: int,
        index: int,
        inputs: Sequence[Tensor],
        op: Callable[[Sequence[Tensor], Tensor, int], Tensor],
    ) -> Tensor:
        """Only this op is split at a pause, so the weights are still read once."""
        cache, pause = self.cache[layer][index], self.pause
        if pause is None or layer not in pause.layers:
            return op(inputs, cache, 0)
        at = pause.offset
        before = [op([_ops.copy(each[:, :at]) for each in inputs], cache, 0)] if at else []
        pause.visit(layer, index)
        after = op([_ops.copy(each[:, at:]) for each in inputs], cache, at)
        return _ops.concatenate([*before, after], axis=1)
