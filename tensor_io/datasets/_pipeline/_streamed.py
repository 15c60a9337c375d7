"""Epochs whose samples are read in this process, a window at a time."""

from collections.abc import Generator, Iterator

from .._order import Epochs, Place, Plan
from .._shards import CHUNK_BYTES
from ._stream import SampleRun, stream, stream_as_given


class StreamedEpochs(Epochs):
    def _runs(self, plan: Plan) -> Generator[SampleRun]:
        if self._catalog.given_index is not None and not plan.order.shuffle:
            return stream_as_given(self._catalog, plan)
        return stream(self._catalog, plan, self._prefetcher(plan, self._prefetch_bytes()))

    def _working_bytes(self, ahead: int) -> int:
        # The window lies in this process's memory, so the cache holds only what is on its way.
        shard = self._catalog.shards[0]
        block = shard.blob.block_size
        passing = max(ahead, int(self._catalog.weights.max()))
        if shard.reads_blocks_once and CHUNK_BYTES % block == 0:
            return passing
        return passing + 2 * self._window_bytes() * -(-block // CHUNK_BYTES)


class Feed:
    """Cuts runs into batches, and knows the place after the last sample taken."""

    def __init__(self, runs: Iterator[SampleRun], place: Place) -> None:
        self._runs, self._run, self._used = runs, SampleRun([], [], place, place), 0

    def take(self, count: int) -> tuple[list, list[int]]:
        span = slice(self._used, self._used + count)
        found, origins = self._run.samples[span], self._run.origins[span]
        self._used += len(found)
        while len(found) < count and (run := next(self._runs, None)):
            self._run, self._used = run, min(len(run.samples), count - len(found))
            found += run.samples[: self._used]
            origins += run.origins[: self._used]
        return found, origins

    @property
    def place(self) -> Place:
        return self._run.place_after(self._used)
