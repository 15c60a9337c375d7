"""The counts, and the user's own, as Prometheus metrics. Only `metrics` imports it."""

from ._collector import CacheCollector
from ._snapshots import Distribution, Snapshot, collect, prometheus_text
from ._types import Counter, Gauge, Sampler, exponential_buckets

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
