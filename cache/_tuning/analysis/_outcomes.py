"""What a trace would have cost under given settings."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._blocks import has_room_for
from ..._disk import FIXED_BYTES, record_charge
from ..._settings import CacheConfig
from .. import _trace_format as form
from ._events import Trace
from ._link import Link
from ._optimum import best_possible
from ._replay import Counts, Replay, TooManyBlocksError
from ._steps import MAX_STEPS, Step, Steps, steps_of

_RECORD_BYTES = record_charge(512, " " * 96)
_UNLIMITED = 2**62
_COARSENING = 8


@dataclass(frozen=True, kw_only=True)
class Outcome:
    block_size: int
    disk_bytes: int
    hit_rate: float  # hits / (hits + misses), as `CacheStats` counts them
    bytes_fetched: int
    requests: int  # for data
    wait_seconds: float
    optimal_hit_rate: float
    optimal_bytes_fetched: int


class Predictor:
    """Replays with the config's `memory_bytes` and `concurrency`."""

    def __init__(
        self,
        trace: Trace,
        config: CacheConfig,
        link: Link,
        *,
        exact: bool,
        max_steps: int = MAX_STEPS,
    ) -> None:
        self._trace, self._config, self._link = trace, config, link
        self._max_steps = np.inf if exact else max_steps
        self._record_bytes = len(np.unique(trace.questions.topic)) * _RECORD_BYTES
        self._samples: dict[int, Steps] = {}
        self._counts: dict[tuple[int, int], Counts] = {}
        self._min_strides: dict[int, int] = {}
        self.is_sampled = False

    def keep_only(self, *block_sizes: int) -> None:
        """Free the steps of other block sizes."""
        self._samples = {size: it for size, it in self._samples.items() if size in block_sizes}

    @property
    def spare_bytes(self) -> int:
        """What is needed beside the data."""
        return self._record_bytes + FIXED_BYTES

    def working_set(self, block_size: int) -> int:
        """The `disk_bytes` with which nothing is evicted."""
        if not block_size:
            return 0
        peak = self._replay(block_size, _UNLIMITED).peak_disk_bytes
        copies = self._trace.copies
        return max(int(peak) + copies.overhead_bytes, copies.held_bytes) + self.spare_bytes

    def outcome(self, block_size: int, disk_bytes: int) -> Outcome:
        if not 0 < block_size <= max(disk_bytes, self._config.memory_bytes):
            return self._uncached(block_size, disk_bytes)
        # Read-ahead takes up to half of the room, so a cache acts as endless only beyond that.
        is_endless = disk_bytes >= max(2 * self.working_set(block_size), 2**29)
        is_endless &= self._sample(block_size, disk_bytes) is self._samples[block_size]
        counts = self._replay(block_size, _UNLIMITED if is_endless else disk_bytes)
        sample = _as_read(self._sample(block_size, disk_bytes), counts)
        best_bytes, best_misses = best_possible(sample, disk_bytes + int(counts.peak_memory_bytes))
        hits = max(0, sample.lookups - counts.first_reads)
        return Outcome(
            block_size=block_size,
            disk_bytes=disk_bytes,
            hit_rate=hits / max(hits + counts.misses, 1),
            bytes_fetched=round(counts.bytes_fetched),
            requests=round(counts.requests),
            wait_seconds=counts.wait_seconds,
            optimal_hit_rate=max(0, sample.lookups - best_misses) / max(sample.lookups, 1),
            optimal_bytes_fetched=round(best_bytes),
        )

    def bytes_if_all_fits(self, block_size: int) -> int:
        return self.outcome(block_size, _UNLIMITED).bytes_fetched

    def _sample(self, block_size: int, disk_bytes: int) -> Steps:
        if block_size not in self._samples:
            stride = self._min_strides.get(block_size, 1)
            sample = steps_of(self._trace, block_size, max_steps=self._max_steps, min_stride=stride)
            self._samples[block_size] = sample
            self.is_sampled |= sample.stride > 1 or sample.is_thinned
        sample, too_large = self._samples[block_size], set[int]()
        for loop in self._trace.loops:
            if not has_room_for(sum(sample.layout.sizes[it] for it in loop.objects), disk_bytes):
                too_large.update(loop.objects)
        return sample.without_room_for(too_large) if too_large else sample

    def _replay(self, block_size: int, disk_bytes: int) -> Counts:
        while (block_size, disk_bytes) not in self._counts:
            config = dataclasses.replace(self._config, disk_bytes=disk_bytes)
            sample = self._sample(block_size, disk_bytes)
            # One step can read far ahead, so their number alone does not bound the work.
            replay = Replay(
                self._trace,
                sample,
                config,
                self._link,
                record_bytes=self._record_bytes,
                spare_blocks=2 * (self._max_steps + len(sample.steps)),
            )
            try:
                counts = replay.run()
            except TooManyBlocksError:
                self._sample_fewer(block_size, sample.stride * _COARSENING)
            else:
                self._counts[block_size, disk_bytes] = counts
        return self._counts[block_size, disk_bytes]

    def _sample_fewer(self, block_size: int, stride: int) -> None:
        self._min_strides[block_size] = stride
        del self._samples[block_size]
        self._counts = {key: it for key, it in self._counts.items() if key[0] != block_size}

    def _uncached(self, block_size: int, disk_bytes: int) -> Outcome:
        """With nowhere to keep a block, each read is one request for its own bytes."""
        events, link = self._trace.events, self._link
        is_read = events.kind <= form.MAP
        reads, size = int(is_read.sum()), int(events.length.sum(where=is_read, dtype=np.int64))
        return Outcome(
            block_size=block_size,
            disk_bytes=disk_bytes,
            hit_rate=0,
            bytes_fetched=size,
            requests=reads,
            wait_seconds=reads * link.latency_seconds + size / link.stream_bytes_per_second,
            optimal_hit_rate=0,
            optimal_bytes_fetched=size,
        )


def _as_read(sample: Steps, counts: Counts) -> Steps:
    """With a step for each page in place of those that pages served."""
    if not counts.page_reads:
        return sample
    steps = list[Step]()
    for number, step in enumerate(sample.steps):
        pages = counts.page_reads.get(number)
        steps += [step] if pages is None else [step._replace(block=page) for page in pages]
    lookups = sample.lookups + round(counts.page_lookups)
    return dataclasses.replace(sample, steps=steps, lookups=lookups)
