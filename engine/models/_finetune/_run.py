"""A fine-tuning run, from its start or its last save to its end."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from ....tensor_io._mpi import Ranks
from .._budget._account import BudgetError
from .._loading import Url
from .._model import Model
from ._data import Source, Steps, hold_out
from ._examples import IGNORED, Batch, Example, ExampleMaker, batch_of
from ._folders import Places
from ._microbatches import labelled_length, labelled_lengths
from ._output import Output, RunPosition
from ._recipe import Recipe
from ._reports import StepReport
from ._trainer import Trainer

_SURVEYED_RECORDS = 2000


class Pace(NamedTuple):
    """What a run may change when it resumes. Without `steps`, it lasts for `epochs`."""

    steps: int | None
    epochs: int
    save_every: int
    validate_every: int
    recomputes: bool


class _Validation(NamedTuple):
    batch: Batch


class TrainingRun:
    """Takes the steps of one fine-tuning, and saves them.

    Among `ranks` it is rank 0's, which alone reads the data and saves. The others `follow`.
    """

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        pace: Pace,
        places: Places,
        *,
        data: Source,
        validation: Source | None,
        output: Url,
        ranks: Ranks | None,
    ) -> None:
        self._recipe, self._pace, self._ranks = recipe, pace, ranks
        self.output = Output(output, model, recipe, places)
        self._maker = ExampleMaker(model, recipe, prefers_text=self.output.prefers_text)
        self._examples, self._source = data.examples(self._maker, places), data.describe(places)
        self._held_out = None if validation is None else validation.examples(self._maker, places)
        if recipe.hold_out:
            self._examples, self._held_out = hold_out(self._examples, recipe)
        self._steps = Steps(self._examples, recipe)
        self.total_steps = pace.steps or self._steps.count(pace.epochs)
        if not self.total_steps:
            raise self._no_records()
        self._announce((recipe, self.total_steps))
        self._trainer = Trainer(
            model,
            recipe,
            total_steps=self.total_steps,
            recomputes=pace.recomputes,
            ranks=ranks,
            longest_record=self._longest_record,
        )
        self.place = self.output.start(self._trainer)
        if self.place.loader is not None:
            self._steps.resume(self.place.loader)
        self._saved_step = self.place.step
        self.truncated = 0  # records so far that were cut to the length
        self._trainer.copy_first_rank()

    def __iter__(self) -> Iterator[StepReport]:
        """With validation, a new run first reports its loss as step 0."""
        if self.place.step >= self.total_steps:
            self.output.save_result(self._trainer)
        elif not self.place.step and self._held_out is not None:
            self._log(report := StepReport(0, self.total_steps, validation_loss=self._validate()))
            yield report
        empty_passes = 0  # a resumed epoch may have no batch left, but the next must have
        while self.place.step < self.total_steps:
            if (empty_passes := empty_passes + 1) > 2:
                raise self._no_records()
            for examples in self._steps:
                empty_passes = 0
                yield self._step(examples)
                if self.place.step >= self.total_steps:
                    break
        self._announce(None)

    def _step(self, examples: list[Example]) -> StepReport:
        batch, trainer, started = batch_of(examples), self._trainer, time.perf_counter()
        self.truncated += sum(each.is_cut for each in examples)
        try:
            trainer.require_room(batch)
        except BudgetError:  # a larger budget can then go on from here
            self._save_progress()
            raise
        self._announce(batch)
        loss, step = trainer.step(batch), trainer.steps_taken
        speed = int(labelled_lengths(batch.labels).sum()) / (time.perf_counter() - started)
        self.place = RunPosition(step, self.place.loss if loss is None else loss, self._steps.state)
        is_last = step == self.total_steps
        if is_last and self.place.loss is None:
            raise _nothing_to_learn(f"no record read from {self._source}")
        validates = self._held_out is not None and (is_last or not step % self._pace.validate_every)
        report = StepReport(
            step,
            self.total_steps,
            loss=loss,
            tokens=int((batch.labels != IGNORED).sum()),
            learning_rate=float(trainer.schedule(step - 1)),
            gradient_norm=trainer.gradient_norm,
            tokens_per_second=speed,
            validation_loss=self._validate() if validates else None,
            saved=self.place.loss is not None and (is_last or not step % self._pace.save_every),
        )
        self._log(report)
        if report.saved:
            self._save_progress()
        return report

    def _log(self, report: StepReport) -> None:
        entry = dataclasses.asdict(report)
        self.output.log({k: v for k, v in entry.items() if k not in ("total_steps", "saved")})

    def _validate(self) -> float:
        """The mean over all the learned tokens of the records that are held out."""
        assert self._held_out is not None
        loss, tokens = 0.0, 0
        try:
            for examples in Steps(self._held_out, dataclasses.replace(self._recipe, shuffle=False)):
                self._trainer.require_room(batch := batch_of(examples))
                self._announce(_Validation(batch))
                loss += self._trainer.summed_loss(batch)
                tokens += int((batch.labels != IGNORED).sum())
            if not tokens:
                raise _nothing_to_learn("no record for validation")
        except (ValueError, OSError):  # the steps themselves were sound
            self._save_progress()
            raise
        return loss / tokens

    def _longest_record(self) -> int:
        """In tokens. If the run has too many records to look through, the most that are allowed."""
        longest, seen = 0, 0
        own = itertools.islice(Steps(self._examples, self._recipe), self.total_steps)
        held = () if self._held_out is None else Steps(self._held_out, self._recipe)
        for examples in itertools.chain(own, held):
            longest = max(longest, labelled_length(batch_of(examples).labels) + 1)
            if (seen := seen + len(examples)) > _SURVEYED_RECORDS:
                return self._maker.max_length
        return longest

    def _save_progress(self) -> None:
        if self.place.loss is not None and self.place.step > self._saved_step:
            self.output.save(self._trainer, self.place)
            self._saved_step = self.place.step

    def _announce(self, message: object) -> None:
        if self._ranks:
            self._ranks.broadcast(message)

    def _no_records(self) -> ValueError:
        return ValueError(f"{self._source} has no records; check `data`")


def _nothing_to_learn(subject: str) -> ValueError:
    return ValueError(
        f"{subject} had anything to learn from: a chat needs an assistant's turn that begins "
        "within `max_length`, and text must not be empty"
    )


def follow(model: Model, recipe: Recipe, ranks: Ranks, *, recomputes: bool) -> None:
    """Takes this rank's part in every step and validation of rank 0's run."""
    first_recipe, total_steps = ranks.broadcast()
    if recipe != first_recipe:
        raise ValueError("the training options differ from rank 0's; give every rank the same")
    trainer = Trainer(model, recipe, total_steps=total_steps, recomputes=recomputes, ranks=ranks)
    trainer.copy_first_rank()
    while (message := ranks.broadcast()) is not None:
        if isinstance(message, _Validation):
            trainer.summed_loss(message.batch)
        else:
            trainer.step(message)
