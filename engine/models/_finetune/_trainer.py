"""The tensors being trained, their optimizer, and one step of both."""

import ctypes
import math
import platform
from collections.abc import Mapping

import numpy as np

from ... import _ops
from ..._autodiff import value_and_grad
from ..._calls import recompute
from ..._ops._layers import token_losses
from ..._optimizers import AdamW, global_norm
from ..._schedules import Schedule, constant_schedule, cosine_schedule, linear_schedule
from ..._tensor import Tensor, tensor
from ..._traced import function
from .._adapters import tensor_names
from .._architecture import Architecture, LowRank, Parameters, Tokens
from .._model import Model
from ._examples import IGNORED, Batch
from ._recipe import Recipe

_SLOTS = ("mean", "variance")
_LOGITS_AT_ONCE = 2**25  # 128 MiB; more are made in parts, each of them twice


class Trainer:
    """Trains in float32, without dropout. The model's own weights are never written to."""

    def __init__(
        self, model: Model, recipe: Recipe, *, total_steps: int, recomputes: bool = False
    ) -> None:
        self._architecture, self._frozen = model._architecture, model._parameters.tensors
        _keep_freed_memory()
        self._recipe, self._recomputes = recipe, recomputes
        self.targets = {} if recipe.full else _targets(self._architecture, recipe)
        self.trained = {name: tensor(array) for name, array in self._initial_values().items()}
        self.steps_taken = 0
        self._optimizer = AdamW(_schedule(recipe, total_steps), weight_decay=recipe.weight_decay)
        initial = self._optimizer.init(self.trained)
        self._slots: dict[str, dict[str, Tensor]] = {slot: initial[slot] for slot in _SLOTS}
        self._update = function(self._updated)

    def step(self, batch: Batch) -> float | None:
        """Returns the mean loss of the batch's labelled tokens, or None if it has none."""
        loss = None
        if (batch.labels != IGNORED).any():
            value, gradients = value_and_grad(self._loss)(self.trained, batch)
            loss, norm = float(value), float(global_norm(gradients))
            if not math.isfinite(loss + norm):
                raise ValueError(
                    f"step {self.steps_taken + 1} gave a loss of {loss:.4g} and a gradient norm of "
                    f"{norm:.4g}; start again with a lower --learning-rate"
                )
            limit = self._recipe.max_grad_norm
            self._apply(gradients, limit / norm if 0 < limit < norm else 1.0)
        self.steps_taken += 1
        return loss

    def state(self) -> dict[str, np.ndarray]:
        groups = {"value": self.trained, **self._slots}
        return {
            f"{group}/{name}": t.numpy() for group in groups for name, t in groups[group].items()
        }

    def restore(self, state: Mapping[str, np.ndarray], steps_taken: int) -> None:
        for group, tensors in {"value": self.trained, **self._slots}.items():
            for name, present in tensors.items():
                tensors[name] = tensor(np.array(state[f"{group}/{name}"]).reshape(present.shape))
        self.steps_taken = steps_taken

    def _initial_values(self) -> dict[str, np.ndarray]:
        if self._recipe.full:
            return {
                name: np.array(w.numpy(), np.float32, order="C") for name, w in self._frozen.items()
            }
        random, rank, values = np.random.default_rng(self._recipe.seed), self._recipe.rank, {}
        for projection, (inputs, outputs) in self.targets.items():
            down, up = tensor_names(projection)
            bound = inputs**-0.5  # PEFT's start: `up` is zero, so the model begins unchanged
            values[down] = random.uniform(-bound, bound, (rank, inputs)).astype(np.float32)
            values[up] = np.zeros((outputs, rank), np.float32)
        return values

    def _parameters(self, trained: Mapping[str, Tensor]) -> Parameters:
        if self._recipe.full:
            return Parameters(trained)
        scale = self._recipe.alpha / self._recipe.rank
        pairs = {projection: tensor_names(projection) for projection in self.targets}
        adapters = {key: LowRank(trained[a], trained[b], scale) for key, (a, b) in pairs.items()}
        return Parameters(self._frozen, adapters)

    def _loss(self, trained: Mapping[str, Tensor], batch: Batch) -> Tensor:
        architecture, parameters = self._architecture, self._parameters(trained)
        positions = np.tile(np.arange(batch.ids.shape[1]), (len(batch.ids), 1))
        tokens = Tokens(tensor(batch.ids), tensor(architecture.encode_positions(positions)))
        block = recompute(architecture.block) if self._recomputes else architecture.block
        x = architecture.embed(parameters, tokens)
        for layer in range(architecture.layers):
            x = block(parameters, tokens, layer, x)

        hidden, labels = x.reshape(-1, architecture.width), batch.labels.ravel()

        def summed_loss(rows: np.ndarray) -> Tensor:
            logits = architecture.logits(parameters, _ops.take(hidden, rows, axis=0))
            return token_losses(logits, tensor(labels[rows])).sum()

        labelled = np.flatnonzero(labels != IGNORED)
        count = math.ceil(len(labelled) * architecture.vocabulary_size / _LOGITS_AT_ONCE)
        part_loss = recompute(summed_loss) if count > 1 else summed_loss
        return _ops.add_n([part_loss(rows) for rows in np.array_split(labelled, count)]) / len(
            labelled
        )

    def _apply(self, gradients: dict[str, Tensor], factor: float) -> None:
        """One tensor at a time, so that old and new values are never all held together."""
        shared = np.float32(factor), np.int64(self.steps_taken)
        for name, value in self.trained.items():
            slots = {slot: self._slots[slot][name] for slot in _SLOTS}
            self.trained[name], slots = self._update(value, gradients.pop(name), slots, *shared)
            for slot in _SLOTS:
                self._slots[slot][name] = slots[slot]

    def _updated(
        self,
        value: Tensor,
        gradient: Tensor,
        slots: dict[str, Tensor],
        factor: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return self._optimizer.update(value, gradient * factor, {"step": step, **slots})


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
            raise ValueError(f"--targets names {target!r}, but this model has {', '.join(known)}")
        chosen.update(matches)
    if recipe.rank > architecture.width:
        raise ValueError(
            f"--rank is {recipe.rank}; this model's width is {architecture.width}, so use less"
        )
    return {name: sizes for name, sizes in projections.items() if name in chosen}


def _schedule(recipe: Recipe, total_steps: int) -> Schedule:
    if recipe.schedule == "constant":
        return constant_schedule(recipe.learning_rate, warmup_steps=recipe.warmup_steps)
    decay = cosine_schedule if recipe.schedule == "cosine" else linear_schedule
    return decay(recipe.learning_rate, total_steps, warmup_steps=recipe.warmup_steps)
