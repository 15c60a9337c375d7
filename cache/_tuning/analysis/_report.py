"""The whole study of one trace: which settings are tried, and what is reported."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..._base import format_setting, format_size
from ..._disk import disk_cap
from ..._settings import CacheConfig
from .. import _trace_format as form
from . import _advice
from ._advice import Advice
from ._by_prefix import advise_by_prefix, with_tables
from ._events import Trace
from ._link import Link, shows_bandwidth
from ._outcomes import Outcome, Predictor
from ._staleness import StalenessOutcome, replay_questions
from ._steps import MAX_STEPS

_BLOCK_SIZES = (2**16, 2**18, 2**20, 2**22, 2**24)
_SHARES = (1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)  # of the working set
_STALENESS_LIMITS = (0.0, 10.0, 60.0, 300.0, 3600.0, math.inf)
_MIN_CACHED_BLOCKS = 4
_BUSIEST = 10


@dataclass(frozen=True, kw_only=True)
class ObjectUse:
    url: str
    size: int
    reads: int
    bytes_read: int


@dataclass(frozen=True, kw_only=True)
class TraceSummary:
    reads: int
    bytes_read: int
    objects: int
    processes: int
    seconds: float
    working_set_bytes: int  # at the recommended block size
    local_copy_bytes: int  # the most that one process held at once
    memory_bytes: int
    busiest_objects: list[ObjectUse]


@dataclass(frozen=True, kw_only=True)
class Report:
    link: Link
    recommendations: list[Advice]
    by_prefix: list[Advice] = field(default_factory=list)
    trace: TraceSummary | None = None
    current: Outcome | None = None
    recommended: Outcome | None = None
    by_disk_size: list[Outcome] = field(default_factory=list)
    by_block_size: list[Outcome] = field(default_factory=list)
    by_staleness: list[StalenessOutcome] = field(default_factory=list)
    sampled: bool = False
    notes: list[str] = field(default_factory=list)


def report_on_link(link: Link, config: CacheConfig) -> Report:
    block = _advice.advise_block_size_for(link, config)
    concurrency = _advice.advise_concurrency(link, int(block.value), config)
    return Report(link=link, recommendations=[block, concurrency])


def report_on_trace(
    trace: Trace,
    config: CacheConfig,
    link: Link,
    *,
    max_disk: int | None = None,
    disk_sizes: Sequence[int] = (),
    exact: bool = False,
) -> Report:
    predictor = Predictor(trace, config, link, exact=exact)
    most = max(config.disk_bytes, _free_bytes(config) // 2) if max_disk is None else max_disk
    least = _least_disk_bytes(trace, predictor)
    if max_disk is not None and max_disk < least:
        raise ValueError(
            f"the traced program holds local copies that need {format_size(least)} at once, so it "
            f"would fail within --max-disk; allow {format_setting('disk_bytes', least)} or more"
        )
    most = max(most, least)
    largest = max(most, config.memory_bytes) // _MIN_CACHED_BLOCKS

    def outcome_for(predictor: Predictor, size: int) -> Outcome:
        limit = _advice.choose_disk_bytes(predictor.working_set(size), config.disk_bytes, most)
        outcome = predictor.outcome(size, max(limit, least))
        if exact:  # when the steps of every size may not fit in memory together
            predictor.keep_only(config.block_size)
        return outcome

    def study(part: Trace) -> list[Outcome]:
        its_own = Predictor(part, config, link, exact=exact, max_steps=MAX_STEPS // 4)
        return [outcome_for(its_own, size) for size in sizes]

    sizes = sorted({config.block_size, *(it for it in _BLOCK_SIZES if it <= largest)})
    by_block_size = [outcome_for(predictor, size) for size in sizes]
    current = predictor.outcome(config.block_size, config.disk_bytes)
    if tables := config.block_size and advise_by_prefix(trace, config, study):
        predictor = Predictor(with_tables(trace, tables), config, link, exact=exact)
        block, chosen = _advice.keep_block_size(config), outcome_for(predictor, config.block_size)
    else:
        block = _advice.advise_block_size(by_block_size, config)
        chosen = next(it for it in by_block_size if it.block_size == block.value)
    predictor.keep_only(config.block_size, chosen.block_size)
    working_set = predictor.working_set(chosen.block_size)
    disk = _advice.advise_disk_bytes(
        chosen,
        working_set=working_set,
        current=config.disk_bytes,
        ceiling="the volume's free space" if max_disk is None else "--max-disk",
        bytes_if_all_fits=predictor.bytes_if_all_fits(chosen.block_size),
    )
    by_disk_size = [
        predictor.outcome(size, limit)
        for size in sorted({config.block_size, chosen.block_size} - {0})
        for limit in sorted(set(disk_sizes))
        or _disk_sizes(predictor.working_set(size), max(size, least))
    ]
    limits = sorted({config.max_staleness, *_STALENESS_LIMITS})
    by_staleness = replay_questions(trace.questions, limits, link)
    recommendations = [disk, block, _advice.advise_staleness(by_staleness, config)]
    if link.source == "probe":
        recommendations.append(_advice.advise_concurrency(link, chosen.block_size, config))
    return Report(
        link=link,
        recommendations=recommendations,
        by_prefix=tables or [],
        trace=_summarize(trace, config, working_set),
        current=current,
        recommended=chosen,
        by_disk_size=by_disk_size,
        by_block_size=by_block_size,
        by_staleness=by_staleness,
        sampled=predictor.is_sampled,
        notes=_notes(trace, config, link, least_disk_bytes=least, is_sampled=predictor.is_sampled),
    )


def _least_disk_bytes(trace: Trace, predictor: Predictor) -> int:
    """A local copy cannot be evicted while it is in use, and is refused if it does not fit."""
    held = trace.copies.held_bytes
    return held and _advice.round_up(held + predictor.spare_bytes)


def _free_bytes(config: CacheConfig) -> int:
    folder = next(it for it in (config.cache_dir, *config.cache_dir.parents) if it.exists())
    return shutil.disk_usage(folder).free // 10**9 * 10**9


def _disk_sizes(working_set: int, floor: int) -> list[int]:
    sizes = sorted({_advice.round_up(working_set * share) for share in _SHARES})
    return [size for size in sizes[:-1] if size > floor] + sizes[-1:]


def _summarize(trace: Trace, config: CacheConfig, working_set: int) -> TraceSummary:
    events, count = trace.events, len(trace.objects)
    reads, sizes = np.zeros(count, np.int64), np.zeros(count)
    for at in range(0, len(events.kind), 2**20):  # in slices, since bincount widens its inputs
        part = slice(at, at + 2**20)
        is_read = events.kind[part] <= form.MAP
        subject = events.subject[part][is_read]
        reads += np.bincount(subject, minlength=count)
        sizes += np.bincount(subject, events.length[part][is_read], minlength=count)
    busiest = [
        ObjectUse(url=it.url, size=it.size, reads=int(reads[at]), bytes_read=int(sizes[at]))
        for at in np.argsort(-sizes, kind="stable")[:_BUSIEST]
        if reads[at] and (it := trace.objects[at])
    ]
    return TraceSummary(
        reads=int(reads.sum()),
        bytes_read=int(sizes.sum()),
        objects=int((reads > 0).sum()),
        processes=trace.processes,
        seconds=trace.seconds,
        working_set_bytes=working_set,
        local_copy_bytes=trace.copies.held_bytes,
        memory_bytes=config.memory_bytes,
        busiest_objects=busiest,
    )


def _notes(
    trace: Trace, config: CacheConfig, link: Link, *, least_disk_bytes: int, is_sampled: bool
) -> list[str]:
    least, cap = format_setting("disk_bytes", least_disk_bytes), disk_cap(config)
    notes = {
        f"With less than {least} of disk, its local copies are refused.": least_disk_bytes,
        f"The folder has a limit of {format_size(cap)}, which outranks disk_bytes; "
        "`millpond cache limit` changes it.": cap != config.disk_bytes,
        "The trace holds no fetch, so the link is assumed; --probe URL measures it.": (
            link.source == "assumed"
        ),
        "Its fetches were too short to time, so the bandwidth is assumed; --probe measures it.": (
            link.source == "trace" and not shows_bandwidth(trace)
        ),
        "The trace is long, so these figures come from a sample; --exact replays all of it.": (
            is_sampled
        ),
        f"{trace.damaged:,} damaged parts of the trace were left out.": trace.damaged,
        f"The trace is too long, so only its first {int(100 * trace.share_read)}% was read.": (
            trace.share_read < 1
        ),
        "Objects whose prefix table sets block_size keep that size in every row.": any(
            it.block_size is not None for it in trace.objects
        ),
    }
    return [note for note, applies in notes.items() if applies]
