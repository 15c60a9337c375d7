"""How fast a store answers, and so how long a reader waits for a block."""

from dataclasses import dataclass

import numpy as np

from ._events import Trace

_MIN_TIMED_BYTES = 2**18  # a shorter reply says nothing of bandwidth
_FASTEST = 10e9  # bytes a second
_UNQUEUED = 0.25  # the quantile of the best requests, which the others did not hold up


@dataclass(frozen=True, kw_only=True)
class Link:
    latency_seconds: float  # to a reply's first byte
    stream_bytes_per_second: float  # of one request
    total_bytes_per_second: float  # of all together
    source: str  # "probe", "trace" or "assumed"

    def seconds_per_block(self, size: int, *, merged: float, requests_in_flight: float) -> float:
        """A block's share of the wait, where `merged` blocks make one request."""
        alone = self.latency_seconds / merged + size / self.stream_bytes_per_second
        return max(alone / requests_in_flight, size / self.total_bytes_per_second)


# An object store in the reader's own region.
ASSUMED = Link(
    latency_seconds=0.03,
    stream_bytes_per_second=80e6,
    total_bytes_per_second=1250e6,
    source="assumed",
)


def link_in(trace: Trace) -> Link:
    """The link that the trace's own requests met. A warm run made none, and so shows none."""
    size, ended, first_byte, seconds = trace.fetches
    if not len(size):
        return ASSUMED
    # Some clients hand over only whole replies; a question's round trip then tells the latency.
    asked = trace.questions.seconds[trace.questions.seconds > 0]
    latency = min(float(np.quantile(it, _UNQUEUED)) for it in (first_byte, asked) if len(it))
    is_long = size >= _MIN_TIMED_BYTES
    stream, total = ASSUMED.stream_bytes_per_second, ASSUMED.total_bytes_per_second
    if is_long.any():
        moving = seconds - np.minimum(first_byte, latency)
        size, ended = size[is_long], ended[is_long]
        moving = np.maximum(moving[is_long], size / _FASTEST)
        stream = float(np.quantile(size / moving, 1 - _UNQUEUED))
        total = max(stream, _peak_rate(size, ended - moving, ended))
    return Link(
        latency_seconds=latency,
        stream_bytes_per_second=stream,
        total_bytes_per_second=total,
        source="trace",
    )


def shows_bandwidth(trace: Trace) -> bool:
    return bool((trace.fetches.size >= _MIN_TIMED_BYTES).any())


def _peak_rate(size: np.ndarray, began: np.ndarray, ended: np.ndarray) -> float:
    """Bytes a second in the largest stretch in which some transfer was always under way."""
    order = began.argsort()
    size, began, ended = size[order], began[order], np.maximum.accumulate(ended[order])
    firsts = np.flatnonzero(np.append(True, began[1:] > ended[:-1]))
    lasted = np.maximum.reduceat(ended, firsts) - began[firsts]
    moved = np.add.reduceat(size, firsts)
    return float(moved.max() / max(lasted[moved.argmax()], 1e-6))
