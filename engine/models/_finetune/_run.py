"""A fine-tuning run, from its start or its last save to its end."""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....cache._settings import ConfigLike
from ....fs._access import open_store
from ....tensor_io import open_dataset
from ....tensor_io._mpi import Ranks
from .._budget._account import BudgetError
from .._budget._streamed import StreamedParameters, lean_config
from .._model import Model
from ._examples import IGNORED, Batch, ExampleMaker
from ._microbatches import labelled_length
from ._output import Output, RunPosition
from ._recipe import Recipe
from ._trainer import Trainer

_SURVEYED_RECORDS = 2000


class StepReport(NamedTuple):
    step: int  # counted from 1
    loss: float | None  # None if the batch had nothing to learn from
    tokens: int  # that counted in the loss
    saved: bool


class TrainingRun:
    """Takes the steps of one fine-tuning, and saves them.

    Without `steps`, it lasts for `epochs` passes over the data. Among `ranks` it is rank 0's,
    which alone reads the data and saves. The others `follow`.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        *,
        data: Sequence[str | os.PathLike[str]],
        output: str | os.PathLike[str],
        format: str | None = None,
        steps: int | None = None,
        epochs: int = 1,
        save_every: int = 100,
        recomputes: bool = False,
        config: ConfigLike = None,
        ranks: Ranks | None = None,
    ) -> None:
        for name, value in (("steps", steps), ("epochs", epochs), ("save-every", save_every)):
            if value is not None and value < 1:
                raise ValueError(f"--{name} is {value}; set it to 1 or more")
        if isinstance(model._parameters, StreamedParameters):
            config = lean_config(config)
        dataset = open_dataset(data, format=format, config=config)
        store, path = open_store(data[0], config=config)
        self._source = store.describe(path) + (" and the other data" if len(data) > 1 else "")
        self._new_loader = functools.partial(
            dataset.loader,
            recipe.batch_size,
            shuffle=recipe.shuffle,
            seed=recipe.seed,
            collate=list,
        )
        self._loader = self._new_loader()
        self.total_steps = steps or epochs * math.ceil(len(dataset) / recipe.batch_size)
        if not self.total_steps:
            raise self._no_records()
        self.examples = ExampleMaker(
            model, field=recipe.field, max_length=recipe.max_length, source=self._source
        )
        self._ranks = ranks
        self._announce((recipe, self.total_steps))
        self._trainer = Trainer(
            model,
            recipe,
            total_steps=self.total_steps,
            recomputes=recomputes,
            ranks=ranks,
            longest_record=self._longest_record,
        )
        self._save_every = save_every
        self.output = Output(output, model, recipe, config=config)
        self.place = self.output.start(self._trainer)
        if self.place.loader is not None:
            self._loader.load_state_dict(self.place.loader)
        self._saved_step = self.place.step
        self._trainer.copy_first_rank()

    def __iter__(self) -> Iterator[StepReport]:
        if self.place.step >= self.total_steps:
            self.output.save_result(self._trainer)
        empty_passes = 0  # a resumed epoch may have no batch left, but the next must have
        while self.place.step < self.total_steps:
            if (empty_passes := empty_passes + 1) > 2:
                raise self._no_records()
            for records in self._loader:
                empty_passes = 0
                yield self._step(records)
                if self.place.step >= self.total_steps:
                    break

    def _step(self, records: list) -> StepReport:
        batch = self.examples.batch(records)
        try:
            self._trainer.require_room(batch)
        except BudgetError:  # a larger budget can then go on from here
            if self.place.loss is not None and self.place.step > self._saved_step:
                self._save()
            raise
        self._announce(batch)
        loss, step = self._trainer.step(batch), self._trainer.steps_taken
        latest_loss = self.place.loss if loss is None else loss
        self.place = RunPosition(step, latest_loss, self._loader.state_dict())
        if step == self.total_steps and self.place.loss is None:
            raise ValueError(
                f"no record read from {self._source} had anything to learn from: a chat needs an "
                "assistant's turn that begins within --max-length, and text must not be empty"
            )
        saves = self.place.loss is not None and (
            step == self.total_steps or not step % self._save_every
        )
        if saves:
            self._save()
        return StepReport(step, loss, int((batch.labels != IGNORED).sum()), saves)

    def _longest_record(self) -> int:
        """In tokens. If the run has too many records to look through, the most that are allowed."""
        longest, seen = 0, 0
        for records in itertools.islice(self._new_loader(), self.total_steps):
            longest = max(longest, labelled_length(self.examples.batch(records).labels) + 1)
            if (seen := seen + len(records)) > _SURVEYED_RECORDS:
                return self.examples.max_length
        return longest

    def _save(self) -> None:
        self.output.save(self._trainer, self.place)
        self._saved_step = self.place.step

    def _announce(self, message: object) -> None:
        if self._ranks:
            self._ranks.broadcast(message)

    def _no_records(self) -> ValueError:
        return ValueError(f"{self._source} has no records; check --data")


def follow(model: Model, recipe: Recipe, ranks: Ranks, *, recomputes: bool) -> None:
    """Takes this rank's part in every step of rank 0's run."""
    first_recipe, total_steps = ranks.broadcast()
    if recipe != first_recipe:
        raise ValueError("the training options differ from rank 0's; give every rank the same")
    trainer = Trainer(model, recipe, total_steps=total_steps, recomputes=recomputes, ranks=ranks)
    trainer.copy_first_rank()
    while trainer.steps_taken < total_steps:
        batch: Batch = ranks.broadcast()
        trainer.step(batch)
