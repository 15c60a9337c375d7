"""Cuts a step's batch into passes: between the ranks, and to fit a memory budget."""

from typing import NamedTuple

import numpy as np

from ....tensor_io._ranks import Ranks
from .._architecture import Architecture
from .._budget._account import format_budget
from .._budget._streamed import Streaming
from ._examples import IGNORED, Batch

LOGITS_AT_ONCE = 2**25  # 128 MiB; more are made in parts, each of them twice
_FEWEST_LOGITS_AT_ONCE = 2**21
_LOGIT_BYTES = 3 * 4  # the head's parts, their concatenation and its gradient


class Passes(NamedTuple):
    batches: list[Batch]  # their gradients add up to this rank's part of the step's
    logits_at_once: int


def own_rows(batch: Batch, ranks: Ranks | None) -> np.ndarray:
    rows = np.flatnonzero((batch.labels != IGNORED).any(axis=1))
    return np.array_split(rows, ranks.size)[ranks.rank] if ranks else rows


def all_at_once(batch: Batch, rows: np.ndarray) -> Passes:
    return Passes(_cut(batch, rows, rows_at_once=len(rows)), LOGITS_AT_ONCE)


def _cut(batch: Batch, rows: np.ndarray, *, rows_at_once: int) -> list[Batch]:
    """Each without the tokens past its last label, which no label depends on."""
    batches = []
    for some in np.array_split(rows, -(-len(rows) // rows_at_once)) if len(rows) else ():
        length = _labelled_length(batch.labels[some])
        batches.append(Batch(*(np.ascontiguousarray(each[some, :length]) for each in batch)))
    return batches


def _labelled_length(labels: np.ndarray) -> int:
    return int(np.flatnonzero((labels != IGNORED).any(axis=0)).max(initial=-1)) + 1


class Workspace:
    """What training takes from a memory budget. Each layer is recomputed going backward."""

    def __init__(
        self,
        streaming: Streaming,
        architecture: Architecture,
        *,
        trained_values: int,
        max_length: int,
    ) -> None:
        self._account, self._streaming = streaming.account, streaming
        # Values, two moments, gradients, and the gradients of earlier passes.
        self._state_bytes = 5 * 4 * trained_values
        widest = max(max(sizes) for sizes in architecture.projections().values())
        # Every layer's input, and one layer's activations with their gradients.
        self._token_bytes = 4 * ((architecture.layers + 16) * architecture.width + 6 * widest)
        self._fewest_logits = max(_FEWEST_LOGITS_AT_ONCE, architecture.vocabulary_size)
        self._longest = min(max_length, architecture.context_length) - 1
        self._purpose = f"training {trained_values:,} values"
        self._claim(self._needs(1), self._purpose)

    def require_room(self, batch: Batch) -> None:
        length = _labelled_length(batch.labels)
        purpose = f"{self._purpose} on a record of {length + 1:,} tokens"
        advice = self._advice() if length < self._longest else ""
        self._account.require(self, self._needs(length), purpose, advice=advice)

    def passes(self, batch: Batch, rows: np.ndarray) -> Passes:
        """As few as fit, since each reads all the weights. Resident weights give way."""
        length = max(_labelled_length(batch.labels[rows]), 1)
        spare = max(self._account.spare_bytes(self) - self._needs(length), 0)
        logits = min(self._fewest_logits + spare // 4 // _LOGIT_BYTES, LOGITS_AT_ONCE)
        spare -= (extra := max(logits - self._fewest_logits, 0) * _LOGIT_BYTES)
        rows_at_once = max(min(1 + spare // (length * self._token_bytes), len(rows)), 1)
        self._claim(self._needs(rows_at_once * length) + extra, self._purpose)
        self._streaming.expect_training()
        return Passes(_cut(batch, rows, rows_at_once=rows_at_once), logits)

    def _needs(self, tokens: int) -> int:
        return self._state_bytes + tokens * self._token_bytes + self._fewest_logits * _LOGIT_BYTES

    def _claim(self, size: int, purpose: str) -> None:
        self._account.claim(self, size, purpose, advice=self._advice())

    def _advice(self) -> str:
        enough = format_budget(self._account.smallest_budget(self, self._needs(self._longest)))
        return f", and {enough} is enough for any record within --max-length"
