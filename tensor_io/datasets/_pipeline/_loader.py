"""Batches of samples, an epoch at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from .._arguments import whole_number
from .._order import MIN_WINDOW_CHUNKS, Order, Place, Plan, Position, Share, locate
from .._shards import ChunkCatalog
from ._batches import NO_BATCH, Batches
from ._finish import Finisher
from ._pool import Pool
from ._stream import SampleRun
from ._streamed import Feed, StreamedEpochs


class Loader(StreamedEpochs, Batches):
    """Made by `Dataset.loader`. Each iteration is one epoch, and the next is the next epoch.

    After an error, the same iterator or the next one goes on where it struck.
    """

    def __init__(
        self,
        catalog: ChunkCatalog,
        finish: Finisher,
        collate: Callable[[list], Any],
        *,
        workers: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(catalog, **options)
        self._finish, self._collate = finish, collate
        self._workers = whole_number("workers", workers, at_least=0)

    def __len__(self) -> int:
        # list() and progress bars ask for a length unbidden, and take TypeError for "unknown".
        is_small = len(self._catalog.weights) <= MIN_WINDOW_CHUNKS
        if self._world_size == 1 and not is_small and self._catalog.needs_scan():
            raise TypeError(
                "the number of batches is not known until every shard has been read; "
                "call len(dataset) to read them now, or open the dataset with an index"
            )
        return super().__len__()

    def _batches_from(self, position: Position) -> Generator[tuple[Any, Position]]:
        plan, make = self._plan(position), partial(self._make, (position.seed, position.epoch))
        with Pool(make, self._workers) as pool, closing(self._runs(plan)) as runs:
            for after, (batch, errors) in pool.map(self._jobs(position, plan, runs)):
                self._finish.note_skipped(errors)
                yield batch[0] if batch else NO_BATCH, after

    def _jobs(
        self, position: Position, plan: Plan, runs: Iterator[SampleRun]
    ) -> Iterator[tuple[Position, tuple[list, list[int]]]]:
        feed = Feed(runs, plan.place)
        for own, long, short in plan.steps:
            found, origins = feed.take(own)
            if len(found) < own:  # only a rank that did not know its length gets here
                if self._drop_last or not found:
                    return
                long = short = len(found)
            position = position.after(long, short, position.place and feed.place)
            yield position, self._finish.sound(found, origins)

    def _make(self, epoch: tuple[int, int], job: tuple[list, list[int]]) -> tuple[list, list[str]]:
        """The batch, if there is one, and the errors that were skipped."""
        samples, errors = self._finish.transform(self._catalog, *job, epoch)
        # Several ranks must stay in step, even if damage has emptied one's batch.
        return [self._collate(samples)] if samples or self._world_size > 1 else [], errors

    def _start_of(self, order: Any) -> Position:
        """For a pipeline, as are the samples below: a single rank's start of an epoch."""
        return Position(**order._asdict()).for_ranks(1)

    def _samples_from(
        self, position: Position
    ) -> Generator[tuple[Any, int, Callable[[], Position]]]:
        """Each sample with its origin, and a function that gives the position after it."""
        taken = 0
        with closing(self._runs(self._plan(position))) as runs:
            for run in runs:
                bare = run._replace(samples=range(len(run.samples)), origins=[])
                after = partial(_position_after, position, taken, bare)
                for used, (sample, origin) in enumerate(zip(*run[:2], strict=True), 1):
                    yield sample, origin, partial(after, used)
                taken += len(run.samples)

    def _samples_in(self, order: Order, share: Share, taken: int) -> Generator[tuple[Any, int]]:
        """The rest of a share, each sample with its origin."""
        windows = order.windows(share)
        plan = Plan(order, windows, Place(*locate(windows, taken)), iter(()))
        with closing(self._runs(plan)) as runs:
            for run in runs:
                yield from zip(run.samples, run.origins, strict=True)


def _position_after(start: Position, taken: int, run: SampleRun, used: int) -> Position:
    return start.after(taken + used, taken + used, run.place_after(used))
