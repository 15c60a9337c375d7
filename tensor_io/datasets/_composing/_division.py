"""An epoch in which each rank reads only its share of every source.

Ranks send no messages, so this needs the epoch's length in advance. Either it follows from the
sources' lengths, because nothing filters or packs, or the user states it.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Self

from ..._validation import DamageError, expect, require
from .._order import Share, Stage, check_reach, damaged_state, divide, read_stages
from ._plan import Counting, Part, Plan, Reader, Run, counts_in

Taken = list[int]  # of each source


@dataclasses.dataclass(frozen=True, slots=True)
class Divided:
    """A place in such an epoch. `taken` and `marks` stay empty where arithmetic gives them."""

    before: Taken  # while the epoch was read as one sequence
    given_before: int  # how many samples that made
    stages: tuple[Stage, ...] = ()
    taken: tuple[list[Taken], ...] = ()  # for each stage but the last, by rank
    marks: Mapping[int, Any] = dataclasses.field(default_factory=dict)  # in the last, by rank

    def after(self, long: int, short: int, marks: Mapping[int, Any]) -> Self:
        *earlier, last = self.stages
        stage = Stage(last.world_size, last.long + long, last.short + short)
        return dataclasses.replace(self, stages=(*earlier, stage), marks=marks)

    def save(self, plan: Plan, reader: Reader) -> dict[str, Any]:
        return {
            "shape": reader.save(None, None),
            "sources": [source.describe() for source in plan.sources],
            "before": list(self.before),
            "stages": [list(stage) for stage in self.stages],
            "taken": [[list(own) for own in stage] for stage in self.taken],
            "marks": {str(rank): reader.save(None, mark) for rank, mark in self.marks.items()},
        }

    @classmethod
    def load(
        cls, saved: Any, given_before: int, plan: Plan, reader: Reader, *, check_versions: bool
    ) -> Self:
        def load_mark(mark: Any) -> Any:
            return reader.load(mark, in_share=True, check_versions=check_versions)

        load_mark(require(expect(saved, Mapping, "its place"), "shape"))
        if len(sources := require(saved, "sources", list)) != len(plan.sources):
            raise DamageError("it has lost a source")
        for source, described in zip(plan.sources, sources, strict=True):
            source.require_described(described, check_versions=check_versions)
        stages = read_stages(require(saved, "stages", list))
        taken = tuple(
            [counts_in(own, len(sources)) for own in expect(stage, list, "a stage's counts")]
            for stage in require(saved, "taken", list)
        )
        ranks = [stage.world_size for stage in stages[:-1] if plan.epoch_samples]
        marks = require(saved, "marks", dict)
        if list(map(len, taken)) != ranks or not all(str(it).isdecimal() for it in marks):
            raise DamageError("its ranks do not add up")
        before = counts_in(require(saved, "before"), len(sources))
        loaded = {int(rank): load_mark(mark) for rank, mark in marks.items()}
        return cls(before, given_before, stages, taken, loaded)


class Division:
    """The ranks' parts in the last stage of a place. It counts the sources' samples."""

    def __init__(self, run: Run, reader: Reader, place: Divided) -> None:
        self._run, self._reader, self.place = run, reader, place
        self._stated = run.plan.epoch_samples
        self._orders = [source.window_order(run.order) for source in run.plan.sources]
        wholes = [order.everything(counted=True) for order in self._orders]
        stops = [whole.length for whole in wholes]
        if any(taken > stop for taken, stop in zip(place.before, stops, strict=True)):
            raise damaged_state("its place is past the end of the epoch")
        if not self._stated:  # the samples are those that a single rank would have
            counting = Counting(stops, None)
            stops = reader.taken(reader.mark_after(reader.length(counting), counting))
        self._left = [
            order.stretch(whole, start, max(start, stop))
            for order, whole, start, stop in zip(
                self._orders, wholes, place.before, stops, strict=True
            )
        ]
        self._given = place.given_before
        self._shares: list[list[Share]] = []  # by source and by the place in its division
        for number, stage in enumerate(place.stages):
            self._enter(stage)
            if number + 1 < len(place.stages):
                self._leave(place.taken[number] if self._stated else self._all_taken({}))

    @property
    def length(self) -> int:
        """How many samples the last stage has in all, from its start."""
        if not self._stated:
            return sum(share.length for share in self._left)
        left = max(self._stage.long * self._stage.world_size, self._stated - self._given)
        return left - left % self._stage.world_size

    def for_ranks(self, world_size: int) -> None:
        """Make the last stage one of this many ranks."""
        place = self.place
        stages, taken = place.stages, place.taken
        if stages and stages[-1].world_size == world_size:
            return
        if stages and stages[-1].long:
            self._leave(by_rank := self._all_taken(place.marks))
            taken += (by_rank,) if self._stated else ()
        else:
            stages = stages[:-1]
        self._enter(stage := Stage(world_size))
        self.place = dataclasses.replace(place, stages=(*stages, stage), taken=taken, marks={})

    def part_of(self, rank: int) -> Part:
        world_size = self._stage.world_size
        shares = [
            own[(rank - turn) % world_size]
            for own, turn in zip(self._shares, self._turns, strict=True)
        ]
        # With phases of their own, the ranks do not all draw a rare source in the same step.
        counting = Counting([share.length for share in shares], (rank + 0.5) / world_size)
        return Part(shares, None if self._stated else counting)

    def mark_of(self, rank: int, marks: Mapping[int, Any]) -> Any:
        """If the state has not brought it and no arithmetic gives it, the share is read again."""
        part, stage = self.part_of(rank), self._stage
        count = stage.long if rank < self.length % stage.world_size else stage.short
        if part.counting:
            return self._reader.mark_after(count, part.counting)
        if rank in marks or not count:
            return marks.get(rank)
        with closing(self._reader.items(self._run._replace(part=part), None)) as items:
            last = deque(enumerate(itertools.islice(items, count), 1), maxlen=1)
        if not last or last[0][0] < count:
            raise damaged_state("its place is past the end of a rank's share")
        return last[0][1].mark

    def _enter(self, stage: Stage) -> None:
        self._stage = stage
        try:
            check_reach([stage], self.length)
        except DamageError as cause:
            raise damaged_state(cause) from cause
        self._shares = [divide(left, stage.world_size) for left in self._left]
        # Each source's longer shares go to the next ranks in turn, so the totals differ by one.
        lengths = (left.length for left in self._left[:-1])
        self._turns = list(itertools.accumulate(lengths, initial=0))

    def _all_taken(self, marks: Mapping[int, Any]) -> list[Taken]:
        ranks = range(self._stage.world_size)
        return [self._reader.taken(self.mark_of(rank, marks)) for rank in ranks]

    def _leave(self, by_rank: Sequence[Taken]) -> None:
        world_size = self._stage.world_size
        self._given += self._stage.long * world_size
        for source, (order, turn) in enumerate(zip(self._orders, self._turns, strict=True)):
            taken = [by_rank[(at + turn) % world_size][source] for at in range(world_size)]
            self._left[source] = order.left_after(self._shares[source], taken)
