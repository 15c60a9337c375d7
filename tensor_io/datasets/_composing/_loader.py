"""Batches from a pipeline, in equal numbers on all ranks and with no messages between them.

If the epoch's length is known, each rank reads its own share. Otherwise no rank can know how much a
filter or a packer would leave of another's data, so all follow one sequence and each keeps its part
of every step.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ..._validation import DamageError, require
from .._arguments import LoaderOptions, whole_number
from .._order import (
    PIPELINE_FORMAT,
    check_state_version,
    count_in,
    damaged_state,
    steps_of,
    warn_of_scan,
)
from .._pipeline import NO_BATCH, Batches, Dropped, Pool
from ._division import Divided, Division
from ._plan import Item, Node, Order, Plan, Run


@dataclasses.dataclass(frozen=True, slots=True)
class _Position:
    order: Order
    mark: Any = None  # the pipeline's, or Divided
    given: int = 0  # samples, before the epoch was divided
    progress: int = 0  # batches since the loader was made or its state loaded
    finished: bool = False

    @property
    def epoch(self) -> int:
        return self.order.epoch

    def at_start_of(self, epoch: int) -> "_Position":
        return _Position(self.order._replace(epoch=epoch))


# The mark and the count after a step, and a job for a worker with this rank's items.
_Job = tuple[tuple[Any, int], tuple[bool, list]]


class PipelineLoader(Batches):
    """Made by `Pipeline.loader`. It is used as a `Loader` is, but has no length."""

    def __init__(
        self,
        node: Node,
        collate: Callable[[list], Any],
        *,
        workers: int = 0,
        epoch_samples: int | None = None,
        **options: Any,
    ) -> None:
        self._options = checked = LoaderOptions.checked(**options)
        super().__init__(_Position(Order(checked.seed, checked.shuffle, checked.shuffle_bytes, 0)))
        if epoch_samples is not None:
            epoch_samples = whole_number("epoch_samples", epoch_samples, at_least=1)
        # How the epoch's length is known, if it is.
        self._division = "stated" if epoch_samples else "counted" if node.keeps_count else None
        self._divides = bool(epoch_samples) or (node.keeps_count and checked.world_size > 1)
        self._plan = Plan(
            epoch_aware=checked.epoch_aware,
            epoch_samples=epoch_samples,
            sharing_ranks=checked.world_size if self._divides else 1,
        )
        self._reader, self._collate = node.reader(self._plan), collate
        self._workers = whole_number("workers", workers, at_least=0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-able, and valid for every rank."""
        position = self._position
        state = {"format": PIPELINE_FORMAT, "version": 1, "finished": position.finished}
        state |= position.order._asdict() | {"given": position.given}
        if not isinstance(position.mark, Divided):
            return state | {"place": self._reader.save(position.order, position.mark)}
        place = position.mark.save(self._plan, self._reader)
        return state | {"division": self._division, "place": place}

    def load_state_dict(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        check_versions: bool = True,
    ) -> None:
        """Go on from a saved place. The batch size, the ranks and the workers may differ.

        With `epoch_samples`, a list of all the ranks' states saves reading their shares again.
        """
        states = state if isinstance(state, list | tuple) and state else [state]
        try:
            first, *others = (self._parsed(each, check_versions) for each in states)
        except DamageError as cause:
            raise damaged_state(cause) from cause
        self._resume_at(_joined(first, others))

    def _parsed(self, state: Any, check_versions: bool) -> _Position:
        check_state_version(state, PIPELINE_FORMAT)
        seed, epoch, given = (count_in(require(state, name)) for name in ("seed", "epoch", "given"))
        size, place = require(state, "shuffle_bytes"), require(state, "place")
        order = Order(seed, bool(require(state, "shuffle")), size and count_in(size), epoch)
        if (division := state.get("division")) is None:
            mark = self._reader.load(place, in_share=False, check_versions=check_versions)
        elif division == self._division:
            mark = Divided.load(
                place, given, self._plan, self._reader, check_versions=check_versions
            )
        else:
            raise ValueError(
                f"the state is of a loader {'with' if division == 'stated' else 'without'} "
                "epoch_samples, or of another pipeline; build the same, or start the epoch anew "
                "with set_epoch"
            )
        return _Position(order, mark, given, finished=bool(require(state, "finished")))

    def _batches_from(self, position: _Position) -> Generator[tuple[Any, _Position]]:
        order, progress = position.order, position.progress
        is_divided = self._divides or isinstance(position.mark, Divided)
        find_jobs = self._jobs_of_share if is_divided else self._jobs_of_sequence
        with (
            Pool(partial(self._work, order), self._workers) as pool,
            closing(find_jobs(Run(self._plan, order, pool), position)) as jobs,
        ):
            for (mark, given), (batch, dropped) in pool.map(jobs):
                for each in dropped:
                    self._plan.note(each)
                progress += 1
                yield batch[0] if batch else NO_BATCH, _Position(order, mark, given, progress)

    def _jobs_of_share(self, run: Run, position: _Position) -> Generator[_Job]:
        reader, place, rank = self._reader, position.mark, self._options.rank
        if not isinstance(place, Divided):
            place = Divided(reader.taken(place), position.given)
        for source in self._plan.sources:
            warn_of_scan(source.catalog)
        division = Division(run, reader, place)
        division.for_ranks(self._options.world_size)
        place, part = division.place, division.part_of(rank)
        mark = division.mark_of(rank, place.marks)
        with closing(reader.items(run._replace(part=part), mark)) as items:
            for size, long, short in steps_of(division.length, place.stages[-1], self._options):
                if len(own := list(itertools.islice(items, size))) < size:
                    raise self._too_few(place.stages[-1].long + len(own), division.length)
                place = place.after(long, short, {} if part.counting else {rank: own[-1].mark})
                yield (place, position.given), (True, [item[:3] for item in own])

    def _too_few(self, given: int, wanted: int) -> ValueError:
        rank, ranks = self._options.rank, self._options.world_size
        stated = self._plan.epoch_samples or wanted
        return ValueError(
            f"rank {rank}'s share of the data has ended after {given:,} of its {wanted // ranks:,} "
            f"samples; set epoch_samples to {stated - wanted + given * ranks:,} or less, and resume"
        )

    def _jobs_of_sequence(self, run: Run, position: _Position) -> Generator[_Job]:
        rank, ranks, given = self._options.rank, self._options.world_size, position.given
        with closing(self._reader.items(run, position.mark)) as items:
            for step in self._steps(items):
                own = step[len(step) * rank // ranks : len(step) * (rank + 1) // ranks]
                given += len(step)
                yield (step[-1].mark, given), (True, [item[:3] for item in own])

    def _steps(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        """The items of one batch on every rank, and at least one for each rank."""
        ranks, drop_last = self._options.world_size, self._options.drop_last
        size = self._options.batch_size * ranks
        spare = ranks if 1 < ranks < size and not drop_last else 0
        held: list[Item] = []
        while True:
            held += itertools.islice(items, size + spare - len(held))
            if len(held) < (size if drop_last else ranks):
                break
            # Too few would be left for a last step, so this one gives some up.
            count = len(held) - ranks if size < len(held) < size + spare else size
            yield held[:count]
            held = held[count:]
        if held and not drop_last:
            warnings.warn(
                f"the epoch's last {len(held)} samples are left out, because they cannot make a "
                f"batch for each of {ranks} ranks; use a batch_size above 1, or accept this with "
                "drop_last=True",
                stacklevel=2,
            )

    def _work(self, order: Order, job: tuple[bool, list]) -> Any:
        """What a worker does: make a batch, or apply the steps before a filter or a packer."""
        is_batch, block = job
        if not is_batch:
            return self._plan.apply_to_block(order, block)
        results = [self._plan.apply(order, *each) if each[2] else each[0] for each in block]
        samples = [each for each in results if type(each) is not Dropped]
        # Several ranks must stay in step, even if errors have emptied one's batch.
        batch = [self._collate(samples)] if samples or self._options.world_size > 1 else []
        return batch, [each for each in results if type(each) is Dropped]


def _joined(first: _Position, others: list[_Position]) -> _Position:
    """One position with the marks of all the ranks that saved these."""

    def step_of(position: _Position) -> object:
        return position.order, position.given, getattr(position.mark, "stages", None)

    if any(step_of(other) != step_of(first) for other in others):
        raise ValueError("the states are of different steps; save all ranks' after the same batch")
    if not isinstance(first.mark, Divided):
        return first
    marks = {rank: mark for each in (first, *others) for rank, mark in each.mark.marks.items()}
    return dataclasses.replace(first, mark=dataclasses.replace(first.mark, marks=marks))
