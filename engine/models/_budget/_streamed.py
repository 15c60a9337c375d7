"""A model's parameters under a budget."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ....tensor_io.checkpoints._loading import ByteProgress, CheckpointInternals
from ... import _ops
from ..._core import Tensor, Weight
from ..._ops import decoded_shape, encoding_of, linear
from .._families._architecture import Architecture, Layout, LowRank, Parameters
from .._families._parts._experts import Mixture
from .._files._folder import ModelFolder
from .._files._weights import StoredWeight, match_weights
from ._account import Account
from ._disk_plan import plan_disk
from ._mixtures import Layer, Mixtures
from ._overhead import unusual_bytes
from ._pieces import Piece
from ._stream import Stream
from ._tables import Table, split_rows


class Streaming:
    """The weights' handles, and what stands behind them. Checks headers, then starts fetching."""

    def __init__(
        self,
        folder: ModelFolder,
        architecture: Layout,
        budget: int,
        adapters: Mapping[str, LowRank],
        progress: ByteProgress | None,
        *,
        checks_budget: bool = True,
    ) -> None:
        self.url = folder.url
        self._stored = stored = match_weights(folder, architecture)
        self._checkpoint = folder.checkpoint
        embedding, head = architecture.embedding_name, architecture.head_name
        layers = [Layer(mixture, stored) for mixture in _mixtures_of(architecture)]
        of_experts = [piece for it in layers for expert in it.experts for piece in expert.pieces]
        apart = {embedding, head, *(name for layer in layers for name in layer.names)}
        body = {name: Piece(it.entry) for name, it in stored.items() if name not in apart}
        for name in _used_out_of_turn(stored, layers) - apart:
            body[name].always_stays = True
        self._part_bytes = max(piece.size for piece in (*body.values(), *of_experts))
        self._head = split_rows(stored[head], self._part_bytes) if head else []
        self._groups = [
            (layer, [body[name] for name in names])
            for layer, names in itertools.groupby(body, _layer_of)
        ]
        named = [*body.items(), *((head, piece) for piece in self._head if head)]
        self._forward = [piece for _, piece in named]
        layer_bytes = max(sum(piece.size for piece in group) for _, group in self._groups)
        pieces = [*self._forward, *of_experts]
        fetch_bytes = plan_disk(folder.store, pieces, layer_bytes=layer_bytes)
        largest = max(piece.size for piece in self._forward)
        self._stream = Stream(self._forward, map_bytes=largest, fetch_bytes=fetch_bytes)
        self._progress, self._unread = progress, set(self._forward)
        self._total_bytes = sum(piece.size for piece in self._forward)

        require_open = CheckpointInternals(self._checkpoint).require_open
        self.mixtures = Mixtures(layers, require_open) if layers else None

        handles: dict[Piece, Weight] = {}
        for name, piece in named:
            scales = stored[name].scales
            handles[piece] = self._handle(name, piece, handles[body[scales]] if scales else None)
        adapter_bytes = sum(4 * (each.down.size + each.up.size) for each in adapters.values())
        self.account = Account(
            budget,
            handles,
            favoured=self._head,
            working_bytes=adapter_bytes,
            held_back_bytes=unusual_bytes(pieces, stored[embedding].entry.spec.shape[0]),
            experts=self.mixtures.cache if self.mixtures else None,
        )
        if checks_budget:
            self.account.require(None, 0, f"streaming {self.url}")
        matrices = [*handles.values(), *(like for layer in layers for like in layer.likes)]
        self.decoded_bytes = max(map(_decoded_bytes, matrices))
        self.tables = {
            name: Table(
                stored[name],
                {piece: handles[piece] for piece in self._head if name == head},
                width=architecture.width,
                fetch_bytes=fetch_bytes,
            )
            for name in {embedding, head or embedding}
        }
        self.weights: dict[str, Tensor] = {}
        for name in stored:
            self.weights[name] = handles[body[name]] if name in body else self._whole(name)
        if self.account.allows(None, 0):
            self._stream.start()

    def expect_training(self) -> None:
        """Going backward, each layer is computed again, and then differentiated from its end."""
        layers = [group for layer, group in self._groups if layer is not None]
        backward = [piece for group in layers[::-1] for piece in (*group, *group[::-1])]
        self._stream.follow([*self._forward, *self._head, *self._head[::-1], *backward])

    def stored_arrays(self) -> Iterator[np.ndarray]:
        """Every weight's rows in order, a piece at a time."""
        for name, weight in self.weights.items():
            if (table := self.tables.get(name)) is None:
                yield weight.numpy()
            elif table.parts:
                yield from (part.numpy() for part in table.parts.values())
            else:
                yield from map(_read_once, split_rows(self._stored[name], self._part_bytes))

    def _handle(self, name: str, piece: Piece, scales: Weight | None) -> Weight:
        load, rows = functools.partial(self._load, piece), len(piece.rows)
        return self._stored[name].weight(load, name=name, rows=rows, resident=False, scales=scales)

    def _whole(self, name: str) -> Weight:
        """A table or experts, for those who ask for them by name. The model itself does not."""
        stored = self._stored[name]
        scales = self.weights[stored.scales] if stored.scales else None
        return stored.weight(
            lambda: _read_once(Piece(stored.entry)), name=name, resident=False, scales=scales
        )

    def _load(self, piece: Piece) -> np.ndarray:
        if piece.kept is None:
            CheckpointInternals(self._checkpoint).require_open()
        array = self._stream.take(piece)
        if self._progress and piece in self._unread:
            self._unread.discard(piece)
            waiting = sum(each.size for each in list(self._unread))
            self._progress(self._total_bytes - waiting, self._total_bytes)
        return array


