"""Batches of samples, an epoch at a time."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import Any

from .._order import MIN_WINDOW_CHUNKS, Epochs, Place, Position
from .._shards import CHUNK_BYTES, ChunkCatalog
from ._finish import Finisher
from ._pass import Pass
from ._stream import SampleRun, stream


class Loader(Epochs):
    """Made by `Dataset.loader`. Each iteration is one epoch, and the next is the next epoch.

    After an error, the same iterator or the next one goes on where it struck.
    """

    def __init__(
        self,
        catalog: ChunkCatalog,
        finish: Finisher,
        collate: Callable[[list], Any],
        **options: Any,
    ) -> None:
        super().__init__(catalog, **options)
        self._finish, self._collate = finish, collate

    def __len__(self) -> int:
        # list() and progress bars ask for a length unbidden, and take TypeError for "unknown".
        is_small = len(self._catalog.weights) <= MIN_WINDOW_CHUNKS
        if self._world_size == 1 and not is_small and self._catalog.needs_scan():
            raise TypeError(
                "the number of batches is not known until every shard has been read; "
                "call len(dataset) to read them now, or open the dataset with an index"
            )
        return super().__len__()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        progress = _Progress()
        return Pass(lambda: self._batches(progress), lambda: self._keep_place(progress.iteration))

    def _batches(self, progress: "_Progress") -> Generator[Any]:
        if progress.position is None:
            progress.position, progress.iteration = self._begin()
        position, iteration = progress.position, progress.iteration
        if iteration == self._iteration:
            self._begun = True
        plan = self._plan(position)
        runs = stream(self._catalog.shards, plan, self._prefetcher(plan, self._prefetch_bytes()))
        with contextlib.closing(runs):
            feed = _Feed(runs, plan.place)
            for own, long, short in plan.steps:
                found = feed.take(own)
                if len(found) < own:  # only a rank that did not know its length gets here
                    if self._drop_last or not found:
                        break
                    long = short = len(found)
                samples = self._finish(found)
                # Several ranks must stay in step, even if damage has emptied one's batch.
                is_due = bool(samples) or self._world_size > 1
                batch = self._collate(samples) if is_due else None
                position = position.after(long, short, position.place and feed.place)
                # No call stands between here and the yield, so Ctrl-C cannot lose the batch.
                progress.position = position
                if iteration == self._iteration:
                    self._position = position
                if is_due:
                    yield batch
        if iteration == self._iteration:
            self._position = dataclasses.replace(position, finished=True)

    def _working_bytes(self, ahead: int) -> int:
        # The window lies in this process's memory, so the cache holds only what is on its way.
        shard = self._catalog.shards[0]
        block = shard.blob.block_size
        passing = max(ahead, int(self._catalog.weights.max()))
        if shard.reads_blocks_once and CHUNK_BYTES % block == 0:
            return passing
        return passing + 2 * self._window_bytes() * -(-block // CHUNK_BYTES)


@dataclasses.dataclass(slots=True)
class _Progress:
    """How far one iteration has come. The loader's own position follows only the latest."""

    position: Position | None = None
    iteration: int = -1


class _Feed:
    """Cuts runs into batches, and knows the place after the last sample taken."""

    def __init__(self, runs: Iterator[SampleRun], place: Place) -> None:
        self._runs, self._run, self._used = runs, SampleRun([], place, place), 0

    def take(self, count: int) -> list:
        found = self._run.samples[self._used : self._used + count]
        self._used += len(found)
        while len(found) < count and (run := next(self._runs, None)):
            self._run, self._used = run, min(len(run.samples), count - len(found))
            found += run.samples[: self._used]
        return found

    @property
    def place(self) -> Place:
        samples, start, end = self._run
        if self._used == len(samples):
            return end
        return Place(start.window, start.skip + self._used, start.anchors)
