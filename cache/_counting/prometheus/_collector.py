"""A cache folder's counts as Prometheus metrics."""

import math
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..._disk import Maintenance
from ..._settings import ConfigLike, resolve_config
from .._counters import LATENCY_EDGES

_COUNTERS = {
    "misses": ("misses", "Blocks fetched."),
    "shared_hits": ("shared_hits", "Blocks fetched from the shared cache, not from a store."),
    "requests": ("requests", "Requests to stores, for data and metadata, retries included."),
    "fetched_bytes": ("bytes_fetched", "Bytes of data received from stores."),
    "served_bytes": ("bytes_served", "Bytes handed to readers."),
    "retries": ("retries", "Repeated requests, after a fault or beside a stalled one."),
    "repairs": ("repairs", "Damaged cache files found and dropped."),
    "revalidations": ("revalidations", "Expired answers asked for again."),
    "stale_serves": ("stale_serves", "Expired answers used under offline or stale_on_error."),
    "bypasses": ("bypasses", "Blocks that the disk tier could not take."),
    "evictions": ("evictions", "Entries evicted from the disk tier."),
    "wait_seconds": ("wait_seconds", "Time that readers spent waiting for stores."),
}


class CacheCollector(Collector):
    """The metrics of every process that has used the cache folder, for a Prometheus registry."""

    def __init__(self, *, config: ConfigLike = None) -> None:
        self._config = resolve_config(config, {})
        self._maintenance = Maintenance(self._config)

    def collect(self) -> Iterator[Metric]:
        counts = self._maintenance.counts()
        hits = CounterMetricFamily(
            "millpond_hits", "Block reads served without a fetch.", labels=["tier"]
        )
        hits.add_metric(["memory"], counts.memory_hits)
        hits.add_metric(["disk"], counts.hits - counts.memory_hits)
        yield hits
        for name, (field, description) in _COUNTERS.items():
            yield CounterMetricFamily(f"millpond_{name}", description, getattr(counts, field))
        edges = map(floatToGoString, (*LATENCY_EDGES, math.inf))
        yield HistogramMetricFamily(
            "millpond_fetch_latency_seconds",
            "Time from a request for data to the start of its reply.",
            buckets=list(zip(edges, accumulate(counts._latency_counts), strict=True)),
            sum_value=counts._latency_seconds,
        )
        yield GaugeMetricFamily("millpond_disk_bytes", "The folder's size.", counts.disk_bytes)
        yield GaugeMetricFamily(
            "millpond_disk_limit_bytes",
            "The folder's limit, or else the disk_bytes setting.",
            self._maintenance.limit() or self._config.disk_bytes,
        )
        if (pinned := self._maintenance.pinned_bytes()) is not None:
            yield GaugeMetricFamily(
                "millpond_pinned_bytes", "Entries pinned, leased or in use.", pinned
            )
