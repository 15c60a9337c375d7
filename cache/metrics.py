"""Metrics on prometheus_client: the cache's, for all processes of a folder, and your own."""

from ._cache_metrics import CacheCollector
from ._metric_snapshots import Distribution, Snapshot, collect, prometheus_text
from ._metric_types import Counter, Gauge, Sampler, exponential_buckets

__all__ = [
    "CacheCollector",
    "Counter",
    "Distribution",
    "Gauge",
    "Sampler",
    "Snapshot",
    "collect",
    "exponential_buckets",
    "prometheus_text",
]
