"""One pass of some sequences through a model: their loss, and its gradients."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ... import _ops
from ..._core import Tensor, tensor
from ..._gradients import recompute
from ..._ops import Tape, token_losses
from .._families._architecture import Architecture, Parameters
from ._examples import IGNORED, Batch
from ._joined import joined
from ._tapes import lighten


class Pass(NamedTuple):
    """Logits are the largest arrays by far. So they are made for a few tokens at a time, and each
    part goes back as far as the last layer before the next is made."""

    architecture: Architecture
    parameters: Parameters
    device: str
    logits_at_once: int
    recomputes: bool

    def summed_loss(self, batch: Batch) -> float:
        hidden, labels = self._hidden_states(batch)
        return sum(float(self._loss(*part)) for part in self._parts(hidden, labels))

    def add_gradients(
        self, batch: Batch, trained: Mapping[str, Tensor], totals: dict[str, Tensor], weight: float
    ) -> float:
        """Adds `weight` times those of the summed loss to `totals`, and returns that loss.

        `trained` are tensors among the parameters.
        """
        sources = list(trained.values())

        def add(gradients: list[Tensor | None]) -> None:
            for name in reversed(list(trained)):  # each is let go as soon as it is added
                if (found := gradients.pop()) is not None:
                    totals[name] = totals[name] + found if name in totals else found

        with (layers := Tape(sources)).recording():
            hidden, labels = self._hidden_states(batch, layers)
        total, returned, seed = 0.0, [], tensor(np.float32(weight), self.device)
        for rows, wanted in self._parts(hidden, labels):
            with (head := Tape([rows, *sources])).recording():
                loss = self._loss(rows, wanted)
            total += float(loss)
            gradients = head.backward([(loss, seed)], [*sources, rows])
            returned.append(gradients.pop())
            add(gradients)
        add(layers.backward([(hidden, _ops.concatenate(returned))], sources))
        return total

    def _hidden_states(self, batch: Batch, tape: Tape | None = None) -> tuple[Tensor, np.ndarray]:
        """Of the tokens that have a label, with those labels."""
        architecture = self.architecture
        tokens, labels = joined(batch, architecture, self.device)
        block: Callable = functools.partial(architecture.block, self.parameters, tokens)
        block = recompute(block) if self.recomputes else block
        x = architecture.embed(self.parameters, tokens)
        for layer in range(architecture.layers):
            since, x = len(tape.entries) if tape else 0, block(layer, x)
            if tape:
                lighten(tape, since, but=x, reduced=self.parameters.reduced)
        labelled = np.flatnonzero(labels != IGNORED)
        return _ops.take(x.reshape(-1, architecture.width), labelled, axis=0), labels[labelled]

    def _parts(self, hidden: Tensor, labels: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
        count = math.ceil(len(labels) * self.architecture.vocabulary_size / self.logits_at_once)
        size = math.ceil(len(labels) / count)
        for start in range(0, len(labels), size):
            yield hidden[start : start + size], labels[start : start + size]

    def _loss(self, hidden: Tensor, labels: np.ndarray) -> Tensor:
        logits = self.architecture.logits(self.parameters, hidden)
        return token_losses(logits, tensor(labels)).sum()
