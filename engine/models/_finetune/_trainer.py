"""The tensors being trained, their optimizer, and one step of both."""

import ctypes
import dataclasses
import math
import platform
from collections.abc import Callable, Mapping

import numpy as np

from ....tensor_io._mpi import Ranks
from ..._compiler import function
from ..._core import CPU, Tensor, tensor
from ..._ops import QuantizedWeight
from ..._training import (
    AdamW,
    Schedule,
    constant_schedule,
    cosine_schedule,
    global_norm,
    linear_schedule,
)
from .._budget._streamed import StreamedParameters
from .._families._architecture import Architecture, LowRank, Parameters
from .._files._adapters import tensor_names
from .._model import Model
from . import _microbatches
from ._buckets import Buckets
from ._examples import IGNORED, Batch
from ._loss import Pass
from ._microbatches import Room
from ._recipe import Recipe

_SLOTS = ("mean", "variance")


class Trainer:
    """Trains float32 values, without dropout. The model's own weights are never written to.

    It starts from the model's adapter if it has one, and computes in the model's precision.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        *,
        total_steps: int,
        recomputes: bool = False,
        ranks: Ranks | None = None,
        longest_record: Callable[[], int] | None = None,
    ) -> None:
        """With `ranks`, all must take the same steps, on the same batches, which they divide.

        `longest_record` is for a budget's refusal, which otherwise assumes the most tokens allowed.
        """
        if recipe.full:
            _require_trainable(model)
        self._architecture, self._base = model._architecture, model._parameters
        self._recipe, self._ranks = recipe, ranks
        self._device = self._base.tensors[self._architecture.embedding_name].device
        self.targets = {} if recipe.full else _targets(self._architecture, recipe)
        self._workspace = self._claim_workspace(
            longest_record or (lambda: min(recipe.max_length, model.context_length))
        )
        self._recomputes = recomputes or self._workspace is not None
        initial = {name: tensor(it, self._device) for name, it in self._initial_values().items()}
        self._buckets = Buckets({name: tuple(it.shape) for name, it in initial.items()})
        values = self._buckets.join(initial, self._device)
        self.trained = self._buckets.split(values)
        self.steps_taken = 0
        self.gradient_norm: float | None = None  # of the latest step, before clipping
        self.schedule = _schedule(recipe, total_steps)
        self._optimizer = AdamW(self.schedule, weight_decay=recipe.weight_decay)
        slots = self._optimizer.init(values)
        self._vectors: dict[str, list[Tensor]] = {"value": values} | {
            it: slots[it] for it in _SLOTS
        }
        self._update = function(self._updated)

    def step(self, batch: Batch) -> float | None:
        """Returns the mean loss of the batch's labelled tokens, or None if it has none."""
        loss = self.gradient_norm = None
        if (batch.labels != IGNORED).any():
            loss, gradients = self._loss_and_vectors(batch)
            norm = self.gradient_norm = float(global_norm(gradients))
            if not math.isfinite(loss + norm):
                raise ValueError(
                    f"step {self.steps_taken + 1} gave a loss of {loss:.4g} and a gradient norm of "
                    f"{norm:.4g}; start again with a lower `learning_rate`"
                )
            limit = self._recipe.max_grad_norm
            self._apply(gradients, limit / norm if 0 < limit < norm else 1.0)
        self.steps_taken += 1
        return loss

    def require_room(self, batch: Batch) -> None:
        """Raises BudgetError if the memory budget cannot hold the batch's longest record."""
        if self._workspace:
            self._workspace.require_room(batch)

    def loss_and_gradients(self, batch: Batch) -> tuple[float, dict[str, Tensor]]:
        loss, vectors = self._loss_and_vectors(batch)
        return loss, self._buckets.split(vectors)

    def summed_loss(self, batch: Batch) -> float:
        """Over the batch's labelled tokens, with no training."""
        parts, each = self._passes(batch)
        loss = sum(map(each.summed_loss, parts))
        return sum(self._ranks.gather(loss)) if self._ranks else loss

    def state(self) -> dict[str, np.ndarray]:
        return {
            f"{group}/{name}": value.numpy()
            for group, vectors in self._vectors.items()
            for name, value in self._buckets.split(vectors).items()
        }

    def restore(self, state: Mapping[str, np.ndarray], steps_taken: int) -> None:
        def checked(group: str, name: str) -> np.ndarray:
            array, present = state[key := f"{group}/{name}"], self.trained[name]
            if array.dtype != present.dtype or array.size != present.size:
                raise ValueError(f"{key} is not {present.spec}")
            if not np.isfinite(array).all() or (group == "variance" and (array < 0).any()):
                raise ValueError(f"{key} holds values that training cannot go on from")
            return array.ravel()

        for group, vectors in self._vectors.items():
            for index, names in enumerate(self._buckets.names):
                joined = np.concatenate([checked(group, name) for name in names])
                vectors[index] = tensor(joined, self._device)
            self.trained = self._buckets.split(self._vectors["value"])
        self.steps_taken = steps_taken

    def copy_first_rank(self) -> None:
        """Collective: every rank takes the state that rank 0 has restored."""
        if not (ranks := self._ranks):
            return
        self.steps_taken = ranks.broadcast(self.steps_taken)
        for vectors in self._vectors.values() if self.steps_taken else ():
            self._exchange(vectors, ranks.copy_first)
            self.trained = self._buckets.split(self._vectors["value"])

    def _loss_and_vectors(self, batch: Batch) -> tuple[float, list[Tensor]]:
        (parts, each), count = self._passes(batch), int((batch.labels != IGNORED).sum())
        totals: dict[str, Tensor] = {}
        loss = sum(each.add_gradients(part, self.trained, totals, 1 / count) for part in parts)
        vectors = self._buckets.join(totals, self._device)
        if self._ranks:  # one that had no records gives zeros, and gets the sums too
            loss = sum(self._ranks.gather(loss))
            self._exchange(vectors, self._ranks.add_up)
        return loss / count, vectors

    def _exchange(self, vectors: list[Tensor], collective: Callable[[np.ndarray], None]) -> None:
        for index, vector in enumerate(vectors):
            collective(array := np.array(vector.numpy(), order="C"))
            vectors[index] = tensor(array, self._device)

    def _passes(self, batch: Batch) -> tuple[list[Batch], Pass]:
        """This rank's parts of a batch, and what to take each of them through."""
        self.require_room(batch)
        recipe, rows = self._recipe, _microbatches.own_rows(batch, self._ranks)
        logits = _microbatches.LOGITS_AT_ONCE
        if self._device == CPU and not recipe.full:
            logits = min(logits, _microbatches.SCORED_AT_ONCE * self._architecture.vocabulary_size)
        room = self._workspace.claim(batch, rows) if self._workspace else Room(math.inf, logits)
        most_rows = math.inf if recipe.pack else recipe.batch_size
        tokens = min(room.tokens, recipe.batch_size * recipe.max_length)
        parts = _microbatches.cut(batch, rows, most_rows=most_rows, most_tokens=tokens)
        model = self._architecture, self._parameters(self.trained), self._device
        return parts, Pass(*model, room.logits, self._recomputes)

    def _claim_workspace(self, longest_record: Callable[[], int]) -> _microbatches.Workspace | None:
        if not isinstance(self._base, StreamedParameters):
            _keep_freed_memory()
            return None
        if self._recipe.full:
            values = sum(weight.size for weight in self._base.tensors.values())
        else:
            values = self._recipe.rank * sum(map(sum, self.targets.values()))
        return _microbatches.Workspace(
            self._base.streaming,
            self._architecture,
            trained_values=values,
            longest_record=longest_record,
        )

    def _initial_values(self) -> dict[str, np.ndarray]:
        if self._recipe.full:
            weights = self._base.tensors
            return {name: np.array(weights[name], np.float32, order="C") for name in weights}
        random, rank, values = np.random.default_rng(self._recipe.seed), self._recipe.rank, {}
        for projection, (inputs, outputs) in self.targets.items():
            down, up = tensor_names(projection)
            if start := self._base.adapters.get(projection):
                values[down], values[up] = np.array(start.down.numpy()), np.array(start.up.numpy())
                continue
            bound = inputs**-0.5  # PEFT's start: `up` is zero, so the model begins unchanged
            values[down] = random.uniform(-bound, bound, (rank, inputs)).astype(np.float32)
            values[up] = np.zeros((outputs, rank), np.float32)
        return values

    def _parameters(self, trained: Mapping[str, Tensor]) -> Parameters:
        if self._recipe.full:
            return Parameters(trained, reduced=self._base.reduced)
        scale = self._recipe.alpha / self._recipe.rank
        pairs = {projection: tensor_names(projection) for projection in self.targets}
        adapters = {key: LowRank(trained[a], trained[b], scale) for key, (a, b) in pairs.items()}
        return dataclasses.replace(self._base, adapters=adapters)

    def _apply(self, gradients: list[Tensor], factor: float) -> None:
        """One bucket at a time, so that old and new values are never all held together."""
        shared, values = (np.float32(factor), np.int64(self.steps_taken)), self._vectors["value"]
        self.trained = {}  # whose views would keep the old values
        for index in reversed(range(len(values))):
            slots = {slot: self._vectors[slot][index] for slot in _SLOTS}
            values[index], slots = self._update(values[index], gradients.pop(), slots, *shared)
            for slot in _SLOTS:
                self._vectors[slot][index] = slots[slot]
        self.trained = self._buckets.split(values)

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        slots: dict[str, Tensor],
        factor: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return self._optimizer.update(value, gradient * factor, {"step": step, **slots})


