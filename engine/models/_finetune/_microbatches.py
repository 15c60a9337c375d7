"""Cuts a step's batch into passes: between the ranks, and to fit a memory budget."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....tensor_io._mpi import Ranks
from .._budget._streamed import Streaming
from .._families._architecture import Architecture
from ._examples import IGNORED, Batch

LOGITS_AT_ONCE = 2**25  # 128 MiB
# Enough for a frozen head's products to run at full speed. More would only take memory.
SCORED_AT_ONCE = 160
_FEWEST_LOGITS_AT_ONCE = 2**21
_LOGIT_BYTES = 3 * 4  # the head's parts, their concatenation and its gradient


class Room(NamedTuple):
    """What one pass may hold at once."""

    tokens: float
    logits: int


def own_rows(batch: Batch, ranks: Ranks | None) -> np.ndarray:
    rows = np.flatnonzero((batch.labels != IGNORED).any(axis=1))
    return np.array_split(rows, ranks.size)[ranks.rank] if ranks else rows


def cut(batch: Batch, rows: np.ndarray, *, most_rows: float, most_tokens: float) -> list[Batch]:
    """Parts that keep within both limits. A row that is longer has a part to itself."""
    parts: list[list[int]] = []
    filled = 0
    for row, length in zip(rows, labelled_lengths(batch.labels[rows]), strict=True):
        if not parts or len(parts[-1]) >= most_rows or filled + length > most_tokens:
            parts.append([])
            filled = 0
        parts[-1].append(row)
        filled += length
    return [Batch(batch.ids[some], batch.labels[some]) for some in parts]


def labelled_lengths(labels: np.ndarray) -> np.ndarray:
    """Each row's, without the tokens past its last label, on which no label depends."""
    return ((labels != IGNORED) * np.arange(1, labels.shape[1] + 1)).max(axis=1, initial=0)


def labelled_length(labels: np.ndarray) -> int:
    return int(labelled_lengths(labels).max(initial=0))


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
        inside = 16 * architecture.width + 6 * widest + architecture.gradient_values
        self._token_bytes = 4 * (architecture.layers * architecture.width + inside)
        self._fewest_logits = max(_FEWEST_LOGITS_AT_ONCE, architecture.vocabulary_size)
        self._longest_record = longest_record
        self._purpose = f"training {trained_values:,} values"
        self._require(1)
        self._account.claim(self, self._needs(1), self._purpose)

    def require_room(self, batch: Batch) -> None:
        self._require(labelled_length(batch.labels))

    def claim(self, batch: Batch, rows: np.ndarray) -> Room:
        """As much as fits, since each pass reads all the weights. Resident weights give way."""
        lengths = labelled_lengths(batch.labels[rows])
        length = int(lengths.max(initial=1))
        spare = max(self._account.spare_bytes(self) - self._needs(length), 0)
        logits = min(self._fewest_logits + spare // 4 // _LOGIT_BYTES, LOGITS_AT_ONCE)
        spare -= (extra := max(logits - self._fewest_logits, 0) * _LOGIT_BYTES)
        tokens = max(min(length + spare // self._token_bytes, int(lengths.sum())), 1)
        self._account.claim(self, self._needs(tokens) + extra, self._purpose)
        self._streaming.expect_training()
        return Room(tokens, logits)

    def _needs(self, tokens: int) -> int:
        return self._fixed_bytes + tokens * self._token_bytes + self._fewest_logits * _LOGIT_BYTES

    def _require(self, length: int) -> None:
        if not self._account.allows(self, self._needs(length)):
            tokens = max(length + 1, self._longest_record())
            purpose = f"{self._purpose} on records of up to {tokens:,} tokens"
            self._account.require(self, self._needs(tokens - 1), purpose)
