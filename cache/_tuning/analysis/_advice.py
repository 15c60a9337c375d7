"""Settings to recommend, each with its reason."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._base import format_duration, format_setting, format_size
from ..._settings import CacheConfig
from ._link import Link
from ._outcomes import Outcome
from ._staleness import StalenessOutcome

# A new block size orphans all that is cached, and the waits are only estimates.
_WORTHWHILE_SPEEDUP, WORTHWHILE_SECONDS = 1.2, 0.1
_NEARLY_AS_GOOD = 1.1
_HEADROOM = 1.1
_MIN_PROBED_BLOCK, _MAX_PROBED_BLOCK, _MAX_PROBED_CONCURRENCY = 2**20, 2**24, 256


@dataclass(frozen=True, kw_only=True)
class Advice:
    setting: str
    value: float
    current: float
    reason: str
    prefix: str | None = None  # of the table that it belongs in


def advise_block_size(outcomes: Sequence[Outcome], config: CacheConfig) -> Advice:
    """`outcomes` has one for each block size, the current one included."""
    now = next(it for it in outcomes if it.block_size == config.block_size)
    least = min(it.wait_seconds for it in outcomes)
    best = min(  # of those that are about as fast, the one that moves the fewest bytes
        (it for it in outcomes if it.wait_seconds <= least * _NEARLY_AS_GOOD),
        key=lambda it: (it.bytes_fetched, it.wait_seconds),
    )
    gain = now.wait_seconds - best.wait_seconds
    if gain < WORTHWHILE_SECONDS or now.wait_seconds < best.wait_seconds * _WORTHWHILE_SPEEDUP:
        best, reason = now, "No other size cuts the wait enough to be worth refilling the cache."
    else:
        reason = (
            f"Readers would wait {format_duration(best.wait_seconds)} instead of "
            f"{format_duration(now.wait_seconds)}, and fetch {format_size(best.bytes_fetched)} in "
            f"{best.requests:,} requests instead of {format_size(now.bytes_fetched)} in "
            f"{now.requests:,}. Blocks that are cached now would be fetched again."
        )
    return Advice(
        setting="block_size", value=best.block_size, current=config.block_size, reason=reason
    )


def keep_block_size(config: CacheConfig) -> Advice:
    reason = "Kept: the prefixes are read in different ways, so each gets a size of its own."
    size = config.block_size
    return Advice(setting="block_size", value=size, current=size, reason=reason)


def choose_disk_bytes(working_set: int, current: int, most: int) -> int:
    """A limit that is never reached costs nothing, and other programs may rely on it."""
    return min(most, max(current, round_up(working_set * _HEADROOM)))


def advise_disk_bytes(
    chosen: Outcome, *, working_set: int, current: int, ceiling: str, bytes_if_all_fits: int
) -> Advice:
    needed, value = format_size(working_set), chosen.disk_bytes
    if value < working_set:
        reason = (
            f"The most that {ceiling} allows. Holding all that was read takes {needed}, and would "
            f"fetch {format_size(bytes_if_all_fits)} instead of {format_size(chosen.bytes_fetched)}"
            ", then nothing on later runs."
        )
    elif value > current:
        reason = f"All that was read takes {needed}, so no block would be fetched twice."
    else:
        least = format_setting("disk_bytes", min(value, round_up(working_set * _HEADROOM)))
        kept = "Kept" if value == current else f"The most that {ceiling} allows"
        reason = f"{kept}. All that was read takes {needed}, so this program alone needs {least}."
    return Advice(setting="disk_bytes", value=value, current=current, reason=reason)


def advise_staleness(outcomes: Sequence[StalenessOutcome], config: CacheConfig) -> Advice:
    now = next(it for it in outcomes if it.max_staleness == config.max_staleness)
    reason = "Kept: only you know how old an answer may be. "
    if now.revalidations:
        reason += (
            f"It costs {now.revalidations:,} requests and up to "
            f"{format_duration(now.wait_seconds)}. "
            "A prefix table can lift it for objects that never change."
        )
    else:
        reason += "It costs no requests in this trace."
    limit = config.max_staleness
    return Advice(setting="max_staleness", value=limit, current=limit, reason=reason)


def advise_block_size_for(link: Link, config: CacheConfig) -> Advice:
    """With no trace, for reading in bulk: a request should mostly transfer, not wait."""
    idle_bytes = link.latency_seconds * link.stream_bytes_per_second
    size = 2 ** round(math.log2(max(2 * idle_bytes, 1)))
    size = min(max(size, _MIN_PROBED_BLOCK), _MAX_PROBED_BLOCK)
    reason = (
        f"One request could carry {format_size(idle_bytes)} in the time that it takes to start, so "
        f"one for such a block spends {size / (size + idle_bytes):.0%} of its time transferring. "
        "Small scattered reads want less, which a trace would show."
    )
    return Advice(setting="block_size", value=size, current=config.block_size, reason=reason)


def advise_concurrency(link: Link, block_size: int, config: CacheConfig) -> Advice:
    size = block_size or CacheConfig().block_size
    each = size / link.seconds_per_block(size, merged=1, requests_in_flight=1)
    needed = math.ceil(link.total_bytes_per_second / each)
    value = max(2 ** math.ceil(math.log2(1.5 * needed)), CacheConfig().concurrency)
    value = min(value, _MAX_PROBED_CONCURRENCY)
    reason = (
        f"{needed} at a time fill the {format_size(link.total_bytes_per_second)}/s that was "
        f"measured, at {format_size(each)}/s each."
    )
    reason += " The rest is for slow replies and small objects." * (value > needed)
    return Advice(setting="concurrency", value=value, current=config.concurrency, reason=reason)


def round_up(size: float) -> int:
    """To two significant digits."""
    unit = 10 ** max(0, len(str(math.ceil(size))) - 2)
    return math.ceil(size / unit) * unit
