"""Brings missing blocks into the tiers: concurrently, and once for all threads and processes.

Readers only enter fetches in a table and queue their jobs, which takes no lock. Claims, space and
connections belong to the workers.
"""

import logging
import resource
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from .._base import Task, Workers, in_flight, is_in_flight, start_afresh_after_forks
from .._disk import Draft
from .._settings import CacheConfig
from ._pacing import CHUNK_BYTES, blocks_per_held_request, blocks_per_request, bytes_in_flight
from ._source import BlockSource, RangeIgnoredError
from ._sweep import Sweeps
from ._tiers import Tiers

_MISS = "miss: fetched bytes %d to %d of %s in %.3f s"

_log = logging.getLogger("millpond.cache")
# For a store that reads another through the cache, whose own requests may hold every worker.
_nested_workers = Workers(2**10)


@dataclass(eq=False)
class _Job:
    """Neighbouring blocks that one request can bring. Whoever finds it unqueued may queue it."""

    source: BlockSource
    fetches: dict[int, "PendingFetch"] = field(default_factory=dict)
    urgent: bool = False
    is_queued: bool = False
    cancellations: int = 0  # the source's count when the job was last asked for
    starts: list[object] = field(default_factory=list)  # the first to add an item runs it

    @property
    def is_cancelled(self) -> bool:
        return not self.urgent and self.cancellations != self.source.cancellations


class PendingFetch(Task[bytes | None]):
    """A block on its way. The result is its bytes, or None for "look in the tiers again"."""

    def __init__(self, job: _Job, index: int) -> None:
        super().__init__()
        self.job: _Job | None = job
        self.index, self.name = index, job.source.block_name(index)
        self.wants_bytes = False


