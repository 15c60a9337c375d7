"""Sequences of several lengths, which pass through a model end to end and with no padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import _ops
from ..._core import Tensor, tensor
from .._families._architecture import Architecture, Tokens
from ._examples import Batch
from ._microbatches import labelled_lengths


def joined(batch: Batch, architecture: Architecture, device: str) -> tuple[Tokens, np.ndarray]:
    """The tokens, and their labels in one row. Each of the batch's rows must have a label."""
    lengths = labelled_lengths(batch.labels)
    order = np.argsort(lengths, kind="stable")
    is_used = np.arange(batch.ids.shape[1]) < lengths[order, None]
    ids, labels = (each[order][is_used] for each in batch)
    shapes = [(len(list(run)), int(length)) for length, run in itertools.groupby(lengths[order])]
    if len(shapes) == 1:
        places = np.tile(np.arange(shapes[0][1]), (len(lengths), 1))
        encoded = tensor(architecture.encode_positions(places), device)
        return Tokens(tensor(ids.reshape(shapes[0]), device), encoded), labels
    places = [np.tile(np.arange(length), (1, count)) for count, length in shapes]
    parts = [architecture.encode_positions(each) for each in places]
    encoded = np.concatenate(parts, axis=-1 if parts[0].ndim == 2 else -2)
    tokens = _Joined(tensor(ids[None], device), tensor(encoded, device))
    tokens.groups = shapes
    return tokens, labels


class _Joined(Tokens):
    """One row of tokens. Whatever lets a token see others is done on each sequence alone."""

    groups: Sequence[tuple[int, int]] = ()  # in order: so many sequences of such a length

    def attend(self, layer: int, qkv: Sequence[Tensor], **options: Any) -> Tensor:
        return self._apart(qkv, lambda parts: Tokens.attend(self, layer, parts, **options))

    def convolve(self, layer: int, x: Tensor, weight: Tensor) -> Tensor:
        return self._apart([x], lambda parts: Tokens.convolve(self, layer, parts[0], weight))

    def recur(
        self, layer: int, inputs: Sequence[Tensor], weights: Sequence[Tensor], **options: Any
    ) -> Tensor:
        return self._apart(
            inputs, lambda parts: Tokens.recur(self, layer, parts, weights, **options)
        )

    def _apart(self, inputs: Sequence[Tensor], op: Callable[[list[Tensor]], Tensor]) -> Tensor:
        ends = list(itertools.accumulate(count * length for count, length in self.groups))
        pieces = zip(*(_ops.split(each, ends[:-1], axis=1) for each in inputs), strict=True)
        results = [
            op([part.reshape(count, length, -1) for part in parts]).reshape(1, count * length, -1)
            for (count, length), parts in zip(self.groups, pieces, strict=True)
        ]
        return _ops.concatenate(results, axis=1)