def _require_trainable(model: Model) -> None:
    is_quantized = any(isinstance(it, QuantizedWeight) for it in model._parameters.tensors.values())
    if model._folder.is_gguf or is_quantized:
        kind = "a GGUF file" if model._folder.is_gguf else "quantized"
        raise ValueError(
            f"{model._folder.url} is {kind}, so its weights cannot be updated; leave out `full` "
            "to train an adapter, or train the model's unquantized safetensors"
        )


def _keep_freed_memory() -> None:
    """Otherwise glibc returns every step's activations to the system, and the next step spends a
    sixth of its time faulting them in again. This holds for the rest of the process."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**25)


def _targets(architecture: Architecture, recipe: Recipe) -> dict[str, tuple[int, int]]:
    """As in PEFT, a target names each projection whose dotted name ends with it."""
    projections = architecture.projections()
    chosen = set() if recipe.targets else set(projections)
    for target in recipe.targets:
        if not (matches := [name for name in projections if f".{name}".endswith(f".{target}")]):
            known = dict.fromkeys(name.rpartition(".")[2] for name in projections)
            raise ValueError(f"`targets` names {target!r}, but this model has {', '.join(known)}")
        chosen.update(matches)
    if recipe.rank > architecture.width:
        raise ValueError(
            f"`rank` is {recipe.rank}; this model's width is {architecture.width}, so use less"
        )
    return {name: sizes for name, sizes in projections.items() if name in chosen}


def _schedule(recipe: Recipe, total_steps: int) -> Schedule:
    if recipe.schedule == "constant":
        return constant_schedule(recipe.learning_rate, warmup_steps=recipe.warmup_steps)
    decay = cosine_schedule if recipe.schedule == "cosine" else linear_schedule
    return decay(recipe.learning_rate, total_steps, warmup_steps=recipe.warmup_steps)
