"""Cuts a step's batch into passes: between the ranks, and to fit a memory budget."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....tensor_io._mpi import Ranks
from .._budget._streamed import Streaming
from .._families._architecture import Architecture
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
        length = labelled_length(batch.labels[some])
        batches.append(Batch(*(np.ascontiguousarray(each[some, :length]) for each in batch)))
    return batches


def labelled_length(labels: np.ndarray) -> int:
    return int(np.flatnonzero((labels != IGNORED).any(axis=0)).max(initial=-1)) + 1


class Workspace:
    """What training takes from a memory budget. Each layer is recomputed going backward."""

    def __init__(
        self,
        streaming: Streaming,
        architecture: Architecture,
        *,
        trained_values: int,
        longest_record: Callable[[], int],
    ) -> None:
        """`longest_record` gives the tokens of the run's longest. It is asked only to refuse."""
        self._account, self._streaming = streaming.account, streaming
        # Values, two moments, gradients, and the gradients of earlier passes.
        self._fixed_bytes = 5 * 4 * trained_values + streaming.decoded_bytes
        widest = max(max(sizes) for sizes in architecture.projections().values())
        # Every layer's input, and one layer's activations with their gradients.
        self._token_bytes = 4 * ((architecture.layers + 16) * architecture.width + 6 * widest)
        self._fewest_logits = max(_FEWEST_LOGITS_AT_ONCE, architecture.vocabulary_size)
        self._longest_record = longest_record
        self._purpose = f"training {trained_values:,} values"
        self._require(1)
        self._account.claim(self, self._needs(1), self._purpose)

    def require_room(self, batch: Batch) -> None:
        self._require(labelled_length(batch.labels))

    def passes(self, batch: Batch, rows: np.ndarray) -> Passes:
        """As few as fit, since each reads all the weights. Resident weights give way."""
        length = max(labelled_length(batch.labels[rows]), 1)
        spare = max(self._account.spare_bytes(self) - self._needs(length), 0)
        logits = min(self._fewest_logits + spare // 4 // _LOGIT_BYTES, LOGITS_AT_ONCE)
        spare -= (extra := max(logits - self._fewest_logits, 0) * _LOGIT_BYTES)
        rows_at_once = max(min(1 + spare // (length * self._token_bytes), len(rows)), 1)
        self._account.claim(self, self._needs(rows_at_once * length) + extra, self._purpose)
        self._streaming.expect_training()
        return Passes(_cut(batch, rows, rows_at_once=rows_at_once), logits)

    def _needs(self, tokens: int) -> int:
        return self._fixed_bytes + tokens * self._token_bytes + self._fewest_logits * _LOGIT_BYTES

    def _require(self, length: int) -> None:
        if not self._account.allows(self, self._needs(length)):
            tokens = max(length + 1, self._longest_record())
            purpose = f"{self._purpose} on records of up to {tokens:,} tokens"
            self._account.require(self, self._needs(tokens - 1), purpose)
