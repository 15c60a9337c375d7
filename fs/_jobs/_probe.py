"""Measures a store's latency and bandwidth, with the requests that the cache itself would make."""

import time
from contextlib import closing
from typing import TYPE_CHECKING

from ...cache._base import Workers, format_size
from ...cache._blocks import RangeIgnoredError
from ...cache._settings import CacheConfig, override
from .._objects import Url, locate, require_files, select
from .._stores import Download

if TYPE_CHECKING:
    from ...cache._tuning.analysis import Link

MIN_OBJECT_BYTES = 2**20
_LATENCY_SAMPLES = 5
_STREAM_BYTES = (2**20, 2**22, 2**24, 2**26)  # tried in turn, until one lasts long enough
_LONG_ENOUGH_SECONDS = 0.15
_CROWDS = (4, 16, 64)  # requests at once, tried in turn until the link is full
_CROWD_REQUEST_BYTES = 2**18, 2**22
_FULL = 0.7  # the share of their lone speed below which requests are taken to be queuing
_CHUNK_BYTES = 2**19


class _Prober:
    def __init__(self, url: Url, config: CacheConfig) -> None:
        uncached = {"disk_bytes": 0, "max_staleness": 0, "stale_on_error": False, "trace": None}
        catalog, path = locate(url, override(config, uncached), None)
        files = require_files(select(catalog, path), path).files.values()
        self._path, self._entry, _ = max(files, key=lambda chosen: chosen.entry.size or 0)
        self._backend, self.size = catalog.backend, self._entry.size or 0
        self.url = self._backend.describe(self._path)

    def seconds(self, count: int, *, turn: int = 0) -> float:
        """How long one request for `count` bytes takes. Each turn reads another part."""
        start, began = turn * count % (self.size - count + 1), time.perf_counter()
        stop = start + count
        with closing(Download(self._backend, self._path, self._entry, start, stop, False)) as it:
            for at in range(0, count, _CHUNK_BYTES):
                it.read(min(_CHUNK_BYTES, count - at))
        return time.perf_counter() - began

    def crowd_seconds(self, workers: Workers, requests: int, count: int) -> float:
        began = time.perf_counter()
        list(workers.map(lambda turn: self.seconds(count, turn=turn), range(requests)))
        return time.perf_counter() - began


def probe(url: Url, config: CacheConfig) -> "Link":
    """Reads at most 450 MB of the object, or of the largest one in a folder. Caches nothing."""
    prober = _Prober(url, config)
    if prober.size < MIN_OBJECT_BYTES:
        size = format_size(prober.size) if prober.size else "empty or of no stated size"
        raise ValueError(
            f"{prober.url} is {size}, which cannot show the store's bandwidth; "
            "probe an object of 1 MiB or more"
        )
    try:
        return _measure(prober)
    except RangeIgnoredError:
        raise OSError(
            f"the store of {prober.url} sends only whole objects, so neither block_size nor "
            "concurrency changes how fast one arrives"
        ) from None


def _measure(prober: _Prober) -> "Link":
    from ...cache._tuning.analysis import Link  # which imports NumPy

    prober.seconds(1)  # connects
    import statistics  # which every `import millpond.fs` would wait for

    latency = statistics.median(prober.seconds(1, turn=turn) for turn in range(_LATENCY_SAMPLES))

    def rate(count: int, seconds: float) -> float:
        return count / max(seconds - latency, seconds / 100)

    stream = 0.0
    for count in sorted({min(count, prober.size) for count in _STREAM_BYTES}):
        stream = rate(count, prober.seconds(count))
        if count / stream >= _LONG_ENOUGH_SECONDS:
            break
    least, most = _CROWD_REQUEST_BYTES
    count = int(min(max(stream * _LONG_ENOUGH_SECONDS, least), most, prober.size))
    total = stream
    with closing(Workers(_CROWDS[-1])) as workers:
        for requests in _CROWDS:
            prober.crowd_seconds(workers, requests, 1)  # connects
            together = rate(requests * count, prober.crowd_seconds(workers, requests, count))
            total = max(total, together)
            if together < _FULL * requests * stream:
                break
    return Link(
        latency_seconds=latency,
        stream_bytes_per_second=stream,
        total_bytes_per_second=total,
        source="probe",
    )
