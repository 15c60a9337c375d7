"""Brings missing blocks into the tiers: concurrently, and once for all threads and processes."""

import resource
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from .._base import Workers, start_afresh_after_forks
from .._disk import Draft
from ._pacing import blocks_per_request
from ._source import BlockSource, RangeIgnoredError
from ._sweep import Sweeps
from ._tiers import Tiers

_CHUNK_BYTES = 2**21  # the page cache makes huge pages only of writes this large


@dataclass(eq=False)
class _Job:
    """Neighbouring blocks that one request can bring."""

    source: BlockSource
    fetches: dict[int, "PendingFetch"] = field(default_factory=dict)
    urgent: bool = False
    started: bool = False


class PendingFetch(Future[bytes | None]):
    """A block on its way. The result is its bytes, or None for "look in the tiers again"."""

    def __init__(self, job: _Job) -> None:
        super().__init__()
        self.job: _Job | None = job
        self.wants_bytes = False


class Fetcher:
    def __init__(self, tiers: Tiers, *, concurrency: int, room_bytes: int) -> None:
        self._tiers, self._workers = tiers, Workers(concurrency)
        spare_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._max_merged = max(1, spare_files // concurrency)
        self._sweeps = Sweeps(tiers, room_bytes, deliver=self._deliver)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()  # guards the table, and the jobs' flags
        self._fetches: dict[str, PendingFetch] = {}
        self._queued: dict[BlockSource, set[_Job]] = {}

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
        found: dict[int, tuple[PendingFetch, bool]] = {}
        to_queue: list[_Job] = []
        backlog = len(self._fetches) + len(indexes)
        merged = blocks_per_request(backlog, source.block_size, self._workers.limit, bulk=bulk)
        merged = min(merged, self._max_merged)
        newest = _Job(source)
        with self._lock:
            for index in indexes:
                name = source.block_name(index)
                fetch = self._fetches.get(name)
                is_new = fetch is None
                if fetch is None:
                    if index - 1 not in newest.fetches or len(newest.fetches) >= merged:
                        newest = _Job(source, urgent=urgent)
                        to_queue.append(newest)
                        self._queued.setdefault(source, set()).add(newest)
                    fetch = self._fetches[name] = newest.fetches[index] = PendingFetch(newest)
                elif urgent and (job := fetch.job) and not job.started and [job] != to_queue[-1:]:
                    # It runs from whichever place comes first. Queuing an urgent one again
                    # revives it if Ctrl-C stopped its maker from queuing it.
                    job.urgent = True
                    to_queue.append(job)
                fetch.wants_bytes |= wants_bytes
                found[index] = fetch, is_new
        for job in to_queue:
            self._workers.run(partial(self._run, job), urgent=urgent)
        return found

    def cancel(self, source: BlockSource) -> None:
        """Drop the source's prefetches that have not started."""
        with self._lock:
            jobs = [job for job in self._queued.get(source, ()) if not job.urgent]
            for job in jobs:
                self._take(job)
        for job in jobs:
            for index in list(job.fetches):
                self._deliver(source, index, None)

    def _take(self, job: _Job) -> bool:
        if job.started:
            return False
        job.started = True
        self._queued[job.source].remove(job)
        if not self._queued[job.source]:
            del self._queued[job.source]
        return True

    def _deliver(
        self, source: BlockSource, index: int, outcome: bytes | BaseException | None
    ) -> None:
        with self._lock:
            fetch = self._fetches.pop(source.block_name(index), None)
            if not fetch or not fetch.job:
                return
            del fetch.job.fetches[index]
            fetch.job = None
        if not self._fetches:  # before the reader goes on, since it may be killed once it is done
            self._tiers.publish_counts()
        if isinstance(outcome, BaseException):
            fetch.set_exception(outcome)
        else:
            fetch.set_result(outcome)

    def _run(self, job: _Job) -> None:
        with self._lock:
            if not self._take(job):
                return
        try:
            try:
                if job.source.supports_ranges:
                    self._fetch_ranges(job)
            except RangeIgnoredError:
                job.source.supports_ranges = False
            for index in list(job.fetches):
                if not self._settle_from_tiers(job, index):
                    self._sweeps.reach(job.source, index, partial(self._settle_from_tiers, job))
        except BaseException as error:
            for index in list(job.fetches):
                self._deliver(job.source, index, error)
            self.cancel(job.source)  # the rest would only fail the same way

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
        self._deliver(source, index, block)
        return True

    def _fetch_ranges(self, job: _Job) -> None:
        disk, frozen = self._tiers.disk, set[int]()
        while job.fetches:
            drafts: dict[int, Draft | None] = {}
            try:
                self._claim_blocks(job, drafts, frozen)
                for run in _runs(drafts):
                    self._transfer(job, run, drafts)
            finally:
                for draft in filter(None, drafts.values()):
                    draft.abandon()
            # Holding no claims by now, we cannot deadlock with the process that we wait for.
            for index in list(job.fetches)[:1]:
                if disk and not disk.folder.await_claim(job.source.block_name(index)):
                    frozen.add(index)

    def _claim_blocks(self, job: _Job, drafts: dict[int, Draft | None], frozen: set[int]) -> None:
        """Enter in `drafts` the blocks that are ours to fetch; None where they cannot be stored."""
        source, disk = job.source, self._tiers.disk
        for index in list(job.fetches):
            if self._settle_from_tiers(job, index):
                continue
            drafts[index] = None
            if not disk or index in frozen:
                continue
            with suppress(OSError):
                claim = disk.claim(source.block_name(index))
                if claim and not self._settle_from_tiers(job, index):
                    passing = index >= source.resident_blocks
                    length = source.block_length(index)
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
        source = job.source
        stop = run[-1] * source.block_size + source.block_length(run[-1])
        with closing(source.open_range(run.start * source.block_size, stop)) as reader:
            for index in run:
                draft, length = drafts[index], source.block_length(index)
                fetch = job.fetches.get(index)
                if draft and draft.alive and not (fetch and fetch.wants_bytes):
                    block = None  # streams to disk, so that a bulk load holds little memory
                    for at in range(0, length, _CHUNK_BYTES):
                        draft.write(reader.read(min(_CHUNK_BYTES, length - at)))
                else:
                    block = reader.read(length)
                    self._tiers.memory.write(source, index, block)
                    if draft:
                        draft.write(block)
                on_disk = bool(draft and block != b"" and not source.retired and draft.publish())
                unread = block is None or not (fetch and fetch.wants_bytes)
                self._tiers.note_fetched(source.block_name(index), unread=unread, on_disk=on_disk)
                if draft:
                    draft.abandon()
                self._deliver(source, index, block)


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
