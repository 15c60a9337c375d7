"""Metrics on prometheus_client: the cache's, for all processes of a folder, and your own."""

from ._counting.prometheus import (
    CacheCollector,
    Counter,
    Distribution,
    Gauge,
    Sampler,
    Snapshot,
    collect,
    exponential_buckets,
    prometheus_text,
)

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