def _mixtures_of(layout: Layout) -> list[Mixture]:
    if not isinstance(layout, Architecture):
        return []
    return list(filter(None, map(layout.mixture, range(layout.layers))))


def _used_out_of_turn(stored: Mapping[str, StoredWeight], layers: Sequence[Layer]) -> set[str]:
    """Small tensors that are no vectors: scales, routers and experts' biases."""
    names = {each.scales for each in stored.values()}
    for layer in layers:
        names |= {f"{layer.mixture.router}.weight", *(it.bias for it in layer.mixture.stacks)}
    return set(filter(None, names))


def _decoded_bytes(weight: Weight) -> int:
    """A quantized matrix is widened to float32 while a gradient passes through it."""
    encoding = encoding_of(weight)
    return 4 * math.prod(decoded_shape(weight.shape, encoding)) if encoding else 0


def _read_once(piece: Piece) -> np.ndarray:
    piece.stays_on_disk = False
    return piece.read()


def _layer_of(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


class _Reading:
    """Owns the claim of one prompt's activations."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamedParameters(Parameters):
    streaming: Streaming

    def look_up(self, name: str, ids: Tensor, *, addend: Tensor | None = None) -> Tensor:
        rows = self.streaming.tables[name].look_up(ids)
        return rows if addend is None else rows + addend

    def score(self, name: str, x: Tensor) -> Tensor:
        parts = self.streaming.tables[name].parts.values()
        return _ops.concatenate([linear(x, part, reduced=self.reduced) for part in parts], axis=-1)

    def mix(self, mixture: Mixture, x: Tensor, *, addend: Tensor, scale: float = 1.0) -> Tensor:
        assert self.streaming.mixtures
        return self.streaming.mixtures.mix(self, mixture, x, addend, scale)

    @contextmanager
    def reading_further(self, tokens: int, token_values: int) -> Iterator[int]:
        """Each pass over a prompt reads nearly every expert, so some give way to a longer pass."""
        account, mixtures = self.streaming.account, self.streaming.mixtures
        if not (tokens and mixtures) or mixtures.cache.room >= mixtures.cache.total_bytes:
            yield 0
            return
        token_bytes, owner = 4 * (token_values - mixtures.inner_values), _Reading()
        tokens = min(tokens, account.loose_bytes() // token_bytes)
        try:
            self.make_room(owner, tokens * token_bytes)
            yield tokens
        finally:
            self.make_room(owner, 0)

    def make_room(self, owner: object, size: int) -> bool:
        purpose = f"streaming {self.streaming.url} with these tokens' keys, values and activations"
        return self.streaming.account.claim(owner, size, purpose)