class Fetcher:
    """A process's pending fetches, and the workers that claim, download and store their blocks."""

    def __init__(self, tiers: Tiers, config: CacheConfig, *, room_bytes: int) -> None:
        self._tiers, self._workers = tiers, Workers(config.concurrency)
        self._max_bytes = bytes_in_flight(config.memory_bytes, config.concurrency)
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._max_merged = max(1, spare_files // config.concurrency)
        self._sweeps = Sweeps(tiers, config, room_bytes, deliver=self._deliver_passing)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._fetches: dict[str, PendingFetch] = {}

    def request(
        self,
        source: BlockSource,
        indexes: Sequence[int],
        *,
        urgent: bool,
        wants_bytes: bool,
        bulk: bool = False,
    ) -> dict[int, tuple[PendingFetch, bool]]:
        """A fetch for each block, and whether this call started it."""
        planned = self._plan(source, indexes, bulk=bulk)
        found: dict[int, tuple[PendingFetch, bool]] = {}
        jobs: dict[_Job, None] = {}
        try:
            for index, (fetch, is_new) in planned.items():
                if job := fetch.job:
                    jobs[job] = None
                if is_new and (first := self._fetches.setdefault(fetch.name, fetch)) is not fetch:
                    self._deliver(fetch, None)  # another thread was quicker
                    fetch, is_new = first, False
                    jobs |= {job: None} if (job := first.job) else {}
                fetch.wants_bytes = fetch.wants_bytes or wants_bytes
                found[index] = fetch, is_new
            self._queue(jobs, urgent=urgent)
        except BaseException:  # Ctrl-C: what is in the table has to run, and so leave it
            self._queue(jobs, urgent=urgent)
            raise
        return found

    def is_bringing(self, source: BlockSource, index: int) -> bool:
        return source.block_name(index) in self._fetches

    def cancel(self, source: BlockSource) -> None:
        """Drop the source's prefetches that have not started."""
        source.cancellations += 1

    def _plan(
        self, source: BlockSource, indexes: Sequence[int], *, bulk: bool
    ) -> dict[int, tuple[PendingFetch, bool]]:
        """The fetches under way, and new ones in jobs that are whole before anyone sees them."""
        backlog, concurrency = len(self._fetches) + len(indexes), self._workers.limit
        merged = blocks_per_request(backlog, source.block_size, concurrency, bulk=bulk)
        merged = min(merged, self._max_merged)
        if source.holds_replies:
            most = blocks_per_held_request(source.block_size, self._max_bytes, concurrency)
            merged = min(merged, most)
        planned, job = dict[int, tuple[PendingFetch, bool]](), _Job(source)
        for index in indexes:
            if fetch := self._fetches.get(source.block_name(index)):
                if not fetch.done():
                    planned[index] = fetch, False
                    continue
                self._forget(fetch)  # it ended while it was being entered
            if index - 1 not in job.fetches or len(job.fetches) >= merged:
                job = _Job(source, cancellations=source.cancellations)
            job.fetches[index] = fetch = PendingFetch(job, index)
            planned[index] = fetch, True
        return planned

    def _queue(self, jobs: Iterable[_Job], *, urgent: bool) -> None:
        """A job may be queued twice, and runs from whichever place comes first."""
        for job in jobs:
            job.cancellations = job.source.cancellations
            job.urgent = job.urgent or urgent
            if job.starts:
                continue
            if is_in_flight():
                _nested_workers.submit(partial(self._run, job))
            elif urgent or not job.is_queued:
                self._workers.run(partial(self._run, job), urgent=urgent)
            job.is_queued = True

    def _forget(self, fetch: PendingFetch) -> None:
        if self._fetches.get(fetch.name) is fetch:
            self._fetches.pop(fetch.name, None)

    def _deliver(self, fetch: PendingFetch, outcome: bytes | BaseException | None) -> None:
        self._forget(fetch)
        if not self._fetches:  # before the reader goes on, since it may be killed once it is done
            self._tiers.publish_counts()
        if isinstance(outcome, BaseException):
            fetch.set_exception(outcome)
        else:
            fetch.set_result(outcome)
        if job := fetch.job:
            job.fetches.pop(fetch.index, None)
            fetch.job = None

    def _deliver_passing(self, source: BlockSource, index: int, block: bytes) -> None:
        if fetch := self._fetches.get(source.block_name(index)):
            self._deliver(fetch, block)

    def _deliver_all(self, job: _Job, outcome: BaseException | None) -> None:
        for fetch in list(job.fetches.values()):
            self._deliver(fetch, outcome)

    def _run(self, job: _Job) -> None:
        job.starts.append(start := object())
        if job.starts[0] is not start:
            return
        try:
            if job.is_cancelled:
                self._deliver_all(job, None)
            try:
                if job.source.supports_ranges:
                    self._fetch_ranges(job)
            except RangeIgnoredError:
                job.source.supports_ranges = False
            for index in list(job.fetches):
                if not self._settle_from_tiers(job, index):
                    self._sweeps.reach(job.source, index, partial(self._settle_from_tiers, job))
            self._deliver_all(job, None)
        except BaseException as error:
            _log.debug("a fetch from %s failed: %r", job.source, error)
            self.cancel(job.source)  # the rest would only fail the same way
            self._deliver_all(job, error)

    def _settle_from_tiers(self, job: _Job, index: int) -> bool:
        """Whether the block needs no fetch, because someone else has brought it meanwhile."""
        source, block = job.source, None
        if not (fetch := job.fetches.get(index)):
            return True
        if not self._tiers.has(source, index):
            return False
        if fetch.wants_bytes:
            block = self._tiers.read(source, index, 0, source.block_size)
            if block is None:
                return False
        self._deliver(fetch, block)
        return True

    def _fetch_ranges(self, job: _Job) -> None:
        disk, stalled = self._tiers.disk, set[int]()
        while job.fetches:
            drafts: dict[int, Draft | None] = {}
            with self._turn_for(job):
                if job.is_cancelled:
                    self._deliver_all(job, None)
                try:
                    self._claim_blocks(job, drafts, stalled)
                    for run in _runs(drafts):
                        self._transfer(job, run, drafts)
                finally:
                    for draft in filter(None, drafts.values()):
                        draft.abandon()
            # Holding no claims by now, we cannot deadlock with the process that we wait for.
            for index in list(job.fetches)[:1]:
                if disk and not disk.folder.await_claim(job.source.block_name(index)):
                    stalled.add(index)

    def _turn_for(self, job: _Job) -> AbstractContextManager[None]:
        size = sum(map(job.source.block_length, list(job.fetches)))
        return in_flight(
            self._workers.limit,
            size=size if job.source.holds_replies else min(size, CHUNK_BYTES),
            max_bytes=self._max_bytes,
            is_urgent=lambda: job.urgent,
        )

    def _claim_blocks(self, job: _Job, drafts: dict[int, Draft | None], stalled: set[int]) -> None:
        """Enter in `drafts` the blocks that are ours to fetch; None where they cannot be stored."""
        source, disk = job.source, self._tiers.disk
        for index in list(job.fetches):
            if self._settle_from_tiers(job, index):
                continue
            drafts[index] = None
            if not disk or index in stalled:
                continue
            with suppress(OSError):
                claim = disk.claim(source.block_name(index))
                if claim and not self._settle_from_tiers(job, index):
                    passing, length = source.is_passing(index), source.block_length(index)
                    drafts[index] = disk.draft(claim, length, source.label, passing=passing)
                    continue
                del drafts[index]
                if claim:
                    claim.release()
        if disk:
            if source.window_bytes:
                disk.space.note_loop(
                    source.key, window_bytes=source.window_bytes, began=source.loop_began
                )
            disk.reserve([draft for draft in drafts.values() if draft])

    def _transfer(self, job: _Job, run: range, drafts: dict[int, Draft | None]) -> None:
        source, started = job.source, monotonic()
        start = run.start * source.block_size
        stop = run[-1] * source.block_size + source.block_length(run[-1])
        with ExitStack() as request:
            reader = request.enter_context(closing(source.open_range(start, stop)))

            def read(count: int) -> bytes:
                data = reader.read(count)
                for each in filter(None, drafts.values()):
                    each.note_progress()
                return data

            for index in run:
                draft, length = drafts[index], source.block_length(index)
                fetch = job.fetches.get(index)
                if draft and draft.alive and not (fetch and fetch.wants_bytes):
                    block = None  # streams to disk, so that a bulk load holds little memory
                    for at in range(0, length, CHUNK_BYTES):
                        draft.write(read(min(CHUNK_BYTES, length - at)))
                else:
                    block = read(length)
                if block is None or not (fetch and fetch.wants_bytes):
                    self._tiers.note_unread(source.block_name(index))
                if block is not None:
                    self._tiers.memory.write(source, index, block)
                    if draft:
                        draft.write(block)
                on_disk = bool(draft and block != b"" and not source.retired and draft.publish())
                self._tiers.note_fetched(on_disk=on_disk)
                if draft:
                    draft.abandon()
                if index == run[-1]:  # its reader may want the connection at once, or may exit
                    request.close()
                    _log.debug(_MISS, start, stop, source, monotonic() - started)
                if fetch:
                    self._deliver(fetch, block)


def _runs(indexes: Iterable[int]) -> Iterator[range]:
    """Ascending indexes, grouped into stretches without a gap."""
    run = range(0)
    for index in indexes:
        if run and index != run.stop:
            yield run
            run = range(0)
        run = range(run.start if run else index, index + 1)
    if run:
        yield run
